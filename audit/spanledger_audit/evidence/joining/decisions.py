"""Deduplicates a run's decisions, and attaches each to the effects that it applies to.

`is_approval` and `find_active_denial` define what decisions mean, for both the join and the checks.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

from msgspec import Struct

from spanledger_audit.events import Facts
from spanledger_audit.evidence.joining.calls import is_same_tool
from spanledger_audit.evidence.model import BASIS_RANK, Effect, RunEvent

# The records of policy engines that run beside a framework, and need not share a call id with it.
_ENGINE_RECORD_NAMES = frozenset(
    {"audit_entry", "agt.policy.evaluate", "agt.approval.request", "gen_ai.tool.call.decision"}
)


class CitedDecisions(Struct, frozen=True, gc=False):
    """The declared decisions with one decision id, from any run."""

    events: Sequence[RunEvent] = ()
    # Whether a retired decision with this id may have applied. False if several runs have retired ones,
    # which shows only that the id is not unique.
    has_retired: bool = False


type DecisionLookup = Callable[[str], CitedDecisions]  # called with a decision id


def is_approval(decision: RunEvent) -> bool:
    """Return whether `decision` grants approval.

    An `approval` event does if it is `allow`, or is declared with no decision value and no error. A `policy`
    event does if it is `allow`, and either was decided by a person or names an approver.
    """
    facts = decision.facts
    if facts.type == "approval":
        return facts.decision == "allow" or (
            not facts.decision and facts.basis == "declared" and facts.status != "error"
        )
    return facts.decision == "allow" and (facts.decided_by == "person" or bool(decision.approver))


def find_active_denial(decisions: Sequence[RunEvent]) -> RunEvent | None:
    """Return a denial that is still in force after `decisions`, which must be in time order, or None.

    A denial is reversed by a later `allow` or `require_approval` with the same event type and policy name.
    Any later approval also reverses it, unless `_is_binding_on_approvers` is true for it.
    """
    denials: dict[tuple[str, str], RunEvent] = {}  # by event type and policy name
    for decision in decisions:
        facts = decision.facts
        if facts.decision == "deny":
            denials[facts.type, facts.policy] = decision
        elif denials:
            if facts.decision:
                denials.pop((facts.type, facts.policy), None)
            if is_approval(decision):
                denials = {
                    key: denial for key, denial in denials.items() if _is_binding_on_approvers(denial.facts)
                }
    return next(iter(denials.values()), None)


def _is_binding_on_approvers(denial: Facts) -> bool:
    """Return whether `denial` is a declared policy's, not made by a person, which no approval overrides.

    Such a policy returns `require_approval` to defer to a person. A framework may report `deny` for that.
    """
    return denial.type == "policy" and denial.basis == "declared" and denial.decided_by != "person"


def deduplicate_decisions(decisions: list[RunEvent]) -> list[RunEvent]:
    """Return `decisions` without a framework's repeated reports. Declared decisions are always kept.

    A framework repeats a decision in later message history, so only the first with each decision id, call id
    and value is kept. It also reports in several channels, so for each call id and value only the channel
    with the lowest `_get_channel_rank` is kept.
    """
    undeclared_decisions = [decision for decision in decisions if decision.facts.basis != "declared"]
    if len(undeclared_decisions) < 2:
        return decisions
    duplicate_ids: set[int] = set()  # object ids
    visited_keys: set[tuple[str, str, str]] = set()
    by_call_and_value: defaultdict[tuple[str, str], list[RunEvent]] = defaultdict(list)
    for decision in undeclared_decisions:
        facts = decision.facts
        key = facts.decision_id, facts.call_id, facts.decision
        if facts.decision_id and key in visited_keys:
            duplicate_ids.add(id(decision))
        elif facts.call_id:
            by_call_and_value[facts.call_id, facts.decision].append(decision)
        visited_keys.add(key)
    for group in by_call_and_value.values():
        best_rank = min(_get_channel_rank(decision.facts) for decision in group)
        duplicate_ids.update(
            id(decision) for decision in group if _get_channel_rank(decision.facts) != best_rank
        )
    if not duplicate_ids:
        return decisions
    return [decision for decision in decisions if id(decision) not in duplicate_ids]


def _get_channel_rank(facts: Facts) -> tuple[int, str]:
    return BASIS_RANK[facts.basis], facts.source


def attach_decisions(
    effects: list[Effect], decisions: list[RunEvent], look_up_decisions: DecisionLookup
) -> None:
    """Set `decisions` and `decision_retired` on each of a run's `effects`. Both lists are in time order.

    The links are made in four passes:

    1. By decision id. An effect gets the run's decisions with the id that it cites. If the run has none, or
       has an unanswered request, `look_up_decisions` supplies those made outside the run.
    2. By call id, within the run. `_combine_decisions` merges these with the cited ones.
    3. By span, for decisions that have neither id but name a tool.
    4. By tool and order, for the decisions of a policy engine that are still unlinked.
    """
    retired_ids: set[str] = set()
    find_external = partial(_find_external_decisions, look_up_decisions, retired_ids)
    decisions_by_id, decisions_by_call, decisions_without_ids = _index_decisions(decisions, find_external)
    effects_by_cited_id: defaultdict[str, list[Effect]] = defaultdict(list)
    effects_by_call: defaultdict[str, list[Effect]] = defaultdict(list)
    for effect in effects:
        facts = effect.facts
        if facts.decision_id:
            effects_by_cited_id[facts.decision_id].append(effect)
        if facts.call_id in decisions_by_call:
            effects_by_call[facts.call_id].append(effect)

    for decision_id, citing_effects in effects_by_cited_id.items():
        _distribute_decisions(
            decisions_by_id.get(decision_id) or find_external(decision_id, []), citing_effects
        )
    for call_id, call_effects in effects_by_call.items():
        call_decisions = decisions_by_call[call_id]
        if len(call_effects) == 1 and call_effects[0].decisions == tuple(call_decisions):
            continue
        cited_by_effect = [effect.decisions for effect in call_effects]
        _distribute_decisions(call_decisions, call_effects)
        for effect, cited_decisions in zip(call_effects, cited_by_effect, strict=True):
            effect.decisions = _combine_decisions(effect, cited_decisions, effect.decisions)
    if decisions_without_ids:
        _attach_by_span(effects, decisions_without_ids)
    if engine_decisions := list_unlinked_engine_decisions(effects, decisions):
        _attach_by_order(effects, engine_decisions)
    if retired_ids:
        for effect in effects:
            ids = (effect.facts.decision_id, *(decision.facts.decision_id for decision in effect.decisions))
            effect.decision_retired = not retired_ids.isdisjoint(ids)


def _index_decisions(
    decisions: list[RunEvent], find_external: Callable[[str, list[RunEvent]], list[RunEvent]]
) -> tuple[dict[str, list[RunEvent]], dict[str, list[RunEvent]], list[RunEvent]]:
    """Return `decisions` by decision id, by call id, and those with neither id that name a tool.

    For an unanswered request, both indexes also include the decisions that `find_external` returns.
    """
    decisions_by_id: defaultdict[str, list[RunEvent]] = defaultdict(list)
    decisions_by_call: defaultdict[str, list[RunEvent]] = defaultdict(list)
    decisions_without_ids = []
    for decision in decisions:
        facts = decision.facts
        if facts.decision_id:
            decisions_by_id[facts.decision_id].append(decision)
        elif facts.call_id:
            decisions_by_call[facts.call_id].append(decision)
        elif facts.tool:
            decisions_without_ids.append(decision)
    for decision_id, group in decisions_by_id.items():
        if _has_unanswered_request(group):
            group += find_external(decision_id, group)
            group.sort(key=_get_sort_key)
        # An answer often has only the decision id, so it takes the call id from its request.
        shared_call_id = _get_only_call_id(group) if len(group) > 1 else ""
        for decision in group:
            if call_id := decision.facts.call_id or shared_call_id:
                decisions_by_call[call_id].append(decision)
    for group in decisions_by_call.values():
        if len(group) > 1:
            group.sort(key=_get_sort_key)
    return decisions_by_id, decisions_by_call, decisions_without_ids


def _has_unanswered_request(decisions: list[RunEvent]) -> bool:
    """Return whether `decisions` has a request with no later `approval` event.

    A later `policy` event is a re-evaluation, not an answer.
    """
    for decision in reversed(decisions):
        if decision.facts.decision == "require_approval":
            return True
        if decision.facts.type == "approval":
            break
    return False


def _get_only_call_id(decisions: list[RunEvent]) -> str:
    """Return the call id in `decisions` if they have exactly one, else an empty string."""
    call_ids = {decision.facts.call_id for decision in decisions} - {""}
    return call_ids.pop() if len(call_ids) == 1 else ""


def _find_external_decisions(
    look_up_decisions: DecisionLookup,
    retired_ids: set[str],
    decision_id: str,
    local_decisions: list[RunEvent],
) -> list[RunEvent]:
    """Return the decisions with `decision_id` from outside the run, whose own are `local_decisions`.

    Returns none if the first local decision is not declared, or if other runs use the id for their own
    decisions. That is assumed if the external decisions have several run ids, or if their `policy` events
    come from more than one run or trace, or from any while the run has local decisions.

    Otherwise, if external decisions were retired, adds `decision_id` to `retired_ids`.
    """
    if local_decisions and local_decisions[0].facts.basis != "declared":
        return []
    local_keys = {(decision.facts.event_id, decision.facts.time) for decision in local_decisions}
    cited_decisions = look_up_decisions(decision_id)
    external_decisions = [
        decision
        for decision in cited_decisions.events
        if (decision.facts.event_id, decision.facts.time) not in local_keys
    ]
    policy_run_ids = {
        decision.facts.run_id or decision.facts.trace_id
        for decision in external_decisions
        if decision.facts.type == "policy"
    }
    declared_run_ids = {decision.facts.run_id for decision in external_decisions} - {""}
    if len(policy_run_ids) > (0 if local_decisions else 1) or len(declared_run_ids) > 1:
        return []
    if cited_decisions.has_retired:
        retired_ids.add(decision_id)
    return external_decisions


def _distribute_decisions(decisions: list[RunEvent], effects: list[Effect]) -> None:
    """Replace the decisions of `effects`, which share one decision id or call id, with their `decisions`.

    Each effect gets those that started after all earlier effects had ended, and by its own end. The last
    effect also gets any later ones.

    An effect also inherits the latest earlier declared decision of each event type and value that it lacks.
    A framework's decisions are not inherited, because some models give every call the same id.
    """
    if len(effects) == 1:
        effects[0].decisions = tuple(decisions)
        return
    window_ends = list(accumulate((effect.facts.time + effect.facts.duration for effect in effects), max))
    windows: list[list[RunEvent]] = [[] for _ in effects]
    for decision in decisions:
        windows[min(bisect_left(window_ends, decision.facts.time), len(window_ends) - 1)].append(decision)
    # Clock skew can put every decision after an effect. That effect inherits from the first non-empty window.
    inheritable = _get_latest_declared(next(filter(None, windows), []))
    for effect, window in zip(effects, windows, strict=True):
        latest_in_window = _get_latest_declared(window)
        inherited_decisions = [
            decision for key, decision in inheritable.items() if key not in latest_in_window
        ]
        effect.decisions = tuple(sorted(inherited_decisions + window, key=_get_sort_key))
        inheritable |= latest_in_window


def _get_latest_declared(decisions: Iterable[RunEvent]) -> dict[tuple[str, str], RunEvent]:
    """Return the last declared decision in `decisions` for each event type and decision value."""
    return {
        (decision.facts.type, decision.facts.decision): decision
        for decision in decisions
        if decision.facts.basis == "declared"
    }


def _combine_decisions(
    effect: Effect, cited_decisions: tuple[RunEvent, ...], call_decisions: tuple[RunEvent, ...]
) -> tuple[RunEvent, ...]:
    """Merge the decisions that `effect` cites with those that have its call id, in time order.

    A call decision is omitted if the citation supersedes it, or if it is a framework's for another tool.
    """
    if any(decision.facts.decision == "deny" for decision in call_decisions):
        # Citing a decision about another call does not reverse this call's denial.
        cited_decisions = tuple(
            decision for decision in cited_decisions if decision.facts.call_id in ("", effect.facts.call_id)
        )
    cited_ids = {id(decision) for decision in cited_decisions}
    additional_decisions = [
        decision
        for decision in call_decisions
        if id(decision) not in cited_ids
        and not (cited_decisions and _is_superseded_by_citation(decision.facts))
        and (decision.facts.basis == "declared" or is_same_tool(decision.facts.tool, effect.facts.tool))
    ]
    return tuple(sorted([*cited_decisions, *additional_decisions], key=_get_sort_key))


def _is_superseded_by_citation(decision: Facts) -> bool:
    """Return whether an effect that cites another decision ignores `decision`. It never ignores a denial."""
    return decision.type == "policy" and bool(decision.decision_id) and decision.decision != "deny"


def _attach_by_span(effects: list[Effect], decisions: list[RunEvent]) -> None:
    """Add each of `decisions` to the effect of the same tool that was reported on its span or its parent.

    Many log records and span events can share a span, so such a report must also have the same end time.
    """
    # By trace id, span id, tool and end time, which is None for a span.
    effect_indexes: dict[tuple[str, str, str, int | None], int] = {}
    for index, effect in enumerate(effects):
        for report in effect.reports:
            facts = report.facts
            end = None if facts.source == "span" else report.end
            effect_indexes[facts.trace_id, facts.span_id, facts.tool, end] = index
    decisions_by_effect: defaultdict[int, list[RunEvent]] = defaultdict(list)
    for decision in decisions:
        facts = decision.facts
        for span_id, end in (
            (facts.span_id, decision.end),
            (facts.span_id, None),
            (facts.parent_span_id, None),
        ):
            if (key := (facts.trace_id, span_id, facts.tool, end)) in effect_indexes:
                decisions_by_effect[effect_indexes[key]].append(decision)
                break
    for index, span_decisions in decisions_by_effect.items():
        effect = effects[index]
        effect.decisions = tuple(sorted([*effect.decisions, *span_decisions], key=_get_sort_key))


def is_engine_decision(decision: RunEvent) -> bool:
    return decision.facts.name in _ENGINE_RECORD_NAMES and decision.facts.basis == "mapped"


def list_unlinked_engine_decisions(
    effects: Iterable[Effect], decisions: Iterable[RunEvent]
) -> list[RunEvent]:
    """Return the mapped `decisions` of a policy engine that none of `effects` has."""
    engine_decisions = list(filter(is_engine_decision, decisions))
    if not engine_decisions:
        return []
    linked_ids = {id(decision) for effect in effects for decision in effect.decisions}  # object ids
    return [decision for decision in engine_decisions if id(decision) not in linked_ids]


def may_apply_to_call(decision: Facts, call: Facts) -> bool:
    """Return whether `decision`, which no id links to `call`, could still be about it."""
    return not (decision.call_id and call.call_id) and is_same_tool(decision.tool, call.tool)


def _attach_by_order(effects: list[Effect], decisions: list[RunEvent]) -> None:
    """Give each effect the `decisions` for its tool that were made in its trace since that tool's last call.

    They are linked only if they are all denials and no other call started in between, or if they end with an
    `allow` that reverses every denial. Otherwise they may be about several calls, and stay unlinked.
    """
    pending_by_trace: defaultdict[str, deque[RunEvent]] = defaultdict(deque)
    for decision in decisions:
        if decision.facts.tool and decision.facts.trace_id:
            pending_by_trace[decision.facts.trace_id].append(decision)
    waiting_by_trace: defaultdict[str, dict[str, list[RunEvent]]] = defaultdict(dict)  # then by tool
    for effect in effects:
        facts = effect.facts
        pending, waiting = pending_by_trace[facts.trace_id], waiting_by_trace[facts.trace_id]
        recent_ids = set()  # object ids of the decisions since the start of the previous call of any tool
        while pending and pending[0].facts.time <= facts.time:
            decision = pending.popleft()
            recent_ids.add(id(decision))
            waiting.setdefault(decision.facts.tool, []).append(decision)
        tools = [tool for tool in waiting if facts.tool and is_same_tool(tool, facts.tool)]
        candidates = [
            decision
            for tool in tools
            for decision in waiting.pop(tool)
            if may_apply_to_call(decision.facts, facts)
        ]
        if not candidates or any(map(is_engine_decision, effect.decisions)):
            continue
        candidates.sort(key=_get_sort_key)
        outcomes = {decision.facts.decision for decision in candidates}
        is_denied = outcomes == {"deny"} and id(candidates[-1]) in recent_ids
        if is_denied or (outcomes <= {"allow", "deny"} and not find_active_denial(candidates)):
            effect.decisions = tuple(sorted([*effect.decisions, candidates[-1]], key=_get_sort_key))


def _get_sort_key(decision: RunEvent) -> tuple[int, int, bool]:
    """Order decisions by time, then by sequence number. In a tie, an approval follows a policy decision."""
    facts = decision.facts
    return facts.time, facts.sequence or 0, facts.type == "approval"
