"""Inserts entries, with their hashes and index rows, in a transaction that the caller controls."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import chain

from spanledger_audit.model.entries import split_range
from spanledger_audit.model.leaves import (
    CLASS_OFFSET,
    DEDUP_KEY_SLICE,
    EVENT_CLASSES,
    NO_DEDUP_KEY,
    RECEIVED_SLICE,
    EncodedEntry,
    EntryClass,
    encode_leaf_prefix,
)
from spanledger_audit.model.log_state import LogState
from spanledger_audit.store.database import SqliteStore, build_placeholders
from spanledger_audit.store.schema import (
    DEDUP_KEY_SQL,
    IS_EVENT_SQL,
    SEGMENT_ENTRIES,
    build_create_table_sql,
    build_tags_sql,
    get_indexed_size,
    get_segment_table,
)
from spanledger_audit.tlog import (
    HASH_BYTES,
    TILE_WIDTH,
    Checkpoint,
    Frontier,
    Signer,
    peek_checkpoint,
)
from spanledger_common.errors import CorruptDataError

type StoredParts = tuple[bytes | None, bytes | None, bytes | None]  # facts, identities and vault content

_MAX_BATCH_ROWS = 512
# Python's driver binds a bytearray far faster than bytes or None, for which it looks for an adapter.
_ENTRY_ROW_SQL = "(?, ?, nullif(?, x''), nullif(?, x''), nullif(?, x''))"
_ABSENT_PART = bytearray()
_PLAIN_EVENT = int(EntryClass.EVENT)


def _iter_batch_slices(row_count: int) -> Iterator[slice]:
    """Split `row_count` rows into slices whose lengths are powers of two.

    Each statement releases the GIL, so there should be few. With few distinct lengths they stay prepared.
    """
    start = 0
    while start < row_count:
        length = min(_MAX_BATCH_ROWS, 1 << ((row_count - start).bit_length() - 1))
        yield slice(start, start + length)
        start += length


def _get_dedup_keys(leaves: Iterable[bytes]) -> list[bytes]:
    return [leaf[DEDUP_KEY_SLICE] for leaf in leaves if leaf[CLASS_OFFSET] in EVENT_CLASSES]


@lru_cache(256)
def _build_insert_sql(table: str, row_sql: str, row_count: int) -> str:
    return f"INSERT OR FAIL INTO {table} VALUES {','.join([row_sql] * row_count)}"


class LogAppender(SqliteStore):
    """A store that can be appended to. Discard it after any error: its memory may be ahead of the file."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self._frontier = Frontier.from_reader(self.size, self.make_tile_reader())
        if self._frontier.compute_root() != peek_checkpoint(self.checkpoint).root:
            raise CorruptDataError("the audit log's tree does not match its checkpoint; run `audit verify`")
        self.log_state = LogState.from_entries(self) if self.size else LogState()
        self.last_received = (
            int.from_bytes(self.read_row(self.size - 1)[1][RECEIVED_SLICE]) if self.size else 0
        )
        self._unindexed_dedup_keys = set(
            _get_dedup_keys(leaf for _, leaf in self.iter_leaves(get_indexed_size(self.size), self.size))
        )

    def find_known_dedup_keys(self, keys: Collection[bytes]) -> set[bytes]:
        """Return those of `keys` that are already in the log."""
        known_keys = self._unindexed_dedup_keys.intersection(keys)
        sorted_keys = list(map(bytearray, sorted(keys)))
        for batch in _iter_batch_slices(len(sorted_keys)):
            query = f"SELECT key FROM sources WHERE key IN ({build_placeholders(batch.stop - batch.start)})"
            known_keys.update(key for (key,) in self.connection.execute(query, sorted_keys[batch]))
        return known_keys

    def make_leaf_prefix(self, now: int) -> bytes:
        """Return the prefix of a leaf received at `now`. The received time never decreases."""
        return encode_leaf_prefix(max(self.last_received, now))

    def add_entry(self, entry: EncodedEntry, now: int) -> int:
        """Append an entry that is not an event, and return its index."""
        self.add_entries(
            [self.make_leaf_prefix(now) + NO_DEDUP_KEY + entry.leaf_suffix],
            [(entry.facts, entry.identities, None)],
        )
        return self.size - 1

    def add_entries(self, leaves: Sequence[bytes], parts: Sequence[StoredParts]) -> None:
        if not leaves:
            return
        start, stop = self.size, self.size + len(leaves)
        columns = (
            [bytearray(part) if part else _ABSENT_PART for part in column]
            for column in zip(*parts, strict=True)
        )
        rows = list(zip(range(start, stop), map(bytearray, leaves), *columns, strict=True))
        for first, end in split_range(start, stop, SEGMENT_ENTRIES):
            if first % SEGMENT_ENTRIES == 0:
                self.connection.execute(build_create_table_sql(get_segment_table(first)))
            self._insert_rows(get_segment_table(first), _ENTRY_ROW_SQL, rows[first - start : end - start])
        self._append_to_tree(leaves)
        self.size, self.last_received = stop, int.from_bytes(leaves[-1][RECEIVED_SLICE])
        class_rows = [
            (leaf[CLASS_OFFSET], index)
            for index, leaf in enumerate(leaves, start)
            if leaf[CLASS_OFFSET] != _PLAIN_EVENT
        ]
        self._insert_rows("classes", "(?, ?)", class_rows)
        for entry_class, index in class_rows:
            if entry_class == EntryClass.CONTROL:
                self.log_state.apply_control(index, leaves[index - start])
        for index_range in split_range(get_indexed_size(start), get_indexed_size(stop), SEGMENT_ENTRIES):
            self._index_entries(*index_range)
            self._unindexed_dedup_keys.clear()
        self._unindexed_dedup_keys.update(_get_dedup_keys(leaves[max(get_indexed_size(stop) - start, 0) :]))

    def build_checkpoint(self, origin: str) -> Checkpoint:
        return Checkpoint(origin, self.size, self._frontier.compute_root())

    def sign_checkpoint(self, signer: Signer) -> None:
        self.checkpoint = self.build_checkpoint(signer.name).to_signed_note(signer)
        self.set_state_value("checkpoint", self.checkpoint)

    def set_state_value(self, name: str, value: int | bytes) -> None:
        self.connection.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (name, value))

    def _insert_rows(self, table: str, row_sql: str, rows: Sequence[Sequence[object]]) -> None:
        for batch in _iter_batch_slices(len(rows)):
            query = _build_insert_sql(table, row_sql, batch.stop - batch.start)
            self.connection.execute(query, list(chain.from_iterable(rows[batch])))

    def _append_to_tree(self, leaves: Sequence[bytes]) -> None:
        hashes = [sha256(b"\x00" + leaf).digest() for leaf in leaves]
        self._add_hashes(0, self.size, b"".join(hashes))
        for level, position, digest in self._frontier.append_hashes(hashes):
            self._add_hashes(level, position, digest)

    def _add_hashes(self, level: int, start: int, hashes: bytes) -> None:
        for first, end in split_range(start, start + len(hashes) // HASH_BYTES):
            self.connection.execute(
                "INSERT INTO tiles VALUES (?, ?, ?) ON CONFLICT (level, number)"
                " DO UPDATE SET hashes = CAST(hashes || excluded.hashes AS BLOB)",
                (
                    level,
                    first // TILE_WIDTH,
                    hashes[(first - start) * HASH_BYTES : (end - start) * HASH_BYTES],
                ),
            )

    def _index_entries(self, start: int, stop: int) -> None:
        """Add a range within one segment to the `tags` and `sources` tables."""
        self.connection.execute(f"INSERT OR IGNORE INTO tags {build_tags_sql(start, stop)}")
        self.connection.execute(
            f"INSERT OR IGNORE INTO sources SELECT {DEDUP_KEY_SQL}, idx FROM {get_segment_table(start)}"
            f" WHERE idx >= ? AND idx < ? AND {IS_EVENT_SQL} ORDER BY 1",
            (start, stop),
        )
