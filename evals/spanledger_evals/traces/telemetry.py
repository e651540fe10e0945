"""Builds traces from OTLP with the collector's dialects and the audit log's join. No content is filtered."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import UNSET, structs

from spanledger_analysis.prices import PriceOverrides, compute_call_cost
from spanledger_audit.events import Identities
from spanledger_audit.evidence import Effect, Rules, Run, RunEvent, check, join, unlogged
from spanledger_audit.evidence.joining.membership import RunResolver
from spanledger_audit.run_membership import RunName, build_run_link
from spanledger_collector.dialects import DialectSettings, TelemetryReader, values
from spanledger_collector.dialects.conventions.mlflow import decode_identifiers
from spanledger_collector.dialects.root_spans import RootKind
from spanledger_collector.dialects.run_ids import declares_run_id
from spanledger_collector.dialects.tool_arguments import unwrap_arguments
from spanledger_collector.observations import ModelCall, Observation, ObservedEvent
from spanledger_collector.otlp import decode
from spanledger_collector.otlp.files import read_requests
from spanledger_collector.records import RecordGroup, TelemetryRecord
from spanledger_common.errors import InvalidInputError
from spanledger_evals.traces.messages import extract_answer, has_tool_requests
from spanledger_evals.traces.trial import NO_TELEMETRY_REASON, Denial, ToolCall, Trace
from spanledger_storage.call_deduplication import select_counted_calls

NANOSECONDS_PER_MILLISECOND = 10**6
_CACHED_READERS = 8
_UNREPORTED_TOOLS_REASON = "the model asked for tools, and no call was reported; instrument the tools"

type FindingsByRun = dict[str, list[str]]  # by run id

_get_reader = lru_cache(_CACHED_READERS)(TelemetryReader)


class EventContent(NamedTuple):
    """The content of an audit event. A field is None if it was not sent or not stored."""

    arguments: Any = None
    result: Any = None
    answer: str | None = None


type ContentGetter = Callable[[RunEvent], EventContent]


class _ModelCallReport(ModelCall, kw_only=True):
    """A model call, with the ids, times and content of the record that reported it."""

    trace_id: str
    record_id: str  # the span id; empty for a log record, which cannot be a parent
    parent_span_id: str
    start: int
    end: int
    answer: str | None
    has_tool_requests: bool


class TraceBuilder:
    """Accumulates OTLP records, and builds traces from them. A resent record counts once."""

    def __init__(self, dialects: DialectSettings, rules: Rules, prices: PriceOverrides) -> None:
        self.loss_counts: Counter[str] = Counter()  # records that could not be read, by reason
        self._reader = _get_reader(dialects)
        self._rules = rules
        self._prices = prices
        self._record_hashes: set[int] = set()
        self._events: list[ObservedEvent] = []
        self._content: dict[int, EventContent] = {}  # by the `id` of an event's facts
        self._model_calls: list[_ModelCallReport] = []
        self._run_names: defaultdict[str, set[RunName]] = defaultdict(set)  # by trace id
        self._active_trace_ids: set[str] = set()  # the traces with agent activity
        self._plain_roots: dict[tuple[str, str], ObservedEvent] = {}  # by trace id and span id

    def add_file(self, path: Path) -> None:
        try:
            for request in read_requests(path):
                self.add_request(request)
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}: {error}") from None

    def add_request(self, request: decode.OtlpRequest) -> None:
        for group in decode.iter_record_groups(request, self.loss_counts):
            self.add_group(group)

    def add_group(self, group: RecordGroup) -> None:
        reader = self._reader.get_emitter_reader(group.emitter)
        for record in decode_identifiers(group.records):
            if record.trace_id and (run_id := reader.get_run_id(record)):
                is_declared = declares_run_id(record.attributes) or declares_run_id(group.emitter.resource)
                self._run_names[record.trace_id].add((run_id, is_declared))
            if observations := reader.read_observations(record):
                self._add_observations(record, observations)
            root_kind = reader.classify_root(record, observations)
            if observations or root_kind is RootKind.AGENT:
                self._active_trace_ids.add(record.trace_id)
            if root_kind is RootKind.PLAIN:
                self._plain_roots[record.trace_id, record.span_id] = reader.build_root_end(record)

    def build_merged_trace(self, gap: str = "") -> Trace:
        """Build one trace from all records, however many runs they name. `gap` is its default `Trace.gap`."""
        if not (self._events or self._model_calls):
            return Trace(gap=self._describe_loss() or NO_TELEMETRY_REASON)
        runs = self._join_runs()
        findings = collect_findings_by_run(runs, self._rules)
        trace = self._build_trace(runs, findings, self._model_calls, select_counted_calls(self._model_calls))
        trace.gap = trace.gap or gap
        return trace

    def build_run_traces(self) -> list[Trace]:
        """Build a trace for each run that has audit events."""
        runs = self._join_runs()
        findings = collect_findings_by_run(runs, self._rules)
        resolver = RunResolver(runs, self._run_names)
        reports = _group_calls_by_run(self._model_calls, resolver)
        counted_calls = _group_calls_by_run(select_counted_calls(self._model_calls), resolver)
        return [self._build_trace([run], findings, reports[run.id], counted_calls[run.id]) for run in runs]

    def _add_observations(self, record: TelemetryRecord, observations: Sequence[Observation]) -> None:
        record_hash = hash(decode.compute_fingerprint(record))
        if record_hash in self._record_hashes:
            return
        self._record_hashes.add(record_hash)
        for index, observation in enumerate(observations):
            if isinstance(observation, ModelCall):
                self._model_calls.append(_build_call_report(observation, record))
                continue
            facts = observation.facts
            facts.event_id = facts.event_id or f"{record_hash:x}.{index}"
            answer = extract_answer(record) if facts.type == "run.end" else None
            self._content[id(facts)] = EventContent(observation.arguments, observation.result, answer)
            self._events.append(observation)

    def _join_runs(self) -> list[Run]:
        roots = [root for root in self._plain_roots.values() if root.facts.trace_id in self._active_trace_ids]
        records = [
            unlogged(event.facts, Identities(actor=event.actor, approver=event.approver))
            for event in self._events + roots
        ]
        records += (
            unlogged(build_run_link(trace_id, run_name, "", 0))
            for trace_id in self._active_trace_ids
            for run_name in self._run_names.get(trace_id, ())
        )
        return join(records)

    def _build_trace(
        self,
        runs: list[Run],
        findings: FindingsByRun,
        reports: list[_ModelCallReport],
        counted_calls: list[_ModelCallReport],
    ) -> Trace:
        """`reports` includes duplicates, since either report of a call may be the one with its content."""
        trace = build_trace(
            runs, findings, lambda event: self._content.get(id(event.recorded_facts), EventContent())
        )
        trace.gap = trace.gap or self._describe_loss()
        has_tool_events = any(
            event.facts.tool or event.facts.delegate for run in runs for event in run.events
        )
        if not has_tool_events and any(report.has_tool_requests for report in reports):
            trace.gap = trace.gap or _UNREPORTED_TOOLS_REASON
        if trace.answer is None:
            answers = ((report.end, report.answer) for report in reports if report.answer)
            _, trace.answer = max(answers, default=(0, None))
        if counted_calls:
            trace.tokens = sum(call.input_tokens + call.output_tokens for call in counted_calls) or None
            costs = [compute_call_cost(call, call.start, self._prices) for call in counted_calls]
            trace.cost_usd = None if None in costs else trace.tool_cost_usd + sum(filter(None, costs))
        return trace

    def _describe_loss(self) -> str:
        return next((f"telemetry was lost: {reason}" for reason in self.loss_counts), "")


def collect_findings_by_run(runs: Iterable[Run], rules: Rules) -> FindingsByRun:
    """Check `runs` against `rules`. Pass all runs at once: a counter or an approval may span several."""
    findings: FindingsByRun = {}
    for finding in check(runs, rules).findings:
        findings.setdefault(finding.run_id, []).append(f"{finding.kind}: {finding.message}")
    return findings


def build_trace(runs: Sequence[Run], findings: FindingsByRun, get_content: ContentGetter) -> Trace:
    """Build one trace from the audit events of `runs`. The run that ends last gives its id and outcome."""
    if not runs:
        return Trace()
    effects = sorted((effect for run in runs for effect in run.effects), key=lambda effect: effect.facts.time)
    last_run = max(runs, key=lambda run: run.end)
    tool_costs = [effect.facts.cost_usd for effect in effects if effect.facts.cost_usd is not None]
    final_state, is_verified = _find_final_state(runs)
    return Trace(
        gap="some of the run's records were retired" if any(run.retired for run in runs) else "",
        run_id=last_run.id,
        task_id=last_run.get_label("task_id"),
        calls=[_build_tool_call(effect, get_content) for effect in effects],
        denials=[
            Denial(event.facts.tool, event.facts.time)
            for run in runs
            for event in run.decisions
            if event.facts.decision == "deny"
        ],
        attempts=[
            ToolCall(
                event.facts.tool, "unknown", _read_arguments([get_content(event)]), start=event.facts.time
            )
            for run in runs
            for event in _find_blocked_calls(run)
        ],
        findings=[finding for run in runs for finding in findings.get(run.id, ())],
        status=last_run.status,
        outcome=last_run.outcome,
        ended=last_run.ending.end if last_run.ending else None,
        final_state=final_state,
        verified=is_verified,
        answer=get_content(last_run.ending).answer if last_run.ending else None,
        latency_ms=(last_run.end - min(run.start for run in runs)) / NANOSECONDS_PER_MILLISECOND,
        cost_usd=sum(tool_costs) if tool_costs else None,
        tool_cost_usd=sum(tool_costs),
    )


def _build_call_report(call: ModelCall, record: TelemetryRecord) -> _ModelCallReport:
    return _ModelCallReport(
        **structs.asdict(call),
        trace_id=record.trace_id,
        record_id=record.span_id if record.kind == "span" else "",
        parent_span_id=record.parent_span_id,
        start=record.time or time.time_ns(),  # the collector also uses the time received
        end=record.time + record.duration,
        answer=extract_answer(record),
        has_tool_requests=has_tool_requests(record),
    )


def _group_calls_by_run(
    calls: Iterable[_ModelCallReport], resolver: RunResolver
) -> defaultdict[str, list[_ModelCallReport]]:
    calls_by_run = defaultdict(list)
    for call in calls:
        calls_by_run[resolver.resolve_run_id(call.trace_id, call.parent_span_id, call.run)].append(call)
    return calls_by_run


def _find_final_state(runs: Sequence[Run]) -> tuple[str, bool]:
    """Return `Trace.final_state` and `Trace.verified` for `runs`."""
    versions = [(effect, effect.facts.state_after) for run in runs for effect in run.effects]
    versions += [(commit, commit.facts.resource_version) for run in runs for commit in run.commits]
    produced = [(effect, version) for effect, version in versions if version and effect.status != "error"]
    if not produced:
        return "", False
    last_effect, version = max(produced, key=lambda pair: pair[0].facts.time)
    last_statuses = {
        event.facts.policy or event.facts.name: event.facts.status for event in last_effect.verifications
    }
    return version, set(last_statuses.values()) == {"ok"}


def _build_tool_call(effect: Effect, get_content: ContentGetter) -> ToolCall:
    contents = [get_content(report) for report in effect.reports]
    arguments, result = _read_arguments(contents), _read_result(contents)
    return ToolCall(effect.facts.tool, effect.status, arguments, result, effect.facts.time)


def _find_blocked_calls(run: Run) -> list[RunEvent]:
    """Return the reports of calls in `run` that were denied or paused for approval."""
    executed_ids = {id(report) for effect in run.effects for report in effect.reports}
    return [
        event
        for event in run.events
        if (event.facts.type == "effect" and id(event) not in executed_ids)
        or (event.facts.tool and event.facts.decision in ("deny", "require_approval"))
    ]


def _read_arguments(contents: Iterable[EventContent]) -> Any:
    """Return the arguments in the first of `contents` that has any, else UNSET."""
    arguments = next((content.arguments for content in contents if content.arguments is not None), UNSET)
    return unwrap_arguments(arguments)


def _read_result(contents: Iterable[EventContent]) -> Any:
    """Return the result in the first of `contents` that has one, else UNSET. JSON containers are decoded."""
    result = next((content.result for content in contents if content.result is not None), UNSET)
    return decoded if isinstance(decoded := values.parse_json(result), dict | list) else result
