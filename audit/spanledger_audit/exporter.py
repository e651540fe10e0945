"""Creates or updates an export.

An export is evidence against its source, so a corrupt or malicious source must not be able to damage it.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

from msgspec import Struct

from spanledger_audit.export.directory import (
    ABSENT_PART_LINE,
    CHECKPOINT_FILE,
    COSIGNED_DIRECTORY,
    PART_DIRECTORIES,
    ExportStore,
    get_part_path,
    is_expected_file,
    is_export_file,
    iter_files,
)
from spanledger_audit.model.entries import ProgressCallback
from spanledger_audit.model.integrity import check_tile
from spanledger_audit.model.log_state import LogState, group_retirements_by_tile, strip_retired_parts
from spanledger_audit.store.database import open_store
from spanledger_audit.store.reader import LogReader
from spanledger_audit.tlog import (
    ENTRY_BUNDLE_LEVEL,
    TILE_WIDTH,
    Tile,
    compute_root_hash,
    encode_bundle,
    iter_tiles,
    peek_checkpoint,
)
from spanledger_audit.verify.log_verifier import LogVerifier
from spanledger_audit.verify.verdict import TrustAnchors, Verdict
from spanledger_common.errors import CorruptDataError, RefusedError, UnavailableError
from spanledger_common.files import (
    TEMPORARY_SUFFIX,
    fsync_path,
    lock_directory,
    translate_os_errors,
    write_temporary_file,
)

_FSYNC_THREADS = 16  # a file system commits concurrent fsyncs together
_FSYNC_BATCH_SIZE = 1024

type FetchFiles = Callable[[bytes | None], Iterable[tuple[str, bytes]]]


class ExportResult(Struct, frozen=True):
    size: int  # entry count
    written: int  # file count


class _StagedExport(ExportStore):
    """The export as it will be once its staged (temporary) files have been renamed."""

    def _resolve_path(self, path: str) -> Path:
        staged_path = super()._resolve_path(path + TEMPORARY_SUFFIX)
        return staged_path if staged_path.exists() else super()._resolve_path(path)


def write_export(
    reader: LogReader, directory: Path, progress: ProgressCallback | None = None
) -> ExportResult:
    """Export the log to `directory`, or update an earlier export there and apply new retirements."""
    return update_export(
        directory,
        lambda previous_checkpoint: iter_export_files(reader, previous_checkpoint, progress),
        progress,
    )


def iter_export_files(
    reader: LogReader, previous_checkpoint: bytes | None, progress: ProgressCallback | None = None
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each file that an export at `previous_checkpoint` must add or replace.

    The checkpoint file is last.
    """
    with open_store(reader.directory) as store:
        previous = peek_checkpoint(previous_checkpoint) if previous_checkpoint else None
        if previous and (
            previous.size > store.size
            or previous.root != compute_root_hash(previous.size, store.make_tile_reader())
        ):
            raise RefusedError("the export is of another log, or has more entries than this log has now")
        previous_size, log_state = previous.size if previous else 0, LogState.from_entries(store)
        retired_by_tile = group_retirements_by_tile(log_state.retirements)
        newly_retired_by_tile = group_retirements_by_tile(log_state.get_retirements_since(previous_size))
        rewritten_tiles = (
            Tile(ENTRY_BUNDLE_LEVEL, number)
            for number in sorted(newly_retired_by_tile)
            if number < previous_size // TILE_WIDTH
        )
        for tile in chain(rewritten_tiles, iter_tiles(store.size, previous_size)):
            if tile.level != ENTRY_BUNDLE_LEVEL:
                yield tile.path, store.read_tile(tile)
                continue
            # Check the tile, so that a corrupt store cannot damage a valid export.
            rows = check_tile(store, Tile(0, tile.index, tile.width))[0]
            _, leaves, *columns = zip(
                *strip_retired_parts(rows, retired_by_tile.get(tile.index, ())), strict=True
            )
            yield tile.path, encode_bundle(leaves)
            for part, column in zip(PART_DIRECTORIES, columns, strict=True):
                yield (
                    get_part_path(part, tile),
                    b"".join([(line or ABSENT_PART_LINE) + b"\n" for line in column]),
                )
            if progress:
                progress(tile.start + tile.width, store.size)
        yield from (
            (f"{COSIGNED_DIRECTORY}/{number}", note)
            for number, note in enumerate(store.read_cosigned_checkpoints())
        )
        yield CHECKPOINT_FILE, store.checkpoint


