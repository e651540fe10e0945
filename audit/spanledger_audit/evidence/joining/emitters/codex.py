"""Codex: decisions without a known author, calls refused after a first attempt, and cached approvals."""

from spanledger_audit.events import DECISION_TYPES, Facts
from spanledger_audit.evidence.joining.emitters.revisions import remove_author, revise_facts
from spanledger_audit.evidence.model import Effect, RunEvent

HEADLESS_SERVICE = "codex_exec"  # answers approval requests itself, and logs them with `source` User
_DECISION_RECORD = "codex.tool_decision"


def revise_events(events: list[RunEvent]) -> list[RunEvent]:
    """Remove unsupported authors, and keep a call that was allowed before it was refused."""
    allowed_call_ids = {event.facts.call_id for event in events if runs_before_escalation(event.facts)} - {""}

    def revise_event(event: RunEvent) -> RunEvent:
        facts = event.facts
        if facts.disposition == "denied" and facts.call_id in allowed_call_ids:
            return revise_facts(event, disposition="", status="unknown")
        return remove_author(event) if _has_unsupported_author(facts) else event

    return list(map(revise_event, events))


def runs_before_escalation(decision: Facts) -> bool:
    """Return whether `decision` let its call start, even if a denial follows.

    Codex runs an allowed command in the sandbox, and asks only when the sandbox blocks part of it. The result
    of a refusal then looks like that of a command that never started.
    """
    return decision.name == _DECISION_RECORD and decision.decision == "allow"


def _has_unsupported_author(facts: Facts) -> bool:
    if facts.type not in DECISION_TYPES or facts.policy:
        return False
    if facts.decided_by == "person":
        return facts.service == HEADLESS_SERVICE
    # An earlier release signed a decision without a `source` as a policy's.
    has_source = facts.attributes.get("source") or facts.attributes.get("decision") == "timed_out"
    return facts.name == _DECISION_RECORD and facts.decided_by == "policy" and not has_source


def merge_cached_approvals(effects: list[Effect], decisions: list[RunEvent]) -> list[RunEvent]:
    """Replace each reuse of a session approval in `effects` by the approval itself.

    Codex logs `approved_for_session` again, as the user's, for each later call with the same arguments.
    Returns `decisions` without those repetitions.
    """
    first_approvals: dict[tuple[object, ...], RunEvent] = {}
    repetition_ids: set[int] = set()  # object ids
    for effect in effects:
        facts = effect.facts
        if facts.dialect != "codex" or not (facts.action or facts.targets):
            continue
        digests = [report.facts.content.get("arguments") for report in effect.reports]
        key = facts.session_id, facts.tool, facts.action, facts.targets, next(filter(None, digests), None)
        for decision in effect.decisions:
            if decision.facts.attributes.get("decision") == "approved_for_session":
                first_approval = first_approvals.setdefault(key, decision)
                if first_approval.facts.call_id != decision.facts.call_id:
                    repetition_ids.add(id(decision))
                    others = [other for other in effect.decisions if id(other) not in repetition_ids]
                    effect.decisions = (first_approval, *(o for o in others if o is not first_approval))
    return [decision for decision in decisions if id(decision) not in repetition_ids]
