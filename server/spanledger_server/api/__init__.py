"""The HTTP routes of the console port and the Unix socket, other than the console's pages.

Start at `operations`, which serves the JSON API through `streaming`. `openapi` and `reference` document that
API. `sql` is ClickHouse's HTTP interface, `health` has the probes and metrics, and `peer_route` and
`peer_service` serve other collectors.
"""
