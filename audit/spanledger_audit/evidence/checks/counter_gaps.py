"""Finds gaps in the counters that emitters keep for themselves, which `joining.counters` reads."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from spanledger_audit.evidence.joining.counters import COUNTERS_BY_DIALECT, split_into_epochs
from spanledger_audit.evidence.model import CLOCK_TOLERANCE_NS, Citation, Run, RunEvent

# The longest assumed interval between two consecutive sessions of one process.
MAX_IDLE_INTERVAL_NS = 7 * 24 * 3600 * 10**9


class CounterEndpoint(NamedTuple):
    """The event on one side of a gap."""

    number: int
    time: int  # when the record was emitted
    citation: Citation
    event_id: str
    received: int


class CounterGap(NamedTuple):
    run_id: str
    dialect: str
    before: CounterEndpoint  # if `starts_process`, its number is the one before the counter's first
    after: CounterEndpoint
    starts_process: bool


class _NumberRange(NamedTuple):
    """Consecutive numbers in one run."""

    first_number: int
    first_time: int
    last_time: int
    run_id: str


class CounterTracker:
    """Collects each run's ranges and gaps. Call `find_gaps` after adding all runs."""

    def __init__(self) -> None:
        self._gaps: list[CounterGap] = []
        # By dialect and last number.
        self._ranges: defaultdict[tuple[str, int], list[_NumberRange]] = defaultdict(list)

    def add_run(self, run: Run) -> None:
        for dialect in COUNTERS_BY_DIALECT.keys() & {event.facts.dialect for event in run.events}:
            self._add_events(run, dialect, [event for event in run.events if event.facts.dialect == dialect])

    def merge_results(self, other: CounterTracker) -> None:
        """Add the state of `other`, which must have tracked different runs."""
        self._gaps += other._gaps
        for key, ranges in other._ranges.items():
            self._ranges[key] += ranges

    def find_gaps(self, retired_periods: Collection[tuple[int, int]]) -> Iterator[CounterGap]:
        """Yield the gaps whose numbers no other session of the same process can have used.

        `retired_periods` has the first and last received time of each run with retired records.
        """
        return (gap for gap in self._gaps if not self._is_filled_by_other_runs(gap, retired_periods))

    def _add_events(self, run: Run, dialect: str, events: list[RunEvent]) -> None:
        counter = COUNTERS_BY_DIALECT[dialect]

        def add_gap(
            before: RunEvent, before_number: int, after: RunEvent, number: int, starts_process: bool
        ) -> None:
            # Beside an event without `sequence`, a record that is no audit event was never signed.
            is_complete = counter.counts_only_events or None not in (
                before.facts.sequence,
                after.facts.sequence,
            )
            if is_complete and not run.retired:
                endpoints = _make_endpoint(before_number, before), _make_endpoint(number, after)
                self._gaps.append(CounterGap(run.id, dialect, *endpoints, starts_process))

        previous_number, previous_event = 0, None
        for epoch in split_into_epochs(events):
            numbers = sorted(epoch)
            first = numbers[0]
            is_continuation = previous_event is not None and first == previous_number + 1
            if first > counter.first_number and not is_continuation:
                add_gap(previous_event or epoch[first], counter.first_number - 1, epoch[first], first, True)
            for number, next_number in pairwise([*numbers, -1]):
                if next_number != number + 1:
                    self._ranges[dialect, number].append(
                        _NumberRange(first, epoch[first].end, epoch[number].end, run.id)
                    )
                    first = next_number
                if next_number > number + 1:
                    add_gap(epoch[number], number, epoch[next_number], next_number, False)
            previous_number, previous_event = numbers[-1], epoch[numbers[-1]]

    def _is_filled_by_other_runs(self, gap: CounterGap, retired_periods: Collection[tuple[int, int]]) -> bool:
        """Return whether ranges of other runs cover exactly the numbers of `gap`, and lie within its time.

        If `gap.starts_process`, the process may be older than the run, so only the end of the gap limits the
        time. An earlier session's numbers may then also be in one of `retired_periods`.
        """
        start_time = 0 if gap.starts_process else gap.before.time - CLOCK_TOLERANCE_NS
        end_times = {gap.after.number - 1: gap.after.time}  # by the number at which a range must end
        while end_times:
            number = max(end_times)
            if number == gap.before.number:
                return True
            end_time = end_times.pop(number) + CLOCK_TOLERANCE_NS
            if gap.starts_process and any(
                first <= gap.after.received and last >= end_time - MAX_IDLE_INTERVAL_NS
                for first, last in retired_periods
            ):
                return True
            for candidate in self._ranges.get((gap.dialect, number), ()):
                if (
                    candidate.run_id != gap.run_id
                    and candidate.first_number > gap.before.number
                    and start_time <= candidate.first_time
                    and candidate.last_time <= end_time
                ):
                    previous = candidate.first_number - 1
                    end_times[previous] = max(end_times.get(previous, 0), candidate.first_time)
        return False


def _make_endpoint(number: int, event: RunEvent) -> CounterEndpoint:
    return CounterEndpoint(number, event.end, event.citation, event.facts.event_id, event.received)
