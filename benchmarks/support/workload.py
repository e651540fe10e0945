"""Generates agent traffic: runs of twelve spans of about 800 bytes each, of which a third are tool calls."""

import json
import random
import time
from base64 import b64decode
from collections.abc import Iterator
from itertools import islice

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

_TOOLS = ("lookup_order", "search_docs", "issue_refund", "send_email", "read_file", "run_query")
_MODELS = ("gpt-4o-mini", "gpt-4.1", "claude-sonnet-4-5")
_TURNS_PER_RUN = 4
_ERROR_RATE = 0.002
_AUDIT_EVENTS_PER_TRACE = 8

type Attributes = dict[str, str | int]


class Workload:
    """Traffic that `seed` determines, except for timestamps. `text_bytes` is a prompt's mean size."""

    def __init__(self, seed: int = 1, text_bytes: int = 200) -> None:
        self._random = random.Random(seed)
        self._text_bytes = text_bytes
        self._time_ns = time.time_ns()
        letters = "etaoinshrdlu"
        words = ["".join(self._random.choices(letters, k=self._random.randint(2, 9))) for _ in range(2000)]
        self._corpus = " ".join(self._random.choices(words, k=200_000 + text_bytes))

    def _generate_requests(
        self, request_count: int, spans_per_request: int
    ) -> Iterator[ExportTraceServiceRequest]:
        spans = self._generate_spans()
        for request_index in range(request_count):
            request = ExportTraceServiceRequest()
            resource_spans = request.resource_spans.add()
            resource: Attributes = {
                "service.name": f"agent-{request_index % 4}",
                "service.version": "1.4.2",
                "telemetry.sdk.language": "python",
                "telemetry.sdk.name": "opentelemetry",
            }
            resource_spans.resource.attributes.extend(_encode_attributes(resource))
            scope_spans = resource_spans.scope_spans.add()
            scope_spans.scope.name = "agent.framework"
            scope_spans.spans.extend(islice(spans, spans_per_request))
            yield request

    def generate_payloads(self, request_count: int, spans_per_request: int = 512) -> Iterator[bytes]:
        """Yield encoded trace requests. A run's spans can be split between consecutive requests."""
        return (
            request.SerializeToString()
            for request in self._generate_requests(request_count, spans_per_request)
        )

    def generate_audit_payloads(self, request_count: int, events_per_request: int = 512) -> Iterator[bytes]:
        """Yield encoded trace requests in which every span is a declared effect."""
        for _ in range(request_count):
            request = ExportTraceServiceRequest()
            resource_spans = request.resource_spans.add()
            resource_spans.resource.attributes.extend(_encode_attributes({"service.name": "agent"}))
            spans = resource_spans.scope_spans.add().spans
            for event_index in range(events_per_request):
                if event_index % _AUDIT_EVENTS_PER_TRACE == 0:
                    trace_id = self._random.randbytes(16)
                attributes: Attributes = {
                    "spanledger.event.type": "effect",
                    "spanledger.actor.id": "agent-7",
                    "spanledger.policy.version": "12",
                    "gen_ai.tool.name": self._random.choice(_TOOLS),
                    "gen_ai.tool.call.id": f"call_{self._random.randbytes(12).hex()}",
                }
                spans.append(self._make_span("effect", attributes, trace_id, trace_id[:8]))
            yield request.SerializeToString()

    def _generate_spans(self) -> Iterator[Span]:
        while True:
            trace_id, root_id = self._random.randbytes(16), self._random.randbytes(8)
            session_attributes: Attributes = {
                "gen_ai.conversation.id": self._random.randbytes(16).hex(),
                "gen_ai.agent.name": "support",
            }
            start_ns = self._time_ns
            for turn in range(_TURNS_PER_RUN):
                steps = [self._make_chat_step(), self._make_tool_step()] + (
                    [self._make_plan_step(turn)] if turn else []
                )
                for name, attributes in steps:
                    yield self._make_span(name, session_attributes | attributes, trace_id, root_id)
            root_attributes: Attributes = {
                "gen_ai.operation.name": "invoke_agent",
                "input": self._make_text(),
                "result": self._make_text(2),
            }
            root = self._make_span(
                "invoke_agent support", session_attributes | root_attributes, trace_id, b""
            )
            root.span_id, root.start_time_unix_nano = root_id, start_ns
            yield root

    def _make_chat_step(self) -> tuple[str, Attributes]:
        model = self._random.choice(_MODELS)
        return f"chat {model}", {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": model,
            "gen_ai.response.id": f"chatcmpl-{self._random.randbytes(12).hex()}",
            "gen_ai.usage.input_tokens": self._random.randint(200, 20_000),
            "gen_ai.usage.output_tokens": self._random.randint(5, 800),
            "gen_ai.input.messages": json.dumps([{"role": "user", "content": self._make_text()}]),
            "gen_ai.output.messages": json.dumps([{"role": "assistant", "content": self._make_text(0.5)}]),
        }

    def _make_tool_step(self) -> tuple[str, Attributes]:
        tool = self._random.choice(_TOOLS)
        return f"execute_tool {tool}", {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": f"call_{self._random.randbytes(12).hex()}",
            "gen_ai.tool.call.arguments": json.dumps({"query": self._make_text()}),
            "gen_ai.tool.call.result": self._make_text(),
        }

    def _make_plan_step(self, turn: int) -> tuple[str, Attributes]:
        return "plan", {"thread.id": 1, "step.number": turn, "step.state": self._make_text(2.5)}

    def _make_text(self, scale: float = 1) -> str:
        size = int(self._text_bytes * scale * self._random.uniform(0.5, 1.5))
        start = self._random.randrange(len(self._corpus) - size)
        return self._corpus[start : start + size]

    def _make_span(self, name: str, attributes: Attributes, trace_id: bytes, parent_id: bytes) -> Span:
        self._time_ns += self._random.randint(1000, 100_000)
        return Span(
            trace_id=trace_id,
            span_id=self._random.randbytes(8),
            parent_span_id=parent_id,
            name=name,
            kind=Span.SPAN_KIND_INTERNAL,
            flags=0x101,
            start_time_unix_nano=self._time_ns,
            end_time_unix_nano=self._time_ns + self._random.randint(10**5, 10**9),
            attributes=_encode_attributes(attributes),
            status=Status(
                code=Status.STATUS_CODE_ERROR
                if self._random.random() < _ERROR_RATE
                else Status.STATUS_CODE_UNSET
            ),
        )


def to_json_payload(payload: bytes) -> bytes:
    """Convert a protobuf `payload` from Workload to OTLP/JSON, in which ids are hexadecimal."""
    request = MessageToDict(ExportTraceServiceRequest.FromString(payload), use_integers_for_enums=True)
    for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = b64decode(span[key]).hex()
    return json.dumps(request, separators=(",", ":")).encode()


def _encode_attributes(attributes: Attributes) -> list[KeyValue]:
    return [
        KeyValue(
            key=key,
            value=AnyValue(string_value=value) if isinstance(value, str) else AnyValue(int_value=value),
        )
        for key, value in attributes.items()
    ]
