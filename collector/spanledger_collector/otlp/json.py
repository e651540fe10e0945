"""Decodes OTLP's JSON encoding, one record at a time. Implements OtlpDecoder."""

import codecs
import re
from base64 import b64decode
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import Decoder
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from spanledger_collector.limits.settings import MAX_JSON_VALUES, MAX_NESTING_DEPTH
from spanledger_collector.otlp import json_schema as schema
from spanledger_collector.otlp.encoding import (
    DUPLICATE_KEY,
    INVALID_TEXT,
    REJECTED_VALUE,
    REMOTE_PARENT_FLAG,
    NestingDepthError,
    RecordDecodeError,
    ScopeBatch,
    memoize_call,
    split_scope_batches,
)
from spanledger_collector.records import Attributes, Emitter, Signal, SpanLink, TelemetryRecord
from spanledger_common.errors import InvalidInputError, TooLargeError

_TO_STANDARD_BASE64 = str.maketrans("-_", "+/")

_STRING_PATTERN = rb'"(?:[^"\\]++|\\.)*+"'
_BARE_NON_FINITE = re.compile(_STRING_PATTERN + rb"|(-?Infinity|NaN)")
_INVALID_UNICODE = re.compile(
    r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w|[\udc80-\udcff])"
)
_REPLACEMENT = "\\uFfFd"  # no encoder emits this mixed case, so it marks a record as repaired
_INT64 = range(-(2**63), 2**63)
_UINT64 = range(2**64)
_ENUM_VALUES = {
    name: number
    for enum in (trace_pb2.Span.SpanKind, trace_pb2.Status.StatusCode, logs_pb2.SeverityNumber)
    for name, number in enum.items()
}

_REQUEST_DECODER = Decoder(schema.Request)
_RESOURCE_DECODER, _SCOPE_DECODER = Decoder(schema.Resource | None), Decoder(schema.Scope | None)
_SPAN_DECODER, _LOG_RECORD_DECODER = Decoder(schema.Span), Decoder(schema.LogRecord)


def iter_scope_batches(signal: Signal, payload: bytes) -> Iterator[ScopeBatch]:
    for resource_level in _parse_resource_levels(signal, payload.removeprefix(codecs.BOM_UTF8)):
        decode_resource = memoize_call(_decode_resource, resource_level)
        for scope_level in (
            resource_level.scope_spans or resource_level.scope_logs or resource_level.scope_metrics or ()
        ):
            yield from split_scope_batches(
                partial(_decode_emitter, decode_resource, scope_level),
                scope_level.spans or scope_level.log_records or scope_level.metrics or (),
            )


def decode_span(encoded: Raw) -> TelemetryRecord:
    span, repairs = _parse_message(_SPAN_DECODER, encoded)
    start = _decode_uint64(span.start_time_unix_nano, "startTimeUnixNano")
    record = TelemetryRecord(
        "span",
        span.name or "",
        start,
        _decode_attributes(span.attributes, repairs),
        _decode_id(span.trace_id),
        _decode_id(span.span_id),
        _decode_id(span.parent_span_id),
        _decode_uint64(span.end_time_unix_nano, "endTimeUnixNano") - start,
        _decode_enum(span.kind),
        trace_state=span.trace_state or "",
        remote_parent=bool(_decode_uint64(span.flags, "flags") & REMOTE_PARENT_FLAG),
    )
    if span.status:
        record.status, record.status_message = _decode_enum(span.status.code), span.status.message or ""
    if span.events:
        record.events = tuple(
            TelemetryRecord(
                "event",
                event.name or "",
                _decode_uint64(event.time_unix_nano, "timeUnixNano"),
                _decode_attributes(event.attributes, repairs),
            )
            for event in span.events
        )
    if span.links:
        record.links = tuple(
            SpanLink(
                _decode_id(link.trace_id),
                _decode_id(link.span_id),
                link.trace_state or "",
                _decode_attributes(link.attributes, repairs),
            )
            for link in span.links
        )
    record.repairs = tuple(dict.fromkeys(repairs))
    return record


def decode_log_record(encoded: Raw) -> TelemetryRecord:
    log, repairs = _parse_message(_LOG_RECORD_DECODER, encoded)
    return TelemetryRecord(
        "log",
        log.event_name or "",
        _decode_uint64(log.time_unix_nano, "timeUnixNano")
        or _decode_uint64(log.observed_time_unix_nano, "observedTimeUnixNano"),
        _decode_attributes(log.attributes, repairs),
        _decode_id(log.trace_id),
        _decode_id(log.span_id),
        body=_decode_value_or_none(log.body, repairs),
        severity=_decode_enum(log.severity_number),
        severity_text=log.severity_text or "",
        trace_flags=_decode_uint64(log.flags, "flags"),
        repairs=tuple(dict.fromkeys(repairs)),
    )


def _parse_resource_levels(signal: Signal, payload: bytes) -> list[schema.ResourceLevel]:
    if not payload.strip():
        return []
    if (
        payload.count(b",") > MAX_JSON_VALUES
        and re.sub(_STRING_PATTERN, b"", payload).count(b",") > MAX_JSON_VALUES
    ):
        raise TooLargeError(f"the request has more than {MAX_JSON_VALUES:,} JSON values")
    try:
        request, _ = _decode_leniently(_REQUEST_DECODER, payload)
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"the request is not OTLP JSON: {error}") from None
    except RecursionError:
        raise InvalidInputError("the request's JSON is nested too deeply") from None
    by_signal = {
        Signal.TRACES: request.resource_spans,
        Signal.LOGS: request.resource_logs,
        Signal.METRICS: request.resource_metrics,
    }
    resources = by_signal.pop(signal)
    # If these were ignored as unknown fields, their records would be acknowledged and lost.
    if request.snake_case_spans or request.snake_case_logs:
        raise InvalidInputError(
            "OTLP JSON keys are lowerCamelCase, such as resourceSpans, not resource_spans"
        )
    for other_signal, other_resources in by_signal.items():
        if other_resources:
            raise InvalidInputError(f"the request holds {other_signal}, but was sent as {signal}")
    return resources or []


