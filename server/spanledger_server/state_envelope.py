"""The format of the server's state files: `{"version": 1, "content": ...}`."""

from pathlib import Path

from msgspec import Struct

from spanledger_common.state_files import read_state_file, write_state_file

FORMAT_VERSION = 1


class _Envelope[T](Struct):
    version: int
    content: T


def save_state(path: Path, content: object) -> None:
    write_state_file(path, _Envelope(FORMAT_VERSION, content))


def load_state[T](path: Path, content_type: type[T]) -> T | None:
    """Return the content of `path` as `content_type`, or None if the file does not exist."""
    envelope = read_state_file(path, _Envelope[content_type], FORMAT_VERSION)  # type: ignore[valid-type]
    return envelope.content if envelope else None
