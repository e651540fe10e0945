import json

import pytest

from tests.support.dialects import (
    ERROR_STATUS,
    SECRET,
    attach_events,
    make_log,
    make_span,
    make_tool_span,
    read_facts,
    read_model_calls,
    read_outcomes,
    read_single_run,
)

OPERATION, KIND = "gen_ai.operation.name", "openinference.span.kind"


def make_chat_span(usage, **fields):
    counts = {f"gen_ai.usage.{key}": value for key, value in usage.items()}
    return make_span("chat", {OPERATION: "chat", "gen_ai.request.model": "m", **counts}, **fields)


def test_tool_span_status_is_ok_without_error_signal():
    span_with_exception = attach_events(
        make_tool_span(status=ERROR_STATUS), ("exception", {"exception.type": "TimeoutError"})
    )
    effects = read_facts(
        make_tool_span(),
        span_with_exception,
        make_tool_span("t", {"error.type": "E"}),
        make_tool_span("t", {"process.exit.code": 1}),
    )
    assert [(facts.status, facts.error_type) for facts in effects] == [
        ("ok", ""),
        ("error", "TimeoutError"),
        ("error", "E"),
        ("error", ""),
    ]


@pytest.mark.parametrize(
    ("record", "status"),
    [
        (make_span("execute_tool wire", {OPERATION: "execute_tool"}), "ok"),
        (make_span("execute_tool wire", {"gen_ai.tool.name": "wire"}), "ok"),
        (make_span("wire", {KIND: "TOOL"}), "ok"),
        (make_span("wire.tool", {"traceloop.span.kind": "tool"}), "ok"),
        (make_span("ai.toolCall", {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "wire"}), "ok"),
        (make_span("tools/call wire", {"mcp.method.name": "tools/call"}), "ok"),
        (make_span("step", {OPERATION: "use_tool", "gen_ai.tool.name": "wire"}), "unknown"),
    ],
)
def test_unknown_framework_is_read_by_general_conventions(record, status):
    assert read_outcomes(record, scope="unknown-framework") == [("wire", status)]


def test_nested_mcp_spans_join_into_one_effect():
    method = {"mcp.method.name": "tools/call"}
    client = make_tool_span("wire", method)
    send = make_span("MCP send tools/call wire", method, parent_span_id=client.span_id)
    server = make_tool_span("wire", method, parent_span_id=send.span_id, status=ERROR_STATUS)
    assert read_outcomes(
        client, send, server, make_span("tools/list", {"mcp.method.name": "tools/list"})
    ) == [("wire", "error")]


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"input_tokens": 10, "prompt_tokens": 99, "completion_tokens": 2}, (10, 2, 0)),
        ({"input_tokens": "10", "output_tokens": 2.0}, (10, 2, 0)),
        ({"input_tokens": float("nan"), "output_tokens": -2}, (0, 0, 0)),
        ({"input_tokens": "many", "output_tokens": 2**63 - 1, "cache_read.input_tokens": True}, (0, 0, 0)),
        ({"input_tokens": 100, "cache_read.input_tokens": 90}, (100, 0, 90)),
        ({"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation.input_tokens": 5}, (100, 0, 90)),
    ],
)
def test_model_call_normalizes_token_counts(usage, expected):
    [call] = read_model_calls(make_chat_span(usage))
    assert (call.input_tokens, call.output_tokens, call.cache_read_tokens) == expected


def test_model_call_reads_model_provider_actor_and_cost():
    record = make_chat_span({"cost": "0.25"}, status=ERROR_STATUS)
    record.attributes |= {"gen_ai.response.model": "m-2026", "gen_ai.system": "openai", "user.id": "u1"}
    [call] = read_model_calls(record)
    assert (call.model, call.provider, call.actor, call.cost_usd, call.failed) == (
        "m-2026",
        "openai",
        "u1",
        0.25,
        True,
    )
    assert read_model_calls(make_chat_span({"cost": float("inf")}))[0].cost_usd is None


def test_aggregate_spans_are_not_counted_as_model_calls():
    usage = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 7}
    aggregate_records = (
        make_span("root", usage | {OPERATION: "invoke_agent"}),
        make_span("root", usage | {OPERATION: "run_agent"}),
        make_span("root", usage | {"spanledger.event.type": "run.end"}),
        make_log("gen_ai.client.inference.operation.details", usage | {OPERATION: "chat"}),
    )
    calls = (make_span("old", usage), make_span("oi", {KIND: "LLM", "llm.token_count.prompt": 7}))
    assert [call.input_tokens for call in read_model_calls(*aggregate_records, *calls)] == [7, 7]


