"""The `status` and `spool retry` commands."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

import click
from msgspec.structs import astuple

from spanledger_cli.options import define_command
from spanledger_cli.output.rows import print_json, print_table
from spanledger_cli.output.terminal import format_count, format_size, print_line
from spanledger_cli.session import Session
from spanledger_common.errors import RefusedError
from spanledger_server.data_directory import SETTINGS_FILE
from spanledger_server.operations import status as operations
from spanledger_server.operations.status import StatusReport, SystemStatus, TenantStatus

MAX_DISPLAYED_ROWS = 40  # per section; --json has no limit


@define_command()
def show_status(session: Session) -> None:
    """Covers every tenant unless you pass --tenant.

    The exit code is 1 while an audit log or the spool cannot be written.
    """
    report = session.call_one(operations.get_status)
    if session.as_json:
        print_json(report)
    else:
        _print_report(report)
    spool = report.system and report.system.spool
    if any(tenant.last_error for tenant in report.tenants) or (spool and spool.last_error):
        raise click.exceptions.Exit(RefusedError.exit_code)


@define_command(tenant=False)
def retry_spool(session: Session) -> None:
    """The exit code is 1 if ClickHouse rejects any batch again."""
    result = session.call_one(operations.retry_spool)
    session.print_rows([result], ("batches", "still_set_aside"))
    if result.still_set_aside:
        raise click.exceptions.Exit(RefusedError.exit_code)


def _print_report(report: StatusReport) -> None:
    tenants = report.tenants
    if report.system:
        _print_system_status(report.system)
    _print_section(
        "Received (metrics are accepted but not stored)",
        ("tenant", "log_entries", "audit_events", "spans", "logs", "metrics_not_stored", "last_received"),
        [_build_totals_row(tenant) for tenant in tenants],
    )
    _print_section(
        "Sampled spans (audit events and totals are never sampled)",
        ("tenant", "kept", "held", "rescued", "dropped", "decided_early"),
        [
            (tenant.name, *astuple(counts))
            for tenant in tenants
            if (counts := tenant.sampling) and (counts.held or counts.rescued or counts.dropped)
        ],
    )
    _print_section(
        "Errors",
        ("tenant", "cause"),
        [(tenant.name, tenant.last_error) for tenant in tenants if tenant.last_error],
    )
    _print_service_status(tenants)
    _print_maintenance_status(tenants)
    _print_section(
        "Tokens",
        ("id", "role", "tenant", "subject", "state", "last_seen", "refusals"),
        _build_token_rows(report),
    )
    _print_section("Refused", ("tenant", "token", "count", "of", "reason"), _build_refusal_rows(report))
    _print_section(
        "Repaired and stored",
        ("tenant", "count", "repair"),
        _rank_counts(tenants, lambda tenant: tenant.received.repaired),
    )
    _print_section(
        "Dialects that failed on a record",
        ("tenant", "count", "dialect"),
        _rank_counts(tenants, lambda tenant: tenant.received.dialect_failures),
    )
    if withheld := _rank_counts(tenants, lambda tenant: tenant.received.withheld):
        _print_section("Withheld attributes", ("tenant", "count", "key"), withheld)
        print_line('To keep one, list it in the settings file:  [privacy]  allow_keys = ["the.key"]')


def _print_service_status(tenants: Sequence[TenantStatus]) -> None:
    _print_section(
        "Services whose activity may be missing from the audit log",
        ("tenant", "service", "problem", "since", "detail"),
        [(tenant.name, *astuple(problem)) for tenant in tenants for problem in tenant.service_problems],
    )
    _print_section(
        "Records of an unknown shape, which look like an agent's",
        ("tenant", "count", "service"),
        _rank_counts(
            tenants,
            lambda tenant: {
                service: counters.unknown_records
                for service, counters in tenant.received.services.items()
                if counters.unknown_records
            },
        ),
    )


def _print_maintenance_status(tenants: Sequence[TenantStatus]) -> None:
    statuses = [(tenant.name, tenant.maintenance) for tenant in tenants]
    _print_section(
        "Retention",
        ("tenant", "state"),
        [(name, status.suspension) for name, status in statuses if status.suspension],
    )
    _print_section(
        "Erasures that have not reached every store",
        ("tenant", "count", "cause"),
        [
            (name, status.erasures_pending, status.erasure_error)
            for name, status in statuses
            if status.erasures_pending
        ],
    )
    _print_section(
        "Audit events dropped because their run was erased",
        ("tenant", "count"),
        [(name, status.erased_run_events) for name, status in statuses if status.erased_run_events],
    )
    _print_section(
        "Witnesses",
        ("tenant", "witness", "cosigned", "behind", "at", "trouble"),
        [
            (
                name,
                witness.name,
                witness.cosigned_size,
                witness.behind,
                witness.cosigned_at,
                witness.last_error,
            )
            for name, status in statuses
            for witness in status.witnesses
        ],
    )


def _print_system_status(system: SystemStatus) -> None:
    server, spool = system.server, system.spool
    print_line(f"Server      {'running' if server else 'not running'}")
    if server:
        ingest_access = "open until an ingest token is created" if system.open_intake else "needs a token"
        clickhouse_error = f": {system.clickhouse_error}" if system.clickhouse_error else ""
        print_line(f"Listening   gRPC {server.grpc}, HTTP {server.http}, console {server.console}")
        print_line(f"Ingest      {ingest_access}")
        print_line(f"ClickHouse  {system.clickhouse}{clickhouse_error}")
    for url, error in system.peers.items():
        print_line(f"Peer        {error or f'{url} is in sync'}")
    print_line(f"Data        {system.data_dir}")
    print_line(f"Settings    {system.settings_file or f'none at {system.data_dir}/{SETTINGS_FILE}'}")
    if not spool:
        print_line("Spool       in use by another command")
        return
    backlog_age = f", the oldest from {spool.oldest_seconds:,.0f} s ago" if spool.batches else ""
    print_line(f"Spool       {format_size(spool.bytes)} of {format_size(spool.limit_bytes)}{backlog_age}")
    if spool.last_error:
        print_line(f"            cannot be written: {spool.last_error}")
    if spool.shed_spans or spool.shed_logs:
        print_line(f"            shed {spool.shed_spans:,} spans and {spool.shed_logs:,} logs when full")
    if spool.damaged_bytes:
        print_line(f"            skipped {format_count(spool.damaged_bytes, 'corrupt byte')}")
    if spool.hold_bytes:
        print_line(
            f"Sampling    {format_size(spool.hold_bytes)} of {format_size(spool.hold_limit_bytes)} buffered"
        )
    _print_section(
        "Dead-letter batches, which ClickHouse rejected (`spanledger spool retry` resends them)",
        ("batch", "bytes", "reason"),
        [(batch.name, batch.bytes, batch.reason) for batch in spool.dead_letter_batches],
    )


def _build_totals_row(tenant: TenantStatus) -> Sequence[object]:
    counters = tenant.received
    return (
        tenant.name,
        tenant.log_entries,
        counters.audit_events,
        counters.spans,
        counters.logs,
        counters.metrics_not_stored,
        counters.last_received and datetime.fromtimestamp(counters.last_received, UTC),
    )


def _build_token_rows(report: StatusReport) -> list[Sequence[object]]:
    """Return one row per token. Its last column adds the token's own refusals to those counted at ingest."""
    refusal_counts: Counter[str] = Counter(
        {token.id: sum(token.refusals.values()) for token in report.tokens}
    )
    for tenant in report.tenants:
        for refusal in tenant.received.refusals:
            refusal_counts[refusal.token_id] += refusal.count
    return [
        (
            token.id,
            token.role,
            token.tenant,
            token.subject,
            token.state,
            token.last_seen,
            refusal_counts[token.id],
        )
        for token in report.tokens
    ]


