"""Builders of records for tests of the join and the checks. Their time parameters are in seconds."""

import itertools

from msgspec.structs import replace

from spanledger_audit.events import Facts, Identities, RecordedEvent, is_citable
from spanledger_audit.evidence import Rules, check, join
from spanledger_audit.model.leaves import NS_PER_SECOND

_entry_indexes = itertools.count(1)


def make_event(
    event_type,
    start=0,
    *,
    duration_seconds=0,
    actor="",
    approver="",
    basis="declared",
    received=None,
    **fields,
):
    """Return a record with a unique index, event id and span id. Its tags are its ids, unhashed."""
    index = next(_entry_indexes)
    defaults = {"event_id": f"e{index}", "span_id": f"s{index}", "trace_id": "trace", "source": "span"}
    facts = Facts(
        event_type,
        basis,
        time=int(start * NS_PER_SECOND),
        duration=int(duration_seconds * NS_PER_SECOND),
        **defaults | fields,
    )
    tags = facts.trace_id.encode(), (facts.run_id or facts.session_id).encode()
    received_ns = int((start + duration_seconds if received is None else received) * NS_PER_SECOND)
    identities = Identities(actor=actor, approver=approver)
    return RecordedEvent("log", index, received_ns, *tags, facts, identities, facts.decision_id.encode())


def make_effect(start=10, **fields):
    return make_event("effect", start, **{"tool": "rm", "status": "ok", "duration_seconds": 1} | fields)


def make_mapped_effect(start=10, **fields):
    return make_effect(start, basis="mapped", **fields)


def make_policy_decision(decision, start=1, **fields):
    return make_event("policy", start, decision=decision, **fields)


def make_approval(start=2, **fields):
    return make_event("approval", start, **{"decision": "allow", "approver": "reviewer@example.com"} | fields)


def make_retired(record):
    """Return `record` as a reader yields it after its facts and identities were deleted."""
    tag = record.decision_tag if is_citable(record.facts) else b""
    return replace(record, facts=None, identities=None, decision_tag=tag)


def check_records(*records, **rules):
    return check(join(records), Rules(**rules))


def get_finding_kinds(*records, **rules):
    return [finding.kind for finding in check_records(*records, **rules).findings]