def test_root_span_ends_run_and_supplies_session_id():
    root = make_span(
        "run", {OPERATION: "invoke_agent", "session.id": "s1"}, parent_span_id="", status=ERROR_STATUS
    )
    run = read_single_run(make_tool_span(), root)
    assert (run.id, run.outcome, len(run.effects)) == ("s1", "failure", 1)
    assert [
        facts.type
        for facts in read_facts(
            make_span("c", {KIND: "CHAIN"}, parent_span_id=""), make_span("c", {KIND: "CHAIN"})
        )
    ] == ["run.end"]


def test_genai_reads_evaluations_guardrails_handoffs_and_decisions():
    passed, scored, denial, handoff, approval_request = read_facts(
        make_log(
            "gen_ai.evaluation.result",
            {"gen_ai.evaluation.name": "tests", "gen_ai.evaluation.score.label": "pass"},
        ),
        make_log("gen_ai.evaluation.result", {"gen_ai.evaluation.score.value": 0.9}),
        make_span(
            "g",
            {
                OPERATION: "guardrail_check",
                "gen_ai.guardrail.name": "pii",
                "gen_ai.guardrail.triggered": True,
            },
        ),
        make_span(
            "h",
            {OPERATION: "agent_handoff", "gen_ai.handoff.from_agent": "a", "gen_ai.handoff.to_agent": "b"},
        ),
        make_log("gen_ai.tool.call.decision", {"gen_ai.tool.call.decision.outcome": "require_approval"}),
    )
    assert (passed.type, passed.policy, passed.status, scored.status) == (
        "verification",
        "tests",
        "ok",
        "unknown",
    )
    assert (denial.type, denial.policy, denial.decision) == ("policy", "pii", "deny")
    assert (handoff.type, handoff.agent, handoff.delegate) == ("delegation", "a", "b")
    assert (approval_request.type, approval_request.decision) == ("policy", "require_approval")


def make_approval_messages(index, approved):
    call = {
        "type": "tool-call",
        "toolCallId": f"c{index}",
        "toolName": "shell",
        "input": {"command": f"rm -r dir{index}"},
    }
    request = {"type": "tool-approval-request", "approvalId": f"a{index}", "toolCallId": f"c{index}"}
    response = {
        "type": "tool-approval-response",
        "approvalId": f"a{index}",
        "approved": approved,
        "reason": SECRET,
    }
    return [{"role": "assistant", "content": [call, request]}, {"role": "tool", "content": [response]}]


def test_message_approvals_exclude_history():
    prompt = json.dumps({"messages": make_approval_messages(1, True) + make_approval_messages(2, False)})
    _, response = read_facts(
        make_span("ai.generateText", {"ai.operationId": "ai.generateText", "ai.prompt": prompt})
    )
    assert (response.type, response.basis, response.decision, response.decided_by) == (
        "approval",
        "inferred",
        "deny",
        "",
    )
    assert (response.tool, response.call_id, response.action, response.targets) == (
        "shell",
        "c2",
        "rm",
        ("dir2",),
    )
    assert SECRET not in repr(response)


def test_quoted_or_truncated_approval_is_ignored():
    quoted = [
        {"role": "user", "parts": [{"type": "text", "content": json.dumps(make_approval_messages(1, True))}]}
    ]
    for messages in (json.dumps(quoted), json.dumps(make_approval_messages(1, True))[:-9]):
        assert (
            len(read_facts(make_span("run", {OPERATION: "invoke_agent", "gen_ai.input.messages": messages})))
            == 1
        )


def test_microsoft_approval_is_read_from_structured_messages():
    part = {
        "type": "function_approval_response",
        "approved": True,
        "function_call": {"call_id": "c1", "name": "wire"},
    }
    root = make_span(
        "run", {OPERATION: "invoke_agent", "gen_ai.input.messages": [{"role": "user", "parts": [part]}]}
    )
    [effect] = read_single_run(
        root, make_tool_span("wire", {"gen_ai.tool.call.id": "c1"}), scope="agent_framework"
    ).effects
    assert effect.decision.facts.decision == "allow"


@pytest.mark.parametrize("key", ["spanledger.run.id", "gen_ai.conversation.id"])
def test_plain_root_span_assigns_trace_to_run(key):
    root = make_span("handle request", {key: "ticket-7"}, parent_span_id="", status=ERROR_STATUS)
    run = read_single_run(make_tool_span(parent_span_id=root.span_id), root)
    assert (run.id, run.outcome, len(run.effects)) == ("ticket-7", "failure", 1)


def test_web_session_and_child_span_do_not_end_run():
    page = make_span("GET /", {"session.id": "visitor"}, parent_span_id="")
    assert read_facts(page, make_span("step", {"spanledger.run.id": "r"}, parent_span_id=page.span_id)) == []
