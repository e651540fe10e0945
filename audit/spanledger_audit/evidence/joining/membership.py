"""Assigns records to runs. spanledger_audit.run_membership ranks the ids that records name.

`group_by_run` assigns audit events. `RunResolver` then assigns what is not in the log, such as model calls.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from itertools import accumulate

from msgspec import Struct

from spanledger_audit.events import Facts, RecordedEvent
from spanledger_audit.evidence.model import Run, RunEvent
from spanledger_audit.run_membership import (
    RUN_LINK_TYPE,
    RunName,
    get_named_run_id,
    is_plain_root,
    select_trace_runs,
)

RETIRED_PREFIX = "retired:"  # followed by a tag in hex: the id of a run that has only retired records
UNASSIGNED_PREFIX = "event:"  # followed by an event id: the run of an event with no trace, run or session id


class RunMembers(Struct, gc=False):
    """The records of one run, in no order."""

    events: list[RunEvent] = []
    links: list[RunEvent] = []
    retired: list[int] = []  # the time at which each retired record was received
    children: set[str] = set()  # the ids of runs whose spans descend from this run's spans


def group_by_run(records: Collection[RecordedEvent]) -> dict[str, RunMembers]:
    """Group `records` by run id. They must include all records that share a trace or run with any of them."""
    events_by_trace: defaultdict[str, list[RunEvent]] = defaultdict(list)
    links_by_trace: defaultdict[str, list[RunEvent]] = defaultdict(list)
    retired = []
    for record in records:
        if (facts := record.facts) is None:
            retired.append(record)
        else:
            is_link = facts.type == RUN_LINK_TYPE and facts.basis == "inferred"
            (links_by_trace if is_link else events_by_trace)[facts.trace_id].append(
                RunEvent(facts, record.identities, record.origin, record.index, record.received)
            )

    runs: defaultdict[str, RunMembers] = defaultdict(RunMembers)
    for event in events_by_trace.pop("", ()):
        runs[get_named_run_id(event.facts) or UNASSIGNED_PREFIX + event.facts.event_id].events.append(event)
    for trace_id, events in events_by_trace.items():
        _assign_trace(trace_id, events, links_by_trace.pop(trace_id, []), runs)
    for links in links_by_trace.values():  # a link alone makes no run
        if (run_id := _select_linked_run(links)) in runs:
            runs[run_id].links += links
    if retired:
        _assign_retired_records(retired, [record for record in records if record.facts], runs)
    return runs


class RunResolver:
    """Finds the run of a record that is not an audit event, consistently with the joined `runs`.

    `run_names` has, by trace id, what the trace's records name, whether or not they are audit events.
    """

    def __init__(self, runs: Iterable[Run], run_names: Mapping[str, Collection[RunName]]) -> None:
        self._run_names = run_names
        self._events: defaultdict[str, list[Facts]] = defaultdict(list)  # by trace id
        self._span_trees: dict[str, _SpanTree] = {}  # by trace id, built on demand
        # By trace id, then by the id that an event names: the run to which the join assigned that event.
        self._joined_ids: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for run in runs:
            for event in run.events:
                if (facts := event.facts).trace_id:
                    self._events[facts.trace_id].append(facts)
                    self._joined_ids[facts.trace_id][get_named_run_id(facts)] = run.id

    def resolve_run_id(self, trace_id: str, parent_span_id: str, named_run_id: str) -> str:
        """Return the run of a record with these ids. `named_run_id` is its own run or session id, if any."""
        joined_ids = self._joined_ids.get(trace_id, {})
        if named_run_id and joined_ids.get(named_run_id) == named_run_id:
            return named_run_id
        run_names = self._run_names.get(trace_id, ())
        candidate_ids = select_trace_runs(run_names)
        if len(candidate_ids) > 1:
            if named_run_id in candidate_ids and (not joined_ids or (named_run_id, True) in run_names):
                return named_run_id
            if ancestor_run_id := self.find_ancestor_run_id(trace_id, parent_span_id):
                return ancestor_run_id
            if named_run_id and not joined_ids:
                return named_run_id
        if named_run_id and named_run_id in joined_ids:
            return joined_ids[named_run_id]
        return min(joined_ids.values() or candidate_ids, default=named_run_id or trace_id)

    def find_ancestor_run_id(self, trace_id: str, span_id: str) -> str:
        """Return the run that `span_id`, or its nearest ancestor, names in a trace that names several.

        Only spans that are audit events are known. Returns an empty string if none of them names a run, or
        if the trace names only one.
        """
        if trace_id not in self._span_trees:
            joined_ids = self._joined_ids.get(trace_id, {})
            run_ids = {run_id for named_run_id, run_id in joined_ids.items() if named_run_id == run_id}
            is_ambiguous = len(select_trace_runs(self._run_names.get(trace_id, ()))) > 1
            self._span_trees[trace_id] = _SpanTree(self._events[trace_id] if is_ambiguous else (), run_ids)
        return self._span_trees[trace_id].find_run_id(span_id)


class _SpanTree:
    """The spans among one trace's `events`, and which of `run_ids` each names."""

    def __init__(self, events: Iterable[Facts], run_ids: Set[str]) -> None:
        self._run_ids: dict[str, str] = {}  # by span id
        self._parent_ids: dict[str, str] = {}
        # Sorted, so that conflicting reports of a span give one result in any order of arrival.
        spans = [
            (_get_matching_run_id(facts, run_ids), facts.parent_span_id, facts.span_id)
            for facts in events
            if facts.source == "span"
        ]
        for run_id, parent_span_id, span_id in sorted(spans):
            self._parent_ids[span_id] = parent_span_id
            if run_id:
                self._run_ids[span_id] = run_id

    def find_run_id(self, span_id: str) -> str:
        """Return the run that `span_id` or its nearest ancestor names. Each span is visited only once."""
        path = set()
        while span_id not in self._run_ids and span_id in self._parent_ids and span_id not in path:
            path.add(span_id)
            span_id = self._parent_ids[span_id]
        run_id = self._run_ids.get(span_id, "")
        self._run_ids.update(dict.fromkeys(path, run_id))
        return run_id


