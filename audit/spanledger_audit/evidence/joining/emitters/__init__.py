"""Conclusions about an emitter's events that need other records of the same run.

A dialect sees one record at a time. The modules here see a whole run: who decided a call, which subagent made
it, and in which directory. They also correct records that an earlier release signed with a wrong reading, as
far as the stored attributes allow. A revised event is a copy; the signed record never changes.
"""

from collections.abc import Callable

from spanledger_audit.evidence.joining.emitters import claude_code, codex, gemini_cli, opencode
from spanledger_audit.evidence.model import RunEvent

# By `Facts.dialect`. Each function takes that dialect's events in time order, and returns one event for each.
_REVISERS: dict[str, Callable[[list[RunEvent]], list[RunEvent]]] = {
    "claude-code": claude_code.revise_events,
    "codex": codex.revise_events,
    "gemini-cli": gemini_cli.revise_events,
    "opencode": opencode.revise_events,
}


def revise_events(events: list[RunEvent]) -> list[RunEvent]:
    """Return a run's `events` in the same order, with revised copies. Declared events are never revised."""
    for dialect in sorted(_REVISERS.keys() & {event.facts.dialect for event in events}):
        originals = [
            event for event in events if event.facts.dialect == dialect and event.facts.basis != "declared"
        ]
        revisions = dict(zip(map(id, originals), _REVISERS[dialect](originals), strict=True))
        events = [revisions.get(id(event), event) for event in events]
    return events
