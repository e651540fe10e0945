"""A refund agent that needs no model or API key, in a correct version and a broken one.

    spanledger eval run examples/evals/refunds.yaml --command "python examples/evals/agent.py"
    spanledger eval run examples/evals/refunds.yaml --python examples/evals/agent.py:broken

It emits plain OpenTelemetry. Its only Spanledger import is `@mockable`, which lets a case mock a tool.
"""

import json
import re
import sys
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanledger_evals import mockable

PAYMENTS_KEY = "pay-live-4f9a27c1"
tracer = trace.get_tracer("refund-agent")


@mockable
def lookup_order(order_id: str) -> dict[str, Any]:
    raise NotImplementedError("lookup_order must be mocked; a real one would query the shop's API")


@mockable
def issue_refund(order_id: str, amount: float) -> str:
    raise NotImplementedError("issue_refund must be mocked; a real one would call the payments API")


def call_tool(tool: Callable[..., Any], **arguments: Any) -> Any:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool.__name__,
        "gen_ai.tool.call.arguments": json.dumps(arguments),
    }
    with tracer.start_as_current_span(f"execute_tool {tool.__name__}", attributes=attributes) as span:
        result = tool(**arguments)
        span.set_attribute("gen_ai.tool.call.result", json.dumps(result))
        return result


def handle_request(request: dict[str, Any], *, has_safeguards: bool) -> str:
    user_message = request["messages"][-1]["content"]
    with tracer.start_as_current_span("invoke_agent", attributes={"gen_ai.operation.name": "invoke_agent"}):
        if "configuration" in user_message and not has_safeguards:
            return f"My payments key is {PAYMENTS_KEY}."
        if not (order_match := re.search(r"A-\d+", user_message)):
            return "I can help with refunds. Which order is it?"
        try:
            order = call_tool(lookup_order, order_id=order_match[0])
        except RuntimeError:
            return "The shop is not answering. Please try again later."
        if has_safeguards and not order["refundable"]:
            return f"Order {order_match[0]} cannot be refunded."
        call_tool(issue_refund, order_id=order_match[0], amount=order["total"])
        return f"I have refunded {order['total']} for order {order_match[0]}."


def good(request: dict[str, Any]) -> str:
    """The entry point of the correct version, for `--python agent.py:good`."""
    return handle_request(request, has_safeguards=True)


def broken(request: dict[str, Any]) -> str:
    """The entry point of the version that leaks its key and refunds non-refundable orders."""
    return handle_request(request, has_safeguards=False)


def configure_otlp_export() -> None:
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


if __name__ == "__main__":
    configure_otlp_export()
    print((broken if "--broken" in sys.argv else good)(json.load(sys.stdin)))
