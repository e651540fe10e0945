"""Each invalid record is sent with CONTROL_SPAN, which must be decoded unchanged."""

import codecs
import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanledger_collector.limits.settings import MAX_NESTING_DEPTH, MAX_RECORD_FIELDS, MAX_RECORDS
from spanledger_collector.otlp.decode import (
    INVALID_TIMESTAMP,
    MALFORMED_ID,
    NEGATIVE_DURATION,
    compute_fingerprint,
    decode_request,
)
from spanledger_collector.otlp.encoding import INVALID_TEXT, REJECTED_VALUE
from spanledger_collector.records import Encoding, Signal
from spanledger_common.errors import InvalidInputError, TooLargeError
from tests.support import otlp
from tests.support.otlp import START_NS, encode_delimited_field, make_span, to_otlp_json
from tests.support.shared import require_shared_path

CONTROL_SPAN = make_span("healthy", {"n": 1})


def decode_records(payload, encoding=Encoding.PROTOBUF, signal=Signal.TRACES):
    decoded = decode_request(signal, encoding, payload)
    return [record for group in decoded.groups for record in group.records], decoded.rejected


def decode_both_encodings(message, signal=Signal.TRACES):
    from_protobuf = decode_records(message.SerializeToString(), signal=signal)
    assert decode_records(json.dumps(to_otlp_json(message)).encode(), Encoding.JSON, signal) == from_protobuf
    return from_protobuf


def check_and_remove_control_span(result):
    (*records, control_span), rejected = result
    assert (control_span.name, control_span.attributes, control_span.repairs) == ("healthy", {"n": 1}, ())
    return records, rejected


def decode_json_span(**changes):
    return check_and_remove_control_span(
        decode_records(
            otlp.encode_json_traces(to_otlp_json(make_span()) | changes, CONTROL_SPAN), Encoding.JSON
        )
    )


def decode_json_value(text):
    payload = otlp.encode_json_traces(
        to_otlp_json(make_span()) | {"attributes": [{"key": "k", "value": "HERE"}]}, CONTROL_SPAN
    )
    (record,), rejected = check_and_remove_control_span(
        decode_records(payload.replace(b'"HERE"', text), Encoding.JSON)
    )
    assert not rejected
    return record


def decode_raw_span(encoded):
    return check_and_remove_control_span(
        decode_records(otlp.encode_raw_request(encoded, CONTROL_SPAN.SerializeToString()))
    )


scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@settings(max_examples=100)
@given(st.dictionaries(st.text(), values, max_size=5))
def test_decode_round_trips_attributes_in_both_encodings(attributes):
    (record,), _ = decode_both_encodings(otlp.make_traces(make_span("s", attributes)))
    assert record.attributes == attributes
    assert [type(value) for value in record.attributes.values()] == [
        type(value) for value in attributes.values()
    ]


