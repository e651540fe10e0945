"""Builds the rows of `run_summaries` and `tool_call_summaries` from a joined run and its model calls."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct

from spanledger_analysis.attribution import (
    classify_failure,
    extract_corrections,
    is_unknown_error,
)
from spanledger_analysis.summaries import timing
from spanledger_analysis.summaries.model_calls import StoredModelCall
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.evidence import Rules, Run, RunEvent, check_run
from spanledger_audit.evidence.failure import get_verifier_name, is_false_completion
from spanledger_audit.evidence.joining.decisions import is_approval
from spanledger_audit.store.reader import NonEventEntry
from spanledger_collector.dialects.keys import USER_KEYS
from spanledger_collector.privacy import compute_pseudonym
from spanledger_semconv import attributes as semconv
from spanledger_storage.schema.summary_rows import RunRow, SummaryRow, ToolCallRow

MAX_TRACE_IDS = 1000
MAX_INT64 = 2**63 - 1
MAX_AMOUNT = 1e15  # of dollars or minutes, so that no sum of them overflows

_AMOUNT_FIELDS = {  # the attributes in which an agent reports an amount, and their RunRow fields
    semconv.TASK_VALUE_USD: "value_usd",
    semconv.TASK_LOSS_USD: "loss_usd",
    semconv.TASK_LABOR_SAVED_MINUTES: "labor_saved_minutes",
    semconv.TASK_HUMAN_MINUTES: "human_minutes",
}
_REPORTED_ATTRIBUTES = frozenset(
    (*_AMOUNT_FIELDS, semconv.REPOSITORY_SIZE, semconv.CHECKPOINT_RESTORED, semconv.RUN_TAKEOVER)
)
_TOKEN_FIELDS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_get_token_counts = attrgetter(*_TOKEN_FIELDS)
_get_shared_fields = attrgetter(*SummaryRow.__struct_fields__)


class RunSummarizer(Struct, frozen=True):
    """Builds one tenant's rows. `secrets` derives their keys and pseudonyms, and `rules` their findings."""

    tenant: str
    secrets: TenantSecrets
    rules: Rules

    def build_rows(
        self,
        run: Run,
        calls: Sequence[StoredModelCall],
        labels: Mapping[str, str],
        annotations: Sequence[NonEventEntry],
    ) -> tuple[RunRow, list[ToolCallRow]]:
        """Return the row of `run` and those of its tool calls. Either its events or `calls` can be empty."""
        row = self._build_base_row(run, calls, labels)
        _add_durations(row, run, calls)
        _add_reported_values(row, run)
        if calls:
            _add_usage(row, run, calls)
        if run.decisions:
            _add_decisions(row, run)
        if run.verifications:
            _add_verifiers(row, run)
        if run.events and (findings := check_run(run, self.rules)):
            row.findings = tuple(sorted({finding.kind for finding in findings}))
        if run.events and (
            failure := classify_failure(run, extract_corrections(annotations) if annotations else ())
        ):
            row.attributed, row.failure_class = True, failure.failure_class
            row.failure_confidence = failure.confidence
            row.failure_cluster, row.failure_title = failure.cluster, failure.title
        tools = self._build_tool_rows(row, run)
        row.tools = tuple(sorted({tool.tool for tool in tools}))
        row.tool_calls = len(tools)
        row.tool_cost_usd = _sum_amounts([effect.facts.cost_usd for effect in run.effects])
        if errors := [tool for tool in tools if tool.status == "error"]:
            for tool, retry in zip(tools, timing.detect_tool_retries(run.effects), strict=True):
                tool.retry = retry
            row.tool_errors = len(errors)
            row.unknown_tool_errors = sum(tool.unknown_error for tool in errors)
            row.retries += sum(tool.retry for tool in tools)
        return row, tools

    def _build_base_row(
        self, run: Run, calls: Sequence[StoredModelCall], labels: Mapping[str, str]
    ) -> RunRow:
        """Return the row without its measures. Most values prefer the events to the model calls."""
        starts, ends = [call.time for call in calls], [call.time + call.duration for call in calls]
        if run.events:
            starts.append(run.start)
            ends.append(run.end)
        start = min(starts)
        all_trace_ids = run.trace_ids + [call.trace_id for call in calls]
        trace_ids = tuple(filter(None, dict.fromkeys(all_trace_ids)))[:MAX_TRACE_IDS]
        identities = [event.identities for event in run.events if event.identities]
        actor = _get_first_value(identities, "actor") or next(
            (
                name
                for identity in identities
                if identity.claimed
                for key in USER_KEYS
                if (name := identity.claimed.get(key))
            ),
            "",
        )
        task_id, ending = labels["task_id"], run.ending
        return RunRow(
            self.tenant,
            max([run.last_received] + [call.received for call in calls]),
            trace_ids[0] if trace_ids else "",
            run.id,
            start,
            self._compute_key(run.id),
            min(max(ends) - start, MAX_INT64),
            service_name=run.get_label("service") or _get_first_value(calls, "service"),
            version=labels["harness_version"]
            or _get_first_value(calls, "version")
            or run.get_label("service_version"),
            environment=run.get_label("environment"),
            team=_get_first_value(identities, "team") or _get_first_value(calls, "team"),
            actor=self._compute_pseudonym(actor) or _get_first_value(calls, "actor"),
            agent=run.get_label("agent") or _get_first_value(calls, "agent"),
            model=_find_most_frequent_model(calls) or run.get_label("model"),
            task_family=labels["task_family"],
            task_risk=labels["task_risk"],
            task_id=task_id,
            trace_ids=trace_ids,
            status=run.status,
            error_type=ending.facts.error_type if ending else "",
            ended=ending is not None,
            outcome=run.outcome,
            # An agent that declares no outcomes has only failures, which must not enter a success rate.
            graded=run.outcome != "unknown" and bool(task_id or (ending and ending.facts.outcome)),
            commits=len(run.commits),
            delegations=len(run.delegations),
        )

    def _build_tool_rows(self, row: RunRow, run: Run) -> list[ToolCallRow]:
        shared_values = _get_shared_fields(row)
        tools = []
        occurrence_counts: dict[str, int] = {}  # by event id
        for effect in run.effects:
            facts = effect.facts
            count = occurrence_counts[facts.event_id] = occurrence_counts.get(facts.event_id, 0) + 1
            tool = ToolCallRow(*shared_values)
            tool.key = self._compute_key(f"{run.id}/{facts.event_id}/{count}")
            tool.received = effect.reports[0].received
            tool.timestamp, tool.duration = facts.time, min(facts.duration, MAX_INT64)
            tool.trace_id, tool.span_id = facts.trace_id, facts.span_id
            tool.tool, tool.action = facts.tool, facts.action
            tool.status, tool.error_type = effect.status, facts.error_type
            tool.exit_code = facts.exit_code and max(-MAX_INT64, min(facts.exit_code, MAX_INT64))
            tool.unknown_error = is_unknown_error(effect)
            tool.approver = self._compute_pseudonym(effect.approver)
            if effect.decisions and (decision := effect.decision):
                tool.decision, tool.decided_by = _get_decision_outcome(decision), decision.facts.decided_by
            tools.append(tool)
        return tools

    def _compute_key(self, name: str) -> int:
        return int.from_bytes(self.secrets.compute_tag(name)[:8])

    def _compute_pseudonym(self, identity: str) -> str:
        return identity and compute_pseudonym(self.secrets, identity)


