"""The layout of an export: a C2SP tile directory, plus the entries' parts as JSON Lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from spanledger_audit.model.entries import IndexedLeaf, VerifiableStore, split_range
from spanledger_audit.model.leaves import CorruptEntryError, EntryRow
from spanledger_audit.tlog import (
    ENTRY_BUNDLE_LEVEL,
    TILE_WIDTH,
    MalformedDataError,
    Tile,
    decode_bundle,
    peek_checkpoint,
)
from spanledger_common.errors import CorruptDataError

CHECKPOINT_FILE = "checkpoint"
COSIGNED_DIRECTORY = "cosigned"
MAX_FILE_BYTES = 1 << 30
PART_DIRECTORIES = ("facts", "identities")
ABSENT_PART_LINE = b"null"
_PART_PATH = re.compile(rf"(?:{'|'.join(PART_DIRECTORIES)})/(.+)\.jsonl")
_COSIGNED_PATH = re.compile(rf"{COSIGNED_DIRECTORY}/(0|[1-9][0-9]{{0,3}})")


def get_part_path(part: str, tile: Tile) -> str:
    return f"{part}/{tile.path.split('/', 2)[2]}.jsonl"


def iter_files(directory: Path) -> Iterator[str]:
    """Yield the path, relative to `directory`, of every file and symbolic link below it."""
    for parent, subdirectories, files in os.walk(directory):
        links = [name for name in subdirectories if Path(parent, name).is_symlink()]
        prefix = "".join(f"{name}/" for name in Path(parent).relative_to(directory).parts)
        yield from (prefix + name for name in files + links)


def _parse_tile_path(path: str) -> Tile | None:
    try:
        return Tile.from_path(
            f"tile/entries/{part_match[1]}" if (part_match := _PART_PATH.fullmatch(path)) else path
        )
    except MalformedDataError:
        return None


def is_export_file(path: str) -> bool:
    """Return whether an export of any size could contain `path`."""
    return path == CHECKPOINT_FILE or bool(_COSIGNED_PATH.fullmatch(path) or _parse_tile_path(path))


def is_expected_file(path: str, size: int, cosigned_count: int) -> bool:
    """Return whether `path` belongs in an export with `size` entries and `cosigned_count` cosigned notes."""
    if tile := _parse_tile_path(path):
        return tile.width == min(TILE_WIDTH, size // TILE_WIDTH ** max(tile.level, 0) - tile.start)
    cosigned_match = _COSIGNED_PATH.fullmatch(path)
    return int(cosigned_match[1]) < cosigned_count if cosigned_match else path == CHECKPOINT_FILE


class ExportStore(VerifiableStore):
    """Reads the export in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.checkpoint = self._read_file(CHECKPOINT_FILE)
        self.size = peek_checkpoint(self.checkpoint).size

    def read_rows(self, start: int, stop: int) -> list[EntryRow]:
        tile = self._get_bundle_tile(start)
        leaves, facts, identities = (
            self._read_leaves(tile),
            *(self._read_parts(part, tile) for part in PART_DIRECTORIES),
        )
        rows = list(zip(range(tile.start, self.size), leaves, facts, identities, strict=False))
        if max(len(leaves), len(facts), len(identities)) > tile.width:
            # A placeholder for the surplus entries, which `check_tile` then rejects.
            return [*rows, (tile.start + tile.width, b"", None, None)]
        return rows[start - tile.start : stop - tile.start]

    def iter_leaves(self, start: int, stop: int) -> Iterator[IndexedLeaf]:
        for first, end in split_range(start, stop):
            tile = self._get_bundle_tile(first)
            yield from enumerate(self._read_leaves(tile)[first - tile.start : end - tile.start], first)

    def read_tile(self, tile: Tile) -> bytes:
        return self._read_file(tile.path)

    def read_vault_parts(self, start: int, stop: int) -> None:
        return None

    def read_cosigned_checkpoints(self) -> list[bytes]:
        notes: list[bytes] = []
        while self._resolve_path(path := f"{COSIGNED_DIRECTORY}/{len(notes)}").exists():
            notes.append(self._read_file(path))
        return notes

    def reject_unexpected_files(self) -> None:
        cosigned_count = len(self.read_cosigned_checkpoints())
        for path in iter_files(self._directory):
            if not is_expected_file(path, self.size, cosigned_count):
                raise CorruptDataError(
                    f"{path!r} is not part of this export; if exporting was interrupted, run it again"
                )

    def _resolve_path(self, path: str) -> Path:
        return self._directory / path

    def _read_file(self, path: str) -> bytes:
        file = self._resolve_path(path)
        if not file.is_file():
            raise CorruptDataError(f"the export has no file {path}")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise CorruptDataError(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        return file.read_bytes()

    def _get_bundle_tile(self, index: int) -> Tile:
        start = index - index % TILE_WIDTH
        return Tile(ENTRY_BUNDLE_LEVEL, start // TILE_WIDTH, min(TILE_WIDTH, self.size - start))

    def _read_leaves(self, tile: Tile) -> list[bytes]:
        try:
            return decode_bundle(self._read_file(tile.path))
        except CorruptDataError as error:
            raise CorruptEntryError(tile.start, f"and those in its bundle cannot be read: {error}") from None

    def _read_parts(self, part: str, tile: Tile) -> list[bytes | None]:
        try:
            *lines, unterminated_line = self._read_file(get_part_path(part, tile)).split(b"\n")
        except CorruptDataError as error:
            raise CorruptEntryError(
                tile.start, f"and those in its bundle lack their {part}: {error}"
            ) from None
        if unterminated_line:
            raise CorruptEntryError(
                tile.start + len(lines), f"is on an unterminated line of {get_part_path(part, tile)}"
            )
        return [None if line == ABSENT_PART_LINE else line for line in lines]
