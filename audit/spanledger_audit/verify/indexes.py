"""Checks that a store contains only its entries, and that its indexes agree exactly with the leaves.

The checks are all SQL, which releases the GIL, so they run on another core during the hashing.
"""

from pathlib import Path
from threading import Event

from spanledger_audit.model.entries import split_range
from spanledger_audit.model.leaves import CorruptEntryError, EntryClass
from spanledger_audit.store.database import SqliteStore, open_store
from spanledger_audit.store.schema import (
    CLASS_SQL,
    DEDUP_KEY_SQL,
    IS_EVENT_SQL,
    SEGMENT_ENTRIES,
    TABLES,
    build_create_table_sql,
    build_tags_sql,
    get_indexed_size,
    get_segment_table,
)
from spanledger_audit.tlog import ENTRY_BUNDLE_LEVEL, iter_tiles
from spanledger_common.errors import CorruptDataError

_CANCEL_CHECK_INTERVAL_STEPS = 1_000_000


def check_indexes(directory: Path, cancelled: Event) -> None:
    """Raise CorruptDataError if a table or index of the store is wrong. Setting `cancelled` aborts it."""
    with open_store(directory) as store:
        store.connection.set_progress_handler(cancelled.is_set, _CANCEL_CHECK_INTERVAL_STEPS)
        _check_tables(store)
        _check_classes(store)
        _check_tags(store)
        _check_dedup_keys(store)
        if (problem := store.query_scalar("PRAGMA quick_check(1)")) != "ok":
            raise CorruptDataError(f"the database file is damaged: {' '.join(problem.split())}")


def _check_tables(store: SqliteStore) -> None:
    table_names = list(TABLES)
    for start, stop in split_range(0, store.size, SEGMENT_ENTRIES):
        table_names.append(get_segment_table(start))
        query = f"SELECT idx FROM {get_segment_table(start)} WHERE idx < ? OR idx >= ? LIMIT 1"
        if (index := store.query_scalar(query, start, stop)) is not None:
            raise CorruptEntryError(index, "was added: the checkpoint does not cover it")
    expected_sql = set(map(build_create_table_sql, table_names))
    if {
        sql for (sql,) in store.connection.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")
    } != expected_sql:
        raise CorruptDataError("the tables of the database are not those of an audit log")
    _require_row_count(
        store, "tiles", sum(tile.level != ENTRY_BUNDLE_LEVEL for tile in iter_tiles(store.size))
    )


def _check_classes(store: SqliteStore) -> None:
    expected_total = 0
    for start, _ in split_range(0, store.size, SEGMENT_ENTRIES):
        row_count, unindexed_entry = store.connection.execute(
            f"SELECT count(*), min(CASE WHEN c.idx IS NULL THEN e.idx END) FROM {get_segment_table(start)} e"
            f" LEFT JOIN classes c ON c.class = {CLASS_SQL} AND c.idx = e.idx"
            f" WHERE {CLASS_SQL} != {EntryClass.EVENT:d}"
        ).fetchone()
        if unindexed_entry is not None:
            raise CorruptEntryError(unindexed_entry, "is missing from the index of classes")
        expected_total += row_count
    _require_row_count(store, "classes", expected_total)


def _check_tags(store: SqliteStore) -> None:
    expected_total = 0
    for start, stop in split_range(0, get_indexed_size(store.size), SEGMENT_ENTRIES):
        row_count, indexed_count = store.connection.execute(
            f"WITH expected (segment, prefix, tile) AS ({build_tags_sql(start, stop)})"
            " SELECT count(*), count(tags.tile) FROM expected LEFT JOIN tags USING (segment, prefix, tile)"
        ).fetchone()
        if indexed_count != row_count:
            raise CorruptDataError(f"the index of tags omits some of entries {start} to {stop - 1}")
        expected_total += row_count
    _require_row_count(store, "tags", expected_total)


def _check_dedup_keys(store: SqliteStore) -> None:
    expected_total = 0
    for start, stop in split_range(0, get_indexed_size(store.size), SEGMENT_ENTRIES):
        first_event_count, unindexed_entry = store.connection.execute(
            f"SELECT count(CASE WHEN s.idx = e.idx THEN 1 END), min(CASE WHEN s.key IS NULL THEN e.idx END)"
            f" FROM {get_segment_table(start)} e LEFT JOIN sources s ON s.key = {DEDUP_KEY_SQL}"
            f" WHERE e.idx < ? AND {IS_EVENT_SQL}",
            (stop,),
        ).fetchone()
        if unindexed_entry is not None:
            raise CorruptEntryError(unindexed_entry, "is missing from the deduplication table")
        expected_total += first_event_count
    _require_row_count(store, "sources", expected_total)


def _require_row_count(store: SqliteStore, table: str, expected_count: int) -> None:
    if store.query_scalar(f"SELECT count(*) FROM {table}") != expected_count:
        raise CorruptDataError(f"the table of {table} has rows that no entry accounts for")
