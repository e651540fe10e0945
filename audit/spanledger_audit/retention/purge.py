"""Deletes the bytes of retired parts. It can be interrupted at any point and run again."""

import time
from collections import defaultdict
from collections.abc import Iterable

from spanledger_audit.model.entries import split_range
from spanledger_audit.model.leaves import EntryParts
from spanledger_audit.store.appender import LogAppender
from spanledger_audit.store.schema import (
    SEGMENT_ENTRIES,
    build_create_table_sql,
    get_segment_table,
)
from spanledger_audit.store.writer import LogWriter
from spanledger_common.errors import UnavailableError
from spanledger_common.sqlite import BUSY_TIMEOUT_SECONDS

READER_TIMEOUT_SECONDS = 120.0
_PAUSE_SECONDS = 0.01
_COLUMNS = {EntryParts.FACTS: "facts", EntryParts.IDENTITIES: "identities", EntryParts.VAULT: "vault"}

type PurgeRange = tuple[int, int, int]  # start, stop and parts


def purge_retired_parts(writer: LogWriter) -> None:
    """Delete every retired part from the database, its free pages and its write-ahead log."""
    with writer.lock_store() as store:
        size = store.size
        retirements = store.log_state.get_retirements_since(store.get_state_value("purged") or 0)
    if not retirements:
        return
    ranges_by_segment: dict[int, list[PurgeRange]] = defaultdict(list)
    for retirement in retirements:
        for start, stop in retirement.control.ranges:
            for first, end in split_range(start, stop, SEGMENT_ENTRIES):
                ranges_by_segment[first - first % SEGMENT_ENTRIES].append(
                    (first, end, retirement.control.parts)
                )
    for start, purge_ranges in ranges_by_segment.items():
        with writer.begin_transaction() as store:
            _rewrite_segment(store, start, purge_ranges)
        time.sleep(_PAUSE_SECONDS)  # let a waiting append take the lock
    _truncate_wal(writer)
    with writer.begin_transaction() as store:
        store.set_state_value("purged", max(size, store.get_state_value("purged") or 0))


def _rewrite_segment(store: LogAppender, start: int, purge_ranges: Iterable[PurgeRange]) -> None:
    """Replace the segment at index `start` with a copy that lacks the parts in `purge_ranges`."""
    masks = {column: bytearray(SEGMENT_ENTRIES) for column in _COLUMNS.values()}
    for first, end, parts in purge_ranges:
        for part in EntryParts(parts):
            masks[_COLUMNS[part]][first - start : end - start] = b"\x01" * (end - first)
    is_retired_sql = {column: f"substr(:{column}, idx - {start} + 1, 1) = x'01'" for column in masks}
    table, execute = get_segment_table(start), store.connection.execute
    needs_purge_sql = " OR ".join(
        f"({condition} AND length({column}) IS NOT NULL)" for column, condition in is_retired_sql.items()
    )
    if not execute(f"SELECT 1 FROM {table} WHERE {needs_purge_sql} LIMIT 1", masks).fetchall():
        return
    columns_sql = ", ".join(
        f"CASE WHEN {condition} THEN NULL ELSE {column} END" for column, condition in is_retired_sql.items()
    )
    execute(build_create_table_sql("rewritten"))
    execute(f"INSERT OR FAIL INTO rewritten SELECT idx, leaf, {columns_sql} FROM {table} ORDER BY idx", masks)
    execute(f"DROP TABLE {table}")
    execute(f"ALTER TABLE rewritten RENAME TO {table}")
    # The pragma frees a page each time that it is stepped, and Python's driver steps it only once.
    for _ in range(store.query_scalar("PRAGMA freelist_count")):
        execute("PRAGMA incremental_vacuum(1)").close()


def _truncate_wal(writer: LogWriter) -> None:
    deadline = time.monotonic() + READER_TIMEOUT_SECONDS
    while True:
        with writer.lock_store() as store:
            # Waiting inside SQLite would block appends.
            store.connection.execute("PRAGMA busy_timeout = 0")
            try:
                if not store.query_scalar("PRAGMA wal_checkpoint(TRUNCATE)"):
                    return
            finally:
                store.connection.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")
        if time.monotonic() > deadline:
            raise UnavailableError(
                "the retirement is recorded, but a reader of the log has blocked the deletion for"
                f" {READER_TIMEOUT_SECONDS:g} seconds; try again"
            )
        time.sleep(_PAUSE_SECONDS)
