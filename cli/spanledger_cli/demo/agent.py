"""The demo's example agent, with a scripted model. It imports nothing from Spanledger.

It uses the stock OpenTelemetry SDK, whose exporter reads OTEL_EXPORTER_OTLP_ENDPOINT.
"""

import json
import time

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Tracer

AGENT_NAME = "cleanup-agent"
MODEL_NAME = "scripted-model"
RUN_ATTRIBUTES = {"spanledger.run.id": "cleanup-42"}
PROMPT = "Delete the storage that nobody has used for a year."


def emit_model_call(tracer: Tracer, input_tokens: int, output_tokens: int) -> None:
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": MODEL_NAME,
        "gen_ai.input.messages": json.dumps(
            [{"role": "user", "parts": [{"type": "text", "content": PROMPT}]}]
        ),
    }
    with tracer.start_as_current_span(f"chat {MODEL_NAME}", attributes=RUN_ATTRIBUTES | attributes) as span:
        time.sleep(0.03)
        span.set_attribute("gen_ai.usage.input_tokens", input_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", output_tokens)


def build_call_attributes(call_id: str) -> dict[str, str]:
    return RUN_ATTRIBUTES | {
        "gen_ai.agent.name": AGENT_NAME,
        "gen_ai.tool.name": "shell",
        "gen_ai.tool.call.id": call_id,
    }


def emit_shell_call(tracer: Tracer, call_id: str, command: str) -> None:
    """Emit a tool span for the shell `command`, without running it."""
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.arguments": json.dumps({"command": command}),
    }
    with tracer.start_as_current_span(
        "execute_tool shell", attributes=build_call_attributes(call_id) | attributes
    ):
        time.sleep(0.01)


def emit_decision(
    tracer: Tracer, call_id: str, event_type: str, outcome: str, details: dict[str, str]
) -> None:
    attributes = {"spanledger.event.type": event_type, "spanledger.decision.outcome": outcome}
    tracer.start_span(event_type, attributes=build_call_attributes(call_id) | attributes | details).end()


def run_cleanup_task(tracer: Tracer) -> None:
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": AGENT_NAME}
    with tracer.start_as_current_span(f"invoke_agent {AGENT_NAME}", attributes=RUN_ATTRIBUTES | attributes):
        emit_model_call(tracer, 412, 38)
        emit_shell_call(tracer, "call-1", "aws s3 ls s3://old-reports")
        emit_model_call(tracer, 655, 41)
        emit_decision(tracer, "call-2", "policy", "require_approval", {"spanledger.policy.name": "deletions"})
        emit_decision(
            tracer, "call-2", "approval", "allow", {"spanledger.approver.id": "reviewer@example.com"}
        )
        emit_shell_call(tracer, "call-2", "aws s3 rb s3://old-reports --force")
        emit_model_call(tracer, 731, 24)


def main() -> None:
    provider = TracerProvider(
        resource=Resource.create({"service.name": AGENT_NAME, "service.version": "1.4.0"})
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    run_cleanup_task(provider.get_tracer(AGENT_NAME))
    provider.shutdown()


if __name__ == "__main__":
    main()
