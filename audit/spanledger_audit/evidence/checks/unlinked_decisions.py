"""Finds the calls that a policy engine may have denied, where the join could not link its decision."""

from collections.abc import Iterator

from msgspec import structs

from spanledger_audit.evidence.checks.findings import UNJUDGED_MESSAGES, Finding, make_finding
from spanledger_audit.evidence.joining.decisions import (
    is_engine_decision,
    list_unlinked_engine_decisions,
    may_apply_to_call,
)
from spanledger_audit.evidence.model import CLOCK_TOLERANCE_NS, Effect, Run, RunEvent


def list_unlinked_denials(run: Run) -> list[RunEvent]:
    """Return the unlinked engine decisions of `run` that are not `allow`.

    Of those that could apply to the same calls, only the first is returned.
    """
    denials: dict[tuple[str, bool], RunEvent] = {}
    for decision in list_unlinked_engine_decisions(run.effects, run.decisions):
        if decision.facts.decision != "allow":
            denials.setdefault((decision.facts.tool, bool(decision.facts.call_id)), decision)
    return list(denials.values())


def check_unlinked_denials(run_id: str, effect: Effect, denials: list[RunEvent]) -> Finding | None:
    """Return `unjudged` if `effect` has no engine decision, and one of `denials` could be about it.

    A denial that names the tool may have been logged after the call. One that names none must precede it.
    """
    if not denials or effect.facts.type != "effect" or any(map(is_engine_decision, effect.decisions)):
        return None
    latest_time = effect.facts.time + effect.facts.duration + CLOCK_TOLERANCE_NS
    for denial in denials:
        facts = denial.facts
        if may_apply_to_call(facts, effect.facts) and (facts.tool or facts.time <= latest_time):
            return _make_unjudged(run_id, (*effect.reports, denial))
    return None


def find_denials_without_context(run_id: str, denials: list[RunEvent]) -> Iterator[Finding]:
    """Yield `unjudged` for each of `denials` with no trace, session or run to find its call in."""
    for denial in denials:
        if not (denial.facts.trace_id or denial.facts.session_id or denial.facts.run_id):
            yield _make_unjudged(run_id, (denial,))


def _make_unjudged(run_id: str, events: tuple[RunEvent, ...]) -> Finding:
    message = f"decision_not_linked: {UNJUDGED_MESSAGES['decision_not_linked']}"
    return structs.replace(make_finding("unjudged", run_id, message, events), reason="decision_not_linked")
