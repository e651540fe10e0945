"""Removes the copies of an event that resends and additional collectors store.

Copies have the same event id or, without an id, identical facts. Copies whose contents differ are all kept,
and are returned as a conflict.
"""

from collections.abc import Iterable
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from msgspec import msgpack, structs

from spanledger_audit.evidence.model import RunEvent

_encode_deterministically = msgpack.Encoder(order="deterministic").encode
_get_event_time = attrgetter("facts.time")


class DeduplicatedEvents(NamedTuple):
    events: list[RunEvent]  # by time, sequence number and event id, whatever the order of the input
    conflicts: list[tuple[RunEvent, ...]]  # groups of different events with the same id
    duplicate_count: int  # the number of copies removed


def deduplicate_events(events: list[RunEvent]) -> DeduplicatedEvents:
    """Keep one copy of each distinct event in `events`, and sort them."""
    events_by_id = {event.facts.event_id or _compute_digest(event.facts): event for event in events}
    if len(events_by_id) == len(events) and len({event.facts.time for event in events}) == len(events):
        # The common case: no copies, and no equal times.
        return DeduplicatedEvents(sorted(events, key=_get_event_time), [], 0)
    conflicts = []
    if len(events_by_id) < len(events):
        copies_by_id: dict[str, list[RunEvent]] = {}
        for event in events:
            copies_by_id.setdefault(event.facts.event_id or _compute_digest(event.facts), []).append(event)
        for event_id, copies in sorted(copies_by_id.items()):
            if len(copies) > 1:
                variants = _select_variants(copies)
                del events_by_id[event_id]
                events_by_id.update((f"{event_id}\0{key}", event) for key, event in variants.items())
                if len(variants) > 1:
                    conflicts.append(tuple(variants[key] for key in sorted(variants)))
    sort_keys = sorted(
        [(event.facts.time, event.facts.sequence or 0, key) for key, event in events_by_id.items()]
    )
    return DeduplicatedEvents(
        [events_by_id[key] for _, _, key in sort_keys], conflicts, len(events) - len(sort_keys)
    )


def _select_variants(copies: Iterable[RunEvent]) -> dict[str, RunEvent]:
    """Return the preferred one of `copies` for each distinct content, actor and approver, by their digest."""
    variants: dict[str, RunEvent] = {}
    content_digests: set[str] = set()
    for event in sorted(copies, key=_get_preference_key):
        content_digest = _compute_content_digest(event)
        # A copy whose identities were erased does not conflict with one that still has them.
        if event.identities or content_digest not in content_digests:
            variants.setdefault(content_digest + _compute_digest((event.actor, event.approver)), event)
        content_digests.add(content_digest)
    return variants


def _get_preference_key(event: RunEvent) -> tuple[bool, int, bytes, int, str, int]:
    """Prefer a copy with identities, then the earliest event time, then the first received."""
    facts = event.facts
    encoded_facts = _encode_deterministically(facts)
    return event.identities is None, facts.time, encoded_facts, event.received, event.origin, event.index


def _compute_content_digest(event: RunEvent) -> str:
    """Hash the facts of `event` without their timing and transport: an outbox may resend a span as a log."""
    return _compute_digest(
        structs.replace(
            event.facts,
            time=0,
            duration=0,
            dialect="",
            source="",
            name="",
            trace_id="",
            span_id="",
            parent_span_id="",
            status=None if event.facts.status == "ok" else event.facts.status,
            repairs=(),
        )
    )


def _compute_digest(value: object) -> str:
    return blake2b(_encode_deterministically(value), digest_size=16).hexdigest()
