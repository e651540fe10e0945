"""Finds gaps in the sequence numbers of events, which show that an event is missing.

A producer may have one counter for each run, or one for all its runs, and does not report which. If no two of
its runs use the same number, the counter is assumed to be shared, and gaps between runs count too. Numbers
missing before the first or after the last recorded event cannot be detected.

`counter_gaps` has the rules for the counters that coding agents keep for themselves.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import pairwise

from msgspec import Struct

from spanledger_audit.evidence.checks.counter_gaps import CounterEndpoint, CounterTracker
from spanledger_audit.evidence.checks.findings import Finding
from spanledger_audit.evidence.joining.counters import get_counter_number
from spanledger_audit.evidence.model import Citation, Run, RunEvent

type _ProducerKey = str | tuple[str, str]  # the producer's name or, if it has none, the run id and service


class _Endpoint(Struct, order=True, gc=False):
    """The first or last event of a range."""

    number: int
    received: int
    time: int
    citation: Citation
    event_id: str


class _SequenceRange(Struct, order=True, gc=False):
    """Consecutive sequence numbers of one producer in one run. Both endpoints are included."""

    first: _Endpoint
    last: _Endpoint
    run_id: str


class SequenceTracker:
    """Collects the ranges of sequence numbers in each run. Call `find_gaps` after adding all runs."""

    def __init__(self) -> None:
        self._ranges_by_producer: defaultdict[_ProducerKey, list[_SequenceRange]] = defaultdict(list)
        # The first and last received time of each run with retired records, by run id.
        self._retired_periods: dict[str, tuple[int, int]] = {}
        self._counter_tracker = CounterTracker()

    def add_run(self, run: Run) -> None:
        self._counter_tracker.add_run(run)
        if run.retired:
            self._retired_periods[run.id] = run.first_received, run.last_received
        events_by_producer: defaultdict[_ProducerKey, dict[int, RunEvent]] = defaultdict(dict)
        for event in run.events:
            facts = event.facts
            if facts.sequence is not None and get_counter_number(facts) is None:
                events_by_producer[facts.producer or (run.id, facts.service)][facts.sequence] = event
        for producer, events_by_number in events_by_producer.items():
            for first, last in _find_consecutive_ranges(events_by_number):
                self._ranges_by_producer[producer].append(
                    _SequenceRange(
                        _make_endpoint(first, events_by_number[first]),
                        _make_endpoint(last, events_by_number[last]),
                        run.id,
                    )
                )

    def merge_ranges(self, other: SequenceTracker) -> None:
        """Add the state of `other`, which must have tracked different runs."""
        self._counter_tracker.merge_results(other._counter_tracker)
        self._retired_periods |= other._retired_periods
        for producer, ranges in other._ranges_by_producer.items():
            self._ranges_by_producer[producer] += ranges

    def find_gaps(self) -> Iterator[Finding]:
        """Yield a `sequence_gap` for each gap that neither retired records nor other runs can explain."""
        for gap in self._counter_tracker.find_gaps(self._retired_periods.values()):
            yield _make_gap_finding(gap.before, gap.after, gap.run_id)
        for producer, ranges in self._ranges_by_producer.items():
            if len(ranges) == 1:
                continue
            ranges.sort()
            # Overlapping ranges show that each run has its own counter.
            is_shared = all(before.last.number < after.first.number for before, after in pairwise(ranges))
            if not is_shared:
                ranges.sort(key=lambda sequence_range: sequence_range.run_id)
            spans_runs = is_shared and len({sequence_range.run_id for sequence_range in ranges}) > 1
            for before, after in pairwise(ranges):
                is_gap = (
                    is_shared or before.run_id == after.run_id
                ) and after.first.number - before.last.number > 1
                if not is_gap or self._may_be_retired(before, after, spans_runs):
                    continue
                if isinstance(producer, str) or not self._is_filled_by_other_runs(
                    producer[1], before.last, after.first
                ):
                    yield _make_gap_finding(before.last, after.first, after.run_id)

    def _is_filled_by_other_runs(self, service: str, before: _Endpoint, after: _Endpoint) -> bool:
        """Return whether other runs of `service` have exactly the numbers between `before` and `after`.

        Without a producer name, one counter may serve all of a service's concurrent runs. The ranges that
        fill the gap must lie within it in both number and time. A run with its own counter does not qualify,
        because its range extends outside the gap.
        """
        ranges_by_first_number = self._unnamed_ranges.get(service, {})
        while before.number + 1 < after.number:
            candidates = ranges_by_first_number.get(before.number + 1, [])
            index = bisect_left(candidates, before.time, key=lambda candidate: candidate.first.time)
            if index == len(candidates) or candidates[index].last.time > after.time:
                return False
            before = candidates[index].last
        return before.number < after.number

    @cached_property
    def _unnamed_ranges(self) -> dict[str, dict[int, list[_SequenceRange]]]:
        """The ranges without a producer name, by service and first number, in time order."""
        ranges_with_service = [
            (sequence_range, producer[1])
            for producer, ranges in self._ranges_by_producer.items()
            if isinstance(producer, tuple)
            for sequence_range in ranges
        ]
        ranges_with_service.sort(key=lambda pair: (pair[0].first.time, pair[0].run_id))
        ranges_by_service: dict[str, dict[int, list[_SequenceRange]]] = {}
        for sequence_range, service in ranges_with_service:
            ranges_by_first_number = ranges_by_service.setdefault(service, {})
            ranges_by_first_number.setdefault(sequence_range.first.number, []).append(sequence_range)
        return ranges_by_service

    def _may_be_retired(self, before: _SequenceRange, after: _SequenceRange, spans_runs: bool) -> bool:
        """Return whether the events between `before` and `after` may have been retired.

        They may if either range's run has retired records. If the counter `spans_runs`, any run with retired
        records whose received times overlap the gap counts too.
        """
        if before.run_id in self._retired_periods or after.run_id in self._retired_periods:
            return True
        start, end = sorted((before.last.received, after.first.received))
        return spans_runs and any(
            first <= end and last >= start for first, last in self._retired_periods.values()
        )


def _find_consecutive_ranges(numbers: Collection[int]) -> Iterable[tuple[int, int]]:
    """Return the first and last number of each consecutive range in `numbers`, which must be distinct."""
    lowest, highest = min(numbers), max(numbers)
    if highest - lowest + 1 == len(numbers):
        return ((lowest, highest),)
    first_numbers = sorted(number for number in numbers if number - 1 not in numbers)
    last_numbers = sorted(number for number in numbers if number + 1 not in numbers)
    return zip(first_numbers, last_numbers, strict=True)


def _make_endpoint(number: int, event: RunEvent) -> _Endpoint:
    return _Endpoint(number, event.received, event.facts.time, event.citation, event.facts.event_id)


def _make_gap_finding(
    before: _Endpoint | CounterEndpoint, after: _Endpoint | CounterEndpoint, run_id: str
) -> Finding:
    first_missing, last_missing = before.number + 1, after.number - 1
    message = (
        f"the event with sequence number {first_missing} is missing"
        if first_missing == last_missing
        else f"the events with sequence numbers {first_missing} to {last_missing} are missing"
    )
    # A gap at the start of a run has only the event after it.
    endpoints = (after,) if before.citation is after.citation else (after, before)
    return Finding(
        "sequence_gap",
        run_id,
        message,
        after.time,
        tuple(endpoint.citation for endpoint in endpoints),
        tuple(endpoint.event_id for endpoint in endpoints),
    )