def update_export(
    directory: Path, fetch_files: FetchFiles, progress: ProgressCallback | None = None
) -> ExportResult:
    """Write to `directory` the files that `fetch_files` yields for the directory's current checkpoint.

    `fetch_files` behaves like `iter_export_files`. All files are staged first, and an existing export is
    changed only if the result verifies and extends it.
    """
    if directory.exists() and not directory.is_dir():
        raise RefusedError(f"{directory} is a file, but an export must be a directory")
    with translate_os_errors(directory), lock_directory(directory):
        for path in iter_files(directory):
            if not is_export_file(path.removesuffix(TEMPORARY_SUFFIX)):
                raise RefusedError(f"{directory} contains {path!r}, which is not part of an export")
        previous_checkpoint = (
            ExportStore(directory).checkpoint if (directory / CHECKPOINT_FILE).exists() else None
        )
        _remove_files(directory, _iter_staged_paths(directory))  # left by a crash
        try:
            file_count, cosigned_count = _stage_files(directory, fetch_files(previous_checkpoint))
            staged_export = _StagedExport(directory)
            if previous_checkpoint:
                _verify_update(staged_export, previous_checkpoint, progress)
            elif (
                compute_root_hash(staged_export.size, staged_export.make_tile_reader())
                != peek_checkpoint(staged_export.checkpoint).root
            ):
                raise CorruptDataError("the log's tree does not match its checkpoint; run `audit verify`")
            _publish_staged_files(directory)
        except BaseException:
            _remove_files(directory, _iter_staged_paths(directory))
            raise
        _remove_files(
            directory,
            (
                path
                for path in iter_files(directory)
                if not is_expected_file(path, staged_export.size, cosigned_count)
            ),
        )
        return ExportResult(staged_export.size, file_count)


def _stage_files(directory: Path, files: Iterable[tuple[str, bytes]]) -> tuple[int, int]:
    """Write `files` as temporary files. Return how many there are, and how many are cosigned checkpoints."""
    cosigned_count = 0
    for file_count, (path, content) in enumerate(files, 1):
        if not is_export_file(path):
            raise CorruptDataError(f"{path!r} is not part of an export")
        file = directory / path
        if path.startswith("tile/") and file.exists() and file.read_bytes() != content:
            raise CorruptDataError(
                f"{path} differs from the one in the export: keep the export, and verify both"
            )
        write_temporary_file(file, content)
        cosigned_count += path.startswith(COSIGNED_DIRECTORY)
        if path == CHECKPOINT_FILE:
            return file_count, cosigned_count
    raise UnavailableError("the export was interrupted before its checkpoint; run it again")


def _verify_update(
    staged_export: ExportStore, previous_checkpoint: bytes, progress: ProgressCallback | None
) -> None:
    """Verify `staged_export`.

    No key needs pinning: the keys follow from entry 0, which `previous_checkpoint` commits to.
    """
    try:
        LogVerifier(
            staged_export, TrustAnchors(saved_checkpoint=previous_checkpoint), Verdict(), progress
        ).verify_log()
    except CorruptDataError as error:
        raise CorruptDataError(
            f"the updated export would not verify ({error}): keep the export, and verify both"
        ) from error


def _publish_staged_files(directory: Path) -> None:
    """Fsync and rename the staged files.

    The checkpoint is renamed last, so that after a crash the next update starts from the same checkpoint.
    """
    staged_paths = (directory / path for path in _iter_staged_paths(directory))
    with ThreadPoolExecutor(_FSYNC_THREADS) as pool:
        while batch := list(islice(staged_paths, _FSYNC_BATCH_SIZE)):
            list(pool.map(fsync_path, batch))
    changed_directories = set()
    for path in _iter_staged_paths(directory):
        if (name := path.removesuffix(TEMPORARY_SUFFIX)) != CHECKPOINT_FILE:
            changed_directories.add((directory / path).replace(directory / name).parent)
    for changed_directory in changed_directories:
        fsync_path(changed_directory)
    (directory / (CHECKPOINT_FILE + TEMPORARY_SUFFIX)).replace(directory / CHECKPOINT_FILE)
    fsync_path(directory)


def _iter_staged_paths(directory: Path) -> Iterator[str]:
    return (path for path in iter_files(directory) if path.endswith(TEMPORARY_SUFFIX))


def _remove_files(directory: Path, paths: Iterable[str]) -> None:
    for file in (directory / path for path in paths):
        file.unlink()
        if file.parent != directory and not any(file.parent.iterdir()):
            file.parent.rmdir()
