"""Operations that export the audit log, prove its entries and verify it in place."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_audit.export.proofs import prove_entries
from spanledger_audit.exporter import ExportResult, iter_export_files, write_export
from spanledger_audit.store.reader import EntryFilter
from spanledger_audit.tlog import WitnessPolicy
from spanledger_audit.verify import Verdict, verify_store
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
lazy from spanledger_audit.evidence.proof_selection import build_proof


class ExportToDirectoryArguments(OperationArguments, kw_only=True):
    directory: str


class StreamExportArguments(OperationArguments, kw_only=True):
    earlier: Annotated[bytes | None, Meta(description="The checkpoint of an earlier export to update.")] = (
        None
    )


class ExportFile(Struct):
    path: Annotated[str, Meta(description="Relative to the export directory.")]
    data: Annotated[bytes, Meta(description="Bytes to append to the file.")]


class CreateProofArguments(OperationArguments, kw_only=True):
    run: str = ""
    event_id: str = ""
    index: Annotated[
        int | None, Meta(description="Specify exactly one of `run`, `event_id` and `index`.")
    ] = None

    def __post_init__(self) -> None:
        if bool(self.run) + bool(self.event_id) + (self.index is not None) != 1:
            raise ValueError("specify exactly one of run, event_id and index")


class ProofRow(Struct):
    proof: bytes


class VerifyLogArguments(OperationArguments, kw_only=True):
    key: Annotated[str | None, Meta(description="The verifier key to trust. Defaults to the log's own.")] = (
        None
    )
    checkpoint: Annotated[
        bytes | None, Meta(description="An earlier checkpoint that the log must extend.")
    ] = None
    witnesses: Annotated[tuple[str, ...], Meta(description="Verifier keys of witnesses.")] = ()
    quorum: Annotated[int | None, Meta(description="Cosignatures required. Defaults to all `witnesses`.")] = (
        None
    )
    witness_policy: Annotated[
        str | None, Meta(description="A C2SP tlog-policy, instead of `witnesses` and `quorum`.")
    ] = None

    def build_witness_policy(self) -> WitnessPolicy | None:
        if self.witness_policy is not None:
            return WitnessPolicy.from_text(self.witness_policy)
        return WitnessPolicy.from_keys(self.witnesses, self.quorum) if self.witnesses else None


@operation("audit.export_to")  # it takes a path, so it has no role and the API does not serve it
def export_to_directory(
    call: OperationCall[ReaderContext], arguments: ExportToDirectoryArguments
) -> Iterator[ExportResult]:
    """Export the audit log to a local directory."""
    yield write_export(call.context.logs.create_reader(call.tenant), Path(arguments.directory), call.progress)


@operation("audit.export", Role.AUDITOR)
def stream_export(
    call: OperationCall[ReaderContext], arguments: StreamExportArguments
) -> Iterator[ExportFile]:
    """Stream an export of the audit log as chunks of files."""
    call.record_access("export", arguments)
    for path, data in iter_export_files(call.context.logs.create_reader(call.tenant), arguments.earlier):
        yield ExportFile(path, data)


@operation("audit.prove", Role.AUDITOR)
def create_proof(call: OperationCall[ReaderContext], arguments: CreateProofArguments) -> Iterator[ProofRow]:
    """Create an inclusion proof for a run, an event or an entry."""
    reader = call.context.logs.create_reader(call.tenant, by_run=bool(arguments.run))
    call.record_access("prove", arguments, run=arguments.run)
    if arguments.index is not None:
        yield ProofRow(prove_entries(reader, [arguments.index]))
    else:
        yield ProofRow(build_proof(reader, EntryFilter(run=arguments.run, event_id=arguments.event_id)))


@operation("audit.verify", Role.AUDITOR)
def verify_log(call: OperationCall[ReaderContext], arguments: VerifyLogArguments) -> Iterator[Verdict]:
    """Verify the stored audit log."""
    directory = call.context.data_dir.logs_directory / call.tenant
    yield verify_store(
        directory, arguments.key, arguments.checkpoint, arguments.build_witness_policy(), call.progress
    )
