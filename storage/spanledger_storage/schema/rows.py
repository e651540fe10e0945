"""The rows that ingest produces, after the privacy filter. Each encodes as one JSONCompactEachRow line.

A field's name is its column's name in snake case. Times are nanoseconds since the epoch.
"""

from msgspec import Raw, Struct

TextMap = dict[str, str]


class SpanRow(Struct, array_like=True, gc=False):
    """A row of otel_traces."""

    tenant: str
    received: int
    trace_id: str
    run: str  # the run or session id on the span itself
    timestamp: int
    span_id: str
    parent_span_id: str
    trace_state: str
    span_name: str
    span_kind: str
    service_name: str
    resource_attributes: Raw  # a TextMap, encoded once for all the spans of a resource
    scope_name: str
    scope_version: str
    span_attributes: TextMap
    duration: int
    status_code: str
    status_message: str
    events_timestamp: tuple[int, ...] = ()
    events_name: tuple[str, ...] = ()
    events_attributes: tuple[TextMap, ...] = ()
    links_trace_id: tuple[str, ...] = ()
    links_span_id: tuple[str, ...] = ()
    links_trace_state: tuple[str, ...] = ()
    links_attributes: tuple[TextMap, ...] = ()


class LogRow(Struct, array_like=True, gc=False):
    """A row of otel_logs."""

    tenant: str
    received: int
    trace_id: str
    run: str
    timestamp: int
    record_id: str  # equal for resends of one record
    span_id: str
    trace_flags: int
    severity_text: str
    severity_number: int
    service_name: str
    body: str
    resource_schema_url: str
    resource_attributes: Raw
    scope_schema_url: str
    scope_name: str
    scope_version: str
    scope_attributes: Raw
    log_attributes: TextMap
    event_name: str


class ModelCallRow(Struct, array_like=True, gc=False):
    """A summary of one model call, never sampled."""

    tenant: str
    received: int
    trace_id: str
    run: str
    timestamp: int
    record_id: str  # equal for resends: a span's id, or a keyed hash of a log record
    parent_span_id: str  # of a span; empty for a log record
    service_name: str
    service_version: str
    harness_version: str
    team: str
    actor: str  # a pseudonym
    agent: str
    provider: str
    model: str
    operation: str
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost_usd: float | None
    duration: int
    failed: bool
    error_type: str


class TraceRunRow(Struct, array_like=True, gc=False):
    """Links a trace to a run. A session id is often only on the root span."""

    tenant: str
    received: int
    trace_id: str
    run: str
    declared: bool  # `run` is a run id, which takes precedence over a session id


class TraceLabelRow(Struct, array_like=True, gc=False):
    """Report dimensions from a record that is not an audit event, and so is not in the audit log."""

    tenant: str
    received: int
    trace_id: str
    run: str
    task_id: str
    task_family: str
    task_risk: str
    harness_version: str


class BufferedTraceRow(Struct, array_like=True, gc=False):
    """The number of a request's unsampled spans with this trace and run. For the tail-sampling buffer."""

    tenant: str
    received: int
    trace_id: str
    run: str
    span_count: int


class KeepDecisionRow(Struct, array_like=True, gc=False):
    """A decision to keep every span of a trace, a run or both. For the tail-sampling buffer."""

    tenant: str
    received: int
    trace_id: str
    run: str
    keep_key: int = 0  # in a decision from a peer, the index key that replaces `trace_id` and `run`


class RowBlock(Struct, frozen=True, gc=False):
    """Encoded rows of one table."""

    lines: bytes = b""
    row_count: int = 0


EMPTY_BLOCK = RowBlock()


class RequestRows(Struct, gc=False):
    """The rows that one request adds to ClickHouse and to the tail-sampling buffer.

    The names of the RowBlock fields are stored in spool frames, so they are part of the spool's format.
    """

    tenant: str
    request_digest: bytes  # a keyed digest of the request: equal for resends
    spans: RowBlock
    logs: RowBlock
    model_calls: RowBlock
    trace_runs: RowBlock
    trace_labels: RowBlock = EMPTY_BLOCK
    held: RowBlock = EMPTY_BLOCK  # SpanRow: the spans that were not sampled
    held_traces: RowBlock = EMPTY_BLOCK  # BufferedTraceRow
    alarms: RowBlock = EMPTY_BLOCK  # KeepDecisionRow


BLOCK_NAMES = RequestRows.__struct_fields__[2:]
