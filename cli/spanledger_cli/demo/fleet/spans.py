"""Building a simulated trace as OTLP protobuf messages."""

from collections.abc import Mapping
from random import Random

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

NANOSECONDS_PER_SECOND = 10**9

type AttributeValue = str | bool | int | float | list[str]
type Attributes = Mapping[str, AttributeValue | None]


class TraceBuilder:
    """A root span with sequential children, on a simulated clock. Every span gets `shared_attributes`."""

    def __init__(self, start_ns: int, random: Random, shared_attributes: Attributes) -> None:
        self.start_time = self.current_time = start_ns
        self.spans: list[Span] = []
        self._random, self._shared_attributes = random, shared_attributes
        self._trace_id, self._root_span_id = random.randbytes(16), random.randbytes(8)

    def add_span(self, name: str, seconds: float, attributes: Attributes, error: str | None = None) -> None:
        """Add a child of the root span that starts after the previous child and lasts about `seconds`."""
        start_ns = self.current_time + int(self._random.uniform(0.002, 0.03) * NANOSECONDS_PER_SECOND)
        self.current_time = start_ns + int(
            seconds * self._random.lognormvariate(0, 0.35) * NANOSECONDS_PER_SECOND
        )
        span = self._append_span(name, start_ns, attributes, error, self._random.randbytes(8))
        span.parent_span_id = self._root_span_id

    def advance_clock(self, seconds: float) -> None:
        self.current_time += int(seconds * NANOSECONDS_PER_SECOND)

    def end_trace(self, name: str, attributes: Attributes, error: str | None) -> list[Span]:
        """Add the root span, and return all spans of the trace."""
        self.advance_clock(0.01)
        self._append_span(name, self.start_time, attributes, error, self._root_span_id)
        return self.spans

    def _append_span(
        self, name: str, start_ns: int, attributes: Attributes, error: str | None, span_id: bytes
    ) -> Span:
        span = Span(
            trace_id=self._trace_id,
            span_id=span_id,
            name=name,
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=start_ns,
            end_time_unix_nano=self.current_time,
            attributes=_encode_attributes({**self._shared_attributes, **attributes, "error.type": error}),
            status=Status(code=Status.STATUS_CODE_ERROR) if error else None,
        )
        self.spans.append(span)
        return span


def build_export_request(resource: Attributes, spans: list[Span]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    resource_spans = request.resource_spans.add()
    resource_spans.resource.attributes.extend(_encode_attributes(resource))
    resource_spans.scope_spans.add(spans=spans).scope.name = "spanledger.simulated_fleet"
    return request


def _encode_attributes(attributes: Attributes) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=_encode_value(value))
        for key, value in attributes.items()
        if value is not None
    ]


def _encode_value(value: AttributeValue) -> AnyValue:
    match value:
        case str():
            return AnyValue(string_value=value)
        case bool():
            return AnyValue(bool_value=value)
        case int():
            return AnyValue(int_value=value)
        case float():
            return AnyValue(double_value=value)
        case _:
            return AnyValue(array_value=ArrayValue(values=map(_encode_value, value)))
