"""Decodes OTLP's protobuf encoding. Implements OtlpDecoder."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, LogsData
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from spanledger_collector.limits.settings import MAX_NESTING_DEPTH, MAX_RECORD_FIELDS
from spanledger_collector.otlp import wire
from spanledger_collector.otlp.encoding import (
    DUPLICATE_KEY,
    REJECTED_VALUE,
    REMOTE_PARENT_FLAG,
    NestingDepthError,
    RecordDecodeError,
    ScopeBatch,
    memoize_call,
    split_scope_batches,
)
from spanledger_collector.records import Attributes, Emitter, Signal, SpanLink, TelemetryRecord
from spanledger_common.errors import InvalidInputError

# Every signal has the same nesting, and both levels (resource, scope) use these field numbers.
_HEADER_FIELD, _CHILDREN_FIELD, _SCHEMA_URL_FIELD = 1, 2, 3

_MAX_UNCHECKED_BYTES = 2 * MAX_RECORD_FIELDS  # a field takes two bytes or more, so this is within the limit
_MAX_DETECTION_RECORDS = 16
_DECISIVE_VOTE_COUNT = 3  # so that one corrupt record does not decide
_SCALAR_FIELDS = frozenset({"string_value", "bool_value", "int_value", "double_value", "bytes_value"})


def iter_scope_batches(signal: Signal, payload: bytes) -> Iterator[ScopeBatch]:
    """Parse a typical `payload` in one call, and a large or corrupt one a record at a time.

    A record, resource or scope in this module is therefore either a parsed message or a memoryview of one.
    """
    if signal is not Signal.METRICS and len(payload) <= _MAX_UNCHECKED_BYTES:
        with suppress(DecodeError):
            return _parse_scope_batches(signal, payload)
    return _scan_scope_batches(payload)


def detect_signal(payload: bytes) -> Signal:
    """Infer the signal of `payload` from the wire types of its first records: protobuf names no type."""
    records = (record for batch in _scan_scope_batches(payload) for record in batch.records)
    votes: Counter[Signal] = Counter()
    for record in islice(records, _MAX_DETECTION_RECORDS):
        with suppress(DecodeError):
            fields = {
                number: content for number, content, _ in islice(wire.iter_fields(record), MAX_RECORD_FIELDS)
            }
            if fields.get(1) is None:  # a log's time, where the others have an id or a name
                votes[Signal.LOGS] += 1
            elif any(number in fields and fields[number] is None for number in (7, 8)):  # a span's times
                votes[Signal.TRACES] += 1
            else:
                id_lengths = len(fields[1] or b""), len(fields.get(2) or b"")
                votes[Signal.TRACES if id_lengths == (16, 8) else Signal.METRICS] += 1
        if _DECISIVE_VOTE_COUNT in votes.values():
            break
    return max(Signal, key=votes.__getitem__)


def decode_span(span: Any) -> TelemetryRecord:
    repairs: list[str] = []
    if type(span) is memoryview:
        span = _parse_message(Span, span, repairs)
    start, status = span.start_time_unix_nano, span.status
    record = TelemetryRecord(
        "span",
        span.name,
        start,
        _decode_attributes(span.attributes, repairs),
        span.trace_id.hex(),
        span.span_id.hex(),
        span.parent_span_id.hex(),
        span.end_time_unix_nano - start,
        span.kind,
        status.code,
        status.message,
        span.trace_state,
        span.flags & REMOTE_PARENT_FLAG > 0,
    )
    if events := span.events:
        record.events = tuple(
            TelemetryRecord(
                "event", event.name, event.time_unix_nano, _decode_attributes(event.attributes, repairs)
            )
            for event in events
        )
    if links := span.links:
        record.links = tuple(
            SpanLink(
                link.trace_id.hex(),
                link.span_id.hex(),
                link.trace_state,
                _decode_attributes(link.attributes, repairs),
            )
            for link in links
        )
    if repairs:
        record.repairs = tuple(dict.fromkeys(repairs))
    return record


def decode_log_record(log: Any) -> TelemetryRecord:
    repairs: list[str] = []
    if type(log) is memoryview:
        log = _parse_message(LogRecord, log, repairs)
    return TelemetryRecord(
        "log",
        log.event_name,
        log.time_unix_nano or log.observed_time_unix_nano,
        _decode_attributes(log.attributes, repairs),
        log.trace_id.hex(),
        log.span_id.hex(),
        body=_decode_value_or_none(log.body, repairs),
        severity=log.severity_number,
        severity_text=log.severity_text,
        trace_flags=log.flags,
        repairs=tuple(dict.fromkeys(repairs)),
    )


def _parse_scope_batches(signal: Signal, payload: bytes) -> Iterator[ScopeBatch]:
    levels: list[tuple[Any, list[tuple[Any, Any]]]]
    if signal is Signal.TRACES:
        spans = TracesData.FromString(payload).resource_spans
        levels = [
            (resource_level, [(scope_level, scope_level.spans) for scope_level in resource_level.scope_spans])
            for resource_level in spans
        ]
    else:
        logs = LogsData.FromString(payload).resource_logs
        levels = [
            (
                resource_level,
                [(scope_level, scope_level.log_records) for scope_level in resource_level.scope_logs],
            )
            for resource_level in logs
        ]
    batches = []
    for resource_level, scope_levels in levels:
        decode_resource = memoize_call(_decode_resource, resource_level.resource, resource_level.schema_url)
        for scope_level, records in scope_levels:
            batches.append(
                ScopeBatch(
                    partial(_decode_emitter, decode_resource, scope_level.scope, scope_level.schema_url),
                    records,
                )
            )
    return iter(batches)


def _scan_scope_batches(payload: bytes) -> Iterator[ScopeBatch]:
    try:
        for resource_level in _iter_submessages(memoryview(payload), 1):
            decode_resource = memoize_call(_decode_resource, *_read_header(resource_level))
            for scope_level in _iter_submessages(resource_level, _CHILDREN_FIELD):
                yield from split_scope_batches(
                    partial(_decode_emitter, decode_resource, *_read_header(scope_level)),
                    _iter_submessages(scope_level, _CHILDREN_FIELD),
                )
    except DecodeError as error:
        raise InvalidInputError(f"the request is not OTLP protobuf: {error}") from None


def _iter_submessages(level: memoryview, field_number: int) -> Iterator[memoryview]:
    for number, content, _ in wire.iter_fields(level):
        if number == field_number:
            if content is None:
                raise DecodeError("a number stands where a message belongs")
            yield content


def _read_header(level: memoryview) -> tuple[memoryview, str]:
    """Return the encoded resource or scope of `level`, and its schema URL."""
    fields = {
        number: content
        for number, content, _ in wire.iter_fields(level)
        if number in (_HEADER_FIELD, _SCHEMA_URL_FIELD)
    }
    return fields.get(_HEADER_FIELD) or memoryview(b""), str(
        fields.get(_SCHEMA_URL_FIELD) or b"", "utf-8", "replace"
    )


def _decode_resource(resource: Any, schema_url: str) -> tuple[Attributes, str]:
    if type(resource) is memoryview:
        resource = _parse_message(Resource, resource, [])
    return _decode_attributes(resource.attributes, []), schema_url


def _decode_emitter(
    decode_resource: Callable[[], tuple[Attributes, str]], scope: Any, schema_url: str
) -> Emitter:
    attributes, resource_schema_url = decode_resource()
    if type(scope) is memoryview:
        scope = _parse_message(InstrumentationScope, scope, [])
    return Emitter(
        resource=attributes,
        resource_schema_url=resource_schema_url,
        scope=scope.name,
        scope_version=scope.version,
        scope_attributes=_decode_attributes(scope.attributes, []),
        scope_schema_url=schema_url,
    )


def _parse_message(message_type: Any, encoded: memoryview, repairs: list[str]) -> Any:
    """Parse `encoded` as `message_type`, repairing it if needed, or raise RecordDecodeError."""
    try:
        if len(encoded) > _MAX_UNCHECKED_BYTES and wire.exceeds_field_limit(
            encoded, message_type.DESCRIPTOR, MAX_RECORD_FIELDS
        ):
            raise RecordDecodeError(f"a {message_type.__name__} has more than {MAX_RECORD_FIELDS:,} fields")
        with suppress(DecodeError):
            return message_type.FromString(encoded)
        return message_type.FromString(wire.repair_message(encoded, message_type.DESCRIPTOR, repairs))
    except DecodeError:
        raise RecordDecodeError(f"a {message_type.__name__} is not valid protobuf") from None


def _decode_attributes(key_values: Any, repairs: list[str]) -> Attributes:
    attributes = {}
    pairs = key_values[:]  # a list iterates faster than a repeated field
    for pair in pairs:
        value = pair.value
        attributes[pair.key] = value.string_value or value.int_value or _decode_value_or_none(value, repairs)
    if len(attributes) < len(pairs):
        repairs.append(DUPLICATE_KEY)
    return attributes


def _decode_value_or_none(any_value: Any, repairs: list[str]) -> Any:
    """Decode `any_value`. If it is nested too deeply, note that in `repairs` and return None."""
    try:
        return _decode_value(any_value, MAX_NESTING_DEPTH)
    except NestingDepthError:
        repairs.append(REJECTED_VALUE)
        return None


def _decode_value(any_value: Any, remaining_depth: int) -> Any:
    field_name = any_value.WhichOneof("value")
    if field_name in _SCALAR_FIELDS:
        return getattr(any_value, field_name)
    if field_name not in ("array_value", "kvlist_value"):
        return None
    if not remaining_depth:
        raise NestingDepthError
    if field_name == "array_value":
        return [_decode_value(item, remaining_depth - 1) for item in any_value.array_value.values]
    return {
        item.key: _decode_value(item.value, remaining_depth - 1) for item in any_value.kvlist_value.values
    }
