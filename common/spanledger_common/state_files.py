"""Small JSON state files whose top-level object has a format version."""

from pathlib import Path

import msgspec

from spanledger_common.errors import CorruptDataError
from spanledger_common.files import translate_os_errors, write_durably, write_temporary_file
from spanledger_common.versions import check_format_version


def read_state_file[T](
    path: Path, state_type: type[T], supported_version: int, *, version_key: str = "version"
) -> T | None:
    """Decode `path` as `state_type`, or return None if the file does not exist.

    The version under `version_key` is checked first, so a newer format raises InconclusiveError and not
    CorruptDataError.
    """
    with translate_os_errors(path):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
    header_type = msgspec.defstruct("Header", [("version", int)], rename={"version": version_key})
    try:
        (version,) = msgspec.structs.astuple(msgspec.json.decode(content, type=header_type))
        check_format_version(path, version, supported_version)
        return msgspec.json.decode(content, type=state_type)
    except msgspec.DecodeError as error:
        raise CorruptDataError(f"cannot decode {path}: {error}") from None


def write_state_file(path: Path, state: object, *, fsync: bool = True) -> None:
    """Atomically replace `path` with `state` as JSON. Without `fsync`, a power loss can leave it empty."""
    content = msgspec.json.encode(state) + b"\n"
    with translate_os_errors(path):
        if fsync:
            write_durably(path, content)
        else:
            write_temporary_file(path, content).replace(path)
