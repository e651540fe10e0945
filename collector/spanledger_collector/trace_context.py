"""What one request shows about each of its traces, for the events that depend on the rest of a trace.

Two kinds of record are evidence only in a trace with agent activity: a plain root span, and a run or session
id on a record that is not an audit event. The pipeline encodes each as a `CandidateEvent`, and
ingest/trace_context_store.py appends it to the log once its trace meets the `Condition`.
"""

from enum import IntEnum

from msgspec import Struct

from spanledger_audit.model.leaves import EncodedEntry

# The flags of a trace. They are stored, and only ever set.
HAS_ACTIVITY = 1  # an audit event, a model call, or a root span that follows an agent convention
HAS_EVENT = 2
HAS_NAMED_EVENT = 4  # an audit event with a run or session id


class Condition(IntEnum):
    """When a candidate enters the log. The values are stored. No link does after HAS_NAMED_EVENT."""

    PLAIN_ROOT = 1  # with HAS_ACTIVITY; it then sets HAS_EVENT
    ROOT_LINK = 2  # with HAS_ACTIVITY: the id on an agent's root span that is not an audit event
    INNER_LINK = 3  # with HAS_EVENT: the id on any other record


class CandidateEvent(Struct, array_like=True, gc=False):
    condition: Condition
    dedup_key: bytes
    entry: EncodedEntry


class TraceContext(Struct, array_like=True, gc=False):
    """One trace's part of a request."""

    flags: int = 0
    activity_time: int = 0  # the latest start of a record that set HAS_ACTIVITY, in nanoseconds
    event_key: bytes = b""  # the deduplication key of the last record with an audit event
    candidates: list[CandidateEvent] = []
