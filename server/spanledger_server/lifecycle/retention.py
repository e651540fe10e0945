"""Applies each tenant's policy and holds to its log and to ClickHouse."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from spanledger_audit.model.controls import SECONDS_PER_DAY, RetentionPolicy
from spanledger_audit.model.entries import ProgressCallback
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_audit.model.log_state import LogState
from spanledger_audit.retention.links import find_marked_tags, find_scope_tags
from spanledger_audit.run_membership import get_named_run_id
from spanledger_audit.store.reader import LogReaderBase
from spanledger_common.errors import SpanledgerError, UnavailableError
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.consumers.findings import CHECK_DELAY_NANOSECONDS, FindingsRecorder
from spanledger_server.lifecycle.clock import ClockGuard
from spanledger_server.peers.group import PeerGroup
from spanledger_server.peers.replication import ReplicationService
from spanledger_server.results.lifecycle import RetirementResult, nanoseconds_to_datetime
from spanledger_server.telemetry_store import TelemetryStore
from spanledger_server.tenants import TenantManager
from spanledger_storage.delete.retention import RetentionExemption, RowRetentionPolicy

SCHEDULER_SUBJECT = "spanledger"  # the subject recorded for a scheduled retirement
_DEFAULT_POLICY = RowRetentionPolicy()
_KEEP_ALL_POLICY = RowRetentionPolicy(exemptions=(RetentionExemption(),))

logger = logging.getLogger(__name__)


class RetentionService:
    """Retires log entries and expires ClickHouse rows, on request or on schedule."""

    def __init__(
        self,
        clock: ClockGuard,
        registry: AccessRegistry,
        tenants: TenantManager,
        peers: PeerGroup,
        replication: ReplicationService,
        findings: FindingsRecorder,
        telemetry: TelemetryStore,
    ) -> None:
        self.clock = clock
        self._registry = registry
        self._tenants = tenants
        self._peers = peers
        self._replication = replication
        self._findings = findings
        self._telemetry = telemetry

    def retire_entries(
        self, tenant: str, by: str, reason: str, dry_run: bool, progress: ProgressCallback
    ) -> RetirementResult:
        """Apply the tenant's policy now. This also confirms the clock, which ends a suspension."""
        log, now = self._tenants.get_log(tenant), datetime.now(UTC)
        suspension = self.clock.get_suspension_reason(tenant, now)
        self._prepare_retirement(tenant)
        log_result = log.retire_entries(by=by, reason=reason, dry_run=dry_run, progress=progress)
        if not dry_run:
            self.clock.record_time(tenant, now)
            self._telemetry.wait_for_spool_drain()
            self._expire_rows([tenant], now)
        periods = get_retention_periods(_get_current_policy(log.reader.read_log_state()))
        today = now.replace(hour=0, minute=0, second=0, microsecond=0)
        return RetirementResult(
            records=log_result.records,
            vault=log_result.vault,
            held=log_result.held,
            entries=log_result.entries,
            spans_before=today - timedelta(periods.span_days),
            summaries_before=today - timedelta(periods.summary_days),
            suspension=suspension or "",
        )

    def run_scheduled_retirement(self) -> None:
        """Apply every tenant's policy. A tenant with a log error or a clock jump is skipped."""
        now, retired_tenants = datetime.now(UTC), []
        for tenant in (entry.name for entry in self._registry.list_tenants()):
            try:
                if suspension := self.clock.get_suspension_reason(tenant, now):
                    logger.warning("%s: %s", tenant, suspension)
                    continue
                self.clock.record_time(tenant, now)
                self._prepare_retirement(tenant)
                log = self._tenants.get_log(tenant)
                log.retire_entries(by=SCHEDULER_SUBJECT, reason="on schedule", automatic=True)
                retired_tenants.append(tenant)
            except SpanledgerError as error:
                logger.warning("retirement of the tenant %s failed: %s", tenant, error)
        self._expire_rows(retired_tenants, now)

    def _prepare_retirement(self, tenant: str) -> None:
        """Sync with the peers, and extend the retention of runs that have findings.

        A server checks runs as they arrive, but it may be behind, and files can be ingested without one.
        """
        self._replication.sync_before_deletion(tenant)
        policy = _get_current_policy(self._tenants.get_log(tenant).log_state)
        if policy.extended and policy.audit is not None:
            delay = min(CHECK_DELAY_NANOSECONDS, policy.audit * NS_PER_SECOND)
            self._findings.check_runs_until(tenant, time.time_ns() - delay)

    def _expire_rows(self, tenants: Iterable[str], now: datetime) -> None:
        self._replication.replicate_from_peers()
        # An unreachable peer may have a tenant that is unknown here, and whose rows are held.
        if errors := self._replication.errors_by_url:
            raise UnavailableError(
                f"row expiry requires a sync with every collector: {'; '.join(errors.values())}"
            )
        policies = {tenant.name: _KEEP_ALL_POLICY for tenant in self._registry.list_tenants()}
        policies |= {
            tenant: _build_row_policy(self._peers.create_union_reader(tenant, by_run=True))
            for tenant in tenants
        }
        self._telemetry.start_exporter().apply_retention(policies, now)


