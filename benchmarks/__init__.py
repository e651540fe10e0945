"""Benchmarks of throughput, latency and memory. docs/performance.md has the results.

Each module here, and the package `tour`, is a program: run it as `python -m benchmarks.NAME`.
`support` has the code that they share.
"""
