"""Reading and writing the files that the harness produces: reports and recordings."""

from pathlib import Path

import msgspec
from msgspec import Struct

from spanledger_common.errors import InvalidInputError
from spanledger_common.versions import check_format_version

FORMAT_PREFIX = "spanledger.eval"  # of the `format` key in each JSON file


class _Header(Struct):
    format: str = ""
    version: int = 0


def read_versioned_file[T](path: Path, format_name: str, supported_version: int, file_type: type[T]) -> T:
    """Decode the JSON file `path` as `file_type`, after checking its `format` and `version` keys.

    The user names the file, so a missing or malformed one raises InvalidInputError.
    """
    try:
        text = path.read_text("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != format_name:
            raise InvalidInputError(f"{path} is not a {format_name} file")
        check_format_version(path, header.version, supported_version)
        return msgspec.json.decode(text, type=file_type)
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InvalidInputError(f"{path} is not a {format_name} file: {error}") from None


def write_file(path: Path, data: bytes) -> None:
    """Write `data` to `path`, creating its parent directories.

    Unlike `write_durably`, this writes in place and follows the umask: `path` may be a symlink or
    /dev/stdout, and a later CI step may read it as another user.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