def get_retention_periods(policy: RetentionPolicy) -> RowRetentionPolicy:
    """Return the ClickHouse retention periods for `policy`, in whole days and without exemptions."""
    return RowRetentionPolicy(
        _DEFAULT_POLICY.span_days if policy.spans is None else _round_up_to_days(policy.spans),
        _DEFAULT_POLICY.summary_days if policy.summaries is None else _round_up_to_days(policy.summaries),
    )


def _build_row_policy(reader: LogReaderBase) -> RowRetentionPolicy:
    """Return the log's retention periods, with exemptions for holds and extended retention."""
    log_state = reader.read_log_state()
    policy, holds = _get_current_policy(log_state), log_state.get_active_holds()
    periods = get_retention_periods(policy)
    exemptions = [
        RetentionExemption(start=_to_datetime(hold.control.since), end=_to_datetime(hold.control.until))
        for hold in holds
        if not hold.control.run
    ]
    if run_tags_by_hold := {hold.index: hold.control.run for hold in holds if hold.control.run}:
        # A held run may have no audit event, and then only the hold's note has its id.
        notes = (
            note.body for note in reader.iter_records("hold") if note.index in run_tags_by_hold and note.body
        )
        run_ids = {note.get("run", "") for note in notes}
        tags = _find_protected_tags(reader, set(run_tags_by_hold.values()))
        exemptions += _build_exemptions(reader, tags, run_ids, days=None)
    if policy.extended and _round_up_to_days(policy.extended) > min(periods.span_days, periods.summary_days):
        tags = _find_protected_tags(reader, None)
        exemptions += _build_exemptions(reader, tags, set(), days=_round_up_to_days(policy.extended))
    return RowRetentionPolicy(periods.span_days, periods.summary_days, tuple(exemptions))


def _find_protected_tags(reader: LogReaderBase, held_tags: set[bytes] | None) -> set[bytes]:
    """Return the tags that holds on `held_tags` protect or, if that is None, the extended period does."""
    with ExitStack() as stack:
        stores = [stack.enter_context(log.open_entries()) for log in reader.logs]
        logs = [(store, LogState.from_entries(store)) for store in stores]
        root_tags = find_marked_tags(logs) if held_tags is None else held_tags
        return find_scope_tags(logs, root_tags, reader.compute_tag)


def _build_exemptions(
    reader: LogReaderBase, tags: set[bytes], run_ids: set[str], days: int | None
) -> list[RetentionExemption]:
    """Return an exemption for `run_ids` and for the runs and traces that have one of `tags`.

    If there are none, return no exemption: one without ids would cover the whole tenant.
    """
    trace_ids = set()
    for event in reader.find_events_by_tag(tags):
        if facts := event.facts:
            trace_ids.add(facts.trace_id)
            if event.run_tag in tags or event.trace_tag in tags:  # else only a cited decision of its run
                run_ids.update((get_named_run_id(facts), facts.delegate_run))
    exemption = RetentionExemption(frozenset(run_ids - {""}), frozenset(trace_ids - {""}), days=days)
    return [exemption] if exemption.runs or exemption.traces else []


def _get_current_policy(log_state: LogState) -> RetentionPolicy:
    return log_state.policies[-1].control if log_state.policies else RetentionPolicy()


def _round_up_to_days(seconds: int) -> int:
    return -(-seconds // SECONDS_PER_DAY)


def _to_datetime(nanoseconds: int | None) -> datetime | None:
    return None if nanoseconds is None else nanoseconds_to_datetime(nanoseconds)
