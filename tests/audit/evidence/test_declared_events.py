"""Sends declared events to a real server as spans, span events and log records, and checks the findings."""

import os
from collections import defaultdict

import pytest

from spanledger_semconv import attributes as semconv
from tests.support import otlp
from tests.support.dialects import NS_PER_SECOND

ATTRIBUTE_KEYS = {
    "type": semconv.EVENT_TYPE,
    "call": "gen_ai.tool.call.id",
    "tool": "gen_ai.tool.name",
    "operation": "gen_ai.operation.name",
    "decision": semconv.DECISION_ID,
    "outcome": semconv.DECISION_OUTCOME,
    "approver": semconv.APPROVER_ID,
    "digest": semconv.ARGUMENTS_DIGEST,
    "sequence": semconv.EVENT_SEQUENCE,
}


def make_policy_fields(outcome, **fields):
    return {"type": "policy", "outcome": outcome} | fields


def make_approval_fields(**fields):
    return {"type": "approval"} | fields


def make_effect_fields(**fields):
    return {"type": "effect"} | fields


def make_tool_fields(**fields):
    return {"operation": "execute_tool", "tool": "rm"} | fields


REQUIRE_APPROVAL = "require_approval"
# Each scenario is one run: its events, the expected finding kinds, and the expected effect count.
SCENARIOS = {
    "denied by call id": (
        [make_policy_fields("Denied", call="c"), make_tool_fields(call="c")],
        ["denied_but_executed"],
        1,
    ),
    "approval requested by call id": (
        [make_policy_fields(REQUIRE_APPROVAL, call="c"), make_tool_fields(call="c")],
        ["approval_missing"],
        1,
    ),
    "an approval with no outcome": (
        [
            make_policy_fields(REQUIRE_APPROVAL, call="c"),
            make_approval_fields(call="c"),
            make_tool_fields(call="c"),
        ],
        [],
        1,
    ),
    "declared beside its tool span": (
        [make_approval_fields(call="c"), make_tool_fields(call="c"), make_effect_fields(call="c")],
        [],
        1,
    ),
    "declared with other arguments": (
        [
            make_policy_fields("allow", call="c", digest="a"),
            make_tool_fields(call="c"),
            make_effect_fields(call="c", digest="b"),
        ],
        ["arguments_changed"],
        1,
    ),
    "denied, and citing another call's decision": (
        [
            make_policy_fields("deny", decision="1", call="c"),
            make_policy_fields("allow", decision="2", call="b"),
            make_effect_fields(decision="2", call="c"),
        ],
        ["denied_but_executed"],
        1,
    ),
    "reports that it was denied": ([make_effect_fields(outcome="deny")], ["denied_but_executed"], 1),
    "reports that it needed approval": (
        [make_effect_fields(outcome=REQUIRE_APPROVAL)],
        ["approval_missing"],
        1,
    ),
    "names its own approver": (
        [make_effect_fields(outcome=REQUIRE_APPROVAL, approver="reviewer@example.com")],
        [],
        1,
    ),
    "approval requested on the tool span": (
        [make_tool_fields(**make_policy_fields(REQUIRE_APPROVAL, call="c"))],
        [],
        1,
    ),
    "a per-run counter": ([make_effect_fields(sequence=number) for number in (1, 2, 3)], [], 3),
    "a gap": ([make_effect_fields(sequence=number) for number in (1, 3)], ["sequence_gap"], 2),
    "a shared counter, odd": ([make_effect_fields(sequence=number) for number in (11, 13)], [], 2),
    "a shared counter, even": ([make_effect_fields(sequence=number) for number in (12, 14)], [], 2),
}


@pytest.mark.parametrize("carrier", ["span", "span event", "log"])
def test_audit_check_gives_same_findings_for_every_carrier(tenant, carrier):
    spans, logs = [], []
    for name, (events, _, _) in SCENARIOS.items():
        root = otlp.make_span(
            "task", {semconv.EVENT_TYPE: "run.end", semconv.RUN_ID: name}, trace_id=os.urandom(16)
        )
        for index, fields in enumerate(events):
            attributes = {ATTRIBUTE_KEYS[key]: value for key, value in fields.items()}
            time = otlp.START_NS + fields.get("sequence", index) * 3 * NS_PER_SECOND
            if carrier == "span" or "operation" in fields:
                times = {"start_time_unix_nano": time, "end_time_unix_nano": time + NS_PER_SECOND}
                spans.append(otlp.make_span("step", attributes, trace_id=root.trace_id, **times))
            elif carrier == "log":
                logs.append(otlp.make_log(attributes, time_unix_nano=time, trace_id=root.trace_id))
            else:
                root.events.add(name="step", time_unix_nano=time, attributes=otlp.make_key_values(attributes))
        spans.append(root)
    tenant.send_requests(otlp.make_traces(*spans), otlp.make_logs(*logs))

    kinds_by_run = defaultdict(list)
    for finding in tenant.run_json("audit", "check", code=1):
        kinds_by_run[finding["run_id"]].append(finding["kind"])
    rows = tenant.call_operation("audit.effects")
    assert [row["decision"] for row in rows if row["run_id"] == "an approval with no outcome"] == ["allow"]
    effect_run_ids = [row["run_id"] for row in rows]
    assert {name: (kinds_by_run[name], effect_run_ids.count(name)) for name in SCENARIOS} == {
        name: scenario[1:] for name, scenario in SCENARIOS.items()
    }
