"""Represents a run as a directed graph of its events."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

from spanledger_audit.evidence.model import Run


class Edge(NamedTuple):
    """A directed edge. `source` and `target` are indexes into `Run.events`.

    contains   from a span to a child span, or to a log record or span event on it
    causes     from an event to one that lists it in `depends_on`
    decides    from a decision in the run to an effect's first report
    verifies   from a verification to an effect's first report
    """

    source: int
    target: int
    kind: Literal["contains", "causes", "decides", "verifies"]


def iter_edges(run: Run) -> Iterator[Edge]:
    """Yield the edges of `run`.

    Only an effect's last verification has an edge, so that the edge count is not quadratic in the events.
    """
    event_indexes = {id(event): index for index, event in enumerate(run.events)}
    span_indexes = {
        (event.facts.trace_id, event.facts.span_id): index
        for index, event in enumerate(run.events)
        if event.facts.source == "span"
    }
    for index, event in enumerate(run.events):
        facts = event.facts
        parent_span_id = facts.parent_span_id if facts.source == "span" else facts.span_id
        parent_index = span_indexes.get((facts.trace_id, parent_span_id), index)
        if parent_index != index:
            yield Edge(parent_index, index, "contains")
    yield from iter_dependency_edges(run)
    for effect in (*run.effects, *run.commits):
        target = event_indexes[id(effect.reports[0])]
        for decision in effect.decisions:
            if id(decision) in event_indexes:
                yield Edge(event_indexes[id(decision)], target, "decides")
        if effect.verifications:
            yield Edge(event_indexes[id(effect.verifications[-1])], target, "verifies")


def iter_dependency_edges(run: Run) -> Iterator[Edge]:
    """Yield the `causes` edges of `run`. A dependency on an event outside the run has no edge."""
    indexes_by_id = {event.facts.event_id: index for index, event in enumerate(run.events)}
    for index, event in enumerate(run.events):
        for dependency_id in event.facts.depends_on:
            if dependency_id in indexes_by_id:
                yield Edge(indexes_by_id[dependency_id], index, "causes")


def has_cycle(edges: Iterable[Edge]) -> bool:
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for edge in edges:
        sorter.add(edge.target, edge.source)
    try:
        sorter.prepare()
    except CycleError:
        return True
    return False
