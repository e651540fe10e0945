"""Process-wide limits that let one server handle many tenants and connections."""

import resource
import sqlite3
from contextlib import closing, suppress

MAX_OPEN_FILES = 65_536  # a tenant's log uses five and a connection one; the usual soft limit is 1,024
# Near this limit, logs reuse their cached pages. Otherwise each cache grows to 2 MiB.
SQLITE_HEAP_BYTES = 128 << 20


def set_process_limits() -> None:
    """Raise the open-file limit to MAX_OPEN_FILES where permitted, and limit SQLite's heap."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < target_limit:
        with suppress(ValueError):  # macOS enforces a maximum below the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"PRAGMA soft_heap_limit = {SQLITE_HEAP_BYTES}")
