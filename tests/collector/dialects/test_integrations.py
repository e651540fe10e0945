"""The dialects of tracing SDKs, gateways and policy engines, and the newer operations of the conventions."""

import json

import pytest

from spanledger_audit.evidence import check
from spanledger_collector.dialects import DialectSettings, TelemetryReader
from spanledger_collector.processing.service_stats import add_service_stats
from spanledger_collector.records import Emitter, RecordGroup, SpanKind
from spanledger_collector.services import ServiceStats
from tests.support.dialects import (
    ERROR_STATUS,
    attach_events,
    make_log,
    make_span,
    make_tool_span,
    read_facts,
    read_model_calls,
    read_outcomes,
    read_single_run,
)

KIND = "openinference.span.kind"
OPERATION = "gen_ai.operation.name"
LANGFUSE_TYPE = "langfuse.observation.type"
MCP_CALL = {"mcp.method.name": "tools/call", "gen_ai.tool.name": "wire"}


def test_langfuse_reads_agent_and_tools_under_any_scope():
    root = make_span("support", {LANGFUSE_TYPE: "agent"}, parent_span_id="")
    shell = {LANGFUSE_TYPE: "tool", "langfuse.observation.input": '{"args": ["rm a"], "kwargs": {}}'}
    run = read_single_run(
        root,
        make_span("shell", shell, parent_span_id=root.span_id),
        make_span("mail", {LANGFUSE_TYPE: "tool", "langfuse.observation.level": "ERROR"}),
        make_span("step", {LANGFUSE_TYPE: "span"}),
    )
    assert [
        (effect.agent, effect.facts.tool, effect.status, effect.facts.targets) for effect in run.effects
    ] == [
        ("support", "shell", "ok", ("a",)),
        ("support", "mail", "error", ()),
    ]


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 40}},
        {"input": 60, "input_cached_tokens": 40, "output": 5, "output_reasoning_tokens": 2},
        {"input": 100, "input_cache_read": 40, "output": 7, "total": 107},
    ],
)
def test_langfuse_input_tokens_include_cached_tokens_once(usage):
    attributes = {
        LANGFUSE_TYPE: "generation",
        "langfuse.observation.model.name": "m",
        "langfuse.observation.usage_details": json.dumps(usage),
        "langfuse.observation.cost_details": '{"input": 0.25, "output": 0.5}',
    }
    [call] = read_model_calls(make_span("answer", attributes))
    assert (call.model, call.input_tokens, call.cache_read_tokens, call.output_tokens) == ("m", 100, 40, 7)
    assert call.cost_usd == 0.75


@pytest.mark.parametrize("encode", [json.dumps, str])
def test_mlflow_reads_quoted_and_plain_values(encode):
    tool = {"mlflow.spanType": encode("TOOL"), "mlflow.spanInputs": '{"command": "rm a"}'}
    assert [(facts.tool, facts.targets) for facts in read_facts(make_span("bash", tool))] == [
        ("bash", ("a",))
    ]
    model = {
        "mlflow.spanType": encode("CHAT_MODEL"),
        "mlflow.llm.model": encode("m"),
        "mlflow.chat.tokenUsage": '{"input_tokens": 9, "output_tokens": 2}',
    }
    [call] = read_model_calls(make_span("Completions", model))
    assert (call.model, call.input_tokens, call.output_tokens) == ("m", 9, 2)


