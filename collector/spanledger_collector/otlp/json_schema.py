"""OTLP's JSON messages. Null means unset, numbers may come as strings, and unknown fields are ignored."""

from msgspec import Raw, Struct, field

Number = int | float | str | None


class Message(Struct, rename="camel", gc=False):
    pass


class ArrayValue(Message):
    values: list[AnyValue | None] | None = None


class KeyValueList(Message):
    values: list[KeyValue] | None = None


class AnyValue(Message):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: Number = None
    double_value: Number = None
    bytes_value: str | None = None
    array_value: ArrayValue | None = None
    kvlist_value: KeyValueList | None = None


class KeyValue(Message):
    key: str | None = None
    value: AnyValue | None = None


class Resource(Message):
    attributes: list[KeyValue] | None = None


class Scope(Message):
    name: str | None = None
    version: str | None = None
    attributes: list[KeyValue] | None = None


class Status(Message):
    code: Number = None
    message: str | None = None


class Event(Message):
    time_unix_nano: Number = None
    name: str | None = None
    attributes: list[KeyValue] | None = None


class Link(Message):
    trace_id: str | None = None
    span_id: str | None = None
    trace_state: str | None = None
    attributes: list[KeyValue] | None = None


class Span(Message):
    trace_id: str | None = None
    span_id: str | None = None
    trace_state: str | None = None
    parent_span_id: str | None = None
    flags: Number = None
    name: str | None = None
    kind: Number = None
    start_time_unix_nano: Number = None
    end_time_unix_nano: Number = None
    attributes: list[KeyValue] | None = None
    events: list[Event] | None = None
    links: list[Link] | None = None
    status: Status | None = None


class LogRecord(Message):
    time_unix_nano: Number = None
    observed_time_unix_nano: Number = None
    severity_number: Number = None
    severity_text: str | None = None
    body: AnyValue | None = None
    attributes: list[KeyValue] | None = None
    flags: Number = None
    trace_id: str | None = None
    span_id: str | None = None
    event_name: str | None = None


# Each Raw field is parsed later and separately, so that an error in it rejects only its own records.
class ScopeLevel(Message):
    scope: Raw = Raw(b"null")
    schema_url: str | None = None
    spans: list[Raw] | None = None
    log_records: list[Raw] | None = None
    metrics: list[Raw] | None = None


class ResourceLevel(Message):
    resource: Raw = Raw(b"null")
    schema_url: str | None = None
    scope_spans: list[ScopeLevel] | None = None
    scope_logs: list[ScopeLevel] | None = None
    scope_metrics: list[ScopeLevel] | None = None


class Request(Message):
    resource_spans: list[ResourceLevel] | None = None
    resource_logs: list[ResourceLevel] | None = None
    resource_metrics: list[ResourceLevel] | None = None
    snake_case_spans: list[Raw] | None = field(default=None, name="resource_spans")
    snake_case_logs: list[Raw] | None = field(default=None, name="resource_logs")
