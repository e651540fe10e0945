"""Decodes a payload into validated records. An invalid record is rejected without affecting the others."""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

from msgspec.msgpack import Encoder

from spanledger_collector.limits.settings import MAX_RECORDS
from spanledger_collector.otlp import json, protobuf
from spanledger_collector.otlp.encoding import OtlpDecoder, RecordDecodeError, ScopeBatch
from spanledger_collector.records import (
    Emitter,
    Encoding,
    RecordGroup,
    Signal,
    SpanKind,
    StatusCode,
    TelemetryRecord,
)
from spanledger_common.errors import TooLargeError

NEGATIVE_DURATION = "the span ends before it starts; its duration is 0"
INVALID_TIMESTAMP = "a time that is missing or after the year 2262 was replaced"
MALFORMED_ID = "a malformed trace or span id was dropped"

# A large request is decoded this many records at a time, so that it is never all in memory as objects.
_MAX_GROUP_RECORDS = 512

_DECODERS: dict[Encoding, OtlpDecoder] = {Encoding.PROTOBUF: protobuf, Encoding.JSON: json}
_ZERO_TRACE_ID, _ZERO_SPAN_ID = "0" * 32, "0" * 16
_SPAN_KIND_COUNT, _STATUS_CODE_COUNT = len(SpanKind), len(StatusCode)
_SEVERITIES = range(25)
_TIMESTAMP_LIMIT = 2**63  # ClickHouse and SQLite hold times as signed 64-bit integers
_encode_canonical = Encoder(order="deterministic").encode


class OtlpRequest(NamedTuple):
    """An Export request, decompressed but not decoded."""

    signal: Signal
    encoding: Encoding
    payload: bytes


class DecodedRequest(NamedTuple):
    groups: list[RecordGroup]
    rejected: Counter[str]  # record counts, by reason


def decode_request(signal: Signal, encoding: Encoding, payload: bytes) -> DecodedRequest:
    """Decode all of `payload` at once. Raises InvalidInputError if its outer structure is invalid."""
    rejected: Counter[str] = Counter()
    return DecodedRequest(
        list(iter_record_groups(OtlpRequest(signal, encoding, payload), rejected)), rejected
    )


def iter_record_groups(request: OtlpRequest, rejected: Counter[str]) -> Iterator[RecordGroup]:
    """Yield the valid records of `request` in bounded groups, and count the others in `rejected`."""
    decoder = _DECODERS[request.encoding]
    decode_record, normalize_record = (
        (decoder.decode_span, _normalize_span)
        if request.signal is Signal.TRACES
        else (decoder.decode_log_record, _normalize_log)
    )
    for batch in _list_scope_batches(request):
        if request.signal is Signal.METRICS:
            continue
        try:
            emitter = _normalize_emitter(batch.decode_emitter())
        except RecordDecodeError as error:
            rejected[f"its resource or scope cannot be read: {error}"] += len(batch.records)
            continue
        for start in range(0, len(batch.records), _MAX_GROUP_RECORDS):
            records = []
            for raw_record in batch.records[start : start + _MAX_GROUP_RECORDS]:
                try:
                    record = decode_record(raw_record)
                    normalize_record(record)
                except RecordDecodeError as error:
                    rejected[str(error)] += 1
                else:
                    records.append(record)
            yield RecordGroup(emitter, records)


def count_records(request: OtlpRequest) -> int:
    """Return the number of records in `request`, without decoding them."""
    return sum(len(batch.records) for batch in _list_scope_batches(request))


def compute_fingerprint(record: TelemetryRecord) -> bytes:
    """Serialize `record` canonically: independent of encoding, batching and attribute order.

    Deduplication keys in audit logs are derived from the result, so it must never change.
    """
    return _encode_canonical(
        (
            record.kind,
            record.name,
            record.time,
            record.trace_id,
            record.span_id,
            record.parent_span_id,
            record.duration,
            record.status,
            record.status_message,
            record.severity,
            record.attributes,
            record.body,
            [(event.name, event.time, event.attributes) for event in record.events] if record.events else (),
        )
    )


