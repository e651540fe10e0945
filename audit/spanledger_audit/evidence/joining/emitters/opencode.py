"""opencode: the agent of a subagent's session, and the decisions that its permission log shows."""

from bisect import bisect_left, bisect_right
from collections import Counter

from spanledger_audit.events import ACTIVITY_TYPE, Facts
from spanledger_audit.evidence.joining.emitters.revisions import revise_facts
from spanledger_audit.evidence.model import RunEvent

# The attributes of the `activity` event for one evaluation of a permission rule.
PERMISSION_KEY = "opencode.permission"
ACTION_KEY = "opencode.permission.action"  # allow, ask or deny

_PERMISSIONS_BY_TOOL = dict.fromkeys(("write", "multiedit", "patch", "apply_patch"), "edit")
_TIME_TOLERANCE_NS = 2_000_000  # log records have a resolution of one millisecond


def revise_events(events: list[RunEvent]) -> list[RunEvent]:
    agents_by_session = {
        event.facts.delegate_session: event.facts.delegate
        for event in events
        if event.facts.delegate_session and event.facts.delegate
    }
    events = [
        revise_facts(event, agent=agent)
        if (agent := agents_by_session.get(event.facts.session_id))
        else event
        for event in events
    ]
    decisions = _build_decisions(events)
    return [decisions.get(id(event), event) for event in events]


def _build_decisions(events: list[RunEvent]) -> dict[int, RunEvent]:
    """Return the decision that allowed each call, by the object id of the evaluation that it replaces.

    An evaluation has no call id, so it is linked only if exactly one call with its permission was in
    progress. If any rule asked during the call, the author is unknown: the answer is not logged.
    """
    evaluations = [event for event in events if PERMISSION_KEY in event.facts.attributes]
    evaluations = [event for event in evaluations if event.facts.type == ACTIVITY_TYPE]
    times = [event.facts.time for event in evaluations]
    calls: list[tuple[Facts, list[RunEvent], bool]] = []  # each with its evaluations, and whether one asked
    for call in (event for event in events if event.facts.type == "effect"):
        facts = call.facts
        start = bisect_left(times, facts.time - _TIME_TOLERANCE_NS)
        concurrent = evaluations[start : bisect_right(times, call.end + _TIME_TOLERANCE_NS)]
        permission = _PERMISSIONS_BY_TOOL.get(facts.tool, facts.tool)
        matching = [event for event in concurrent if event.facts.attributes[PERMISSION_KEY] == permission]
        # A `task` call lasts while its subagent works, whose evaluations are about other calls.
        relevant = matching if facts.tool == "task" else concurrent
        calls.append((facts, matching, any(e.facts.attributes.get(ACTION_KEY) != "allow" for e in relevant)))
    call_counts = Counter(id(event) for _, matching, _ in calls for event in matching)
    decisions = {}
    for facts, matching, was_asked in calls:
        evaluation = next((event for event in matching if call_counts[id(event)] == 1), None)
        if evaluation and facts.disposition != "denied" and (facts.status == "ok" or not was_asked):
            decisions[id(evaluation)] = revise_facts(
                evaluation,
                type="approval" if was_asked else "policy",
                decision="allow",
                decided_by="" if was_asked else "policy",
                tool=facts.tool,
                call_id=facts.call_id,
                agent=facts.agent,
            )
    return decisions
