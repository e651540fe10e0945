"""Makes revised copies of events."""

from typing import Any

from msgspec.structs import replace

from spanledger_audit.events import USER_KEYS
from spanledger_audit.evidence.model import RunEvent


def revise_facts(event: RunEvent, **fields: Any) -> RunEvent:
    """Return a copy of `event` whose facts have `fields`."""
    return replace(event, facts=replace(event.facts, **fields), original_facts=event.recorded_facts)


def attribute_to_person(decision: RunEvent) -> RunEvent:
    """Return a copy of `decision` as made by a person, who is the user that its record names, if any."""
    revised = revise_facts(decision, type="approval", decided_by="person")
    if (identities := decision.identities) and not identities.approver:
        user = next(filter(None, map(identities.claimed.get, USER_KEYS)), "")
        revised.identities = replace(identities, approver=user)
    return revised


def remove_author(decision: RunEvent) -> RunEvent:
    """Return a copy of `decision` that names neither a person nor a policy as its author."""
    revised = revise_facts(decision, type="approval", decided_by="")
    if decision.identities:
        revised.identities = replace(decision.identities, approver="")
    return revised
