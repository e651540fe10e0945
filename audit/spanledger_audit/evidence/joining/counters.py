"""Reads the record counters that emitters keep for themselves.

Such a counter belongs to a process. It is shared by the sessions of that process, and restarts when a session
is resumed in another one.
"""

from collections.abc import Iterable
from typing import NamedTuple

from spanledger_audit.events import Facts
from spanledger_audit.evidence.model import CLOCK_TOLERANCE_NS, RunEvent


class CounterSpec(NamedTuple):
    attribute_key: str  # has the number in records that were signed without `Facts.sequence`
    first_number: int
    counts_only_events: bool  # if False, the log has every number only since `activity` events exist


COUNTERS_BY_DIALECT = {
    "claude-code": CounterSpec("event.sequence", 0, counts_only_events=False),
    "codex": CounterSpec("tool_result_seq", 1, counts_only_events=True),
}

type CounterEpoch = dict[int, RunEvent]  # one run's events from one process, by number


def get_counter_number(facts: Facts) -> int | None:
    """Return the emitter's own number for the log record that `facts` was read from, if it has one."""
    counter = COUNTERS_BY_DIALECT.get(facts.dialect)
    if counter is None or facts.basis == "declared" or facts.source != "log":
        return None
    number = facts.attributes.get(counter.attribute_key) if facts.sequence is None else facts.sequence
    if type(number) is str and number.isdecimal() and len(number) < 20:
        return int(number)
    return number if type(number) is int else None


def split_into_epochs(events: Iterable[RunEvent]) -> list[CounterEpoch]:
    """Divide the numbered `events` of one run and dialect at each restart of the counter, in time order.

    A restart is a `run.start`, a repeated number, or a lower number after more than CLOCK_TOLERANCE_NS.
    """
    entries = [
        (event.end, -1 if number is None else number, event)
        for event in events
        if (number := get_counter_number(event.facts)) is not None or event.facts.type == "run.start"
    ]
    # Of the events from one record, the one with `sequence` represents it.
    entries.sort(key=lambda entry: (*entry[:2], entry[2].facts.sequence is None))
    epochs: list[CounterEpoch] = [{}]
    highest_number = highest_time = -1
    for time, number, event in entries:
        epoch = epochs[-1]
        if number in epoch and epoch[number].end == time:
            continue
        is_late = number < highest_number and time > highest_time + CLOCK_TOLERANCE_NS
        if number < 0 or number in epoch or is_late:
            epochs.append(epoch := {})
            highest_number = -1
        if number >= 0:
            epoch[number] = event
        if number > highest_number:
            highest_number, highest_time = number, time
    return [epoch for epoch in epochs if epoch]