def test_decode_reads_every_span_field():
    span = make_span(
        "s",
        trace_id=b"\xab" * 16,
        span_id=b"\xcd" * 8,
        parent_span_id=b"\xef" * 8,
        trace_state="ot=th:8",
        kind=3,
        flags=0x301,
        status={"code": 2, "message": "broke"},
        events=[otlp.make_span_event("exception", {"exception.type": "E"})],
        links=[
            {"trace_id": b"\x01" * 16, "span_id": b"\x02" * 8, "attributes": otlp.make_key_values({"a": 1})}
        ],
    )
    (record,), _ = decode_both_encodings(otlp.make_traces(span))
    assert (record.trace_id, record.span_id, record.parent_span_id) == ("ab" * 16, "cd" * 8, "ef" * 8)
    assert (record.time, record.duration, record.span_kind) == (START_NS, 5_000_000, 3)
    assert (record.status, record.status_message, record.trace_state) == (2, "broke", "ot=th:8")
    assert record.remote_parent
    (event,) = record.events
    assert (event.name, event.time, event.span_id) == ("exception", START_NS + 1, "cd" * 8)
    assert event.attributes == {"exception.type": "E"}
    assert (record.links[0].trace_id, record.links[0].attributes) == ("01" * 16, {"a": 1})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b'{"doubleValue":null}', None),
        (b"{}", None),
        (b"null", None),
        (b'{"doubleValue":"Infinity"}', math.inf),
        (b'{"doubleValue":-Infinity}', -math.inf),
        (b'{"intValue":"25"}', 25),
        (b'{"intValue":25}', 25),
        (b'{"intValue":25.0}', 25),
        (b'{"intValue":"9007199254740993"}', 9007199254740993),
        (b'{"intValue":18446744073709552000}', "18446744073709552000"),
        (b'{"intValue":1e21}', 1e21),
        (b'{"stringValue":"a\\u0000b"}', "a\0b"),
        (b'{"stringValue":"NaN \\"NaN\\" \\\\ud83d \\ud83d\\ude00"}', 'NaN "NaN" \\ud83d 😀'),
        (b'{"stringValue":"{\\"a\\":1}"}', '{"a":1}'),
        (b'{"bytesValue":"-_8"}', b"\xfb\xff"),
        (b'{"bytesValue":"-_8="}', b"\xfb\xff"),
        (b'{"bytesValue":"+/8"}', b"\xfb\xff"),
        (b'{"bytesValue":"+/8="}', b"\xfb\xff"),
        (b'{"bytesValue":"-/\\n8"}', b"\xfb\xff"),
        (b'{"arrayValue":{"values":[{"stringValue":"stop"}]}}', ["stop"]),
        (b'{"arrayValue":{}}', []),
        (b'{"stringValue":"x","fromTheFuture":[1]}', "x"),
    ],
)
def test_json_decodes_every_value_representation(text, expected):
    record = decode_json_value(text)
    assert (record.attributes["k"], record.repairs) == (expected, ())
    assert type(record.attributes["k"]) is type(expected)


@pytest.mark.parametrize("text", [b'{"doubleValue":"NaN"}', b'{"doubleValue":NaN}'])
def test_json_decodes_quoted_and_bare_nan(text):
    assert math.isnan(decode_json_value(text).attributes["k"])


@pytest.mark.parametrize("invalid_text", [b"\\ud83d", b"\\uDE00", b"\xff"])
def test_json_replaces_and_marks_invalid_unicode(invalid_text):
    record = decode_json_value(b'{"stringValue":"a%b \\ud83d\\ude00"}' % invalid_text)
    assert (record.attributes["k"], record.repairs) == ("a\ufffd 😀", (INVALID_TEXT,))


def test_protobuf_replaces_and_marks_invalid_utf8():
    encoded = make_span("n~", {"k~": "v~"}).SerializeToString()
    for text in (b"n~", b"k~", b"v~"):
        encoded = encoded.replace(b"\x02" + text, b"\x02" + text[:1] + b"\xff")
    (record,), _ = decode_raw_span(encoded)
    assert (record.name, record.attributes) == ("n\ufffd", {"k\ufffd": "v\ufffd"})
    assert record.repairs == (INVALID_TEXT,)


@pytest.mark.parametrize("depth", [MAX_NESTING_DEPTH, MAX_NESTING_DEPTH + 1, 60, 200])
def test_decode_rejects_value_past_nesting_limit_and_keeps_record(depth):
    encoded, text, expected = encode_delimited_field(1, b"x"), b'{"stringValue":"x"}', "x"
    for _ in range(depth):
        encoded = encode_delimited_field(
            6, encode_delimited_field(1, encode_delimited_field(1, b"m") + encode_delimited_field(2, encoded))
        )
        text = b'{"kvlistValue":{"values":[{"key":"m","value":%b}]}}' % text
        expected = {"m": expected}
    attribute = encode_delimited_field(
        9, encode_delimited_field(1, b"k") + encode_delimited_field(2, encoded)
    )
    (from_protobuf,), _ = decode_raw_span(make_span().SerializeToString() + attribute)
    for record in (from_protobuf, decode_json_value(text)):
        expected_fields = (
            ({"k": expected}, ()) if depth <= MAX_NESTING_DEPTH else ({"k": None}, (REJECTED_VALUE,))
        )
        assert (record.attributes, record.repairs) == expected_fields


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attributes": {}}, "attributes"),
        ({"traceId": "q6urq6urq6urq6urq6urqw=="}, "not base64"),
        ({"traceId": "0" * 32}, "not all zero"),
        ({"spanId": "abc"}, "8 bytes"),
        ({"spanId": None}, "8 bytes"),
        ({"startTimeUnixNano": "yesterday"}, "startTimeUnixNano"),
        ({"name": 7}, "name"),
    ],
)
def test_json_rejects_only_invalid_span(changes, reason):
    records, rejected = decode_json_span(**changes)
    assert records == []
    ((message, count),) = rejected.items()
    assert reason in message
    assert count == 1


