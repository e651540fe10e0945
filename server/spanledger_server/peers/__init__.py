"""Several collectors that share one ClickHouse server. Start with `protocol.py`, then `group.py`."""
