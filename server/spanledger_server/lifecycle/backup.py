"""Backs up and restores a data directory's logs, secrets, tokens and settings."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from spanledger_audit import backup as log_backup
from spanledger_audit.crypto.secrets import SECRETS_FILE, load_secrets
from spanledger_audit.model.entries import ProgressCallback
from spanledger_audit.store.schema import LOG_FILE
from spanledger_common.errors import InvalidInputError, NotFoundError, RefusedError
from spanledger_common.files import fsync_path, make_directory, write_durably
from spanledger_common.sqlite import connect_database, translate_sqlite_errors
from spanledger_server.auth.registry import (
    REGISTRY_DESCRIPTION,
    REGISTRY_FILE,
    AccessRegistry,
    get_current_time,
)
from spanledger_server.auth.roles import check_tenant_name
from spanledger_server.data_directory import SETTINGS_FILE, DataDir
from spanledger_server.erasure_journal import ErasureJournal
from spanledger_server.log_readers import LogReaders
from spanledger_server.results.lifecycle import BackupManifest
from spanledger_server.state_envelope import load_state, save_state

MANIFEST_FILE = "backup.json"


class RestoredTenant(Struct):
    """The result of restoring one tenant: its new verifier key, and entry counts by origin."""

    tenant: str
    key: str
    from_backup: int
    from_export: int
    waived: bool


def write_backup(
    data_dir: DataDir,
    settings_file: Path | None,
    logs: LogReaders,
    tenants: list[str],
    directory: Path,
    progress: ProgressCallback,
) -> BackupManifest:
    """Write a backup of `tenants` to `directory`, atomically. It takes no lock, so a server can run."""
    if directory.exists() and any(directory.iterdir()):
        raise RefusedError(f"{directory} is not empty: each backup requires a new or empty directory")
    if data_dir.path.resolve() in directory.resolve().parents:
        raise RefusedError(
            f"{directory} is inside the data directory: the backup would be lost with it, "
            "and erasures would not apply to it"
        )
    make_directory(directory.parent)
    manifest = BackupManifest(get_current_time(), {})
    with tempfile.TemporaryDirectory(
        prefix=f".{directory.name}.", dir=directory.parent
    ) as temporary_directory:
        temporary_path = Path(temporary_directory, "backup")
        make_directory(temporary_path)
        for completed_count, tenant in enumerate(tenants):
            progress(completed_count, len(tenants))
            manifest.entries[tenant] = log_backup.write_backup(
                logs.create_reader(tenant), temporary_path / "logs" / tenant
            )
            _copy_secrets(data_dir.keys_directory / tenant, temporary_path / "keys" / tenant)
        _copy_registry(data_dir.state_directory / REGISTRY_FILE, temporary_path / REGISTRY_FILE)
        if settings_file:
            write_durably(temporary_path / SETTINGS_FILE, settings_file.read_bytes())
        save_state(temporary_path / MANIFEST_FILE, manifest)
        temporary_path.replace(directory)
    fsync_path(directory.parent)
    return manifest


def read_manifest(directory: Path) -> BackupManifest:
    manifest = load_state(directory / MANIFEST_FILE, BackupManifest)
    if manifest is None:
        raise NotFoundError(f"{directory} is not a backup: it has no {MANIFEST_FILE}")
    for tenant in manifest.entries:
        check_tenant_name(tenant)
    return manifest


def restore_backup(
    data_dir: DataDir,
    backup: Path,
    exports: Mapping[str, Path | None],
    *,
    by: str,
    waiver: str,
    keep_tokens: bool,
    progress: ProgressCallback,
) -> list[RestoredTenant]:
    """Restore each tenant in `exports` from `backup` and its export. The caller must hold the write lock.

    A tenant without an export requires a `waiver`. All logs are first rebuilt in a temporary directory, so an
    invalid backup or export changes nothing.
    """
    _check_restorable(data_dir, read_manifest(backup), exports, waiver)
    make_directory(data_dir.temporary_directory)
    with tempfile.TemporaryDirectory(dir=data_dir.temporary_directory) as temporary_directory:
        staged_logs, staged_keys, restored_tenants = (
            Path(temporary_directory, "logs"),
            Path(temporary_directory, "keys"),
            [],
        )
        for tenant, export in exports.items():
            _copy_secrets(backup / "keys" / tenant, staged_keys / tenant)
            result = log_backup.restore_log(
                backup / "logs" / tenant,
                staged_logs / tenant,
                staged_keys / tenant,
                by=by,
                export=export,
                waiver="" if export else waiver,
                progress=progress,
            )
            restored_tenants.append(
                RestoredTenant(tenant, result.key, result.from_backup, result.from_export, export is None)
            )
        _restore_registry_and_settings(data_dir, backup, Path(temporary_directory), keep_tokens)
        for tenant in exports:
            ErasureJournal(data_dir).add_sweep(tenant)
            for key_file in (staged_keys / tenant).iterdir():
                write_durably(data_dir.keys_directory / tenant / key_file.name, key_file.read_bytes())
            # Checked above: it has no log.
            shutil.rmtree(data_dir.logs_directory / tenant, ignore_errors=True)
            (staged_logs / tenant).replace(data_dir.logs_directory / tenant)
            fsync_path(data_dir.logs_directory)
            with closing(AccessRegistry(data_dir.state_directory / REGISTRY_FILE)) as registry:
                if not registry.has_tenant(tenant):
                    registry.add_tenant(tenant)
    return restored_tenants


def _check_restorable(
    data_dir: DataDir, manifest: BackupManifest, exports: Mapping[str, Path | None], waiver: str
) -> None:
    for tenant, export in exports.items():
        if tenant not in manifest.entries:
            raise NotFoundError(f"the backup has no tenant {tenant!r}, only {', '.join(manifest.entries)}")
        if (data_dir.logs_directory / tenant / LOG_FILE).exists():
            raise RefusedError(
                f"{data_dir.logs_directory / tenant} already contains a log: "
                "restore into a new data directory, or move that directory elsewhere"
            )
        if export is None and not waiver.strip():
            raise InvalidInputError(
                f"the backup of {tenant} lacks later erasures and holds: pass the latest export "
                f"with --export {tenant}=DIR, or continue without them with --waive REASON"
            )


def _restore_registry_and_settings(
    data_dir: DataDir, backup: Path, temporary_directory: Path, keep_tokens: bool
) -> None:
    """Copy the settings file and the registry from `backup`, each only if `data_dir` has none."""
    if (backup / SETTINGS_FILE).exists() and not data_dir.settings_file.exists():
        write_durably(data_dir.settings_file, (backup / SETTINGS_FILE).read_bytes())
    if (data_dir.state_directory / REGISTRY_FILE).exists():
        return
    temporary_path = temporary_directory / REGISTRY_FILE
    _copy_registry(backup / REGISTRY_FILE, temporary_path)
    with (
        translate_sqlite_errors(temporary_path, REGISTRY_DESCRIPTION),
        closing(connect_database(temporary_path, "rw")) as db,
    ):
        if not keep_tokens:  # any token may have been revoked after the backup
            db.execute("UPDATE tokens SET revoked = coalesce(revoked, ?)", (get_current_time().isoformat(),))
        db.execute("PRAGMA journal_mode = WAL")
    temporary_path.replace(data_dir.state_directory / REGISTRY_FILE)
    fsync_path(data_dir.state_directory)


def _copy_secrets(source: Path, target: Path) -> None:
    load_secrets(source)  # validates the file
    write_durably(target / SECRETS_FILE, (source / SECRETS_FILE).read_bytes())


def _copy_registry(source: Path, target: Path) -> None:
    write_durably(target, b"")
    with translate_sqlite_errors(source, REGISTRY_DESCRIPTION), closing(connect_database(source, "ro")) as db:
        db.execute("VACUUM INTO ?", (str(target),))
    fsync_path(target)
