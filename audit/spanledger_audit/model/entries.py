"""The interface that a log's store and its export share: a checkpoint, hash tiles and ordered entries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from itertools import groupby

from spanledger_audit.model.leaves import (
    CLASS_OFFSET,
    DECISION_TAG_SLICE,
    FLAG_CITABLE,
    FLAGS_OFFSET,
    RUN_TAG_SLICE,
    TRACE_TAG_SLICE,
    EntryRow,
)
from spanledger_audit.tlog import TILE_WIDTH, Tile, TileReader

type ProgressCallback = Callable[[int, int], None]  # called with the processed and total entry counts
type IndexedLeaf = tuple[int, bytes]


def split_range(start: int, stop: int, width: int = TILE_WIDTH) -> Iterator[tuple[int, int]]:
    """Split a half-open range at the multiples of `width`."""
    while start < stop:
        end = min(stop, start - start % width + width)
        yield start, end
        start = end


def group_indexes_by_tile(indexes: Iterable[int]) -> Iterator[tuple[set[int], int, int]]:
    """Group ascending `indexes` by tile. Yield each group with the half-open range that spans it."""
    for _, group in groupby(indexes, lambda index: index // TILE_WIDTH):
        tile_indexes = set(group)
        yield tile_indexes, min(tile_indexes), max(tile_indexes) + 1


def to_ranges(indexes: Iterable[int]) -> list[tuple[int, int]]:
    """Merge ascending `indexes` into half-open ranges."""
    ranges: list[tuple[int, int]] = []
    for index in indexes:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == index else index
        ranges.append((start, index + 1))
    return ranges


def filter_by_tags(leaves: Iterable[IndexedLeaf], tags: Set[bytes]) -> Iterator[IndexedLeaf]:
    """Yield the `leaves` whose trace tag, run tag or citable decision tag is in `tags`."""
    return (
        (index, leaf)
        for index, leaf in leaves
        if leaf[TRACE_TAG_SLICE] in tags
        or leaf[RUN_TAG_SLICE] in tags
        or (leaf[DECISION_TAG_SLICE] in tags and leaf[FLAGS_OFFSET] & FLAG_CITABLE)
    )


class EntryStore(ABC):
    """A log's entries. Nothing read from it is authenticated until the verifier has accepted it."""

    checkpoint: bytes
    size: int

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> list[EntryRow]:
        """Return the entries of a range, which must be within one tile (export) or one segment (store)."""

    @abstractmethod
    def iter_leaves(self, start: int, stop: int) -> Iterator[IndexedLeaf]: ...

    def iter_rows_at(self, indexes: Iterable[int]) -> Iterator[EntryRow]:
        """Yield the rows at `indexes`, which must be ascending."""
        for tile_indexes, start, stop in group_indexes_by_tile(indexes):
            yield from (row for row in self.read_rows(start, stop) if row[0] in tile_indexes)

    def find_leaves_by_class(self, classes: Collection[int], start: int = 0) -> Iterator[IndexedLeaf]:
        """Yield the leaves of `classes` from index `start`. `classes` must not include EntryClass.EVENT."""
        leaves = self.iter_leaves(start, self.size)
        return (
            (index, leaf)
            for index, leaf in leaves
            if len(leaf) > CLASS_OFFSET and leaf[CLASS_OFFSET] in classes
        )

    def find_leaves_by_tag(self, tags: Set[bytes], start: int = 0) -> Iterator[IndexedLeaf]:
        return filter_by_tags(self.iter_leaves(start, self.size if tags else start), tags)


class VerifiableStore(EntryStore):
    """An EntryStore with the tiles, vault parts and cosignatures that the verifier needs."""

    @abstractmethod
    def read_tile(self, tile: Tile) -> bytes: ...

    @abstractmethod
    def read_vault_parts(self, start: int, stop: int) -> dict[int, bytes] | None:
        """Return the vault parts of a range within one tile, or None if this kind of store has no vault."""

    @abstractmethod
    def read_cosigned_checkpoints(self) -> list[bytes]:
        """Return the checkpoints that have witnesses' cosignatures."""

    def make_tile_reader(self) -> TileReader:
        return TileReader(self.size, self.read_tile)
