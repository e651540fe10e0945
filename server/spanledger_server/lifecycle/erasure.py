"""Applies an erasure to every store.

The request is written to the journal, applied to the audit log, applied to the other stores in
`_erase_copies`, and then removed from the journal.
"""

import threading
from collections.abc import Collection
from contextlib import suppress

from spanledger_audit.log import AuditLog
from spanledger_audit.retention.erasure import LogErasureResult
from spanledger_collector.counters import IngestCounters
from spanledger_collector.privacy import compute_pseudonym
from spanledger_collector.privacy.erasure_filter import ErasureFilter, ErasureIndex, record_erased_pseudonyms
from spanledger_common.errors import RefusedError, SpanledgerError, UnavailableError
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.consumers.summaries import SummaryProjector
from spanledger_server.erasure_journal import ErasureJournal, ErasureRequest, ErasureTargets
from spanledger_server.lifecycle.erasure_queries import (
    RunRowStats,
    iter_stored_ids,
    iter_stored_pseudonyms,
    query_run_row_stats,
)
from spanledger_server.results.lifecycle import ErasureReceipt
from spanledger_server.telemetry_store import TelemetryStore
from spanledger_server.tenants import TenantManager
from spanledger_storage.delete.erasure import RowErasure
lazy from spanledger_evals.curation.erasure import erase_candidates

LATE_ARRIVAL_REASON = "arrived after the erasure"
PSEUDONYM_REASON = "the pseudonym of an erased person"
# What erasing any person leaves, for the receipt.
REMAINING_PERSON_DATA = (
    "the facts of their audit events and their ClickHouse rows, where a target or a path may name them",
    "runs in which no retained record names them, such as delegated or retired runs, with their eval cases",
    "mentions in other runs' vault content, and in eval results and curation reasons",
)