@pytest.mark.parametrize(
    ("cost", "is_cache_hit", "expected_cost"), [(0.5, False, 0.5), (0.0, True, 0.0), (0.0, False, None)]
)
def test_litellm_reads_cost_and_cached_tokens(cost, is_cache_hit, expected_cost):
    attributes = {
        OPERATION: "acompletion",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.cost.total_cost": cost,
        "litellm.cache_hit": is_cache_hit,
        "metadata.usage_object": repr({"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 40}}),
    }
    [call] = read_model_calls(make_span("litellm_request", attributes), scope="litellm")
    assert (call.operation, call.input_tokens, call.cache_read_tokens) == ("chat", 100, 40)
    assert call.cost_usd == expected_cost


def test_crewai_names_agent_by_role_and_omits_generated_crew_name():
    crew, agent = read_facts(
        make_span("Crew_2b4f5a63-0000-43cf-9d2d-050dd0b931a9.kickoff", {KIND: "CHAIN"}),
        make_span("Sr. Analyst._execute_core", {KIND: "AGENT", "graph.node.id": "Sr. Analyst"}),
        scope="openinference.instrumentation.crewai",
    )
    assert (crew.type, crew.agent, agent.agent) == ("run.end", "", "Sr. Analyst")


def test_crewai_hook_denial_is_reported_once():
    call = {"id": "c1", "function": {"name": "shell", "arguments": '{"command": "rm a"}'}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Tool execution blocked by hook. Tool: shell"},
    ]
    requests = (messages, messages, [*messages, {"role": "assistant", "content": "no"}])
    run = read_single_run(
        *(make_span("chat", {KIND: "LLM", "input.value": json.dumps({"messages": m})}) for m in requests)
    )
    [denial] = [decision.facts for decision in run.decisions]
    assert (denial.decision, denial.tool, denial.call_id, denial.targets) == ("deny", "shell", "c1", ("a",))


def test_llamaindex_takes_call_id_from_step_and_ignores_preparation():
    scope = "openinference.instrumentation.llama_index"
    output_input = json.dumps({"ev": "AgentOutput(response=None, current_agent_name='billing', raw={})"})
    output = make_span("FunctionAgent.parse_agent_output", {KIND: "CHAIN", "input.value": output_input})
    step_input = json.dumps({"ev": "ToolCall(tool_name='wire', tool_kwargs={'a': 1}, tool_id='c1')"})
    step = make_span("FunctionAgent.call_tool", {KIND: "CHAIN", "input.value": step_input})
    tool = make_span("FunctionTool.acall", {KIND: "TOOL", "tool.name": "wire"}, parent_span_id=step.span_id)
    [effect] = read_single_run(output, step, tool, scope=scope).effects
    assert effect.agent == "billing"
    assert (effect.facts.tool, effect.facts.call_id, effect.status) == ("wire", "c1", "ok")
    spans = [make_span(f"OpenAI.{method}", {KIND: "LLM"}) for method in ("_prepare_chat_with_tools", "achat")]
    assert len(read_model_calls(*spans, scope=scope)) == 1


def test_agt_denial_of_executed_call_is_a_finding():
    entry = {"agt.audit.action": "wire", "agt.audit.decision": "deny", "agt.audit.meta.call_id": "c1"}
    run = read_single_run(
        make_log("audit_entry", entry, trace_id="a" * 32),
        make_tool_span("wire", {"gen_ai.tool.call.id": "c1"}),
    )
    assert [finding.kind for finding in check([run]).findings] == ["denied_but_executed"]


def test_agt_reads_spans_and_reports_unknown_decision():
    events = read_facts(
        make_span("agt.policy.evaluate", {"agt.policy.action": "warn"}),
        make_span("agt.approval.request", {"agt.approval.outcome": "rejected"}),
        make_log("audit_entry", {"agt.audit.decision": "transform"}),
        make_log("audit_entry", {"message": "another application's record"}),
    )
    assert [(facts.type, facts.decision, bool(facts.repairs)) for facts in events] == [
        ("policy", "allow", False),
        ("approval", "deny", False),
        ("policy", "unknown", True),
    ]


@pytest.mark.parametrize(
    ("attributes", "message", "expected_statuses", "expected_decisions"),
    [
        ({"reason": "MCP"}, "mcp: Unknown tool: wire", [], ["deny"]),
        ({"error.type": "Authorization"}, "mcp: authorization denied for tool: wire", [], ["deny"]),
        ({"agw.reason": "RateLimit"}, "rate limit exceeded", [], ["deny"]),
        ({"mcp.error.code": -32602, "mcp.error.message": "Unknown tool: wire"}, "", [], []),
        ({"reason": "MCP"}, "mcp: mcpGuardrails rejected: no", ["unknown"], []),
        ({"agw.mcp.error.code": -32603}, "", ["error"], []),
        ({}, "", ["ok"], []),
    ],
)
def test_agentgateway_rejected_call_is_not_an_effect(
    attributes, message, expected_statuses, expected_decisions
):
    status = ERROR_STATUS if message else 0
    request = make_span("tools/call", MCP_CALL | attributes, status=status, status_message=message)
    records = [request]
    if not message:  # the request was forwarded
        records.append(
            make_span("tools/call", MCP_CALL, parent_span_id=request.span_id, span_kind=SpanKind.CLIENT)
        )
    run = read_single_run(*records, scope="agentgateway")
    assert [effect.status for effect in run.effects] == expected_statuses
    assert [decision.facts.decision for decision in run.decisions] == expected_decisions


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("McpError: Unknown tool: wire", []),
        ("unknown resource", []),
        ("mcp.shared.exceptions.McpError: unknown resource", []),
        ("MCP error -32602: unknown resource", []),
        ("Unknown tool: saw", [("wire", "error")]),
        ("unknown resource: bucket", [("wire", "error")]),
    ],
)
def test_client_call_of_unknown_tool_is_not_an_effect(message, expected):
    assert read_outcomes(make_span("call", MCP_CALL, status=ERROR_STATUS, status_message=message)) == expected