def _build_refusal_rows(report: StatusReport) -> list[Sequence[object]]:
    unidentified = report.system.unidentified if report.system else {}
    return [
        *((None, None, count, "requests", reason) for reason, count in unidentified.items()),
        *(
            (token.tenant, token.id, count, "requests", reason)
            for token in report.tokens
            for reason, count in token.refusals.items()
        ),
        *(
            (tenant.name, refusal.token_id, refusal.count, refusal.unit, refusal.reason)
            for tenant in report.tenants
            for refusal in reversed(tenant.received.refusals)
        ),
    ]


def _rank_counts(
    tenants: Sequence[TenantStatus], get_counts: Callable[[TenantStatus], Mapping[str, int]]
) -> list[tuple[str, int, str]]:
    """Return (tenant, count, key) for each item of `get_counts(tenant)`, highest count first.

    The key is last so that a long one does not misalign other columns.
    """
    rows = [(tenant.name, count, key) for tenant in tenants for key, count in get_counts(tenant).items()]
    return sorted(rows, key=lambda row: (-row[1], row))


def _print_section(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `title` and a table of the first MAX_DISPLAYED_ROWS of `rows`, or nothing if there are none."""
    if rows:
        print_line()
        print_line(title)
        print_table(columns, rows[:MAX_DISPLAYED_ROWS])
    if len(rows) > MAX_DISPLAYED_ROWS:
        print_line(f"... and {len(rows) - MAX_DISPLAYED_ROWS:,} more, which --json shows")
