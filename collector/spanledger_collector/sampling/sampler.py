"""Samples one request's spans, and sets each span's threshold and weight.

A weight is final, and depends only on this request. An unsampled span has weight 0 even if it is rescued
later, because the sampled spans of similar runs, which are stored by then, already represent it.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from spanledger_audit.run_membership import get_named_run_id
from spanledger_collector.limits.settings import MAX_KEY_LENGTH
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord
from spanledger_collector.sampling import keep_policy, threshold
from spanledger_collector.sampling.budget import MAX_FAMILIES, OVERFLOW_FAMILY, SamplingRates, SpanCounts
from spanledger_collector.sampling.settings import SamplingSettings
from spanledger_semconv.attributes import TASK_FAMILY
from spanledger_storage.schema.rows import LogRow, SpanRow

SAMPLE_RATE_KEY = "SampleRate"
_MAX_WEIGHT = 2**56
_TRACE_STATE_CACHE_SIZE = 256


class _SamplingDecision(Struct, gc=False):
    trace_state: str
    weight: int  # 0 if the span is not sampled
    fraction: float = 0  # the fractional part of the weight
    has_upstream_threshold: bool = False  # if so, it takes precedence over the span's own SampleRate


class Sampler:
    """Samples one request at `rates`.

    Afterwards `keep_decisions` has the trace id and run of each keep decision, and `span_counts` has the
    counts by family to charge to the budget.
    """

    def __init__(self, settings: SamplingSettings, rates: SamplingRates) -> None:
        self._known_errors = settings.known_errors
        self._rates = rates
        self._kept_ids: set[str] = set()  # the traces and runs that have a keep decision
        self._families_by_trace: dict[str, str] = {}  # for traces with a span that has TASK_FAMILY
        self.keep_decisions: set[tuple[str, str]] = set()
        self.span_counts: dict[str, SpanCounts] = {}

    def detect_failures(
        self,
        records: Sequence[TelemetryRecord],
        rows: Sequence[SpanRow] | Sequence[LogRow],
        observations: Sequence[Sequence[Observation]],
    ) -> list[int]:
        """Record the keep decisions for `records`, and return the indexes of the failures among them."""
        failure_indexes = keep_policy.find_failure_indexes(records, observations)
        for index in failure_indexes:
            row, record_observations = rows[index], observations[index]
            if keep_policy.should_keep_run(records[index], record_observations, self._known_errors):
                events = (
                    observation.facts
                    for observation in record_observations
                    if isinstance(observation, ObservedEvent)
                )
                for run in {row.run, *map(get_named_run_id, events)}:
                    self.keep_decisions.add((row.trace_id, run))
                    self._kept_ids.update(filter(None, (row.trace_id, run)))
        return failure_indexes

    def sample_spans(
        self, family: str, rows: list[SpanRow], failure_indexes: Sequence[int]
    ) -> tuple[list[SpanRow], list[SpanRow]]:
        """Split `rows` into sampled and unsampled spans. `family` is the task family of their resource."""
        families = self._resolve_families(rows, family[:MAX_KEY_LENGTH])
        for name, count in Counter(families).items():
            self._get_family_counts(name).spans += count
        for index in failure_indexes:
            self._get_family_counts(families[index]).errors += 1
        if not self._rates:
            for row in [row for row in rows if "th:" in row.trace_state]:
                _apply_decision(row, _decide_sampling(row.trace_id, row.trace_state, 1))
            return rows, []

        kept_ids, default_rate = self._kept_ids, self._rates.get(OVERFLOW_FAMILY, 1)
        kept_ids.update(row.trace_id for row in rows if row.run in kept_ids)
        rates = [
            1 if row.trace_id in kept_ids else self._rates.get(name, default_rate)
            for row, name in zip(rows, families, strict=True)
        ]
        for index in failure_indexes:
            rates[index] = 1
        sampled_rows: list[SpanRow] = []
        unsampled_rows: list[SpanRow] = []
        decisions: dict[tuple[str, str, int], _SamplingDecision] = {}
        for row, rate in zip(rows, rates, strict=True):
            cache_key = row.trace_id, row.trace_state, rate
            decision = decisions.get(cache_key) or decisions.setdefault(
                cache_key, _decide_sampling(*cache_key)
            )
            if decision.weight:
                _apply_decision(row, decision)
                sampled_rows.append(row)
            else:
                row.trace_state, row.span_attributes[SAMPLE_RATE_KEY] = decision.trace_state, "0"
                unsampled_rows.append(row)
        return sampled_rows, unsampled_rows

    def _resolve_families(self, rows: Sequence[SpanRow], default: str) -> list[str]:
        families_by_trace = self._families_by_trace
        for row in [row for row in rows if TASK_FAMILY in row.span_attributes]:
            families_by_trace[row.trace_id] = row.span_attributes[TASK_FAMILY][:MAX_KEY_LENGTH] or default
        return (
            [families_by_trace.get(row.trace_id, default) for row in rows]
            if families_by_trace
            else [default] * len(rows)
        )

    def _get_family_counts(self, family: str) -> SpanCounts:
        if family not in self.span_counts and len(self.span_counts) >= MAX_FAMILIES:
            family = OVERFLOW_FAMILY
        return self.span_counts.setdefault(family, SpanCounts())


def _decide_sampling(trace_id: str, trace_state: str, rate: int) -> _SamplingDecision:
    """Apply `rate` on top of any upstream threshold in `trace_state`."""
    state = _parse_trace_state(trace_state)
    randomness = threshold.get_randomness(trace_id, state)
    has_upstream_threshold = state.threshold is not None and randomness >= state.threshold
    if state.threshold is not None and not has_upstream_threshold:
        # No consistent sampler kept this span, so its probability is unknown, and its randomness unreliable.
        return _SamplingDecision(state.format_with_threshold(None), 1)
    new_threshold = threshold.scale_threshold(state.threshold or 0, rate)
    if randomness < new_threshold:
        return _SamplingDecision(trace_state and state.format_with_threshold(None), 0)
    return _SamplingDecision(
        state.format_with_threshold(new_threshold),
        *threshold.compute_adjusted_count(new_threshold),
        has_upstream_threshold,
    )


def _apply_decision(row: SpanRow, decision: _SamplingDecision) -> None:
    weight, attributes = decision.weight, row.span_attributes
    if decision.fraction and threshold.should_round_up(decision.fraction, row.span_id):
        weight += 1
    if SAMPLE_RATE_KEY in attributes and not decision.has_upstream_threshold:
        upstream_rate = attributes[SAMPLE_RATE_KEY]  # from an upstream sampler that writes no threshold
        weight = min(weight * int(upstream_rate), _MAX_WEIGHT) if upstream_rate.isdecimal() else weight
    row.trace_state, attributes[SAMPLE_RATE_KEY] = decision.trace_state, str(weight)


_parse_trace_state = lru_cache(_TRACE_STATE_CACHE_SIZE)(threshold.parse_trace_state)
