"""Backs up a log, and restores one without signing a fork or bringing back erased data."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import Struct

from spanledger_audit.export.directory import ExportStore
from spanledger_audit.model.controls import Restoration, encode_control
from spanledger_audit.model.entries import ProgressCallback, split_range
from spanledger_audit.model.key_chain import generate_signer
from spanledger_audit.retention.purge import purge_retired_parts
from spanledger_audit.store.appender import LogAppender
from spanledger_audit.store.database import SqliteStore, open_store
from spanledger_audit.store.reader import LogReader
from spanledger_audit.store.schema import LOG_DESCRIPTION, LOG_FILE, connect_log_database
from spanledger_audit.store.writer import (
    Clock,
    LogWriter,
    check_secrets,
    create_temporary_log,
    get_temporary_log_path,
    publish_temporary_log,
)
from spanledger_audit.tlog import peek_checkpoint
from spanledger_audit.verify import Verdict, verify_path, verify_store
from spanledger_common.errors import CorruptDataError, InconclusiveError, InvalidInputError, RefusedError
from spanledger_common.files import fsync_path, lock_directory
from spanledger_common.sqlite import translate_sqlite_errors


class RestoreResult(Struct, frozen=True):
    key: str  # the new verifier key, whose name is the new origin
    from_backup: int  # entry count
    from_export: int


def write_backup(reader: LogReader, directory: Path) -> int:
    """Copy a live log and its vault into `directory`, and return the number of entries.

    The backup contains no key or secret.
    """
    with _lock_target_directory(directory), open_store(reader.directory) as store:
        with closing(_copy_database(store, create_temporary_log(directory))) as copy:
            copy.execute("PRAGMA journal_mode = DELETE")  # one file, readable on read-only media
        get_temporary_log_path(directory).replace(directory / LOG_FILE)
        fsync_path(directory)
        return store.size


def restore_log(
    backup: Path,
    directory: Path,
    keys_directory: Path,
    *,
    by: str,
    clock: Clock = time.time_ns,
    export: Path | None = None,
    waiver: str = "",
    key: str | None = None,
    progress: ProgressCallback | None = None,
) -> RestoreResult:
    """Rebuild a lost log in `directory` from `backup`, under a new key and origin.

    `keys_directory` must contain the tenant's secrets. Entries logged after the backup, including erasures
    and holds, are taken from `export`. Without an export, `waiver` is logged as the reason for continuing
    without them. `key` is the verifier key that the backup must verify under.
    """
    if (export is None) == (not waiver.strip()):
        raise InvalidInputError("restoring needs either an export at least as new as the backup, or a waiver")
    verdict = _require_verified(verify_store(backup, key, progress=progress), "backup")
    with _lock_target_directory(directory), open_store(backup) as backup_store:
        if export:
            _require_verified(
                verify_path(export, verdict.key, backup_store.checkpoint, progress=progress), "export"
            )
        signer = generate_signer()
        with closing(_copy_database(backup_store, create_temporary_log(directory))) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("BEGIN")
            store = LogAppender(connection)
            check_secrets(store, keys_directory)
            predecessor = (
                _append_from_export(store, ExportStore(export)) if export else backup_store.checkpoint
            )
            restoration = Restoration(
                str(signer.verifier), predecessor.decode(), backup_store.size, export is None
            )
            store.add_entry(encode_control(restoration, by, waiver), clock())
            store.sign_checkpoint(signer)
            connection.execute("COMMIT")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        publish_temporary_log(directory, keys_directory, signer)
    with closing(LogWriter(directory, keys_directory, clock)) as writer:
        purge_retired_parts(writer)
    return RestoreResult(
        str(signer.verifier), backup_store.size, peek_checkpoint(predecessor).size - backup_store.size
    )


@contextmanager
def _lock_target_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and raise RefusedError if it contains a log."""
    with translate_sqlite_errors(directory, LOG_DESCRIPTION), lock_directory(directory):
        if (directory / LOG_FILE).exists():
            raise RefusedError(f"{directory} already contains an audit log")
        yield


def _require_verified(verdict: Verdict, description: str) -> Verdict:
    if verdict.status != "ok":
        error = CorruptDataError if verdict.status == "failed" else InconclusiveError
        raise error(f"the {description} cannot be used: {verdict.problem}")
    return verdict


def _copy_database(store: SqliteStore, path: Path) -> sqlite3.Connection:
    connection = connect_log_database(path, write=True)
    store.connection.backup(connection)
    return connection


def _append_from_export(store: LogAppender, export: ExportStore) -> bytes:
    """Append the entries of `export` that `store` lacks, and return the export's checkpoint."""
    for index_range in split_range(store.size, export.size):
        rows = export.read_rows(*index_range)
        store.add_entries(
            [row[1] for row in rows], [(facts, identities, None) for _, _, facts, identities in rows]
        )
    return export.checkpoint
