"""Builds OTLP requests with the generated protobuf classes, and sends them with httpx and grpcio."""

import base64
import itertools
import json
import os
from compression import zstd

import grpc
import httpx
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

START_NS = 1_790_000_000 * 10**9
PROTOBUF_CONTENT_TYPE, JSON_CONTENT_TYPE = "application/x-protobuf", "application/json"
_span_ids = itertools.count(1)


def make_any_value(python_value):
    if isinstance(python_value, dict):
        return AnyValue(kvlist_value={"values": make_key_values(python_value)})
    if isinstance(python_value, list):
        return AnyValue(array_value={"values": [make_any_value(item) for item in python_value]})
    if python_value is None:
        return AnyValue()
    field = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}[type(python_value)]
    return AnyValue(**{f"{field}_value": python_value})


def make_key_values(attributes):
    return [
        KeyValue(key=key, value=make_any_value(python_value))
        for key, python_value in (attributes or {}).items()
    ]


def make_span(name="work", attributes=None, **fields):
    defaults = {
        "trace_id": os.urandom(16),
        "span_id": next(_span_ids).to_bytes(8),
        "start_time_unix_nano": START_NS,
        "end_time_unix_nano": START_NS + 5_000_000,
    }
    return Span(name=name, attributes=make_key_values(attributes), **(defaults | fields))


def make_tool_span(tool="search", attributes=None, **fields):
    required_attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    return make_span(f"execute_tool {tool}", required_attributes | (attributes or {}), **fields)


def make_chat_span(input_tokens=100, output_tokens=10, attributes=None, **fields):
    required_attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "test-model",
        "gen_ai.usage.input_tokens": input_tokens,
        "gen_ai.usage.output_tokens": output_tokens,
    }
    return make_span("chat test-model", required_attributes | (attributes or {}), **fields)


def make_span_event(name, attributes=None):
    return Span.Event(name=name, time_unix_nano=START_NS + 1, attributes=make_key_values(attributes))


def make_log(attributes=None, body=None, **fields):
    body = None if body is None else make_any_value(body)
    return LogRecord(
        attributes=make_key_values(attributes), body=body, **({"time_unix_nano": START_NS} | fields)
    )


def _make_resource(attributes):
    return {"attributes": make_key_values({"service.name": "test-agent"} | (attributes or {}))}


def make_traces(*spans, resource=None, scope="tests"):
    resource_level = {
        "resource": _make_resource(resource),
        "scope_spans": [{"scope": {"name": scope}, "spans": spans}],
    }
    return trace_service_pb2.ExportTraceServiceRequest(resource_spans=[resource_level])


def make_logs(*records, resource=None, scope="tests"):
    resource_level = {
        "resource": _make_resource(resource),
        "scope_logs": [{"scope": {"name": scope}, "log_records": records}],
    }
    return logs_service_pb2.ExportLogsServiceRequest(resource_logs=[resource_level])


def to_otlp_json(message):
    """Convert `message` to OTLP/JSON data, which has ids in hex and enums as numbers."""

    def convert_ids_to_hex(node):
        if isinstance(node, list):
            return [convert_ids_to_hex(item) for item in node]
        if not isinstance(node, dict):
            return node
        return {
            key: base64.b64decode(item).hex()
            if key in ("traceId", "spanId", "parentSpanId")
            else convert_ids_to_hex(item)
            for key, item in node.items()
        }

    return convert_ids_to_hex(MessageToDict(message, use_integers_for_enums=True))


def encode_json_traces(*spans):
    """Encode a JSON request. Each of `spans` is a message, or JSON data that protobuf cannot represent."""
    request = to_otlp_json(make_traces())
    request["resourceSpans"][0]["scopeSpans"][0]["spans"] = [
        to_otlp_json(span) if isinstance(span, Span) else span for span in spans
    ]
    return json.dumps(request).encode()


def encode_delimited_field(number, content):
    """Encode one length-delimited field, for requests that the generated classes cannot build."""
    size, length = len(content), b""
    while size > 127:
        length += bytes([size & 127 | 128])
        size >>= 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def encode_raw_request(*records):
    """Encode a protobuf request of any signal from `records`, which are already encoded."""
    return encode_delimited_field(
        1, encode_delimited_field(2, b"".join(encode_delimited_field(2, record) for record in records))
    )


def compress_with_window(content, window_log):
    """Return a zstd frame with no content size, so that it declares a window of 2**window_log bytes."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
    return compressor.compress(content) + compressor.flush()


def prefix_lengths(*messages):
    """Frame `messages` as the Collector's file exporter does: each after its 4-byte big-endian length."""
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def _is_traces(message):
    return isinstance(message, trace_service_pb2.ExportTraceServiceRequest)


def _make_authorization_header(token):
    return {"authorization": f"Bearer {token}"} if token else {}


def post_otlp(url, body, *, token=None, signal="traces", content_type=PROTOBUF_CONTENT_TYPE, headers=None):
    """Send a request message, or bytes, to the receiver at `url`."""
    if hasattr(body, "SerializeToString"):
        signal = "traces" if _is_traces(body) else "logs"
        body = (
            body.SerializeToString()
            if content_type == PROTOBUF_CONTENT_TYPE
            else json.dumps(to_otlp_json(body))
        )
    headers = {"content-type": content_type} | _make_authorization_header(token) | (headers or {})
    return httpx.post(
        f"{url}/v1/{signal}", content=body, headers=headers, timeout=60, trust_env=False, verify=False
    )


def export_grpc(address, message, *, token=None, timeout=60, **options):
    """Send a request message over gRPC."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = (
            trace_service_pb2_grpc.TraceServiceStub
            if _is_traces(message)
            else logs_service_pb2_grpc.LogsServiceStub
        )
        return stub(channel).Export(
            message, timeout, tuple(_make_authorization_header(token).items()), **options
        )
