"""Checks one chunk of a log independently, so that several processes can share a large log."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import takewhile

from msgspec import Struct

from spanledger_audit.model.entries import VerifiableStore, split_range
from spanledger_audit.model.integrity import check_tile
from spanledger_audit.model.leaves import (
    CLASS_AND_FLAGS_SLICE,
    CLASS_OFFSET,
    KNOWN_CLASSES_AND_FLAGS,
    LEAF_FIXED_BYTES,
    LEAF_VERSION,
    RECEIVED_SLICE,
    CorruptEntryError,
    EntryClass,
    EntryRow,
    compute_commitment,
    get_leaf_extra,
)
from spanledger_audit.tlog import TILE_WIDTH, Frontier, Tile
from spanledger_common.errors import SpanledgerError

type ChunkConsumer[T] = Callable[[Iterator[list[EntryRow]]], T]  # receives a chunk's rows, a tile at a time
type StoreOpener = Callable[[], AbstractContextManager[VerifiableStore]]

_PREFIX_SLICE = slice(0, RECEIVED_SLICE.stop)  # the version and the received time, which sort as bytes


class ChunkScan(Struct):
    """The findings for the entries from `start`, which is a tile boundary, to `stop`."""

    start: int
    stop: int
    last_prefix: bytes = b""  # initially the prefix of the entry before the chunk
    first_prefix: bytes = b""
    tile_roots: list[bytes] = []
    last_hashes: list[bytes] = []  # of the leaves in a tile that is not full
    controls: list[tuple[int, bytes]] = []
    incomplete_tiles: set[int] = set()  # tiles in which a part is absent
    unsupported_reason: str | None = None  # describes the first entry that this release cannot verify
    has_unchecked_vault: bool = False

    def scan_entries[T](self, entries: VerifiableStore, consume: ChunkConsumer[T]) -> T:
        """Check every tile, even if `consume` stops early, and return the result of `consume`."""
        tiles = self.iter_checked_tiles(entries)
        result = consume(tiles)
        deque(tiles, 0)
        return result

    def iter_checked_tiles(self, entries: VerifiableStore) -> Iterator[list[EntryRow]]:
        for start, stop in split_range(self.start, self.stop):
            tile = Tile(0, start // TILE_WIDTH, stop - start)
            rows, hashes, has_all_bodies = check_tile(entries, tile)
            self._scan_leaves(rows)
            if not (self._check_vault(entries, rows) and has_all_bodies):
                self.incomplete_tiles.add(tile.index)
            if tile.width == TILE_WIDTH:
                self.tile_roots += (root.hash for root in Frontier().append_hashes(hashes))
            else:
                self.last_hashes = hashes
            yield rows

    def _scan_leaves(self, rows: list[EntryRow]) -> None:
        """Check that received times never decrease, and collect the control entries."""
        prefixes = [row[1][_PREFIX_SLICE] for row in rows]
        classes_and_flags = {row[1][CLASS_AND_FLAGS_SLICE] for row in rows}
        self.first_prefix = self.first_prefix or prefixes[0]
        in_order = self.last_prefix <= prefixes[0] and prefixes == sorted(prefixes)
        is_regular = (
            in_order
            and prefixes[0][0] == prefixes[-1][0] == LEAF_VERSION
            and classes_and_flags <= KNOWN_CLASSES_AND_FLAGS
        )
        if is_regular and all(
            class_and_flags[0] != EntryClass.CONTROL for class_and_flags in classes_and_flags
        ):
            self.last_prefix = prefixes[-1]
            return
        for index, leaf, _, _ in rows:
            # Not `check_format_version`, which raises at once. A tampered version byte must fail, so this
            # is reported only after the root and its signature have been verified.
            if leaf[0] != LEAF_VERSION or leaf[CLASS_AND_FLAGS_SLICE] not in KNOWN_CLASSES_AND_FLAGS:
                self.unsupported_reason = (
                    self.unsupported_reason
                    or f"entry {index} has a version or class that this release does not support"
                )
                continue
            if leaf[_PREFIX_SLICE] < self.last_prefix:
                raise CorruptEntryError(index, "was received before the entry that precedes it")
            self.last_prefix = leaf[_PREFIX_SLICE]
            if leaf[CLASS_OFFSET] == EntryClass.CONTROL:
                self.controls.append((index, leaf))

    def _check_vault(self, entries: VerifiableStore, rows: list[EntryRow]) -> bool:
        """Check the vault parts of `rows`, and return whether all that this store should have are present."""
        commitments = {
            index: extra
            for index, leaf, _, _ in rows
            if len(leaf) > LEAF_FIXED_BYTES
            and leaf[CLASS_OFFSET] <= EntryClass.KEY_EVENT
            and (extra := get_leaf_extra(leaf))
        }
        vault = entries.read_vault_parts(rows[0][0], rows[-1][0] + 1)
        if vault is None:
            self.has_unchecked_vault |= bool(commitments)
            return True
        for index, part in vault.items():
            if compute_commitment(part) != commitments.get(index):
                raise CorruptEntryError(index, "has vault content that is not what was signed")
        return len(vault) == len(commitments)


def scan_in_worker[T](
    reopen: StoreOpener, consume: ChunkConsumer[T], chunk_range: tuple[int, int]
) -> tuple[ChunkScan, T] | None:
    """Scan `chunk_range` in a worker process. Return None if the verifier must scan it itself.

    A worker sees the store later than the verifier does, when parts may have been erased and the last tile
    may have grown. It therefore returns a result only for a chunk with no absent part and no error.
    """
    scan = ChunkScan(*chunk_range)
    try:
        with reopen() as entries:
            tiles = list(takewhile(lambda _: not scan.incomplete_tiles, scan.iter_checked_tiles(entries)))
        return None if scan.incomplete_tiles or scan.unsupported_reason else (scan, consume(iter(tiles)))
    except SpanledgerError:
        return None