@pytest.mark.parametrize(
    "encoded",
    [
        b"\x0a\x7f",
        b"",
        make_span(trace_id=b"short").SerializeToString(),
        b"\x4a\x00" * (MAX_RECORD_FIELDS + 1),
    ],
    ids=["truncated", "empty", "short id", "too many fields"],
)
def test_protobuf_rejects_only_invalid_span(encoded):
    records, rejected = decode_raw_span(encoded)
    assert (records, rejected.total()) == ([], 1)


def test_invalid_resource_rejects_only_its_records():
    request = to_otlp_json(otlp.make_traces(make_span(), make_span()))
    request["resourceSpans"][0]["resource"] = {"attributes": 3}
    request["resourceSpans"] += to_otlp_json(otlp.make_traces(CONTROL_SPAN))["resourceSpans"]
    records, rejected = check_and_remove_control_span(
        decode_records(json.dumps(request).encode(), Encoding.JSON)
    )
    assert (records, rejected.total()) == ([], 2)


def test_json_decodes_every_id_enum_and_time_representation():
    (record,), _ = decode_json_span(
        traceId="AB" * 16,
        parentSpanId="0" * 16,
        kind="SPAN_KIND_CLIENT",
        startTimeUnixNano=START_NS,
        status=None,
    )
    assert (record.trace_id, record.parent_span_id, record.span_kind) == ("ab" * 16, "", 3)
    assert decode_json_span(kind=3.0)[0][0].span_kind == 3
    assert (record.time, record.repairs) == (START_NS, ())


@pytest.mark.parametrize(
    ("start", "end", "time", "repair"),
    [
        (START_NS, START_NS - 1, START_NS, NEGATIVE_DURATION),
        (START_NS, 0, START_NS, INVALID_TIMESTAMP),
        (0, START_NS, START_NS, INVALID_TIMESTAMP),
        (2**64 - 1, 2**64 - 1, 0, INVALID_TIMESTAMP),
    ],
)
def test_decode_zeroes_duration_for_invalid_times(start, end, time, repair):
    (record,), _ = decode_both_encodings(
        otlp.make_traces(make_span(start_time_unix_nano=start, end_time_unix_nano=end))
    )
    assert (record.time, record.duration, record.repairs) == (time, 0, (repair,))


def test_log_falls_back_to_observed_time_and_drops_malformed_id():
    log = otlp.make_log(
        {"event.name": "real"},
        {"a": [1]},
        time_unix_nano=0,
        observed_time_unix_nano=START_NS,
        event_name="src/lib.rs:12",
        trace_id=b"short",
    )
    (record,), _ = decode_both_encodings(otlp.make_logs(log), Signal.LOGS)
    assert (record.name, record.time, record.body) == ("real", START_NS, {"a": [1]})
    assert (record.trace_id, record.repairs) == ("", (MALFORMED_ID,))


@pytest.mark.parametrize(
    ("encoding", "payload"),
    [(Encoding.PROTOBUF, b""), (Encoding.JSON, b""), (Encoding.JSON, codecs.BOM_UTF8 + b'{"later": 1}')],
)
def test_decode_accepts_empty_request(encoding, payload):
    assert decode_records(payload, encoding) == ([], {})


