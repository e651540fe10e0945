"""The `backup` and `restore` commands."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import ProgressReporter, format_count, print_line, print_notice
from spanledger_cli.session import Session
from spanledger_common.errors import InvalidInputError, RefusedError
from spanledger_server.app.root import open_reader
from spanledger_server.auth.roles import get_os_user
from spanledger_server.operations import signing_keys
lazy from spanledger_server.lifecycle import backup as backups


@define_command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def create_backup(session: Session, directory: Path) -> None:
    """DIR must be new or empty. Copies every tenant unless you pass --tenant. The server can keep running."""
    _require_local(session)
    directory = directory.resolve()
    with ProgressReporter("Backing up tenants") as progress:
        manifest = session.call_one(signing_keys.create_backup, progress, directory=str(directory))
    for tenant, size in manifest.entries.items():
        session.call_one(
            signing_keys.record_copy, tenant=tenant, kind="backup", destination=str(directory), size=size
        )
    if session.as_json:
        print_json(manifest)
        return
    entries = format_count(sum(manifest.entries.values()), "entry", "entries")
    print_line(f"Backed up {entries} of {format_count(len(manifest.entries), 'tenant')} to {directory}.")
    print_line(
        "It contains the audit logs, the vault and its decryption keys, token hashes and the settings."
    )
    print_line("Protect it like the data directory. It excludes the signing keys, the spool and ClickHouse.")


@define_command()
@click.argument("directory", metavar="BACKUP", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--export", "exports", multiple=True, metavar="[TENANT=]DIR", help="A tenant's latest export. Repeatable."
)
@click.option(
    "--waive",
    default="",
    metavar="REASON",
    help="Restore tenants that have no export. REASON is recorded in the audit log.",
)
@click.option(
    "--keep-tokens", is_flag=True, help="Keep the tokens valid, including any revoked after the backup."
)
def restore_backup(
    session: Session, directory: Path, exports: tuple[str, ...], waive: str, keep_tokens: bool
) -> None:
    """Each log continues under a new origin and key. Its export supplies later events, erasures and holds."""
    _require_local(session)
    os.umask(0o077)
    tenants = [session.tenant] if session.tenant else list(backups.read_manifest(directory).entries)
    export_paths = _parse_export_options(exports, tenants)
    data_dir = session.data_dir
    data_dir.ensure_layout()
    if data_dir.is_server_running():
        raise RefusedError(f"a server is using {data_dir.path}: stop it first")
    with (
        data_dir.acquire_server_lock(
            lambda: print_notice(f"waiting for a command to finish with {data_dir.path}")
        ),
        ProgressReporter("Verifying") as progress,
    ):
        restored = backups.restore_backup(
            data_dir,
            directory,
            export_paths,
            by=get_os_user(),
            waiver=waive,
            keep_tokens=keep_tokens,
            progress=progress,
        )
        with open_reader(data_dir) as reader:
            active_token_count = sum(token.state == "active" for token in reader.registry.list_tokens())
    session.print_rows(restored, ("tenant", "from_backup", "from_export", "waived", "key"))
    print_notice(f"Give verifiers and witnesses the new keys. Active tokens: {active_token_count}.")


def _parse_export_options(exports: Iterable[str], tenants: list[str]) -> dict[str, Path | None]:
    """Map each of `tenants` to its directory in `exports`, or to None. TENANT= is optional for one tenant."""
    export_paths: dict[str, Path | None] = dict.fromkeys(tenants)
    for export in exports:
        tenant, separator, path = export.partition("=")
        if not (separator and tenant in tenants):
            if len(tenants) > 1:
                raise InvalidInputError(
                    f"pass --export as TENANT=DIR, where TENANT is one of {', '.join(tenants)}"
                )
            tenant, path = tenants[0], export
        if export_paths[tenant]:
            raise InvalidInputError(f"{tenant} has two exports: pass only the latest")
        export_paths[tenant] = Path(path).expanduser()
    return export_paths


def _require_local(session: Session) -> None:
    if session.remote:
        raise click.UsageError(
            "this command handles secret keys, so it needs a data directory and cannot use --server"
        )