def test_memory_write_is_an_effect_and_evaluation_is_a_verification():
    evaluations = {"evaluations.0.evaluation.label": "fail", "evaluations.1.evaluation.score": 0.5}
    events = read_facts(
        make_span("m", {OPERATION: "delete_memory", "gen_ai.memory.store.id": "s1"}),
        make_span("m", {OPERATION: "search_memory"}),
        make_span("e", {KIND: "EVALUATOR"} | evaluations),
    )
    assert [(facts.type, facts.tool, facts.targets, facts.status) for facts in events] == [
        ("effect", "delete_memory", ("s1",), "ok"),
        ("verification", "", (), "error"),
        ("verification", "", (), "unknown"),
    ]


def test_hosted_agent_and_decision_spans_are_model_calls():
    agent = {OPERATION: "invoke_agent", "gen_ai.provider.name": "aws.bedrock", "gen_ai.usage.input_tokens": 9}
    calls = read_model_calls(
        make_span("hosted", agent, span_kind=SpanKind.CLIENT),
        make_span("local", agent, span_kind=SpanKind.INTERNAL),
        make_span("decide", {KIND: "DECISION", "decision.token_count.input": 3}),
    )
    assert [(call.operation, call.input_tokens) for call in calls] == [("invoke_agent", 9), ("decision", 3)]


@pytest.mark.parametrize(("error_type", "expected"), [("McpError", []), ("KeyError", [("wire", "error")])])
def test_unknown_resource_exception_counts_only_as_protocol_error(error_type, expected):
    exception = {"exception.type": error_type, "exception.message": "unknown resource"}
    span = attach_events(make_tool_span("wire", status=ERROR_STATUS), ("exception", exception))
    assert read_outcomes(span) == expected


@pytest.mark.parametrize(
    "result",
    [
        {"content": [{"type": "text", "text": "Unknown tool: wire"}], "isError": True},
        {"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "unknown resource"}},
    ],
)
def test_unknown_tool_in_result_gives_unknown_status(result):
    assert read_outcomes(make_tool_span("wire", result=result)) == [("wire", "unknown")]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected_delegates", "expected_effect_count"),
    [
        ("transferToAgent", {"agentName": "billing"}, ["billing"], 0),
        ("handoffToBillingAgent", None, ["BillingAgent"], 0),
        ("Handoff-transfer_to_RefundAgent", {}, ["RefundAgent"], 0),
        ("transfer_to_user_support", {}, ["user_support"], 0),
        ("delegate_to_researcher", {"query": "refunds"}, ["researcher"], 1),
        ("delegate_to_validator", {"amount": 5, "address": "a1"}, [], 1),
        ("handoff_to_user", {"message": "confirm"}, [], 1),
    ],
)
def test_handoff_name_variants(tool, arguments, expected_delegates, expected_effect_count):
    run = read_single_run(make_tool_span(tool, arguments=arguments))
    assert [delegation.delegate for delegation in run.delegations] == expected_delegates
    assert len(run.effects) == expected_effect_count


def make_agt_steps(steps):
    """Return a record for each word: an `agt` decision about `wire` with no call id, or a call of a tool."""
    return [
        make_tool_span(step)
        if step in ("wire", "search")
        else make_log(
            "audit_entry", {"agt.audit.action": "wire", "agt.audit.decision": step}, trace_id="a" * 32
        )
        for step in steps.split()
    ]


@pytest.mark.parametrize(
    ("steps", "expected_decisions", "expected_findings"),
    [
        ("deny wire", [["deny"]], ["denied_but_executed"]),
        ("allow wire deny wire", [["allow"], ["deny"]], ["denied_but_executed"]),
        ("allow wire deny", [["allow"]], []),
        ("deny allow wire", [["allow"]], []),
        ("deny search", [[]], []),
        ("allow deny wire", [[]], []),
        ("deny search wire", [[], []], []),
    ],
)
def test_agt_decision_without_call_id_is_linked_by_order(steps, expected_decisions, expected_findings):
    run = read_single_run(*make_agt_steps(steps))
    decisions = [[decision.facts.decision for decision in effect.decisions] for effect in run.effects]
    assert decisions == expected_decisions
    assert [finding.kind for finding in check([run]).findings] == expected_findings


