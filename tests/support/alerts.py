"""Spans that trigger and resolve the policy-violations alert."""

import time

from spanledger_semconv import attributes as keys
from tests.support.otlp import make_span, make_tool_span

NANOSECONDS_PER_HOUR = 3600 * 10**9


def make_span_times(hours_ago):
    """Return the keyword arguments for a 1 ms span that started `hours_ago`."""
    start_time = time.time_ns() - int(hours_ago * NANOSECONDS_PER_HOUR)
    return {"start_time_unix_nano": start_time, "end_time_unix_nano": start_time + 10**6}


def make_decision_span(run_id, event_type, outcome, hours_ago):
    attributes = {
        keys.RUN_ID: run_id,
        "gen_ai.tool.name": "rm",
        "gen_ai.tool.call.id": "1",
        keys.EVENT_TYPE: event_type,
        keys.DECISION_OUTCOME: outcome,
    }
    return make_span(event_type, attributes, **make_span_times(hours_ago))


def make_unapproved_spans(run_id):
    """Return a policy decision that requires approval, and the tool call that ran without it."""
    effect = make_tool_span("rm", {keys.RUN_ID: run_id, "gen_ai.tool.call.id": "1"}, **make_span_times(0.1))
    return make_decision_span(run_id, "policy", "require_approval", 0.3), effect