@pytest.mark.parametrize(
    ("encoding", "payload", "cause"),
    [
        (Encoding.PROTOBUF, otlp.make_traces(CONTROL_SPAN).SerializeToString()[:-3], "not OTLP protobuf"),
        (Encoding.PROTOBUF, b'{"resourceSpans": []}', "not OTLP protobuf"),
        (Encoding.JSON, b'{"resourceSpans": [', "not OTLP JSON"),
        (Encoding.JSON, b'{"resourceSpans": {}}', "resourceSpans"),
        (Encoding.JSON, b'{"resource_spans": [{}]}', "lowerCamelCase"),
        (Encoding.JSON, b'{"resourceLogs": [{}]}', "holds logs"),
        # Valid JSON, deep enough to exhaust the C stack, which is what bounds the parser's recursion.
        (Encoding.JSON, b'{"x":' + b"[" * 2_000_000 + b"]" * 2_000_000 + b"}", "nested too deeply"),
    ],
    ids=range(7),
)
def test_decode_names_cause_of_invalid_request(encoding, payload, cause):
    with pytest.raises(InvalidInputError, match=cause):
        decode_records(payload, encoding)


def test_decode_rejects_too_many_records():
    with pytest.raises(TooLargeError, match="records"):
        decode_records(
            encode_delimited_field(1, encode_delimited_field(2, b"\x12\x00" * (MAX_RECORDS + 1))),
            signal=Signal.LOGS,
        )


def test_json_value_limit_ignores_commas_in_strings():
    with pytest.raises(TooLargeError, match="JSON values"):
        decode_records(b'{"resourceSpans":[' + b"{}," * 4_000_001 + b"{}]}", Encoding.JSON)
    assert len(decode_json_value(b'{"stringValue":"%b"}' % (b"," * 4_000_001)).attributes["k"]) == 4_000_001


@pytest.mark.parametrize("encoding", Encoding)
def test_corrupted_request_raises_only_invalid_input_error(encoding):
    rng = random.Random(1)
    message = otlp.make_traces(
        make_span("s", {"a": [1, {"b": 2.5}], "c": "d"}, events=[otlp.make_span_event("e", {"f": True})])
    )
    valid_payload = (
        message.SerializeToString()
        if encoding is Encoding.PROTOBUF
        else json.dumps(to_otlp_json(message)).encode()
    )
    outcomes = set()
    for _ in range(2000):
        corrupted = bytearray(valid_payload)
        for _ in range(rng.randint(1, 3)):
            corrupted[rng.randrange(len(valid_payload))] = rng.randrange(256)
        try:
            outcomes.add("rejected" if decode_records(bytes(corrupted), encoding)[1] else "decoded")
        except InvalidInputError:
            outcomes.add("invalid")
    assert outcomes == {"decoded", "rejected", "invalid"}


def test_fingerprint_is_stable_and_ignores_attribute_order():
    def get_fingerprint(attributes):
        (record,), _ = decode_both_encodings(
            otlp.make_traces(make_span("s", attributes, trace_id=b"\1" * 16, span_id=b"\2" * 8))
        )
        return compute_fingerprint(record)

    assert (
        get_fingerprint({"a": 1, "b": "x"})
        == get_fingerprint({"b": "x", "a": 1})
        != get_fingerprint({"a": True, "b": "x"})
    )
    assert get_fingerprint({"a": 1}) == bytes.fromhex(
        f"9d a47370616e a173 cf18d75b8423f30000 d920{'3031' * 16} b0{'3032' * 8}"
        "a0 ce004c4b40 00 a0 00 81a16101 c0 90"
    )


@pytest.mark.parametrize(
    ("name", "signal"), [("trace", Signal.TRACES), ("logs", Signal.LOGS), ("events", Signal.LOGS)]
)
def test_decode_accepts_specification_examples(name, signal):
    (record,), rejected = decode_records(
        require_shared_path("vectors", "otlp", f"{name}.json").read_bytes(), Encoding.JSON, signal
    )
    assert record.attributes
    assert not rejected
    assert not record.repairs
