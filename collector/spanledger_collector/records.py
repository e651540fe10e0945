"""Decoded telemetry, independent of its encoding. It has not been filtered, so it includes content."""

from enum import IntEnum, StrEnum
from typing import Any, Literal

from msgspec import Struct

# Values are str, bool, int, float, bytes, None, or lists and dicts of those. They are shared: never mutate.
Attributes = dict[str, Any]


class Signal(StrEnum):
    TRACES = "traces"
    LOGS = "logs"
    METRICS = "metrics"


class Encoding(StrEnum):
    PROTOBUF = "application/x-protobuf"
    JSON = "application/json"


class SpanKind(IntEnum):
    UNSPECIFIED = 0
    INTERNAL = 1
    SERVER = 2
    CLIENT = 3
    PRODUCER = 4
    CONSUMER = 5


class StatusCode(IntEnum):
    UNSET = 0
    OK = 1
    ERROR = 2


class Emitter(Struct, gc=False):
    """The resource and instrumentation scope that a group of records share."""

    service: str = ""
    resource: Attributes = {}
    resource_schema_url: str = ""
    scope: str = ""
    scope_version: str = ""
    scope_attributes: Attributes = {}
    scope_schema_url: str = ""
    fingerprint: bytes = b""  # equal for equal resources and scopes


class SpanLink(Struct, gc=False):
    trace_id: str
    span_id: str
    trace_state: str
    attributes: Attributes


class TelemetryRecord(Struct, gc=False):
    """A span, a span event or a log record. Ids are lower-case hex, and empty when absent."""

    kind: Literal["span", "event", "log"]
    name: str  # of a log record: its `event.name` attribute, else its event name field
    time: int  # nanoseconds since the epoch; of a log record: its own time, else the observed time, else 0
    attributes: Attributes
    trace_id: str = ""
    span_id: str = ""  # a span event carries the ids of its span
    parent_span_id: str = ""

    # Spans
    duration: int = 0
    span_kind: int = 0  # a SpanKind
    status: int = 0  # a StatusCode
    status_message: str = ""
    trace_state: str = ""
    remote_parent: bool = False
    events: tuple[TelemetryRecord, ...] = ()
    links: tuple[SpanLink, ...] = ()

    # Log records
    body: Any = None
    severity: int = 0
    severity_text: str = ""
    trace_flags: int = 0

    repairs: tuple[str, ...] = ()  # a description of each repair that decoding made


class RecordGroup(Struct, gc=False):
    """Spans or log records from one emitter."""

    emitter: Emitter
    records: list[TelemetryRecord]
