"""Operations on the signing key, witnesses, and external copies of the log."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from spanledger_common.errors import InvalidInputError, RefusedError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
from spanledger_server.operations.audit import KeyRow
from spanledger_server.results.lifecycle import BackupManifest, WitnessStatus
lazy from spanledger_server.lifecycle.backup import write_backup


class RotateKeyArguments(OperationArguments, kw_only=True):
    reason: str = ""


class BackupArguments(OperationArguments, kw_only=True):
    directory: str


class RecordCopyArguments(OperationArguments, kw_only=True):
    kind: Literal["export", "backup"]
    destination: Annotated[
        str,
        Meta(pattern="^/", max_length=4096, description="An absolute path. It is displayed, never opened."),
    ]
    size: Annotated[int, Meta(ge=1, description="Number of log entries in the copy.")]


class RecordedCopy(Struct):
    destination: str


@operation("audit.rotate_key", Role.ADMIN, is_mutating=True)
def rotate_key(call: OperationCall[WriterContext], arguments: RotateKeyArguments) -> Iterator[KeyRow]:
    """Rotate the audit log's signing key, and get the new verifier key."""
    log = call.context.tenants.get_log(call.tenant)
    yield KeyRow(log.rotate_key(by=call.caller.subject, reason=arguments.reason))


@operation("audit.cosign", Role.ADMIN, is_mutating=True)
def cosign_checkpoint(
    call: OperationCall[WriterContext], arguments: OperationArguments
) -> Iterator[WitnessStatus]:
    """Ask the witnesses to cosign the latest checkpoint, and get the status of each."""
    if not call.get_tenant_settings().witnesses.servers:
        raise RefusedError(
            "there are no witnesses: list them under [[witnesses.servers]] in the settings file"
        )
    call.context.get_cosigning().cosign_checkpoint(call.tenant)
    yield from call.context.get_cosigning().list_witness_statuses(call.tenant)


@operation("audit.note_copy", Role.AUDITOR, is_mutating=True)
def record_copy(call: OperationCall[WriterContext], arguments: RecordCopyArguments) -> Iterator[RecordedCopy]:
    """Record an export or a backup, so that the receipts of later erasures list it."""
    log = call.context.tenants.get_log(call.tenant)
    if arguments.size > call.context.tenants.get_log_size(call.tenant):
        raise InvalidInputError(f"the copy is longer than the log: size is {arguments.size}")
    log.record_copy(arguments.kind, Path(arguments.destination), arguments.size)
    yield RecordedCopy(arguments.destination)


@operation("backup")
def create_backup(call: OperationCall[ReaderContext], arguments: BackupArguments) -> Iterator[BackupManifest]:
    """Back up the data directory to a local directory."""
    tenants = [
        tenant.name
        for tenant in call.context.registry.list_tenants()
        if call.explicit_tenant in (None, tenant.name)
    ]
    yield write_backup(
        call.context.data_dir,
        call.context.settings_file,
        call.context.logs,
        tenants,
        Path(arguments.directory),
        call.progress,
    )
