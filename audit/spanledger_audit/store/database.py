"""Queries on a log's SQLite file."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Set
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from spanledger_audit.model.entries import (
    IndexedLeaf,
    VerifiableStore,
    filter_by_tags,
    group_indexes_by_tile,
    split_range,
)
from spanledger_audit.model.leaves import CorruptEntryError, EntryParts, EntryRow
from spanledger_audit.store.schema import (
    LOG_DESCRIPTION,
    LOG_FILE,
    SEGMENT_ENTRIES,
    STORE_VERSION,
    TAG_PREFIX_BYTES,
    connect_log_database,
    get_indexed_size,
    get_segment_table,
)
from spanledger_audit.tlog import TILE_WIDTH, Tile, peek_checkpoint
from spanledger_common.errors import CorruptDataError, NotFoundError
from spanledger_common.sqlite import translate_sqlite_errors
from spanledger_common.versions import check_format_version

# Each tag is looked up in every segment, so above this count a full scan is as fast.
MAX_PROBED_TAGS = 2 * SEGMENT_ENTRIES
_TAGS_PER_QUERY = 4_096

# A corrupt file may have a value of any type in any column.
_LEAF_SQL = "coalesce(CAST(leaf AS BLOB), x'')"
_PRESENT_PARTS_SQL = (
    f"(facts IS NOT NULL) * {EntryParts.FACTS:d} + (identities IS NOT NULL) * {EntryParts.IDENTITIES:d}"
    f" + (length(vault) IS NOT NULL) * {EntryParts.VAULT:d}"
)


def build_placeholders(count: int) -> str:
    return ",".join("?" * count)


class SqliteStore(VerifiableStore):
    """Reads the log through `connection`. `size` and `checkpoint` are read once, on construction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        check_format_version(LOG_DESCRIPTION, self.query_scalar("PRAGMA user_version"), STORE_VERSION)
        self.checkpoint = self.get_state_value("checkpoint")
        if not isinstance(self.checkpoint, bytes):
            raise CorruptDataError("the audit log has no checkpoint")
        self.size = peek_checkpoint(self.checkpoint).size

    def query_scalar(self, query: str, *parameters: object) -> Any:
        rows = self.connection.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def get_state_value(self, name: str) -> Any:
        return self.query_scalar("SELECT value FROM state WHERE name = ?", name)

    def read_rows(self, start: int, stop: int) -> list[EntryRow]:
        return self._select_entries(
            f"idx, {_LEAF_SQL}, CAST(facts AS BLOB), CAST(identities AS BLOB)", start, stop
        )

    def read_row(self, index: int) -> EntryRow:
        if not 0 <= index < self.size:
            raise NotFoundError(f"the log has no entry {index}")
        for row in self.read_rows(index, index + 1):
            return row
        raise CorruptEntryError(index, "is missing")

    def iter_leaves(self, start: int, stop: int) -> Iterator[IndexedLeaf]:
        for index_range in split_range(start, stop):
            yield from self._select_entries(f"idx, {_LEAF_SQL}", *index_range)

    def read_present_parts(self, start: int, stop: int) -> list[tuple[int, bytes, int]]:
        """Return the index, leaf and EntryParts mask of each entry that has parts, within one segment."""
        return self._select_entries(
            f"idx, {_LEAF_SQL}, {_PRESENT_PARTS_SQL} AS parts", start, stop, "parts > 0"
        )

    def iter_present_parts_at(self, indexes: Iterable[int]) -> Iterator[tuple[int, bytes, int]]:
        for tile_indexes, start, stop in group_indexes_by_tile(indexes):
            yield from (row for row in self.read_present_parts(start, stop) if row[0] in tile_indexes)

    def read_vault_parts(self, start: int, stop: int) -> dict[int, bytes]:
        return dict(self._select_entries("idx, CAST(vault AS BLOB)", start, stop, "vault IS NOT NULL"))

    def read_tile(self, tile: Tile) -> bytes:
        query = "SELECT CAST(hashes AS BLOB) FROM tiles WHERE level = ? AND number = ?"
        return self.query_scalar(query, tile.level, tile.index) or b""

    def read_cosigned_checkpoints(self) -> list[bytes]:
        return [note for (note,) in self.connection.execute("SELECT CAST(note AS BLOB) FROM cosigned")]

    def find_leaves_by_class(self, classes: Collection[int], start: int = 0) -> Iterator[IndexedLeaf]:
        placeholders = build_placeholders(len(classes))
        query = f"SELECT idx FROM classes WHERE class IN ({placeholders}) AND idx >= ? AND idx < ?"
        for index_range in split_range(start, self.size, SEGMENT_ENTRIES):
            yield from self._select_entries(
                f"idx, {_LEAF_SQL}", *index_range, f"idx IN ({query})", *classes, *index_range
            )

    def find_leaves_by_tag(self, tags: Set[bytes], start: int = 0) -> Iterator[IndexedLeaf]:
        if not 0 < len(tags) <= MAX_PROBED_TAGS:
            yield from super().find_leaves_by_tag(tags, start)
            return
        indexed_size = get_indexed_size(self.size)
        segments = ",".join(map(str, range(start // SEGMENT_ENTRIES, indexed_size // SEGMENT_ENTRIES + 1)))
        query = f"SELECT DISTINCT tile FROM tags WHERE segment IN ({segments}) AND prefix IN"
        prefixes = (tag[:TAG_PREFIX_BYTES] for tag in tags)
        tiles: set[tuple[int]] = set()
        while batch := list(islice(prefixes, _TAGS_PER_QUERY)):
            tiles.update(self.connection.execute(f"{query} ({build_placeholders(len(batch))})", batch))
        ranges = [
            (tile * TILE_WIDTH, min(indexed_size, (tile + 1) * TILE_WIDTH)) for (tile,) in sorted(tiles)
        ]
        for first, stop in (*ranges, (indexed_size, self.size)):
            yield from filter_by_tags(self.iter_leaves(max(first, start), stop), tags)

    def _select_entries(
        self, columns: str, start: int, stop: int, condition: str = "1", *values: int
    ) -> list[Any]:
        query = f"SELECT {columns} FROM {get_segment_table(start)} WHERE idx >= ? AND idx < ? AND {condition}"
        return self.connection.execute(f"{query} ORDER BY idx", (start, stop, *values)).fetchall()


def require_log_file(directory: Path) -> Path:
    path = directory / LOG_FILE
    if not path.is_file():
        raise NotFoundError(f"there is no audit log in {directory}")
    return path


@contextmanager
def open_store(directory: Path, *, in_transaction: bool = True) -> Iterator[SqliteStore]:
    """Open the log in `directory` for reading, concurrently with its writer.

    With `in_transaction` the store is a snapshot, and no erasure can finish while it is open. Without it the
    size stays fixed but parts may disappear, which suits a listing whose consumer is slow.
    """
    with (
        translate_sqlite_errors(directory, LOG_DESCRIPTION),
        closing(connect_log_database(require_log_file(directory))) as connection,
    ):
        if in_transaction:
            connection.execute("BEGIN")
        yield SqliteStore(connection)