def _get_matching_run_id(facts: Facts, run_ids: Set[str]) -> str:
    return run_id if (run_id := get_named_run_id(facts)) in run_ids else ""


def _select_linked_run(links: Iterable[RunEvent]) -> str:
    """Return the run that one trace's `links` name, or an empty string if they name none or several."""
    run_ids = select_trace_runs((get_named_run_id(link.facts), link.facts.run_id != "") for link in links)
    return run_ids.pop() if len(run_ids) == 1 else ""


def _assign_trace(
    trace_id: str, events: list[RunEvent], links: list[RunEvent], runs: defaultdict[str, RunMembers]
) -> None:
    """Add one trace's `events` to `runs`: to the only run that they name, else `links` name, else `trace_id`.

    Sessions of subagents do not count as runs. If several runs remain, the trace is split.
    """
    run_ids = select_trace_runs(
        {(get_named_run_id(event.facts), event.facts.run_id != "") for event in events}
    )
    if len(run_ids) > 1 and not any(event.facts.run_id for event in events):
        run_ids = (run_ids - _find_subagent_sessions(events)) or run_ids
    if len(run_ids) > 1:
        # A plain root above several runs shows the status and duration of none of them.
        _split_trace(trace_id, [event for event in events if not is_plain_root(event.facts)], run_ids, runs)
    elif links and not run_ids and (run_id := _select_linked_run(links)):
        runs[run_id].events += events
        runs[run_id].links += links
    else:
        runs[run_ids.pop() if run_ids else trace_id].events += events


def _find_subagent_sessions(events: list[RunEvent]) -> set[str]:
    """Return the sessions of agents that ran only as another agent's tool, and so are part of its run."""
    caller_span_ids = {
        event.facts.span_id
        for event in events
        if event.facts.type in ("effect", "delegation") and event.facts.source == "span"
    }
    run_ends = [event.facts for event in events if event.facts.type == "run.end"]
    nested_ids = {facts.session_id for facts in run_ends if facts.parent_span_id in caller_span_ids}
    nested_ids.update(event.facts.delegate_session for event in events if event.facts.delegate_session)
    return nested_ids - {
        facts.session_id for facts in run_ends if facts.parent_span_id not in caller_span_ids
    }