def _get_first_value(items: Iterable[object], field: str) -> str:
    for item in items:
        if text := getattr(item, field):
            return str(text)
    return ""


def _find_most_frequent_model(calls: Iterable[StoredModelCall]) -> str:
    counts: dict[str, int] = {}
    for call in calls:
        if call.model:
            counts[call.model] = counts.get(call.model, 0) + 1
    return max(counts, key=counts.__getitem__, default="")


def _sum_amounts(amounts: Iterable[float | None]) -> float | None:
    """Return the sum of the known `amounts`, each clamped to MAX_AMOUNT, or None if there are none."""
    clamped_amounts = [
        amount if abs(amount) <= MAX_AMOUNT else math.copysign(MAX_AMOUNT, amount)
        for amount in amounts
        if amount is not None
    ]
    return math.fsum(clamped_amounts) if clamped_amounts else None


def _get_decision_outcome(decision: RunEvent) -> str:
    return "allow" if is_approval(decision) else decision.facts.decision


def _add_usage(row: RunRow, run: Run, calls: Sequence[StoredModelCall]) -> None:
    for field, counts in zip(_TOKEN_FIELDS, zip(*map(_get_token_counts, calls), strict=True), strict=True):
        if total := sum(counts):
            setattr(row, field, min(total, MAX_INT64))
    costs = [call.cost_usd for call in calls]
    row.models = tuple(sorted({call.model for call in calls}))
    row.context_tokens = max([call.input_tokens for call in calls])
    row.model_calls, row.unpriced_calls, row.cost_usd = len(calls), costs.count(None), _sum_amounts(costs)
    failed_call_times = [call.time for call in calls if call.failed]
    failed_tool_times = [effect.facts.time for effect in run.effects if effect.status == "error"]
    if failed_call_times or failed_tool_times:
        retry_indexes = timing.find_calls_after(failed_call_times + failed_tool_times, calls) - {0}
        row.failed_model_calls, row.retries = (
            len(failed_call_times),
            len(timing.find_calls_after(failed_call_times, calls)),
        )
        row.retry_model_calls = len(retry_indexes)
        row.retry_cost_usd = _sum_amounts(costs[index] for index in retry_indexes) or 0.0