def _decode_resource(level: schema.ResourceLevel) -> tuple[Attributes, str]:
    resource = _parse_message(_RESOURCE_DECODER, level.resource)[0] or schema.Resource()
    return _decode_attributes(resource.attributes, []), level.schema_url or ""


def _decode_emitter(
    decode_resource: Callable[[], tuple[Attributes, str]], level: schema.ScopeLevel
) -> Emitter:
    attributes, resource_schema_url = decode_resource()
    scope = _parse_message(_SCOPE_DECODER, level.scope)[0] or schema.Scope()
    return Emitter(
        resource=attributes,
        resource_schema_url=resource_schema_url,
        scope=scope.name or "",
        scope_version=scope.version or "",
        scope_attributes=_decode_attributes(scope.attributes, []),
        scope_schema_url=level.schema_url or "",
    )


def _parse_message[T](decoder: Decoder[T], encoded: Raw) -> tuple[T, list[str]]:
    """Return the message in `encoded` and the repairs made to it, or raise RecordDecodeError."""
    try:
        message, text = _decode_leniently(decoder, bytes(encoded))
    except msgspec.DecodeError as error:
        # Remove indexes and offsets: the message is a counter key, so equal errors must have equal text.
        raise RecordDecodeError(re.sub(r"\[\d+\]| \(byte \d+\)", "", str(error))) from None
    except RecursionError:
        raise RecordDecodeError("a record's JSON is nested too deeply") from None
    is_repaired = _REPLACEMENT.encode() in text and _REPLACEMENT.encode() in text.replace(b"\\\\", b"")
    return message, [INVALID_TEXT] if is_repaired else []


def _decode_leniently[T](decoder: Decoder[T], text: bytes) -> tuple[T, bytes]:
    """Decode `text`, repairing it if needed. Return the value and the text that was finally decoded."""
    try:
        return decoder.decode(text), text
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError, UnicodeDecodeError:
        # Python and JavaScript clients do send unpaired surrogates and unquoted NaN.
        text = _BARE_NON_FINITE.sub(_quote_non_finite, _repair_unicode(text))
        return decoder.decode(text), text


def _repair_unicode(text: bytes) -> bytes:
    decoded = text.decode(errors="surrogateescape")
    return _INVALID_UNICODE.sub(lambda match: _REPLACEMENT if match[1] else match[0], decoded).encode()


def _quote_non_finite(match: re.Match[bytes]) -> bytes:
    return b'"%b"' % match[1] if match[1] else match[0]


def _decode_id(hex_id: str | None) -> str:
    if not hex_id:
        return ""
    try:
        return bytes.fromhex(hex_id).hex()
    except ValueError:
        return "not hex"  # of no valid length, so `decode` treats it like any other malformed id


def _decode_enum(value: schema.Number) -> int:
    if isinstance(value, str | float):
        return _ENUM_VALUES[value] if value in _ENUM_VALUES else _decode_uint64(value, "an enum")
    return value or 0


def _decode_uint64(value: schema.Number, field_name: str) -> int:
    try:
        number = int(value or 0)
    except ValueError:
        number = -1
    if number not in _UINT64:
        raise RecordDecodeError(f"{field_name} is not an unsigned 64-bit integer")
    return number


def _decode_attributes(pairs: list[schema.KeyValue] | None, repairs: list[str]) -> Attributes:
    if not pairs:
        return {}
    attributes = {
        pair.key or "": (pair.value and pair.value.string_value) or _decode_value_or_none(pair.value, repairs)
        for pair in pairs
    }
    if len(attributes) < len(pairs):
        repairs.append(DUPLICATE_KEY)
    return attributes


def _decode_value_or_none(any_value: schema.AnyValue | None, repairs: list[str]) -> Any:
    """Decode `any_value`. If it is malformed or too deep, note that in `repairs` and return None."""
    try:
        return _decode_value(any_value, MAX_NESTING_DEPTH)
    except ValueError, OverflowError, NestingDepthError:
        repairs.append(REJECTED_VALUE)
        return None


def _decode_value(any_value: schema.AnyValue | None, remaining_depth: int) -> Any:
    if any_value is None:
        return None
    if any_value.string_value is not None:
        return any_value.string_value
    if any_value.int_value is not None:
        return _decode_int64(any_value.int_value)
    if any_value.double_value is not None:
        return float(any_value.double_value)
    if any_value.bytes_value is not None:
        # Protobuf's JSON mapping allows the standard and the URL-safe alphabet, with or without padding.
        return b64decode(any_value.bytes_value.translate(_TO_STANDARD_BASE64) + "==")
    if any_value.array_value is None and any_value.kvlist_value is None:
        return any_value.bool_value
    if not remaining_depth:
        raise NestingDepthError
    if any_value.kvlist_value is not None:
        return {
            pair.key or "": _decode_value(pair.value, remaining_depth - 1)
            for pair in any_value.kvlist_value.values or ()
        }
    return [
        _decode_value(item, remaining_depth - 1)
        for item in (any_value.array_value and any_value.array_value.values) or ()
    ]


def _decode_int64(value: int | float | str) -> int | float | str:
    """JavaScript sends any integer as an intValue. One outside int64 stays a float or becomes a string."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and int(value) in _INT64 else value
    try:
        number = int(value)
    except ValueError:
        return _decode_int64(float(value))
    return number if number in _INT64 else str(number)
