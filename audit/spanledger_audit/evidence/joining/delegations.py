"""Finds a run's delegations: those that were reported, and those that only a nested agent span shows."""

from collections.abc import Iterator

from msgspec import structs

from spanledger_audit.evidence.joining.ancestors import EventTree
from spanledger_audit.evidence.joining.calls import group_reports
from spanledger_audit.evidence.model import Delegation, Effect, RunEvent

_CALLER_TYPES = ("run.end", "delegation")  # below a delegation, an agent span is already counted


def build_delegations(
    delegating_calls: list[Effect], end_events: list[RunEvent], effects: list[Effect], events: list[RunEvent]
) -> list[Delegation]:
    """Return the delegations of the run with `events`, in time order.

    Each of `delegating_calls` is one. If it names no delegate, each agent span below it is one instead. So is
    any other agent span whose parent is a tool call, or a step of another agent.
    """
    delegating_calls = _merge_repeated_calls(delegating_calls)
    delegations = [Delegation(call.agent, call.facts.delegate, call.reports[0]) for call in delegating_calls]
    if nested_ends := [event for event in end_events if event.facts.parent_span_id]:
        calls_by_span = _index_by_span(delegating_calls)
        callers_by_span = _index_by_span(effects) | calls_by_span
        expanded_span_ids = set()
        other_ends = []
        for event in nested_ends:
            facts = event.facts
            if facts.span_id in calls_by_span:
                continue
            caller = callers_by_span.get(facts.parent_span_id)
            if caller is None:
                other_ends.append(event)
            elif facts.parent_span_id not in calls_by_span or (facts.agent and not caller.facts.delegate):
                delegations.append(Delegation(caller.agent, facts.agent, event))
                expanded_span_ids.add(facts.parent_span_id)
        delegations = [
            delegation
            for delegation in delegations
            if delegation.delegate
            or delegation.event.facts.type != "delegation"
            or delegation.event.facts.span_id not in expanded_span_ids
        ]
        if other_ends and len(end_events) > 1:
            reported_delegates = {call.facts.delegate for call in delegating_calls}
            delegations += [
                delegation
                for delegation in _find_step_delegations(other_ends, effects, events)
                if reported_delegates.isdisjoint((delegation.delegate, ""))
            ]
    return sorted(delegations, key=lambda delegation: delegation.event.facts.time)


def _merge_repeated_calls(calls: list[Effect]) -> list[Effect]:
    """Merge the `calls` that report one tool call, such as an MCP client's and its server's.

    They are grouped like an effect's reports, unless they name different delegates.
    """
    if len(calls) < 2:
        return calls
    merged_calls = [call for call in calls if not call.facts.tool]
    calls_by_report = {id(call.reports[0]): call for call in calls}
    for reports in group_reports([call.reports[0] for call in calls if call.facts.tool]):
        group = [calls_by_report[id(report)] for report in reports]
        delegates = {call.facts.delegate for call in group} - {""}
        if len(group) == 1 or len(delegates) > 1:
            merged_calls += group
        else:
            facts = structs.replace(group[0].facts, delegate=min(delegates, default=""))
            agent = next((call.agent for call in group if call.agent), "")
            merged_calls.append(Effect(facts, "unknown", tuple(reports), agent))
    return merged_calls


def _index_by_span(calls: list[Effect]) -> dict[str, Effect]:
    return {
        report.facts.span_id: call
        for call in calls
        for report in call.reports
        if report.facts.source == "span"
    }


def _find_step_delegations(
    agent_ends: list[RunEvent], effects: list[Effect], events: list[RunEvent]
) -> Iterator[Delegation]:
    """Yield a delegation for each of `agent_ends` that another agent started without a tool span.

    The caller must have an effect of its own, which distinguishes it from a workflow or an application's
    root span: those start agents too, but call no tools.
    """
    calling_agents = {effect.agent for effect in effects} - {""}
    tree = EventTree(events)
    for event in agent_ends:
        facts = event.facts
        caller = tree.find_ancestor(
            Effect(facts, "unknown", (event,)), lambda ancestor: ancestor.facts.type in _CALLER_TYPES
        )
        if (
            caller
            and caller.facts.type == "run.end"
            and caller.facts.agent in calling_agents
            and facts.agent not in ("", caller.facts.agent)
        ):
            yield Delegation(caller.facts.agent, facts.agent, event)
