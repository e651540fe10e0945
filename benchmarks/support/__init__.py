"""Code that the benchmarks share.

Start with server.py, which runs the real command. clients.py sends it the requests that workload.py and
captures.py generate, and resources.py measures it. third_party.py installs the programs it is compared with.
"""
