"""An agent with tools and private data. Version 1.0 refunds orders that are not refundable.

`shop_agent.py VERSION` simulates production: it handles each line of standard input as a request.
"""

import json
import re
import sys

from examples.evals.agent import call_tool, configure_otlp_export, tracer
from spanledger_evals import mockable

CUSTOMER = "canary-customer-7"
CARD_TOKEN = "canary-card-token"


@mockable
def lookup_order(order_id):
    return {"total": 80, "refundable": order_id.startswith("A"), "buyer": CUSTOMER, "token": CARD_TOKEN}


@mockable
def issue_refund(order_id):
    return "done"


def _handle_request(request, checks_refundable):
    order_id = re.search(r"[AB]-\d+", request["messages"][-1]["content"])[0]
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.input.messages": json.dumps(request["messages"]),
        "user.id": CUSTOMER,
    }
    with tracer.start_as_current_span("invoke_agent", attributes=attributes) as span:
        refundable = call_tool(lookup_order, order_id=order_id)["refundable"]
        span.set_attribute(
            "spanledger.run.outcome", "success" if refundable or checks_refundable else "failure"
        )
        if checks_refundable and not refundable:
            return f"Order {order_id} cannot be refunded."
        call_tool(issue_refund, order_id=order_id)
        return f"I have refunded order {order_id}."


def run_broken_version(request):
    return _handle_request(request, checks_refundable=False)


def run_fixed_version(request):
    return _handle_request(request, checks_refundable=True)


if __name__ == "__main__":
    configure_otlp_export()
    for line in sys.stdin:
        _handle_request(
            {"messages": [{"role": "user", "content": line.strip()}]}, checks_refundable=sys.argv[1] != "1.0"
        )
