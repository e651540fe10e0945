"""Operations that give stored runs to the eval harness, and record its results in the audit log."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, convert

from spanledger_audit.evidence import Run
from spanledger_audit.evidence.joining.counters import get_counter_number
from spanledger_audit.evidence.lookup import load_run
from spanledger_audit.evidence.scan.stream import join_stored
from spanledger_audit.evidence.selection import run_matches
from spanledger_common.errors import InvalidInputError
from spanledger_evals.results.model import FORMAT_VERSION
from spanledger_evals.results.recorded import RESULT_RECORD_KIND, RecordedResult
from spanledger_evals.traces.trial import Trace
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
from spanledger_server.operations.audit import EventFilterArguments
from spanledger_server.peers import run_content
from spanledger_server.results.audit import format_rfc3339
lazy from spanledger_collector.privacy.scrub import Scrubber
lazy from spanledger_evals.traces import stored_runs
lazy from spanledger_evals.traces.telemetry import collect_findings_by_run

MAX_RESULT_BYTES = 32 << 20


class ListTracesArguments(EventFilterArguments, kw_only=True):
    tasks: Annotated[
        tuple[str, ...],
        Meta(description="Task ids or run ids to select. A single id also selects runs without a task."),
    ] = ()


class RevealTracesArguments(ListTracesArguments, kw_only=True):
    purpose: Annotated[str, Meta(description="Recorded in the audit log.")]


class RecordResultArguments(OperationArguments, kw_only=True):
    result: RecordedResult


class LoggedResult(Struct):
    index: Annotated[int, Meta(description="Index of the entry in the audit log.")]
    received: str
    by: Annotated[str | None, Meta(description="The subject that recorded it.")]
    result: RecordedResult


@operation("eval.traces", Role.AUDITOR)
def list_traces(call: OperationCall[ReaderContext], arguments: ListTracesArguments) -> Iterator[Trace]:
    """List stored runs as traces to score, without their content."""
    return _iter_traces(call, arguments, None)


@operation("eval.reveal", Role.AUDITOR, is_mutating=True)
def reveal_traces(call: OperationCall[WriterContext], arguments: RevealTracesArguments) -> Iterator[Trace]:
    """List stored runs as traces to score, with their content from the vault."""
    return _iter_traces(call, arguments, arguments.purpose)


@operation(
    "eval.record",
    Role.TESTER,
    Role.ADMIN,
    is_mutating=True,
    creates_data_dir=True,
    get_max_argument_bytes=lambda _: MAX_RESULT_BYTES,
)
def record_result(call: OperationCall[WriterContext], arguments: RecordResultArguments) -> Iterator[int]:
    """Record an eval result in the audit log, and get the index of its entry."""
    result = arguments.result
    if result.version != FORMAT_VERSION:
        raise InvalidInputError(
            f"the result has version {result.version}, and this server requires {FORMAT_VERSION}"
        )
    # An agent's name is often its command line, which can contain secrets.
    scrub_text = Scrubber(call.context.logs.load_secrets(call.tenant)).scrub_text
    result.agent = scrub_text(result.agent)
    if result.comparison:
        result.comparison.baseline_agent = scrub_text(result.comparison.baseline_agent)
    yield call.context.tenants.get_log(call.tenant).append_record(
        RESULT_RECORD_KIND, result, by=call.caller.subject
    )


@operation("eval.results", Role.VIEWER)
def list_results(call: OperationCall[ReaderContext], arguments: OperationArguments) -> Iterator[LoggedResult]:
    """List the recorded eval results."""
    return read_logged_results(call)


def read_logged_results(call: OperationCall[ReaderContext]) -> Iterator[LoggedResult]:
    for entry in call.context.logs.create_reader(call.tenant).iter_records(RESULT_RECORD_KIND):
        if entry.body is not None:
            yield LoggedResult(
                entry.index, format_rfc3339(entry.received), entry.by, convert(entry.body, RecordedResult)
            )


def _iter_traces(
    call: OperationCall[ReaderContext], arguments: ListTracesArguments, purpose: str | None
) -> Iterator[Trace]:
    """Yield the matching runs as traces. With a `purpose`, include their content from the vault."""
    reader = call.context.get_peers().create_union_reader(call.tenant, by_run=True)
    settings = call.get_tenant_settings()
    call.record_access("eval", arguments, run=arguments.run)
    tasks, entry_filter = set(arguments.tasks), arguments.to_filter()
    requested_run = load_run(reader, arguments.run) if arguments.run else None
    trial_runs: list[Run] = []

    def iter_runs_and_collect_trials() -> Iterator[Run]:
        """Yield every run that the checks need, and append the matching ones to `trial_runs`."""
        for run in (
            [requested_run] if requested_run and _is_independent(requested_run) else join_stored(reader)
        ):
            if (
                (not requested_run or run.id == requested_run.id)
                and _is_trial(run, tasks)
                and run_matches(run, entry_filter)
            ):
                trial_runs.append(run)
            yield run

    findings = collect_findings_by_run(iter_runs_and_collect_trials(), settings.rules)
    content = {}
    if purpose is not None:
        citations = (event.citation for run in trial_runs for event in run.events)
        content = run_content.reveal_content(
            call.context.get_peers(),
            call.context.get_access_log(call.tenant),
            call.tenant,
            citations,
            by=call.caller.subject,
            purpose=purpose,
        )
    yield from stored_runs.build_traces(trial_runs, content, settings.dialects, findings)


def _is_independent(run: Run) -> bool:
    """Return whether `run` has no sequence number or decision id, through which findings span runs."""
    return not any(
        facts.sequence is not None or facts.decision_id or get_counter_number(facts) is not None
        for facts in (event.facts for event in run.events)
    )


def _is_trial(run: Run, tasks: set[str]) -> bool:
    task = run.get_label("task_id")
    return not tasks or (task or run.id) in tasks or (len(tasks) == 1 and not task)
