"""Operations on the audit log's events joined into runs: effects, runs, findings and completeness."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from spanledger_audit.evidence import Rules, Run, compute_completeness
from spanledger_audit.evidence.checks.rules import RULES_RECORD_KIND
from spanledger_audit.evidence.lookup import load_run, load_runs
from spanledger_audit.evidence.scan.stream import join_stored
from spanledger_audit.evidence.scan.verified import check_verified
from spanledger_audit.evidence.selection import effect_matches, run_matches
from spanledger_audit.retention.peer_sync import find_missing_logs
from spanledger_audit.store.reader import MATCH_ALL, EntryFilter, LogReader, LogReaderBase
from spanledger_audit.verify import VerifiedRows, open_verified_rows
from spanledger_common.errors import NotFoundError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import (
    OperationArguments,
    OperationCall,
    PeriodArguments,
    operation,
)
from spanledger_server.operations.audit import EventFilterArguments
from spanledger_server.peers import run_content
from spanledger_server.results.evidence import (
    CheckResult,
    EffectRow,
    RunDetail,
    RunRow,
    build_check_result,
    build_effect_row,
    build_run_detail,
    build_run_row,
)

MAX_RUN_DETAILS = 200  # limit on the rows of `run.show`


class ShowRunArguments(OperationArguments, kw_only=True):
    run: str


class CheckEvidenceArguments(EventFilterArguments, kw_only=True):
    key: Annotated[str | None, Meta(description="The verifier key to trust. Defaults to the log's own.")] = (
        None
    )


class LoggedRules(msgspec.Struct):
    digest: str


@operation("audit.effects", Role.AUDITOR)
def list_effects(call: OperationCall[ReaderContext], arguments: EventFilterArguments) -> Iterator[EffectRow]:
    """List tool executions, each with its decision, approver and verifications."""
    call.record_access("effects", arguments, run=arguments.run)
    entry_filter = arguments.to_filter()
    yield from build_effect_rows(_load_candidate_runs(call, entry_filter), entry_filter)


def build_effect_rows(runs: Iterable[Run], entry_filter: EntryFilter) -> Iterator[EffectRow]:
    return (
        build_effect_row(run, effect)
        for run in runs
        for effect in run.effects
        if effect_matches(effect, entry_filter)
    )


@operation("run.list", Role.AUDITOR)
def list_runs(call: OperationCall[ReaderContext], arguments: EventFilterArguments) -> Iterator[RunRow]:
    """List runs."""
    call.record_access("runs", arguments, run=arguments.run)
    entry_filter, now = arguments.to_filter(), time.time_ns()
    yield from (
        build_run_row(run, now)
        for run in _load_candidate_runs(call, entry_filter)
        if run_matches(run, entry_filter)
    )


@operation("run.show", Role.AUDITOR)
def show_run(call: OperationCall[ReaderContext], arguments: ShowRunArguments) -> Iterator[RunDetail]:
    """Get a run's steps, effects and findings, followed by those of each run that it delegated to."""
    reader = call.context.get_peers().create_union_reader(call.tenant, by_run=True)
    runs = [load_run(reader, arguments.run)]
    run_ids, visited_names = {runs[0].id}, {runs[0].id}
    for run in runs:
        call.record_access("run", arguments, run=run.id)
        yield build_run_detail(run, call.get_tenant_settings().rules, time.time_ns())
        for child_name in run.children:  # a run id, or a session id that several runs can share
            if child_name in visited_names or len(visited_names) >= MAX_RUN_DETAILS:
                continue
            visited_names.add(child_name)
            for child_run in load_runs(reader, child_name):
                if child_run.id not in run_ids and len(runs) < MAX_RUN_DETAILS:
                    run_ids.add(child_run.id)
                    runs.append(child_run)


@operation("audit.check", Role.AUDITOR)
def check_evidence(
    call: OperationCall[ReaderContext], arguments: CheckEvidenceArguments
) -> Iterator[CheckResult]:
    """Verify the audit log, and check its runs against the tenant's rules."""
    reader = call.context.logs.create_reader(call.tenant)
    rules = call.get_tenant_settings().rules
    call.record_access("check", arguments, run=arguments.run)
    # A local command does not hold the write lock here, so it calls `audit.rules` when necessary.
    if not call.caller.is_local:
        _record_rules_if_changed(call)
    logs: list[VerifiedRows] = [open_verified_rows(reader.directory, arguments.key, progress=call.progress)]
    logs += call.context.get_peers().open_verified_rows(call.tenant)
    report, _ = check_verified(logs, rules, arguments.to_filter())
    result = build_check_result(report, rules, _are_rules_logged(reader, rules))
    result.missing_logs = find_missing_logs(
        log.read_log_state() for log in call.context.get_peers().create_union_reader(call.tenant).logs
    )
    yield result


@operation("audit.rules", Role.AUDITOR, is_mutating=True)
def record_rules(call: OperationCall[WriterContext], arguments: OperationArguments) -> Iterator[LoggedRules]:
    """Record the tenant's rules in the audit log, unless they are the last ones recorded."""
    yield LoggedRules(_record_rules_if_changed(call).compute_digest())


def build_completeness_report(call: OperationCall[ReaderContext], period: PeriodArguments) -> dict[str, Any]:
    """Return the row of the `completeness` report for the runs in `period`."""
    reader = call.context.logs.create_reader(call.tenant)
    rules = call.get_tenant_settings().rules
    period_filter, now = EventFilterArguments(start=period.start, end=period.end).to_filter(), time.time_ns()
    end = now if period_filter.until is None else min(period_filter.until, now)
    find_vault_citations = partial(run_content.find_vault_citations, call.context.get_peers(), call.tenant)
    report = compute_completeness(
        _load_candidate_runs(call, MATCH_ALL), period_filter.since or 0, end, rules, find_vault_citations
    )
    return msgspec.structs.asdict(report) | {"resends_ever": reader.get_duplicate_count()}


def _load_candidate_runs(call: OperationCall[ReaderContext], entry_filter: EntryFilter) -> Iterable[Run]:
    """Return a superset of the runs that match `entry_filter`."""
    reader = call.context.get_peers().create_union_reader(call.tenant, by_run=bool(entry_filter.run))
    return (
        _load_run_if_present(reader, entry_filter.run)
        if entry_filter.run
        else join_stored(reader, entry_filter, call.progress)
    )


def _load_run_if_present(reader: LogReaderBase, run_id: str) -> list[Run]:
    try:
        return [load_run(reader, run_id)]
    except NotFoundError:
        return []


def _are_rules_logged(reader: LogReader, rules: Rules) -> bool:
    """Return whether `rules` are the last ones recorded, or the defaults if none are recorded."""
    digests = [
        Rules().compute_digest(),
        *(entry.body and entry.body["digest"] for entry in reader.iter_records(RULES_RECORD_KIND)),
    ]
    return bool(digests[-1] == rules.compute_digest())


def _record_rules_if_changed(call: OperationCall[ReaderContext]) -> Rules:
    log = call.context.get_access_log(call.tenant)
    rules = call.get_tenant_settings().rules
    with log.lock_writes():
        if not _are_rules_logged(log.reader, rules):
            log.append_record(
                RULES_RECORD_KIND,
                {"digest": rules.compute_digest(), "rules": msgspec.to_builtins(rules)},
                by=call.caller.subject,
            )
    return rules
