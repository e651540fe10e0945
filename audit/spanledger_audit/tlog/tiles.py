"""C2SP tlog-tiles: the paths and contents of hash tiles and entry bundles."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Self

from msgspec import Struct

from spanledger_audit.tlog.errors import MalformedDataError
from spanledger_audit.tlog.merkle import HASH_BYTES, hash_pairs
from spanledger_common.errors import InvalidInputError, TooLargeError

TILE_HEIGHT = 8
TILE_WIDTH = 1 << TILE_HEIGHT
ENTRY_BUNDLE_LEVEL = -1  # the level of an entry bundle, which lies below the leaf hashes
MAX_LEVEL = 63
MAX_ENTRY_BYTES = 0xFFFF
TILE_CACHE_SIZE = 64

_PATH_PATTERN = re.compile(r"tile/(entries|[0-9]{1,2})/((?:x[0-9]{3}/){0,6}[0-9]{3})(?:\.p/([0-9]{1,3}))?")


class Tile(Struct, frozen=True, order=True):
    level: int
    index: int
    width: int = TILE_WIDTH

    @property
    def start(self) -> int:
        """The position, within its level, of the tile's first hash or entry."""
        return self.index * TILE_WIDTH

    @property
    def path(self) -> str:
        level = "entries" if self.level == ENTRY_BUNDLE_LEVEL else self.level
        *leading, last = (group.zfill(3) for group in f"{self.index:,}".split(","))
        partial = f".p/{self.width}" if self.width < TILE_WIDTH else ""
        return f"tile/{level}/{''.join(f'x{group}/' for group in leading)}{last}{partial}"

    @classmethod
    def from_path(cls, path: str) -> Self:
        if match := _PATH_PATTERN.fullmatch(path):
            level = ENTRY_BUNDLE_LEVEL if match[1] == "entries" else int(match[1])
            tile = cls(level, int(re.sub("[x/]", "", match[2])), int(match[3] or TILE_WIDTH))
            if tile.path == path and tile.width and level <= MAX_LEVEL:
                return tile
        raise MalformedDataError(f"{path!r} is not the path of a tile")


def iter_tiles(size: int, old_size: int = 0) -> Iterator[Tile]:
    """Yield the entry bundles, then the hash tiles, that a tree of `size` has and one of `old_size` lacks."""
    for level in range(ENTRY_BUNDLE_LEVEL, MAX_LEVEL + 1):
        shift = TILE_HEIGHT * max(level, 0)
        old_count, count = old_size >> shift, size >> shift
        if count <= old_count:
            return
        for index in range(old_count // TILE_WIDTH, (count - 1) // TILE_WIDTH + 1):
            yield _make_tile(count, level, index)


class TileReader:
    """A HashReader over the tiles of a tree of `size` entries.

    It does not authenticate the tiles: check its hashes against a checkpoint's root.
    """

    def __init__(self, size: int, read_tile: Callable[[Tile], bytes]) -> None:
        self._size = size

        @lru_cache(TILE_CACHE_SIZE)
        def load_hash_rows(tile: Tile) -> list[list[bytes]]:
            return _compute_hash_rows(tile, read_tile(tile))

        self._load_hash_rows = load_hash_rows

    def read_hash(self, level: int, index: int, /) -> bytes:
        if not 0 <= index < self._size >> level:
            raise InvalidInputError(f"a tree of {self._size} entries has no hash {index} at level {level}")
        tile_level, height = divmod(level, TILE_HEIGHT)
        tile_index, offset = divmod(index, TILE_WIDTH >> height)
        tile = _make_tile(self._size >> (TILE_HEIGHT * tile_level), tile_level, tile_index)
        return self._load_hash_rows(tile)[height][offset]


def encode_bundle(entries: Iterable[bytes]) -> bytes:
    try:
        return b"".join([len(entry).to_bytes(2) + entry for entry in entries])
    except OverflowError:
        raise TooLargeError(f"a log entry is longer than {MAX_ENTRY_BYTES} bytes") from None


def decode_bundle(data: bytes) -> list[bytes]:
    entries: list[bytes] = []
    end = 0
    while end < len(data):
        if len(entries) == TILE_WIDTH:
            raise MalformedDataError(f"the bundle has more than {TILE_WIDTH} entries")
        start = end + 2
        end = start + int.from_bytes(data[end:start])
        if end > len(data):
            raise MalformedDataError(f"the bundle is truncated in its entry {len(entries)}")
        entries.append(data[start:end])
    return entries


def _make_tile(level_size: int, level: int, index: int) -> Tile:
    return Tile(level, index, min(TILE_WIDTH, level_size - index * TILE_WIDTH))


def _compute_hash_rows(tile: Tile, data: bytes) -> list[list[bytes]]:
    """Return the tile's hashes, followed by each level of complete subtrees above them."""
    if len(data) != tile.width * HASH_BYTES:
        raise MalformedDataError(f"{tile.path} has {len(data)} bytes, expected {tile.width * HASH_BYTES}")
    rows = [[data[offset : offset + HASH_BYTES] for offset in range(0, len(data), HASH_BYTES)]]
    while len(rows) < TILE_HEIGHT:
        lower_row = rows[-1]
        rows.append(hash_pairs(lower_row[: len(lower_row) // 2 * 2]))
    return rows
