"""The embedded engine: chdb in a worker process, behind a subset of ClickHouse's HTTP interface.

Start at `supervisor`, which runs in the parent. In the child, `process` sets up the environment, and a
request passes through `http_server`, `http_interface` and `engine`. Only the child imports chdb.
"""
