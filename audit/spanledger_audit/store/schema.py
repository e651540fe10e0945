"""The tables of a log's SQLite file, and how to connect to it.

Entries are stored in segments, one table each. SQLite leaves stale copies of rows when it rebalances a table,
so rows are never deleted in place: a segment is copied without the retired parts and then dropped, which
zeroes its pages.

Tags and dedup keys are random, so indexing them on insert would write a page for each entry in each commit.
They are indexed a block at a time in sorted order instead, and the entries after the last full block are
scanned.
"""

import sqlite3
from pathlib import Path

from spanledger_audit.model.leaves import (
    CLASS_OFFSET,
    DECISION_TAG_SLICE,
    DEDUP_KEY_SLICE,
    FLAG_CITABLE,
    FLAGS_OFFSET,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    EntryClass,
)
from spanledger_audit.tlog import TILE_WIDTH
from spanledger_common.sqlite import connect_database

LOG_FILE = "log.db"
LOG_DESCRIPTION = "the audit log"  # in error messages
STORE_VERSION = 1
SEGMENT_ENTRIES = 32_768
INDEX_BLOCK_ENTRIES = 4_096
TAG_PREFIX_BYTES = 6  # the length of the tag prefix in the index

TABLES = {
    "state": "(name TEXT PRIMARY KEY, value) WITHOUT ROWID",
    "tiles": "(level INTEGER, number INTEGER, hashes BLOB, UNIQUE (level, number))",
    "classes": "(class INTEGER, idx INTEGER, PRIMARY KEY (class, idx)) WITHOUT ROWID",
    "tags": "(segment INTEGER, prefix BLOB, tile INTEGER, PRIMARY KEY (segment, prefix, tile)) WITHOUT ROWID",
    # The dedup keys.
    "sources": "(key BLOB PRIMARY KEY, idx INTEGER) WITHOUT ROWID",
    "cosigned": "(witnesses TEXT PRIMARY KEY, note BLOB)",
    "copies": "(kind TEXT, destination TEXT, size INTEGER, made INTEGER, PRIMARY KEY (kind, destination))",
}
SEGMENT_COLUMNS = "(idx INTEGER PRIMARY KEY, leaf BLOB, facts BLOB, identities BLOB, vault BLOB)"

DEDUP_KEY_SQL = f"substr(leaf, {DEDUP_KEY_SLICE.start + 1}, {DEDUP_KEY_SLICE.stop - DEDUP_KEY_SLICE.start})"
CLASS_SQL = f"unicode(substr(leaf, {CLASS_OFFSET + 1}, 1))"
IS_EVENT_SQL = f"substr(leaf, {CLASS_OFFSET + 1}, 1) <= x'{EntryClass.KEY_EVENT:02x}'"


def get_segment_table(index: int) -> str:
    return f"entries_{index // SEGMENT_ENTRIES}"


def get_indexed_size(size: int) -> int:
    """Return how many of a log's `size` entries the `tags` and `sources` tables cover."""
    return size - size % INDEX_BLOCK_ENTRIES


def build_tags_sql(start: int, stop: int) -> str:
    """Return a query that computes the rows of `tags` for a range within one segment."""
    is_citable = f"unicode(substr(leaf, {FLAGS_OFFSET + 1}, 1)) & {FLAG_CITABLE}"
    tag_pair = f"substr(leaf, {TRACE_TAG_SLICE.start + 1}, {RUN_TAG_SLICE.stop - TRACE_TAG_SLICE.start})"
    decision_prefix = f"substr(leaf, {DECISION_TAG_SLICE.start + 1}, {TAG_PREFIX_BYTES})"
    trace_prefix = f"substr(pair, 1, {TAG_PREFIX_BYTES})"
    run_prefix = f"substr(pair, {RUN_TAG_SLICE.start - TRACE_TAG_SLICE.start + 1}, {TAG_PREFIX_BYTES})"
    leaf_tags = (
        f"SELECT DISTINCT {tag_pair} AS pair, CASE WHEN {is_citable} THEN {decision_prefix} END AS decision,"
        f" idx / {TILE_WIDTH} AS tile FROM {get_segment_table(start)} WHERE idx >= {start} AND idx < {stop}"
    )
    segment = start // SEGMENT_ENTRIES
    return (
        f"WITH leaf_tags AS ({leaf_tags}) SELECT {segment}, {trace_prefix}, tile FROM leaf_tags"
        f" UNION SELECT {segment}, {run_prefix}, tile FROM leaf_tags"
        f" UNION SELECT {segment}, decision, tile FROM leaf_tags WHERE decision NOT NULL"
    )


def build_create_table_sql(name: str) -> str:
    return f'CREATE TABLE "{name}" {TABLES.get(name, SEGMENT_COLUMNS)}'


def connect_log_database(path: Path, *, write: bool = False) -> sqlite3.Connection:
    """Connect with the pragmas that erasure relies on: no temporary files, and freed pages are zeroed."""
    connection = connect_database(path, "rw" if write else "ro")
    try:
        connection.execute("PRAGMA temp_store = MEMORY")
        if write:
            connection.execute("PRAGMA secure_delete = ON")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def initialize_database(connection: sqlite3.Connection) -> None:
    """Create the tables in an empty file, in a transaction that the caller commits."""
    for pragma in ("page_size = 8192", "auto_vacuum = INCREMENTAL", "journal_mode = WAL"):
        connection.execute(f"PRAGMA {pragma}")
    connection.execute("BEGIN")
    connection.execute(f"PRAGMA user_version = {STORE_VERSION}")
    for name in TABLES:
        connection.execute(build_create_table_sql(name))
