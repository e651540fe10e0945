"""The server, and everything that spans the audit log, the spool and ClickHouse.

Start with `app/root.py`, which builds every component, and `contexts.py`, which lists what operations get.
"""