class ErasureService:
    """Erases a run or a person on this collector. Ingest applies `ingest_filter` to later rows."""

    def __init__(
        self,
        journal: ErasureJournal,
        registry: AccessRegistry,
        tenants: TenantManager,
        telemetry: TelemetryStore,
        counters: IngestCounters,
        summaries: SummaryProjector,
    ) -> None:
        self._registry = registry
        self._tenants = tenants
        self._telemetry = telemetry
        self._counters = counters
        self._summaries = summaries
        self.ingest_filter = ErasureFilter(tenants.get_log, self.enqueue_late_traces)
        self._journal = journal
        self._journal.remove_incomplete_files()
        self._lock = threading.Lock()
        self._journaled_traces: set[tuple[str, str]] = set()  # (tenant, trace id) of late arrivals
        self.errors_by_tenant: dict[str, str] = {}  # why the tenant's erasures are still pending

    def plan_erasure(self, request: ErasureRequest) -> ErasureReceipt:
        """Return the receipt that `execute_erasure` would return, without changing anything."""
        log_result = self._erase_in_log(request, dry_run=True)
        receipt = self._build_receipt(request, log_result)
        if not receipt.refused:
            self._erase_candidates(request, receipt, log_result, dry_run=True)
            if request.kind == "run":
                with suppress(UnavailableError):
                    receipt.rows = self._query_row_stats(request, log_result.trace_ids).row_count
        return receipt

    def has_records(self, request: ErasureRequest) -> bool:
        """Return False if `request` is for a run that neither the log nor ClickHouse knows."""
        return (
            request.kind != "run"
            or self._get_log(request).has_run(request.name)
            or self._query_row_stats(request, {request.name}).row_count > 0
        )

    def find_targets(self, request: ErasureRequest) -> ErasureTargets:
        """Return the ids that the log or ClickHouse associates with the run or the person in `request`."""
        log_result = self._erase_in_log(request, dry_run=True)
        identifiers = {*log_result.trace_ids, *log_result.spellings}
        if request.kind == "run":
            identifiers |= self._query_row_stats(request, log_result.trace_ids).trace_ids
        return ErasureTargets(identifiers, set(log_result.run_ids), self.has_records(request))

    def execute_erasure(self, request: ErasureRequest) -> ErasureReceipt:
        """Apply `request`, and return once the bytes are gone from every store.

        After an error the request stays in the journal, and `resume_pending` completes it.
        """
        with self._lock:
            log_result = self._erase_in_log(request, dry_run=True)
            if _is_fully_held(log_result):
                return self._build_receipt(request, log_result)
            request.identifiers = {*log_result.trace_ids, *log_result.spellings}
            request.run_ids = set(log_result.run_ids)
            request.holds = log_result.holds
            self._journal.add_request(request)
            try:
                receipt = self._finish_erasure(request, self._erase_in_log(request))
                target = (request.tenant, request.kind, request.name)
                for pending_request in self._journal.list_pending():  # an earlier attempt, or late spans
                    if (pending_request.tenant, pending_request.kind, pending_request.name) == target:
                        self._resume_request(pending_request)
            except SpanledgerError as error:
                self.errors_by_tenant[request.tenant] = str(error)
                raise type(error)(
                    f"the erasure is not finished: {error}. "
                    "A running server retries it; without one, run `spanledger audit sweep`"
                ) from error
            return receipt

    def schedule_sweep(self, tenant: str) -> None:
        self._journal.add_sweep(tenant)

    def enqueue_late_traces(self, tenant: str, run_id: str, trace_ids: set[str]) -> None:
        """Journal the erasure of `trace_ids`, which ingest found to belong to the erased run `run_id`."""
        if new_trace_ids := {
            trace_id for trace_id in trace_ids if (tenant, trace_id) not in self._journaled_traces
        }:
            self._journal.add_request(
                ErasureRequest(
                    tenant=tenant,
                    kind="run",
                    name=run_id,
                    reason=LATE_ARRIVAL_REASON,
                    identifiers=new_trace_ids,
                )
            )
            self._journaled_traces.update((tenant, trace_id) for trace_id in new_trace_ids)

    def finish_interrupted_work(self) -> None:
        """Finish the retirements and erasures that a crash, an outage or late telemetry left incomplete."""
        for tenant in self._registry.list_tenants():
            with suppress(SpanledgerError):
                self._tenants.get_log(tenant.name).finish_retirements()
        self.resume_pending()

    def resume_pending(self, tenant: str | None = None) -> dict[str, str]:
        """Complete the journaled requests of `tenant`, or of all tenants. Return the errors by tenant."""
        with self._lock:
            errors = {
                name: message for name, message in self.errors_by_tenant.items() if tenant not in (None, name)
            }
            for request in self._journal.list_pending():
                try:
                    # A sweep must not run before the tenant's earlier requests are complete.
                    is_blocked_sweep = request.kind == "sweep" and request.tenant in errors
                    if tenant in (None, request.tenant) and not is_blocked_sweep:
                        self._resume_request(request)
                except SpanledgerError as error:
                    errors[request.tenant] = str(error)
            self.errors_by_tenant = errors
            return errors

    def _resume_request(self, request: ErasureRequest) -> None:
        log = self._get_log(request)
        log.finish_retirements()
        if request.kind == "sweep":
            self._sweep_tenant(request.tenant, log)
            self._journal.remove_request(request)
            return
        log_result = self._erase_in_log(request, dry_run=True)
        if holds := set(log_result.holds) - set(request.holds):
            raise _build_hold_error(holds)
        if (
            log_result.records
            or log_result.vault
            or log_result.notes
            or not _is_logged(log, request, log_result)
        ):
            log_result = self._erase_in_log(request)
        self._finish_erasure(request, log_result)

    def _finish_erasure(self, request: ErasureRequest, log_result: LogErasureResult) -> ErasureReceipt:
        """Apply `request` to the stores other than the log, then remove it from the journal."""
        receipt = self._build_receipt(request, log_result)
        if request.kind == "run":
            self._erase_candidates(request, receipt, log_result)
            self._finish_run_erasure(request, log_result, receipt)
        else:
            self._finish_person_erasure(request, log_result, receipt)
            self._erase_candidates(request, receipt, log_result)
        self._journal.remove_request(request)
        self._journaled_traces.difference_update(
            (request.tenant, trace_id) for trace_id in request.identifiers
        )
        return receipt

    def _finish_run_erasure(
        self, request: ErasureRequest, log_result: LogErasureResult, receipt: ErasureReceipt
    ) -> None:
        self.ingest_filter.invalidate_cache(request.tenant)
        row_stats = self._query_row_stats(request, request.identifiers - set(log_result.other_run_trace_ids))
        if request.holds:
            # For a partly held run, erase whole traces only, and keep the rows that name the run.
            erasure = RowErasure(request.tenant, row_stats.trace_ids & request.identifiers)
        else:
            if holds := _find_holds_on_rows(self._get_log(request), row_stats):
                raise _build_hold_error(holds)
            if additional_trace_ids := row_stats.trace_ids - request.identifiers - {request.name}:
                request.identifiers |= additional_trace_ids
                log_result = self._erase_in_log(request)
                receipt.merge_log_receipt(log_result)
                if log_result.holds:
                    raise _build_hold_error(log_result.holds)
                self.ingest_filter.invalidate_cache(request.tenant)
            erasure = RowErasure(request.tenant, row_stats.trace_ids, frozenset([request.name]))
            receipt.rows = row_stats.row_count
        self._erase_copies(erasure, {request.name, *erasure.traces})

    def _erase_candidates(
        self,
        request: ErasureRequest,
        receipt: ErasureReceipt,
        erased: LogErasureResult,
        *,
        dry_run: bool = False,
    ) -> None:
        """Erase the eval candidates of the run, or of the person's runs, and add them to `receipt`."""
        log = self._get_log(request)
        run_ids, tags = set(erased.run_ids), set[bytes]()
        if request.kind == "run":
            run_ids, tags = {request.name}, {log.secrets.compute_tag(request.name)}
        for candidate, log_result in erase_candidates(log, run_ids, tags, by=request.by, dry_run=dry_run):
            if not log_result.holds:
                receipt.candidates += 1
                receipt.cases += [candidate.id] * (candidate.stage == "approved")
            log_result.held += receipt.held
            log_result.holds = sorted({*log_result.holds, *receipt.holds})
            receipt.merge_log_receipt(log_result)

    def _finish_person_erasure(
        self, request: ErasureRequest, log_result: LogErasureResult, receipt: ErasureReceipt
    ) -> None:
        log, names = self._get_log(request), {*request.identifiers, *log_result.spellings}
        self._registry.anonymize_tokens(receipt.tokens)
        pseudonyms = frozenset(compute_pseudonym(log.secrets, name) for name in names)
        # A pseudonym is redacted in all rows or in none, so any tenant-wide hold blocks it.
        receipt.holds = sorted({*receipt.holds, *_find_tenant_wide_holds(log)})
        if log_result.entries or not all(map(ErasureIndex(log).get_erasure_time, pseudonyms)):
            record_erased_pseudonyms(log, pseudonyms, held=bool(receipt.holds))
        self.ingest_filter.invalidate_cache(request.tenant)
        if not receipt.holds:
            # A query or reveal record, for example, can contain the pseudonym.
            for pseudonym in _find_mentioned_texts(log, pseudonyms):
                receipt.merge_log_receipt(log.erase_person(pseudonym, by="", reason=PSEUDONYM_REASON))
            self._erase_copies(RowErasure(request.tenant, pseudonyms=pseudonyms), names | pseudonyms)

    def _erase_copies(self, erasure: RowErasure, texts: Collection[str]) -> None:
        """Apply `erasure` to the stores other than the log, and delete counter keys that contain `texts`.

        Add any new store here. Each step must be idempotent.
        """
        self._counters.erase_matching_keys(erasure.tenant, texts)
        with self._summaries.pause_updates():
            self._telemetry.start_exporter().apply_erasure(erasure)  # the spool and every table

    def _sweep_tenant(self, tenant: str, log: AuditLog) -> None:
        """Reapply the erasures recorded in `log` to the other stores, for example after one was restored.

        Only completed erasures are reapplied, so legal holds need no check.
        """
        if not log.erasure_count:
            return
        erasure_index, log_state = ErasureIndex(log), log.reader.read_log_state()
        token_ids = [
            token.id
            for token in self._registry.list_tokens()
            if token.tenant == tenant
            and (person := log_state.erased_people.get(log.secrets.compute_person_tag(token.subject)))
            and token.created.timestamp() * 1e9 <= person.received
        ]
        self._registry.anonymize_tokens(token_ids)
        clickhouse = self._telemetry.wait_for_spool_drain()
        trace_ids, run_ids, shared_trace_ids = set(), set(), set()
        for trace_id, run_id in iter_stored_ids(clickhouse, tenant):
            if log.is_erased(run_id):
                run_ids.add(run_id)
            if log.is_erased(trace_id):
                trace_ids.add(trace_id)
                if (
                    run_id
                    and not erasure_index.is_run_erased(run_id)
                    and not erasure_index.is_trace_erased(trace_id, run_id)
                ):
                    shared_trace_ids.add(trace_id)
        pseudonyms = {
            pseudonym
            for pseudonym, first_timestamp in (
                iter_stored_pseudonyms(clickhouse, tenant) if log_state.erased_people else ()
            )
            if first_timestamp < erasure_index.get_redaction_time(pseudonym)
        }
        erasure = RowErasure(
            tenant, frozenset(trace_ids - shared_trace_ids), frozenset(run_ids), frozenset(pseudonyms)
        )
        if erasure != RowErasure(tenant):
            self._erase_copies(erasure, trace_ids | run_ids | pseudonyms)

    def _get_log(self, request: ErasureRequest) -> AuditLog:
        return self._tenants.get_log(request.tenant)

    def _erase_in_log(self, request: ErasureRequest, *, dry_run: bool = False) -> LogErasureResult:
        log = self._get_log(request)
        if request.kind == "run":
            return log.erase_run(
                request.name,
                by=request.by,
                reason=request.reason,
                traces=request.identifiers,
                dry_run=dry_run,
            )
        return log.erase_person(
            request.name,
            by=request.by,
            reason=request.reason,
            identifiers=request.identifiers,
            run_ids=request.run_ids,
            dry_run=dry_run,
        )

    def _query_row_stats(self, request: ErasureRequest, trace_ids: Collection[str]) -> RunRowStats:
        return query_run_row_stats(
            self._telemetry.wait_for_spool_drain(), request.tenant, request.name, set(trace_ids)
        )

    def _build_receipt(self, request: ErasureRequest, log_result: LogErasureResult) -> ErasureReceipt:
        receipt = ErasureReceipt(refused=_is_fully_held(log_result))
        receipt.merge_log_receipt(log_result)
        if request.kind == "person" and not receipt.refused:
            folded_names = {name.casefold() for name in (request.name, *log_result.spellings)}
            receipt.identifiers, receipt.remaining = log_result.identifiers, _list_remaining_data(log_result)
            receipt.tokens = [
                token.id
                for token in self._registry.list_tokens()
                if token.tenant == request.tenant and token.subject.casefold() in folded_names
            ]
        return receipt


