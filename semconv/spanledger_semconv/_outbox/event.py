"""The outbox's event format. It includes every field, so a resend by any process is an identical record."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from opentelemetry import trace
from opentelemetry.logs import LogRecord, SeverityNumber
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from spanledger_semconv.attributes import EVENT_ID, EVENT_TYPE

FORMAT_VERSION = 1
MAX_EVENT_BYTES = 1 << 20
SCOPE = InstrumentationScope("spanledger_semconv")

AttributeValue = str | bool | int | float | Sequence[str]
Attributes = Mapping[str, AttributeValue | None]  # a key whose value is None is omitted


@dataclass(frozen=True)
class OutboxEvent:
    """An audit event. `time` and `span` default to the current time and the current span's context."""

    attributes: Attributes
    time: int = field(default_factory=time.time_ns)
    span: trace.SpanContext = field(default_factory=lambda: trace.get_current_span().get_span_context())

    @property
    def name(self) -> str:
        """The event's storage key. It is unique, and sorts by time."""
        return f"{self.time:020}-{self.attributes[EVENT_ID]}"

    def to_bytes(self, resource: str) -> bytes:
        """Encode the event with `resource`, the result of `encode_resource`.

        Raises ValueError if the encoded event exceeds MAX_EVENT_BYTES.
        """
        document = {
            "format": FORMAT_VERSION,
            "time": self.time,
            "span": [self.span.trace_id, self.span.span_id, self.span.trace_flags],
            "resource": resource,
            "attributes": {key: value for key, value in self.attributes.items() if value is not None},
        }
        data = _encode_json(document)
        if len(data) > MAX_EVENT_BYTES:
            raise ValueError(
                f"audit event size of {len(data)} bytes exceeds the limit of {MAX_EVENT_BYTES} bytes"
            )
        return data


def encode_resource(resource: Resource) -> str:
    return _encode_json(dict(resource.attributes)).decode()


def decode_event(data: bytes) -> ReadableLogRecord:
    """Convert `data`, the result of `OutboxEvent.to_bytes`, to a log record for the exporter."""
    document = json.loads(data)
    if document["format"] != FORMAT_VERSION:
        raise ValueError(f"unsupported event format {document['format']} (expected {FORMAT_VERSION})")
    record = LogRecord(
        timestamp=document["time"],
        observed_timestamp=document["time"],
        severity_number=SeverityNumber.INFO,
        event_name=f"spanledger.{document['attributes'][EVENT_TYPE]}",
        attributes=document["attributes"],
    )
    record.trace_id, record.span_id, record.trace_flags = document["span"]
    return ReadableLogRecord(record, _decode_resource(document["resource"]), SCOPE)


@lru_cache(16)
def _decode_resource(text: str) -> Resource:
    return Resource(json.loads(text))


def _encode_json(value: object) -> bytes:
    # A non-UTF-8 file name contains lone surrogates, which OTLP cannot encode. They are replaced with "?".
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
