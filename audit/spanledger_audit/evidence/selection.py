"""Applies an EntryFilter to joined runs and effects.

`where.run` is ignored here: the caller has already selected the runs by name.
"""

from msgspec import structs

from spanledger_audit.events import Facts, RecordedEvent
from spanledger_audit.evidence.model import Effect, Run, RunEvent
from spanledger_audit.store.reader import MATCH_ALL, EntryFilter


def effect_matches(effect: Effect, where: EntryFilter) -> bool:
    """Return whether the merged facts of `effect`, with a report's or its inherited user, match `where`."""
    if _matches_everything(where):
        return True
    facts = structs.replace(effect.facts, agent=effect.agent)
    reports = effect.reports
    if effect.inherited_user:
        reports += (structs.replace(reports[0], identities=effect.inherited_user),)
    return any(_event_matches(report, facts, where) for report in reports)


def run_matches(run: Run, where: EntryFilter) -> bool:
    """Return whether a single effect or event of `run` meets every condition of `where`."""
    return (
        _matches_everything(where)
        or any(effect_matches(effect, where) for effect in run.effects)
        or any(_event_matches(event, event.facts, where) for event in run.events)
    )


def is_named(run: Run, name: str) -> bool:
    """Return whether `name` is the id of `run`, or of one of its traces or sessions."""
    return run.id == name or name in collect_names(run)


def collect_names(run: Run) -> set[str]:
    """Return the ids of `run` and of its traces and sessions."""
    events = (*run.events, *run.links)
    return {run.id, *(name for event in events for name in (event.facts.trace_id, event.facts.session_id))}


def _matches_everything(where: EntryFilter) -> bool:
    return structs.replace(where, run="") == MATCH_ALL


def _event_matches(event: RunEvent, facts: Facts, where: EntryFilter) -> bool:
    """Return whether `event` matches `where`, using `facts` instead of its own."""
    return where.matches_entry(
        RecordedEvent(event.origin, event.index, event.received, b"", b"", facts, event.identities)
    )
