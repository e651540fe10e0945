"""All access to ClickHouse, embedded or on a server. Start at `client.ClickHouse`.

`schema` defines the tables and rows, `write` and `delete` change them, and `embedded` runs the engine.
`gateway` runs users' SQL, `accounts` sets up a server, and `move` copies the embedded engine's rows to one.
"""

from spanledger_storage.client import ClickHouse

__all__ = ["ClickHouse"]
