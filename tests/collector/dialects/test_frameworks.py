"""Agent frameworks' dialects, especially which tool spans do not represent an execution."""

import json

import pytest

from tests.support.dialects import (
    ERROR_STATUS,
    attach_events,
    make_span,
    make_tool_span,
    read_facts,
    read_model_calls,
    read_observations,
    read_outcomes,
    read_single_run,
)

CALL = {"gen_ai.tool.call.id": "c1", "gen_ai.conversation.id": "s1"}
KIND = "openinference.span.kind"
RESUMED = {"trace_id": "b" * 32}
ADK = "gcp.vertex.agent"
OPENAI = "openinference.instrumentation.openai_agents"


def test_pydantic_ai_pause_and_resume_join_into_one_approved_effect():
    pause = make_tool_span(
        "wire", CALL | {"pydantic_ai.tool.deferral.name": "ApprovalRequired"}, status=ERROR_STATUS
    )
    execution = attach_events(
        make_tool_span("wire", CALL, **RESUMED),
        ("pydantic_ai.approval.decision", {"pydantic_ai.approval.approved": True}),
    )
    [effect] = read_single_run(pause, execution, scope="pydantic-ai").effects
    assert (effect.status, effect.decision.facts.decision) == ("ok", "allow")


def test_pydantic_ai_deferred_call_has_unknown_status():
    deferred = make_tool_span("wire", {"pydantic_ai.tool.deferral.name": "CallDeferred"})
    assert read_outcomes(deferred, scope="pydantic-ai") == [("wire", "unknown")]


def test_langgraph_call_after_interrupt_has_unknown_status():
    def make_call_span(call_id, **fields):
        metadata = json.dumps({"lc_tool_call_id": call_id})
        return make_span(
            "wire", {KIND: "TOOL", "tool.name": "wire", "metadata": metadata, "session.id": "s"}, **fields
        )

    pause = attach_events(
        make_call_span("c1"), ("exception", {"exception.type": "langgraph.errors.GraphInterrupt"})
    )
    records = (pause, make_call_span("c1", **RESUMED), make_call_span("c2", **RESUMED))
    assert read_outcomes(*records, scope="openinference.instrumentation.langchain") == [
        ("wire", "unknown"),
        ("wire", "ok"),
    ]


def test_langgraph_node_named_agent_does_not_end_run():
    node = make_span("agent", {KIND: "AGENT", "metadata": '{"langgraph_node": "agent"}'})
    graph = make_span("LangGraph", {KIND: "CHAIN", "metadata": '{"ls_integration": "langgraph"}'})
    assert [
        facts.name for facts in read_facts(node, graph, scope="openinference.instrumentation.langchain")
    ] == ["LangGraph"]


@pytest.mark.parametrize(
    ("result", "status", "expected"),
    [
        ({"error": "This tool call requires confirmation, please approve or reject."}, 0, []),
        ({"error": "This tool call is rejected."}, ERROR_STATUS, []),
        ({"error": "The bank says: This tool call is rejected."}, ERROR_STATUS, [("wire", "error")]),
        ({"result": "sent"}, 0, [("wire", "ok")]),
        (None, 0, [("wire", "unknown")]),
    ],
)
def test_adk_result_distinguishes_pause_denial_and_execution(result, status, expected):
    assert read_outcomes(make_tool_span("wire", CALL, result=result, status=status), scope=ADK) == expected


def test_adk_transfer_and_merged_spans_are_not_effects():
    transfer = make_tool_span(
        "transfer_to_agent", {"gen_ai.agent.name": "triage"}, arguments={"agent_name": "billing"}
    )
    run = read_single_run(transfer, make_tool_span("(merged tools)"), scope=ADK)
    assert (run.effects, [(delegation.agent, delegation.delegate) for delegation in run.delegations]) == (
        (),
        [("triage", "billing")],
    )


def test_openai_agents_span_without_result_has_unknown_status():
    tool = {KIND: "TOOL", "tool.name": "wire", "input.value": "{}"}
    rejection = "No: {'tool_name': 'wire', 'error': 'Tool execution for c1 was manually rejected by user.'}"
    records = (
        make_span("wire", tool),
        make_span("wire", tool | {"output.value": "sent"}),
        make_span("wire", tool, status=ERROR_STATUS, status_message=rejection),
        make_span(
            "wire", tool, status=ERROR_STATUS, status_message=f"Error running tool (non-fatal): {rejection}"
        ),
    )
    assert read_outcomes(*records, scope=OPENAI) == [("wire", "unknown"), ("wire", "ok"), ("wire", "error")]


def test_openai_agents_reports_handoff_and_tripwire():
    handoff, denial = read_facts(
        make_span("handoff to Refund Agent", {KIND: "TOOL", "input.value": "Triage Agent"}),
        make_span(
            "turn",
            {KIND: "CHAIN"},
            status=ERROR_STATUS,
            status_message="Guardrail tripwire triggered: {'guardrail': 'pii'}",
        ),
        scope=OPENAI,
    )
    assert (handoff.type, handoff.agent, handoff.delegate) == ("delegation", "Triage Agent", "Refund Agent")
    assert (denial.decision, denial.policy, denial.basis) == ("deny", "pii", "inferred")


def test_strands_reads_span_events_and_treats_missing_status_as_unknown():
    execution = attach_events(
        make_tool_span("shell", {"gen_ai.tool.status": "success"}),
        ("gen_ai.tool.message", {"content": '{"command": "rm a"}'}),
    )
    effects = read_facts(execution, make_tool_span("shell"), scope="strands.telemetry.tracer")
    assert [(facts.status, facts.targets) for facts in effects] == [("ok", ("a",)), ("unknown", ())]


def test_strands_shell_list_is_read_as_separate_commands():
    arguments = {"command": ["ls", "echo private words", {"command": "rm a", "timeout": 5}]}
    [effect] = read_observations(
        make_tool_span("shell", arguments=arguments), scope="strands.telemetry.tracer"
    )
    assert (effect.facts.action, effect.facts.targets) == ("ls; echo; rm", ("a",))
    assert json.loads(effect.arguments) == arguments


@pytest.mark.parametrize(
    ("scope", "operation", "provider"),
    [(ADK, "generate_content", "gcp.gemini"), ("strands.telemetry.tracer", "chat", "strands-agents")],
)
def test_model_call_omits_misleading_provider(scope, operation, provider):
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.system": provider,
    }
    assert [
        make_call_span.provider
        for make_call_span in read_model_calls(make_span("call", attributes), scope=scope)
    ] == [""]
