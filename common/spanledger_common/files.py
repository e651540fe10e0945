"""Atomic, durable file writes. Files and directories are readable by their owner only."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spanledger_common.errors import UnavailableError

TEMPORARY_SUFFIX = ".new"
PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700


def make_directory(path: Path) -> None:
    """Create `path` and its missing parents, and fsync each new directory entry."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode=PRIVATE_DIRECTORY_MODE, exist_ok=True)
        fsync_path(path.parent)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if needed and lock it exclusively. Raises UnavailableError if it is locked."""
    make_directory(directory)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(f"{directory} is already open for writing") from None
        yield
    finally:
        os.close(descriptor)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_private(path: str, flags: int) -> int:
    """An opener for `open` that creates the file with PRIVATE_FILE_MODE."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def write_temporary_file(path: Path, content: bytes) -> Path:
    """Write `content` to a temporary file beside `path`, without fsync, and return its path."""
    make_directory(path.parent)
    temporary_path = path.with_name(path.name + TEMPORARY_SUFFIX)
    with open(temporary_path, "wb", opener=open_private) as file:
        file.write(content)
    return temporary_path


def write_durably(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, so that after a crash it has either the old or the new content."""
    temporary_path = write_temporary_file(path, content)
    fsync_path(temporary_path)
    temporary_path.replace(path)
    fsync_path(path.parent)


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Map an OSError to UnavailableError. The message names `path` if the error names no file."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot use {error.filename or path}: {error.strerror}") from error