def _add_durations(row: RunRow, run: Run, calls: Sequence[StoredModelCall]) -> None:
    """Set the durations of `row`. Each instant counts once: as waiting, else model, else tool time."""
    periods = list(timing.find_wait_periods(run))
    waiting_time = timing.compute_union_duration(periods)
    periods += [(call.time, call.time + call.duration) for call in calls]
    with_models = timing.compute_union_duration(periods)
    periods += [(effect.facts.time, effect.facts.time + effect.facts.duration) for effect in run.effects]
    with_tools = timing.compute_union_duration(periods)
    row.waiting_time, row.critical_path = waiting_time, with_tools - waiting_time
    row.model_time, row.tool_time = with_models - waiting_time, with_tools - with_models


def _add_decisions(row: RunRow, run: Run) -> None:
    # A decision often names only its request, and only the request names the tool.
    tools = {
        key: facts.tool
        for facts in (event.facts for event in run.events if event.facts.tool)
        for key in (facts.decision_id, facts.call_id)
        if key
    }
    row.decisions, row.approvals = len(run.decisions), sum(map(is_approval, run.decisions))
    row.denied_tools = tuple(
        facts.tool or tools.get(facts.decision_id) or tools.get(facts.call_id) or facts.policy
        for facts in (decision.facts for decision in run.decisions)
        if facts.decision == "deny"
    )
    concerns = (decision.facts.attributes.get(semconv.POLICY_CONCERN) for decision in run.decisions)
    row.concerns = tuple(concern for concern in concerns if isinstance(concern, str))


def _add_verifiers(row: RunRow, run: Run) -> None:
    """Count results by verifier. A recheck repeats a resource version, and a flip changes its result."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    last_statuses: dict[tuple[str, str], str] = {}
    for facts in (event.facts for event in run.verifications):
        if facts.status in ("ok", "error"):
            name = get_verifier_name(facts)
            previous_status = (
                last_statuses.get((name, facts.resource_version)) if facts.resource_version else None
            )
            last_statuses[name, facts.resource_version] = facts.status
            count = counts[name]
            count["checks"] += 1
            count["failures"] += facts.status == "error"
            count["rechecks"] += previous_status is not None
            count["flips"] += previous_status not in (None, facts.status)
    if counts:
        row.verifiers = tuple(sorted(counts))
        for kind in ("checks", "failures", "rechecks", "flips"):
            setattr(row, f"verifier_{kind}", tuple(counts[name][kind] for name in row.verifiers))
    row.false_completion = is_false_completion(run)


def _add_reported_values(row: RunRow, run: Run) -> None:
    """Set the values that the agent reported on any event. The run's ending wins, then the latest event."""
    attribute_maps = [event.facts.attributes for event in run.events]
    if all(map(_REPORTED_ATTRIBUTES.isdisjoint, attribute_maps)):
        return
    row.restores = sum(attributes.get(semconv.CHECKPOINT_RESTORED) is True for attributes in attribute_maps)
    row.taken_over = any(attributes.get(semconv.RUN_TAKEOVER) is True for attributes in attribute_maps)
    reported_values = {key: value for attributes in attribute_maps for key, value in attributes.items()}
    if run.ending:
        reported_values |= run.ending.facts.attributes
    for key, field in _AMOUNT_FIELDS.items():
        setattr(row, field, _parse_amount(reported_values.get(key)))
    file_count = _parse_amount(reported_values.get(semconv.REPOSITORY_SIZE))
    row.repository_size = None if file_count is None or file_count < 0 else int(file_count)


def _parse_amount(value: Any) -> float | None:
    try:
        amount = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return amount if abs(amount) <= MAX_AMOUNT else None
