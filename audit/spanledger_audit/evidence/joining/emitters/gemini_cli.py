"""Gemini CLI: corrects the records that an earlier release signed with a wrong reading."""

from spanledger_audit.events import Facts
from spanledger_audit.evidence.joining.emitters.revisions import remove_author, revise_facts
from spanledger_audit.evidence.model import RunEvent

_TOOL_RECORD = "gemini_cli.tool_call"


def revise_events(events: list[RunEvent]) -> list[RunEvent]:
    """Apply the current reading of `gemini_cli.tool_call`, which the `gemini_cli` dialect describes."""
    return [_revise_event(event) if event.facts.name == _TOOL_RECORD else event for event in events]


def _revise_event(event: RunEvent) -> RunEvent:
    facts = event.facts
    if _is_failure_after_saved_approval(facts):
        if facts.disposition == "denied":
            event = revise_facts(event, disposition="", status="error")
        elif facts.decision == "deny":
            event = revise_facts(event, decision="allow", standing=True)
    elif facts.status == "error" and _is_cancelled_with_batch(facts):
        event = revise_facts(event, disposition="denied", status=None)
    if facts.decided_by == "person" and facts.attributes.get("interactive") is False:
        event = remove_author(event)
    return event


def _is_failure_after_saved_approval(facts: Facts) -> bool:
    error_type = facts.attributes.get("error_type")
    return facts.attributes.get("decision") == "reject" and error_type not in (None, "", "policy_violation")


def _is_cancelled_with_batch(facts: Facts) -> bool:
    _, error_length = facts.content.get("error", ("", 0))
    return facts.attributes.get("success") is False and not (
        facts.attributes.get("decision") or facts.error_type or facts.exit_code or error_length
    )
