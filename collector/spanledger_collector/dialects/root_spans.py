"""Classifies the root spans that are not audit events themselves."""

from enum import Enum, auto

from spanledger_audit.run_membership import TRACE_CONTEXT_DIALECT
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.observations import ObservedEvent
from spanledger_collector.records import TelemetryRecord


class RootKind(Enum):
    PLAIN = auto()  # follows no agent convention, such as a server's span for a request
    AGENT = auto()  # one step of an agent, such as a model call that starts its own trace


def build_root_end(builder: ObservationBuilder, span: TelemetryRecord) -> ObservedEvent:
    """Return the `run.end` that the plain root `span` gives if its trace has agent activity.

    The event names no run. An id on `span`, which may be a browser's session, is only a link of the trace.
    """
    event = builder.build_finished_event(span, "run.end", "inferred")
    facts = event.facts
    facts.dialect = TRACE_CONTEXT_DIALECT
    facts.run_id = facts.session_id = facts.event_id = ""
    facts.sequence = None
    return event
