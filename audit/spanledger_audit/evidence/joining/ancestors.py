"""Gives each effect the agent and the user of its nearest ancestor span that has one.

Only audit events are in the log, so the chain of parent links breaks at any other span, such as a step of
the agent's loop. The search then continues at the innermost agent span that encloses the effect in time.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from spanledger_audit.events import ACTIVITY_TYPE, USER_KEYS, Identities
from spanledger_audit.evidence.model import Effect, RunEvent

MAX_ANCESTORS = 64  # also ends a cycle of parent links
MAX_ENCLOSURE_CANDIDATES = 256  # in a trace with more agent spans, only parent links are followed


def assign_agents_and_users(effects: list[Effect], events: list[RunEvent]) -> None:
    """Set `agent` and `inherited_user` on each of a run's `effects`. `events` are the run's, in time order.

    The agent is the first of: the effect's own, its nearest ancestor's, the one that the latest earlier
    hand-off or step names, and the run's only agent. Below a delegation's span, the agent is the delegate.
    """
    agents = {event.facts.agent for event in events if event.facts.agent}
    default_agent = next(iter(agents)) if len(agents) == 1 else ""
    has_several_agents = len(agents) > 1 or any(event.facts.type == "delegation" for event in events)
    has_user = any(_has_user(event.identities) for event in events)
    tree = None
    for effect in effects:
        effect.agent = effect.facts.agent or default_agent
        needs_agent = has_several_agents and not effect.facts.agent
        needs_user = has_user and not any(map(_determines_user, effect.reports))
        if not (needs_agent or needs_user):
            continue
        tree = tree or EventTree(events)
        if needs_agent and (
            source := tree.find_ancestor(effect, _determines_agent)
            or tree.find_preceding_agent_change(effect)
        ):
            effect.agent = source.facts.delegate if source.facts.type == "delegation" else source.facts.agent
        if needs_user and (source := tree.find_ancestor(effect, _determines_user)):
            effect.inherited_user = source.identities


def _determines_agent(event: RunEvent) -> bool:
    return bool(event.facts.agent) or event.facts.type == "delegation"


def _has_user(identities: Identities | None) -> bool:
    return identities is not None and bool(
        identities.actor or (identities.claimed and not identities.claimed.keys().isdisjoint(USER_KEYS))
    )


def _determines_user(event: RunEvent) -> bool:
    """An event whose identities were erased counts, so that another person does not replace its user."""
    return event.identities is None or _has_user(event.identities)


class EventTree:
    """The events of one run that are spans, by their parent links."""

    def __init__(self, events: list[RunEvent]) -> None:
        self._events_by_span: defaultdict[tuple[str, str], list[RunEvent]] = defaultdict(list)
        self._agent_spans: defaultdict[str, list[RunEvent]] = defaultdict(list)  # by trace id
        for event in events:
            if (facts := event.facts).source == "span":
                self._events_by_span[facts.trace_id, facts.span_id].append(event)
        for (trace_id, _), span_events in self._events_by_span.items():
            # An agent's own span names it best, and a delegation names the agent below its span.
            span_events.sort(
                key=lambda event: (event.facts.type != "run.end", event.facts.type != "delegation")
            )
            first_event = span_events[0]
            if first_event.facts.type in ("run.end", "delegation"):
                self._agent_spans[trace_id].append(first_event)

    @cached_property
    def _agent_changes(self) -> dict[tuple[str, str], list[RunEvent]]:
        """The hand-offs, and the steps that name their agent, in time order by `_get_workflow_key`."""
        changes: defaultdict[tuple[str, str], list[RunEvent]] = defaultdict(list)
        for event, *other_events in self._events_by_span.values():
            facts = event.facts
            is_handoff = facts.type == "delegation" and facts.tool and not other_events
            if is_handoff or (facts.type == ACTIVITY_TYPE and facts.agent):
                changes[self._get_workflow_key(Effect(facts, "unknown", (event,)))].append(event)
        return changes

    def _get_workflow_key(self, effect: Effect) -> tuple[str, str]:
        """Return the trace id of `effect` and the id of the nearest agent span above it, if any."""
        workflow = self.find_ancestor(effect, lambda event: event.facts.type == "run.end")
        return effect.facts.trace_id, workflow.facts.span_id if workflow else ""

    def find_ancestor(self, effect: Effect, is_match: Callable[[RunEvent], bool]) -> RunEvent | None:
        """Return the matching event of the nearest ancestor span of `effect` that has one."""
        own_span_ids = {report.facts.span_id for report in effect.reports if report.facts.source == "span"}
        child = next(
            (report for report in effect.reports if report.facts.source == "span"), effect.reports[0]
        )
        trace_id = child.facts.trace_id
        span_id = child.facts.parent_span_id if child.facts.source == "span" else child.facts.span_id
        for _ in range(MAX_ANCESTORS):
            if not span_id:
                break
            span_events = self._events_by_span.get((trace_id, span_id))
            if span_events is None:
                span_id = self._find_enclosing_span_id(child, span_id)
                continue
            if span_id not in own_span_ids and (event := next(filter(is_match, span_events), None)):
                return event
            child = span_events[0]
            span_id = child.facts.parent_span_id
        return None

    def find_preceding_agent_change(self, effect: Effect) -> RunEvent | None:
        """Return the last hand-off or step that ended before `effect` started, under the same agent span."""
        changes = self._agent_changes.get(self._get_workflow_key(effect), [])
        end_index = bisect_left(changes, effect.facts.time, key=lambda change: change.facts.time)
        candidates = changes[max(end_index - MAX_ENCLOSURE_CANDIDATES, 0) : end_index]
        # A hand-off that failed leaves the agent as it was.
        return next(
            (
                change
                for change in reversed(candidates)
                if change.end <= effect.facts.time and change.facts.status != "error"
            ),
            None,
        )

    def _find_enclosing_span_id(self, child: RunEvent, parent_span_id: str) -> str:
        """Return the innermost agent span around `child`, whose own parent span is not an audit event.

        Returns "" if there is none, or if the spans around it may be those of concurrent agents.
        """
        agent_spans = self._agent_spans.get(child.facts.trace_id, [])
        if len(agent_spans) > MAX_ENCLOSURE_CANDIDATES:
            return ""
        enclosing_spans = [
            (span, ancestor_ids)
            for span in agent_spans
            if span.facts.time <= child.facts.time
            and child.end <= span.end
            # A span below the same parent runs beside `child`, or below it.
            and parent_span_id not in (ancestor_ids := self._list_ancestor_ids(span))
        ]
        if not enclosing_spans:
            return ""
        innermost, innermost_ancestor_ids = max(
            enclosing_spans, key=lambda pair: (pair[0].facts.time, -pair[0].end, len(pair[1]))
        )
        is_nested = all(
            span is innermost or not ancestor_ids or span.facts.span_id in innermost_ancestor_ids
            for span, ancestor_ids in enclosing_spans
        )
        return innermost.facts.span_id if is_nested else ""

    def _list_ancestor_ids(self, span: RunEvent) -> list[str]:
        """Return the ids of the ancestors of `span`, up to and including the first that is no audit event."""
        ancestor_ids: list[str] = []
        while span.facts.parent_span_id and len(ancestor_ids) < MAX_ANCESTORS:
            ancestor_ids.append(span.facts.parent_span_id)
            if not (parents := self._events_by_span.get((span.facts.trace_id, span.facts.parent_span_id))):
                break
            span = parents[0]
        return ancestor_ids