def _list_scope_batches(request: OtlpRequest) -> list[ScopeBatch]:
    """List every batch first, so that a request above MAX_RECORDS is rejected before any is decoded."""
    batches, remaining_records = [], MAX_RECORDS
    for batch in _DECODERS[request.encoding].iter_scope_batches(request.signal, request.payload):
        remaining_records -= len(batch.records)
        if remaining_records < 0:
            raise TooLargeError(f"the request has more than {MAX_RECORDS:,} records; send smaller batches")
        if batch.records:
            batches.append(batch)
    return batches


def _normalize_emitter(emitter: Emitter) -> Emitter:
    service = emitter.resource.get("service.name")
    emitter.service = service if isinstance(service, str) else ""
    emitter.fingerprint = sha256(
        _encode_canonical((emitter.resource, emitter.scope, emitter.scope_version))
    ).digest()
    return emitter


def _normalize_span(span: TelemetryRecord) -> None:
    """Repair `span` in place. Raises RecordDecodeError if its trace id or span id is invalid."""
    if len(span.trace_id) != 32 or span.trace_id == _ZERO_TRACE_ID:
        raise RecordDecodeError(
            "a span's trace id must be 16 bytes, not all zero (in JSON, 32 hex digits, not base64)"
        )
    if len(span.span_id) != 16 or span.span_id == _ZERO_SPAN_ID:
        raise RecordDecodeError(
            "a span's id must be 8 bytes, not all zero (in JSON, 16 hex digits, not base64)"
        )
    if len(span.parent_span_id) != 16 or span.parent_span_id == _ZERO_SPAN_ID:
        span.parent_span_id = _normalize_optional_id(span.parent_span_id, _ZERO_SPAN_ID, span)
    if not 0 < span.time <= span.time + span.duration < _TIMESTAMP_LIMIT:
        _repair_span_times(span)
    if not 0 <= span.span_kind < _SPAN_KIND_COUNT:
        span.span_kind = SpanKind.UNSPECIFIED.value
    if not 0 <= span.status < _STATUS_CODE_COUNT:
        span.status = StatusCode.UNSET.value
    for event in span.events:
        event.trace_id, event.span_id, event.parent_span_id = span.trace_id, span.span_id, span.parent_span_id
        event.time = event.time if 0 < event.time < _TIMESTAMP_LIMIT else span.time
    for link in span.links:
        link.trace_id = _normalize_optional_id(link.trace_id, _ZERO_TRACE_ID, span)
        link.span_id = _normalize_optional_id(link.span_id, _ZERO_SPAN_ID, span)


def _repair_span_times(span: TelemetryRecord) -> None:
    start, end = (time if time < _TIMESTAMP_LIMIT else 0 for time in (span.time, span.time + span.duration))
    span.time, span.duration = start or end, 0
    span.repairs += (NEGATIVE_DURATION if start and end else INVALID_TIMESTAMP,)


def _normalize_log(log: TelemetryRecord) -> None:
    if log.time >= _TIMESTAMP_LIMIT:
        log.time = 0
        log.repairs += (INVALID_TIMESTAMP,)
    log.trace_id = _normalize_optional_id(log.trace_id, _ZERO_TRACE_ID, log)
    log.span_id = _normalize_optional_id(log.span_id, _ZERO_SPAN_ID, log)
    log.trace_flags &= 0xFF
    if log.severity not in _SEVERITIES:
        log.severity = 0
    # Some emitters put a source location in the field, and the real name in the attribute.
    name = log.attributes.get("event.name")
    if name and isinstance(name, str):
        log.name = name


def _normalize_optional_id(hex_id: str, zero_id: str, record: TelemetryRecord) -> str:
    """Return `hex_id`, or "" if it is zero or malformed. A malformed id is noted in `record.repairs`."""
    if len(hex_id) == len(zero_id):
        return "" if hex_id == zero_id else hex_id
    if hex_id:
        record.repairs += (MALFORMED_ID,)
    return ""
