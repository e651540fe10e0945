"""The right edge of a Merkle tree, which is enough to append to it and to compute its root."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from spanledger_audit.tlog.errors import MalformedDataError
from spanledger_audit.tlog.merkle import (
    HASH_BYTES,
    HashReader,
    hash_pairs,
    hash_subtrees,
    iter_complete_subtrees,
)
from spanledger_audit.tlog.tiles import TILE_HEIGHT


class TileHash(NamedTuple):
    """A hash in a tile above level 0: the root of 256**level leaves."""

    level: int
    position: int
    hash: bytes


class Frontier:
    """Keeps one hash for each set bit of the size, the largest subtree first."""

    def __init__(self, size: int = 0, hashes: Sequence[bytes] = ()) -> None:
        if size < 0 or len(hashes) != size.bit_count() or any(len(digest) != HASH_BYTES for digest in hashes):
            raise MalformedDataError(
                f"these are not the {size.bit_count()} edge hashes of a tree of {size} entries"
            )
        self.size = size
        self.hashes = list(hashes)

    @classmethod
    def from_reader(cls, size: int, reader: HashReader) -> Self:
        return cls(size, [reader.read_hash(level, index) for level, index in iter_complete_subtrees(0, size)])

    def compute_root(self) -> bytes:
        return hash_subtrees(self.hashes)

    def append_hashes(self, hashes: Iterable[bytes], level: int = 0) -> list[TileHash]:
        """Append the roots of subtrees of 2**`level` leaves. The size must be a multiple of that.

        Returns the new upper-level hashes that a store must keep, with the leaf hashes, to serve tiles.
        """
        row = list(hashes)
        start = self.size >> level
        self.size += len(row) << level
        completed: list[TileHash] = []
        unpaired = []
        # A whole level at a time, so that the hashing runs in one comprehension.
        while row:
            if level and level % TILE_HEIGHT == 0:
                completed += (
                    TileHash(level // TILE_HEIGHT, position, digest)
                    for position, digest in enumerate(row, start)
                )
            if start % 2:
                row.insert(0, self.hashes.pop())
            if len(row) % 2:
                unpaired.append(row.pop())
            row = hash_pairs(row)
            start, level = start // 2, level + 1
        self.hashes += reversed(unpaired)
        return completed
