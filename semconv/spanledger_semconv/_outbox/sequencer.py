"""Assigns ids and sequence numbers to the events of a run, and passes them to the outbox."""

import os
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from spanledger_semconv._outbox.event import Attributes, OutboxEvent
from spanledger_semconv._outbox.sender import Outbox
from spanledger_semconv.attributes import EVENT_ID, EVENT_PRODUCER, EVENT_SEQUENCE, EVENT_TYPE, EventType


@dataclass
class _SequenceCounter:
    producer: str = field(default_factory=lambda: uuid.uuid4().hex)
    next_sequence: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class EventSequencer:
    """Creates and records the events of one run, each with `shared_attributes`.

    `get_outbox` returns the current process's outbox, and `resource` is the result of `encode_resource`.
    """

    def __init__(
        self, get_outbox: Callable[[], Outbox], resource: str, shared_attributes: Attributes
    ) -> None:
        self.shared_attributes = shared_attributes
        self._get_outbox = get_outbox
        self._resource = resource
        # Keyed by pid: a forked child must not reuse its parent's sequence numbers.
        self._counters: dict[int, _SequenceCounter] = {}

    def create_event(self, event_type: EventType, attributes: Attributes) -> OutboxEvent:
        """Return an event with a new id, without storing it."""
        return OutboxEvent(
            {**self.shared_attributes, **attributes, EVENT_TYPE: event_type, EVENT_ID: uuid.uuid4().hex}
        )

    def stage_event(self, event: OutboxEvent) -> None:
        """Store `event` so that it is still reported if the process dies before `record_event`.

        A staged event has no sequence number, so a long-running effect leaves no gap in the sequence.
        """
        self._get_outbox().stage_event(event.name, event.to_bytes(self._resource))

    def record_event(self, event: OutboxEvent, extra_attributes: Attributes | None = None) -> str:
        """Queue `event` for export with `extra_attributes` and the next sequence number, and return its id.

        An event that cannot be stored consumes no sequence number.
        """
        pid = os.getpid()
        counter = self._counters.get(pid) or self._counters.setdefault(pid, _SequenceCounter())
        with counter.lock:
            sequence_attributes: Attributes = {
                EVENT_PRODUCER: counter.producer,
                EVENT_SEQUENCE: counter.next_sequence,
            }
            sequenced_event = replace(
                event, attributes={**event.attributes, **(extra_attributes or {}), **sequence_attributes}
            )
            self._get_outbox().enqueue_event(event.name, sequenced_event.to_bytes(self._resource))
            counter.next_sequence += 1
        return str(event.attributes[EVENT_ID])
