"""Opening SQLite databases, and mapping their errors to ours."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

from spanledger_common.errors import CorruptDataError, UnavailableError
from spanledger_common.files import translate_os_errors
from spanledger_common.versions import check_format_version

BUSY_TIMEOUT_SECONDS = 10

# All that SQLite needs escaped. Path.as_uri imports urllib.request, which slows the start of every command.
_URI_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})

_TRANSIENT_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}


def connect_database(
    path: Path, mode: Literal["ro", "rw", "rwc"], *, implicit_transactions: bool = False
) -> sqlite3.Connection:
    """Connect to `path` in the SQLite URI `mode`. Commits are fsynced, and any thread may use the connection.

    With `implicit_transactions` a write begins a transaction, which `with connection:` commits. Without it
    the caller issues BEGIN and COMMIT.
    """
    connection = sqlite3.connect(
        f"file://{str(path.absolute()).translate(_URI_ESCAPES)}?mode={mode}",
        uri=True,
        timeout=BUSY_TIMEOUT_SECONDS,
        isolation_level="DEFERRED" if implicit_transactions else None,
        check_same_thread=False,
    )
    with ExitStack() as on_error:
        on_error.enter_context(closing(connection))
        if mode != "ro":
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")
        on_error.pop_all()
    return connection


def open_database(path: Path, description: str, schema: str, version: int) -> sqlite3.Connection:
    """Open the WAL database at `path` with implicit transactions. A new one gets `schema` and `version`.

    `description` names the database in errors. Raises InconclusiveError if its version is above `version`.
    """
    with translate_sqlite_errors(path, description), ExitStack() as on_error:
        connection = connect_database(path, "rwc", implicit_transactions=True)
        on_error.enter_context(closing(connection))
        (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
        check_format_version(f"{description} at {path}", stored_version, version)
        if stored_version == 0:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT;")
        on_error.pop_all()
    return connection


@contextmanager
def translate_sqlite_errors(path: Path, description: str) -> Iterator[None]:
    """Map OS errors and transient SQLite errors to UnavailableError, and others to CorruptDataError."""
    try:
        with translate_os_errors(path):
            yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF in _TRANSIENT_CODES:
            hint = " (the disk may be full)" if code == sqlite3.SQLITE_IOERR_SHMSIZE else ""
            raise UnavailableError(f"cannot use {description} at {path}: {error}{hint}") from error
        raise CorruptDataError(f"{description} at {path} is corrupt: {error}") from error
