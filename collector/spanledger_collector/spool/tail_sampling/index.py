"""The buffer's SQLite index: buffered spans, links between traces and runs, and marks. See schema.sql."""

import sqlite3
from collections.abc import Collection, Iterable
from hashlib import blake2b
from pathlib import Path
from typing import Any

from msgspec import json

from spanledger_common.sqlite import open_database

FORMAT_VERSION = 1

# Lists are bound as JSON, because executemany releases and reacquires the GIL for every row.
_LIST_ITEMS = "(SELECT value FROM json_each(:list))"
_LIVE_BUCKETS = "(SELECT id FROM panes WHERE tenant = :tenant AND file IS NOT NULL)"
_FIRST, _SECOND, _THIRD = (f"json_extract(value, '$[{index}]')" for index in range(3))


def compute_index_key(tenant: str, name: str) -> int:
    """Hash the trace id or run id `name`. A collision keeps extra spans, and loses none."""
    return int.from_bytes(blake2b(f"{tenant}/{name}".encode(), digest_size=8).digest()) >> 1


class BufferIndex:
    """The caller provides the locking, and opens a transaction with `with index.db`."""

    def __init__(self, path: Path) -> None:
        schema = (Path(__file__).parent / "schema.sql").read_text()
        self.db: sqlite3.Connection = open_database(path, "the tail-sampling index", schema, FORMAT_VERSION)

    def execute_query(self, query: str, *parameters: object) -> list[Any]:
        return self.db.execute(query, parameters).fetchall()

    def update_counters(self, tenant: str, **changes: int) -> None:
        for name, change in changes.items():
            if change:
                statement = "INSERT INTO counts VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = value + ?"
                self.execute_query(statement, tenant, name, change, change)

    def add_entries(
        self, bucket_id: int, span_counts: list[tuple[int, int, int]], links: Collection[tuple[int, int]]
    ) -> None:
        """Index `span_counts` (trace key, chunk id, span count) and `links` (pairs of keys) in a bucket."""
        entry_count = 0
        for table, columns, rows in (
            ("held", f"{_FIRST}, {_SECOND}, {_THIRD}", span_counts),
            ("links", f"{_FIRST}, {_SECOND}", links),
        ):
            if rows:
                insert = f"INSERT OR IGNORE INTO {table} SELECT :bucket_id, {columns} FROM json_each(:list)"
                entry_count += self._execute_with_list(insert, rows, bucket_id=bucket_id).rowcount
        self.execute_query("UPDATE panes SET entries = entries + ? WHERE id = ?", entry_count, bucket_id)

    def select_marked_keys(self, keys: Iterable[int]) -> set[int]:
        return self._select_keys(f"SELECT name FROM marks WHERE name IN {_LIST_ITEMS}", keys)

    def list_recent_marks(self) -> list[tuple[str, int]]:
        """Return the tenant and key of each mark in a bucket that has not been evicted."""
        return self.execute_query(
            "SELECT tenant, name FROM panes JOIN marks ON pane = id WHERE file IS NOT NULL"
        )

    def mark_linked_keys(self, tenant: str, bucket_id: int, keys: set[int]) -> set[int]:
        """Mark `keys` and every key transitively linked to them, and return the newly marked ones."""
        new_keys: set[int] = set()
        while keys and (keys := keys - self.select_marked_keys(keys)):
            self._execute_with_list(
                "INSERT INTO marks SELECT value, :bucket_id FROM json_each(:list)", keys, bucket_id=bucket_id
            )
            new_keys |= keys
            links_query = f"SELECT other FROM links WHERE pane IN {_LIVE_BUCKETS} AND name IN {_LIST_ITEMS}"
            keys = self._select_keys(links_query, keys, tenant=tenant)
        self.execute_query("UPDATE panes SET marks = marks + ? WHERE id = ?", len(new_keys), bucket_id)
        return new_keys

    def rescue_traces(self, tenant: str, trace_keys: Collection[int]) -> None:
        """Queue the buffered spans of `trace_keys` for export."""
        if entries := self._pop_span_entries(tenant, trace_keys):
            self._execute_with_list(
                f"INSERT INTO rescued SELECT {_FIRST}, {_SECOND} FROM json_each(:list)", entries
            )
            span_count = sum(span_count for *_, span_count in entries)
            self.update_counters(tenant, held=-span_count, rescued=span_count)

    def delete_keys(self, tenant: str, keys: Collection[int]) -> None:
        """Delete every entry and mark of `keys`, and count their buffered spans as dropped."""
        span_count = sum(span_count for *_, span_count in self._pop_span_entries(tenant, keys))
        self.update_counters(tenant, held=-span_count, dropped=span_count)
        self._execute_with_list(
            f"DELETE FROM links WHERE name IN {_LIST_ITEMS} OR other IN {_LIST_ITEMS}", keys
        )
        self._execute_with_list(f"DELETE FROM marks WHERE name IN {_LIST_ITEMS}", keys)

    def evict_bucket(self, tenant: str, bucket_id: int) -> int:
        """Delete a bucket except for its marks, and return the number of spans that it still had."""
        ((span_count,),) = self.execute_query(
            "SELECT coalesce(sum(spans), 0) FROM held WHERE pane = ?", bucket_id
        )
        for table in ("held", "links", "chunks"):
            self.execute_query(f"DELETE FROM {table} WHERE pane = ?", bucket_id)
        self.execute_query("UPDATE panes SET file = NULL, size = 0, entries = 0 WHERE id = ?", bucket_id)
        self.execute_query("DELETE FROM panes WHERE id = ? AND marks = 0", bucket_id)
        self.update_counters(tenant, held=-span_count, dropped=span_count)
        return int(span_count)

    def delete_bucket_marks(self, bucket_id: int) -> None:
        self.execute_query("DELETE FROM marks WHERE pane = ?", bucket_id)
        self.execute_query("UPDATE panes SET marks = 0 WHERE id = ?", bucket_id)
        self.execute_query("DELETE FROM panes WHERE id = ? AND file IS NULL", bucket_id)

    def _pop_span_entries(self, tenant: str, trace_keys: Collection[int]) -> list[tuple[int, int, int]]:
        statement = (
            f"DELETE FROM held WHERE pane IN {_LIVE_BUCKETS} AND trace IN {_LIST_ITEMS} "
            "RETURNING chunk, trace, spans"
        )
        return self._execute_with_list(statement, trace_keys, tenant=tenant).fetchall() if trace_keys else []

    def _select_keys(self, query: str, keys: Iterable[int], **parameters: object) -> set[int]:
        return {key for (key,) in self._execute_with_list(query, keys, **parameters)}

    def _execute_with_list(self, query: str, items: Iterable[Any], **parameters: object) -> sqlite3.Cursor:
        return self.db.execute(query, {"list": json.encode(sorted(items)).decode(), **parameters})