def _split_trace(
    trace_id: str, events: list[RunEvent], run_ids: Set[str], runs: defaultdict[str, RunMembers]
) -> None:
    """Divide `events` among `run_ids`.

    An event belongs to the first of these that exists: the run that it names, the run that its span or the
    nearest ancestor names, the only run that was active at its start, and a run with the id `trace_id`.
    """
    span_tree = _SpanTree((event.facts for event in events), run_ids)
    periods: dict[str, tuple[int, int]] = {}
    for event in events:
        if run_id := _get_matching_run_id(event.facts, run_ids):
            start, end = periods.get(run_id, (event.facts.time, event.end))
            periods[run_id] = min(start, event.facts.time), max(end, event.end)
    find_only_active_run = _make_active_run_finder(periods)

    for event in events:
        facts = event.facts
        run_id = (
            _get_matching_run_id(facts, run_ids)
            or span_tree.find_run_id(facts.span_id)
            or find_only_active_run(facts.time)
            or trace_id
        )
        runs[run_id].events.append(event)
        if (caller_run_id := span_tree.find_run_id(facts.parent_span_id)) and caller_run_id != run_id:
            runs[caller_run_id].children.add(run_id)


def _make_active_run_finder(periods: dict[str, tuple[int, int]]) -> Callable[[int], str]:
    """Return a function that gives the run whose period contains a time, if exactly one does."""
    ordered = sorted((start, end, run_id) for run_id, (start, end) in periods.items())
    starts = [start for start, _, _ in ordered]
    ends = sorted(end for _, end, _ in ordered)
    last_to_end = list(accumulate(((end, run_id) for _, end, run_id in ordered), max))

    def find_only_active_run(time: int) -> str:
        started_count = bisect_right(starts, time)
        return last_to_end[started_count - 1][1] if started_count - bisect_left(ends, time) == 1 else ""

    return find_only_active_run


def _assign_retired_records(
    retired: list[RecordedEvent], retained: list[RecordedEvent], runs: defaultdict[str, RunMembers]
) -> None:
    """Count each of `retired`, which has only its tags, against every run that it may have been part of.

    Those are the runs that match both its run tag and its trace tag, else its run tag, else its trace tag.
    If no retained record matches, the record forms a run whose id starts with RETIRED_PREFIX.
    """
    run_by_facts = {
        id(event.facts): run_id
        for run_id, members in runs.items()
        for event in members.events + members.links
    }
    by_run_tag: defaultdict[bytes, set[str]] = defaultdict(set)
    by_trace_tag: defaultdict[bytes, set[str]] = defaultdict(set)
    for record in (record for record in retained if id(record.facts) in run_by_facts):
        by_run_tag[record.run_tag].add(run_by_facts[id(record.facts)])
        by_trace_tag[record.trace_tag].add(run_by_facts[id(record.facts)])
    by_run_tag[b""] = by_trace_tag[b""] = set()

    tag_pairs = sorted({(record.run_tag, record.trace_tag) for record in retired if record.run_tag})
    for run_tag, trace_tag in tag_pairs:
        by_run_tag[run_tag] = (
            by_run_tag[run_tag] or set(by_trace_tag[trace_tag]) or {RETIRED_PREFIX + run_tag.hex()}
        )
    for run_tag, trace_tag in tag_pairs:
        if trace_tag and not by_trace_tag[trace_tag]:
            by_trace_tag[trace_tag] = by_run_tag[run_tag]
    for record in retired:
        by_run, by_trace = by_run_tag[record.run_tag], by_trace_tag[record.trace_tag]
        for run_id in by_run & by_trace or by_run or by_trace or {RETIRED_PREFIX + record.trace_tag.hex()}:
            runs[run_id].retired.append(record.received)
