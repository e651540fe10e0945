"""The operation that reads the spans of given traces, for the console's waterfall."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, convert

from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation

MAX_TRACES = 1000
MAX_SPANS = 10_000

# A span that was sent twice has two rows until ClickHouse merges them.
_QUERY = """
SELECT
    TraceId AS trace_id, SpanId AS span_id, ParentSpanId AS parent_span_id, SpanName AS name,
    ServiceName AS service, toUnixTimestamp64Nano(Timestamp) AS time, Duration AS duration,
    StatusCode = 'Error' AS failed, SampleRate AS sample_rate, SpanAttributes AS attributes,
    `Events.Name` AS events
FROM otel_traces
PREWHERE Tenant = {tenant:String} AND TraceId IN {traces:Array(String)}
ORDER BY time, duration DESC, span_id
LIMIT 1 BY trace_id, span_id, time
LIMIT {limit:UInt32} OFFSET {offset:UInt32}
"""


class ListSpansArguments(OperationArguments, kw_only=True):
    traces: Annotated[
        list[Annotated[str, Meta(max_length=32)]], Meta(max_length=MAX_TRACES, description="Trace ids.")
    ]
    limit: Annotated[int, Meta(ge=1, le=MAX_SPANS)] = MAX_SPANS
    offset: Annotated[int, Meta(ge=0, lt=1 << 32)] = 0


class SpanRow(Struct):
    trace_id: str
    span_id: str
    parent_span_id: str
    name: str
    service: str
    time: Annotated[int, Meta(description="Start, in nanoseconds since the Unix epoch.")]
    duration: Annotated[int, Meta(description="In nanoseconds.")]
    failed: bool
    sample_rate: Annotated[int, Meta(description="Number of spans that this one represents.")]
    attributes: dict[str, str]
    events: Annotated[list[str], Meta(description="Names of the span's events.")]


@operation("span.list", Role.VIEWER)
def list_spans(call: OperationCall[WriterContext], arguments: ListSpansArguments) -> Iterator[SpanRow]:
    """List the spans of the given traces, earliest first.

    Only spans that sampling kept and that have reached ClickHouse are listed.
    """
    page = {"limit": arguments.limit, "offset": arguments.offset}
    rows = call.context.telemetry.start_clickhouse().select_rows(
        _QUERY, {"tenant": call.tenant, "traces": arguments.traces} | page
    )
    yield from convert(rows, list[SpanRow], strict=False)
