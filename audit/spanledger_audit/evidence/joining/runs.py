"""The entry points of the join, and the assembly of each run from its events.

The entry points differ in where they find the decisions that were made outside a run.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from spanledger_audit.events import Facts, Identities, RecordedEvent, Status
from spanledger_audit.evidence.joining.ancestors import assign_agents_and_users
from spanledger_audit.evidence.joining.citations import (
    DecisionFinder,
    index_citable_decisions,
    make_decision_finder,
    make_decision_lookup,
)
from spanledger_audit.evidence.joining.decisions import CitedDecisions, DecisionLookup, deduplicate_decisions
from spanledger_audit.evidence.joining.delegations import build_delegations
from spanledger_audit.evidence.joining.duplicates import deduplicate_events
from spanledger_audit.evidence.joining.effects import (
    add_unreported_calls,
    attach_verifications,
    build_commits,
    build_executions,
)
from spanledger_audit.evidence.joining.emitters import revise_events
from spanledger_audit.evidence.joining.emitters.codex import merge_cached_approvals
from spanledger_audit.evidence.joining.membership import RunMembers, group_by_run
from spanledger_audit.evidence.joining.plain_roots import apply_plain_roots
from spanledger_audit.evidence.model import CLOCK_TOLERANCE_NS, Effect, Run, RunEvent
from spanledger_audit.run_membership import is_plain_root


def unlogged(facts: Facts, identities: Identities | None = None) -> RecordedEvent:
    """Wrap an event that was never in a log as a record for `join`. It counts as received when it ended."""
    return RecordedEvent("", 0, facts.time + facts.duration, b"", b"", facts, identities or Identities())


def join(records: Iterable[RecordedEvent]) -> list[Run]:
    """Join `records` in memory, and return their runs by start time.

    The order of `records` does not matter, and additional copies of an event only count as `Run.duplicates`.
    Decisions from outside a run are found among `records`.
    """
    records = list(records)
    runs = join_partition(records, make_decision_finder(index_citable_decisions(records)))
    return sorted(runs, key=lambda run: (run.start, run.id))


def join_with_decisions(
    records: Collection[RecordedEvent], load_decisions: Callable[[set[str]], Iterable[RecordedEvent]]
) -> list[Run]:
    """Like `join_partition`, but call `load_decisions` at most once, with all the decision ids needed.

    A first join collects the ids. If any decisions are found for them, `records` are joined again.
    """
    requested_ids: set[str] = set()

    def record_request(decision_id: str, tag: bytes) -> CitedDecisions:
        requested_ids.add(decision_id)
        return CitedDecisions()

    runs = join_partition(records, record_request)
    if requested_ids and (decisions := index_citable_decisions(load_decisions(requested_ids))):
        return join_partition(records, make_decision_finder(decisions))
    return runs


def join_partition(records: Iterable[RecordedEvent], find_decisions: DecisionFinder) -> list[Run]:
    """Join `records`, and return their runs by id. `find_decisions` supplies decisions from outside a run.

    `records` must be a whole partition: no other record may share a trace or run with any of them.
    """
    records = list(records)
    look_up_decisions = make_decision_lookup(records, find_decisions)
    return [
        _build_run(run_id, members, look_up_decisions)
        for run_id, members in sorted(group_by_run(records).items())
    ]


def _build_run(run_id: str, members: RunMembers, look_up_decisions: DecisionLookup) -> Run:
    events, conflicts, duplicate_count = deduplicate_events(members.events)
    events = revise_events(events)
    events_with_roots = events
    if roots := [event for event in events if is_plain_root(event.facts)]:
        events = [event for event in events if not is_plain_root(event.facts)]
    events_by_type: defaultdict[str, list[RunEvent]] = defaultdict(list)
    events_by_type["policy"] = events_by_type["approval"]  # decisions of both types share one list
    for event in events:
        events_by_type[event.facts.type].append(event)

    decisions = deduplicate_decisions(events_by_type["policy"])
    effects = build_executions(events_by_type["effect"], decisions, look_up_decisions)
    if decisions:
        effects = add_unreported_calls(effects, decisions, events)
        decisions = merge_cached_approvals(effects, decisions)
    commit_reports = events_by_type.get("commit")
    commits = build_commits(commit_reports, decisions, look_up_decisions) if commit_reports else []
    if verifications := events_by_type["verification"]:
        attach_verifications(effects + commits, verifications)
    # A delegation's own agent is found like an effect's.
    delegating_calls = [Effect(event.facts, "unknown", (event,)) for event in events_by_type["delegation"]]
    assign_agents_and_users(effects + commits + delegating_calls, events_with_roots)

    end_events, delegation_events = events_by_type["run.end"], events_by_type["delegation"]
    members.children.update([event.facts.delegate_run for event in delegation_events])
    outermost_ends = _select_outermost_ends(end_events, events_by_type["effect"] + delegation_events)
    ending = _select_ending(outermost_ends, events_by_type["run.start"], effects)
    status, outcome = _get_status_and_outcome(outermost_ends, ending)
    if roots and not (ending and ending.facts.basis == "declared"):
        ending, status, outcome = apply_plain_roots(roots, events, ending, status, outcome)
        events = events_with_roots
    received_times = [event.received for event in events] + members.retired
    return Run(
        id=run_id,
        first_received=min(received_times),
        last_received=max(received_times),
        events=tuple(events),
        effects=tuple(effects),
        commits=tuple(commits),
        decisions=tuple(decisions),
        verifications=tuple(verifications),
        delegations=tuple(build_delegations(delegating_calls, end_events, effects, events)),
        children=tuple(sorted(members.children - {"", run_id})),
        ending=ending,
        status=status,
        outcome=outcome,
        conflicts=tuple(conflicts),
        duplicates=duplicate_count,
        retired=len(members.retired),
        links=tuple(sorted(members.links, key=lambda link: link.facts.event_id)),
    )


def _select_outermost_ends(end_events: list[RunEvent], call_events: list[RunEvent]) -> list[RunEvent]:
    """Return the `end_events` of the run itself, not of agents nested in it, ordered by end time.

    An event whose parent is one of `call_events`, the tool calls and delegations, is nested. Of the rest,
    declared events take precedence. If several remain, one with a parent span is nested if its parent is
    another of them, if another is its trace's root span, or if another in its trace encloses it in time.
    """
    if any(event.facts.parent_span_id for event in end_events):
        call_span_ids = {event.facts.span_id for event in call_events if event.facts.source == "span"}
        end_events = [event for event in end_events if event.facts.parent_span_id not in call_span_ids]
    end_events = [event for event in end_events if event.facts.basis == "declared"] or end_events
    if len(end_events) < 2:
        return end_events
    end_spans = [event.facts for event in end_events if event.facts.source == "span"]
    traces_with_root = {facts.trace_id for facts in end_spans if not facts.parent_span_id}
    end_span_ids = {facts.span_id for facts in end_spans}
    outermost_ends: list[RunEvent] = []
    for event in sorted(end_events, key=lambda event: (event.facts.trace_id, event.facts.time, -event.end)):
        facts = event.facts
        is_enclosed = (
            bool(outermost_ends)
            and outermost_ends[-1].facts.trace_id == facts.trace_id
            and event.end <= outermost_ends[-1].end
        )
        is_nested = facts.parent_span_id and (
            is_enclosed or facts.trace_id in traces_with_root or facts.parent_span_id in end_span_ids
        )
        if not is_nested:
            outermost_ends.append(event)
    return sorted(outermost_ends, key=lambda event: event.end)


def _select_ending(
    outermost_ends: list[RunEvent], start_events: list[RunEvent], effects: list[Effect]
) -> RunEvent | None:
    """Return the last of `outermost_ends`, or None if there is none or the run continued after it.

    The run continued if a `run.start` follows by more than CLOCK_TOLERANCE_NS. If the end is not declared, a
    later effect counts too, because a framework's root span may cover only one turn of a session.
    """
    if not outermost_ends:
        return None
    last_end = outermost_ends[-1]
    start_times = [event.facts.time for event in start_events[-1:]]
    if last_end.facts.basis != "declared":
        start_times += [effect.facts.time for effect in effects[-1:]]
    return None if max(start_times, default=0) > last_end.end + CLOCK_TOLERANCE_NS else last_end


def _get_status_and_outcome(outermost_ends: list[RunEvent], ending: RunEvent | None) -> tuple[Status, str]:
    """Return the run's status and outcome.

    The outcome is the one in `ending`, else `failure` if an outermost end has an error, else `unknown`.
    """
    if ending and (outcome := ending.facts.outcome):
        return ("error" if outcome == "failure" or ending.facts.status == "error" else "ok"), outcome
    if any(event.facts.status == "error" for event in outermost_ends):
        return "error", "failure"
    return (ending.facts.status or "unknown" if ending else "unknown"), "unknown"
