"""The `spanledger` command.

Start at `main`, which lists every command. A function in `commands` parses the options, runs server
operations through a `session.Session`, and prints the result with `output`. `client` is the session's HTTP
transport, and `demo` has the agents that `spanledger demo` runs.
"""
