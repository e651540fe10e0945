"""Operations that report counters and errors, and retry the spool's dead letters."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from spanledger_collector.counters import TenantCounters
from spanledger_collector.services import ServiceProblem
from spanledger_collector.spool import SamplingCounts, Spool, SpoolStatus
from spanledger_common.errors import RefusedError, SpanledgerError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, ServerContext, WriterContext
from spanledger_server.endpoints import Endpoints
from spanledger_server.erasure_journal import ErasureJournal
from spanledger_server.lifecycle.witnessing import read_witness_statuses
from spanledger_server.operations import OperationArguments, OperationCall, operation
from spanledger_server.results.lifecycle import WitnessStatus


class MaintenanceStatus(Struct):
    suspension: Annotated[str, Meta(description="Why scheduled retirement is suspended, if it is.")] = ""
    erasures_pending: int = 0
    erasure_error: str = field(name="erasure_trouble", default="")
    witnesses: list[WitnessStatus] = []
    erased_run_events: Annotated[
        int, Meta(description="Number of audit events dropped on arrival because their run was erased.")
    ] = 0


class TenantStatus(Struct):
    name: str
    log_entries: Annotated[int | None, Meta(description="Null if the log cannot be read.")]
    last_error: Annotated[str, Meta(description="The log's error, or an empty string.")] = field(
        name="trouble"
    )
    received: TenantCounters
    sampling: Annotated[
        SamplingCounts | None, Meta(description="Null while another command has the spool open.")
    ]
    maintenance: MaintenanceStatus = field(name="upkeep")
    service_problems: Annotated[
        list[ServiceProblem], Meta(description="Services that yield no audit events, or have gone silent.")
    ] = []


class TokenStatus(Struct):
    id: str
    role: Role
    tenant: str | None
    subject: str
    state: str
    last_seen: datetime | None
    refusals: Annotated[
        dict[str, int],
        Meta(description="Rejected calls by reason. Rejected telemetry is counted under the tenant."),
    ]


class SystemStatus(Struct):
    data_dir: str
    settings_file: str
    server: Endpoints | None
    open_intake: Annotated[bool, Meta(description="Telemetry is accepted without a token.")]
    clickhouse: str
    clickhouse_error: str = field(name="clickhouse_trouble")
    spool: Annotated[SpoolStatus | None, Meta(description="Null while another command has the spool open.")]
    unidentified: Annotated[
        dict[str, int], Meta(description="Calls rejected for a missing or unknown token.")
    ]
    peers: Annotated[
        dict[str, str], Meta(description="By peer URL, the replication error or an empty string.")
    ] = field(name="siblings", default={})


class StatusReport(Struct):
    tenants: list[TenantStatus]
    tokens: Annotated[
        list[TokenStatus], Meta(description="Empty unless the caller is an operator or an admin.")
    ]
    system: Annotated[SystemStatus | None, Meta(description="Null unless the caller is an operator.")]


class SpoolRetryResult(Struct):
    batches: Annotated[int, Meta(description="Number of batches retried.")]
    still_set_aside: Annotated[int, Meta(description="Number of dead-letter batches that remain.")]


def _get_offline_status(
    call: OperationCall[ReaderContext], arguments: OperationArguments
) -> Iterator[StatusReport]:
    context = call.context
    report = _build_stored_status(call, _read_spool_status(context))
    for tenant in report.tenants:
        with suppress(SpanledgerError):  # a log error, which `last_error` reports
            servers = context.get_settings().get_tenant_settings(tenant.name).witnesses.servers
            log_directory = context.logs.get_log_directory(tenant.name)
            tenant.maintenance.witnesses = read_witness_statuses(log_directory, servers, {})
    yield report


@operation("status", Role.VIEWER, Role.OPERATOR, offline_handler=_get_offline_status)
def get_status(call: OperationCall[ServerContext], arguments: OperationArguments) -> Iterator[StatusReport]:
    """Get ingest counters and the state of tenants, tokens and the server."""
    server, now = call.context, datetime.now(UTC)
    server.authenticator.flush_token_usage()
    exporter_status = server.telemetry.start_exporter().get_status()
    report = _build_stored_status(call, exporter_status.spool)
    for tenant in report.tenants:
        tenant.last_error = (
            server.tenants.get_log_error(tenant.name)
            or server.start_ingest().get_audit_commit_error(tenant.name)
            or tenant.last_error
        )
        with suppress(SpanledgerError):  # a log error, which `last_error` reports
            maintenance = tenant.maintenance
            maintenance.witnesses = server.get_cosigning().list_witness_statuses(tenant.name)
            maintenance.erasure_error = server.get_erasure().errors_by_tenant.get(tenant.name, "")
            maintenance.suspension = (
                server.get_retention().clock.get_suspension_reason(tenant.name, now) or ""
            )
    if system := report.system:
        system.server = server.endpoints
        system.open_intake = server.tenants.allows_anonymous_ingest()
        system.clickhouse = server.telemetry.start_clickhouse().description
        system.clickhouse_error = exporter_status.last_error
        system.peers = dict.fromkeys(server.get_peers().clients, "") | server.replication.errors_by_url
    yield report


@operation("spool.retry", Role.OPERATOR, is_mutating=True)
def retry_spool(
    call: OperationCall[WriterContext], arguments: OperationArguments
) -> Iterator[SpoolRetryResult]:
    """Retry the dead-letter batches that ClickHouse rejected."""
    spool = call.context.telemetry.open_spool()
    batch_count = spool.retry_dead_letters()
    call.context.telemetry.wait_for_spool_drain()
    yield SpoolRetryResult(batch_count, len(spool.get_status().dead_letter_batches))


def _build_stored_status(call: OperationCall[ReaderContext], spool: SpoolStatus | None) -> StatusReport:
    """Return the part of the status that needs no running server, limited to what the caller may see."""
    context = call.context
    refusals: dict[str, dict[str, int]] = {}
    for token_id, reason, count in context.registry.list_refusals():
        refusals.setdefault(token_id, {})[reason] = count
    counters = context.get_counters().get_snapshot().tenants
    tenants = [
        _build_tenant_status(context, tenant.name, counters.get(tenant.name, TenantCounters()), spool)
        for tenant in context.registry.list_tenants()
        if call.explicit_tenant in (None, tenant.name)
    ]
    for tenant in tenants:
        tenant.service_problems = context.list_service_problems(tenant.name)
    tokens = [
        TokenStatus(
            token.id,
            token.role,
            token.tenant,
            token.subject,
            token.state,
            token.last_seen,
            refusals.get(token.id, {}),
        )
        for token in context.registry.list_tokens()
        if call.explicit_tenant in (None, token.tenant)
        and call.caller.has_any_role(Role.ADMIN, Role.OPERATOR)
    ]
    system = SystemStatus(
        data_dir=str(context.data_dir.path),
        settings_file=str(context.settings_file or ""),
        server=None,
        open_intake=False,
        clickhouse="",
        clickhouse_error="",
        spool=spool,
        unidentified=refusals.get("", {}),
    )
    return StatusReport(tenants, tokens, system if call.caller.has_any_role(Role.OPERATOR) else None)


def _build_tenant_status(
    context: ReaderContext, name: str, received: TenantCounters, spool: SpoolStatus | None
) -> TenantStatus:
    sampling = spool.sampling.get(name, SamplingCounts()) if spool else None
    maintenance = MaintenanceStatus(erasures_pending=ErasureJournal(context.data_dir).count_pending(name))
    try:
        reader = context.logs.create_reader(name)
        log_size, maintenance.erased_run_events = reader.get_size(), reader.get_dropped_event_count()
    except SpanledgerError as error:
        return TenantStatus(name, None, str(error), received, sampling, maintenance)
    return TenantStatus(name, log_size, "", received, sampling, maintenance)


def _read_spool_status(context: ReaderContext) -> SpoolStatus | None:
    """Return None if the write lock is taken. Opening the spool needs it, since that may repair the spool."""
    with suppress(RefusedError):
        if lock := context.data_dir.try_acquire_write_lock():
            with lock, Spool(context.data_dir.spool_directory, context.get_settings().spool) as spool:
                return spool.get_status()
    return None