def _list_remaining_data(log_result: LogErasureResult) -> list[str]:
    """Describe what erasing a person leaves, without naming them."""
    remaining = list(REMAINING_PERSON_DATA)
    remaining += [
        f"their {key}, which others may share: in other records, and as a pseudonym in ClickHouse"
        for key in log_result.kept_keys
    ]
    if log_result.holds:
        remaining.append("held records; erase the run or identifier of any that lacks the requested name")
    return remaining


def _is_fully_held(log_result: LogErasureResult) -> bool:
    return bool(log_result.holds) and not (log_result.records or log_result.vault or log_result.notes)


def _is_logged(log: AuditLog, request: ErasureRequest, log_result: LogErasureResult) -> bool:
    """Return whether `log` already records the erasure that `request` describes."""
    log_state = log.reader.read_log_state()
    if request.kind == "person":
        erasure = log_state.erased_people.get(log.secrets.compute_person_tag(request.name))
        return erasure is not None and erasure.received >= int(request.id.partition("-")[0])
    erased_run = log_state.find_erased_run(log.secrets.compute_tag(request.name))
    trace_tags = set(map(log.secrets.compute_tag, request.identifiers - set(log_result.other_run_trace_ids)))
    return erased_run is not None and erased_run.run.traces >= trace_tags - {erased_run.run.tag}


def _find_mentioned_texts(log: AuditLog, texts: Collection[str]) -> set[str]:
    """Return those of `texts` that occur in a non-event entry whose category is not `record`."""
    notes = (str(entry.body) for entry in log.reader.iter_records() if entry.category != "record")
    return {text for note in notes for text in texts if text in note}


def _find_tenant_wide_holds(log: AuditLog) -> list[int]:
    holds = log.reader.read_log_state().get_active_holds()
    return [
        hold.index
        for hold in holds
        if (hold.control.run, hold.control.since, hold.control.until) == (None, None, None)
    ]


def _find_holds_on_rows(log: AuditLog, row_stats: RunRowStats) -> list[int]:
    """Return the holds whose time range overlaps the run's rows. They may cover none of its audit events."""
    return [
        hold.index
        for hold in log.reader.read_log_state().get_active_holds()
        if row_stats.row_count
        and not hold.control.run
        and (hold.control.since or 0) <= row_stats.last_received
        and (hold.control.until is None or row_stats.first_received < hold.control.until)
    ]


def _build_hold_error(holds: Collection[int]) -> RefusedError:
    return RefusedError(f"blocked until hold {', '.join(map(str, sorted(holds)))} is released")