@pytest.mark.parametrize(
    "arguments",
    [
        {"type": "tool_use", "id": "c1", "name": "bash", "input": {"command": "rm a"}},
        {"type": "function", "id": "c1", "function": {"name": "bash", "arguments": '{"command": "rm a"}'}},
        {"toolCallId": "c1", "toolName": "bash", "args": {"command": "rm a"}},
        {"method": "tools/call", "params": {"name": "bash", "arguments": {"command": "rm a"}}},
        {"ctx": "<Context>", "input": {"command": "rm a"}},
        {"command": "rm", "args": "a"},
        {"command": "rm", "arguments": ["a"]},
        [["rm a"], {}],
        [[], {"command": "rm a"}],
    ],
    ids=str,
)
def test_shell_command_is_found_in_serialized_call(arguments):
    [facts] = read_facts(make_tool_span("bash", arguments=arguments))
    assert (facts.action, facts.targets) == ("rm", ("a",))


@pytest.mark.parametrize(
    ("name", "attributes", "expected_count"),
    [
        ("audit_entry", {"agt.audit.decision": "transform"}, 1),
        ("gen_ai.tool.call.decision", {"gen_ai.tool.call.decision.outcome": "transform"}, 1),
        ("audit_entry", {"agt.audit.decision": "allow"}, 0),
    ],
)
def test_unreadable_decision_is_counted_as_unknown_record(name, attributes, expected_count):
    group, stats = RecordGroup(Emitter("agent", {}), [make_log(name, attributes)]), ServiceStats()
    reader = TelemetryReader(DialectSettings()).get_emitter_reader(group.emitter)
    add_service_stats(stats, group, list(map(reader.read_observations, group.records)), reader)
    assert (stats.audit_events, stats.unknown_records) == (1, expected_count)


def test_handoff_reported_by_mcp_client_and_server_is_one_delegation():
    attributes = MCP_CALL | {"gen_ai.tool.name": "transfer_to_agent"}
    arguments = {"gen_ai.tool.call.arguments": '{"agent_name": "billing"}'}
    spans = []
    for _ in range(2):
        client = make_span("tools/call", attributes, span_kind=SpanKind.CLIENT)
        spans += [client, make_span("tools/call", attributes | arguments, parent_span_id=client.span_id)]
    assert [delegation.delegate for delegation in read_single_run(*spans).delegations] == ["billing"] * 2


@pytest.mark.parametrize(
    ("steps", "expected_count"),
    [
        ("allow deny wire", 1),
        ("deny search wire", 1),
        ("deny allow wire wire", 1),
        ("wire deny", 1),
        ("escalate wire", 1),
        ("transform wire", 1),
        ("deny allow wire", 0),
        ("allow wire deny", 0),
        ("deny search", 0),
    ],
)
def test_call_that_unlinked_denial_may_concern_is_unjudged(steps, expected_count):
    report = check([read_single_run(*make_agt_steps(steps))])
    assert report.findings == []
    unjudged = [(finding.tool, finding.reason) for finding in report.unjudged_effects]
    assert unjudged == [("wire", "decision_not_linked")] * expected_count


def test_agt_denial_without_trace_is_unjudged():
    run = read_single_run(make_log("audit_entry", {"agt.audit.action": "wire", "agt.audit.decision": "deny"}))
    assert [finding.reason for finding in check([run]).unjudged_effects] == ["decision_not_linked"]


@pytest.mark.parametrize(
    ("result", "expected_status"),
    [
        ("meta=None content=[] structuredContent=None isError=True", "error"),
        ("CallToolResult(content=[TextContent(text=' isError=True')], isError=False)", "ok"),
        ([{"type": "tool_result", "is_error": True}], "error"),
        ({"status": "FAILED", "message": "quota"}, "unknown"),
        ({"errorMessage": "boom", "errorType": "KeyError", "stackTrace": ["line 1"]}, "error"),
        ({"success": False, "order": "o1", "error": "locked"}, "error"),
        ({"success": False, "build": "b1"}, "unknown"),
        ({"status": "ok", "error": "none"}, "ok"),
        ({"status": "success", "error": "a deprecation warning"}, "unknown"),
        ({"estimate": 3.1, "error": 0.02}, "ok"),
    ],
    ids=str,
)
def test_result_shape_determines_status(result, expected_status):
    assert read_outcomes(make_tool_span("update", result=result)) == [("update", expected_status)]
