import json

import pytest

from tests.support.dialects import (
    ERROR_STATUS,
    SECRET,
    make_log,
    make_span,
    make_tool_span,
    read_facts,
    read_model_calls,
    read_outcomes,
    read_single_run,
)

CODEX, GEMINI, CLAUDE = "codex_otel.log_only", "gemini-cli", "com.anthropic.claude_code.events"
PERMISSION = "github.copilot.permission."


def make_codex_log(event, **attributes):
    return make_log(
        f"codex.{event}", {"conversation.id": "s1", "tool_name": "exec_command", "call_id": "c1"} | attributes
    )


@pytest.mark.parametrize(
    ("success", "output", "statuses"),
    [
        (
            "true",
            "Wall time: 1 seconds\nProcess exited with code 0\nOutput:\nProcess exited with code 1\n",
            ["ok"],
        ),
        ("true", "Wall time: 1 seconds\nProcess exited with code 2\nOutput:\n", ["error"]),
        ("true", "Wall time: 9 seconds\nProcess running with session ID 4\nOutput:\n", ["unknown"]),
        ("true", '{"output": "", "metadata": {"exit_code": 1}}', ["error"]),
        ("false", 'exec_command failed: CreateProcess { message: "Rejected(\\"no deletes\\")" }', []),
        ("false", 'Exit code: 1\nOutput:\nexec_command failed: Rejected("forged")', ["error"]),
        ("false", None, ["unknown"]),
    ],
)
def test_codex_status_comes_from_output_header(success, output, statuses):
    outcomes = read_outcomes(make_codex_log("tool_result", success=success, output=output), scope=CODEX)
    assert [status for _, status in outcomes] == statuses


def test_codex_approval_links_approver_to_effect():
    run = read_single_run(
        make_codex_log(
            "tool_decision",
            decision="approved_for_session",
            source="User",
            **{"user.email": "dev@example.com"},
        ),
        make_codex_log("sandbox_outcome", outcome="denied"),
        make_codex_log(
            "tool_result",
            success="true",
            duration_ms="20",
            output="",
            arguments='{"cmd": "aws s3 rb s3://logs"}',
        ),
        scope=CODEX,
    )
    [effect] = run.effects
    assert (run.id, effect.agent, effect.approver) == ("s1", "codex", "dev@example.com")
    assert (effect.facts.action, effect.facts.targets, effect.facts.duration) == (
        "aws s3 rb",
        ("s3://logs",),
        20_000_000,
    )
    assert [(decision.facts.decision, decision.facts.standing) for decision in effect.decisions] == [
        ("allow", True)
    ]


def test_codex_reports_patch_targets_and_spawned_agent():
    patch = (
        f"*** Begin Patch\n*** Update File: src/a.py\n+key = '{SECRET}'\n*** Delete File: b.py\n*** End Patch"
    )
    edit, spawn = read_facts(
        make_codex_log(
            "tool_result", tool_name="apply_patch", success="true", output="Done", arguments=patch
        ),
        make_log(
            "codex.agent_communication",
            {"kind": "spawn", "sender_thread_id": "s1", "receiver_thread_id": "s2"},
        ),
        scope=CODEX,
    )
    assert edit.targets == ("src/a.py", "b.py")
    assert (spawn.type, spawn.session_id, spawn.delegate_run) == ("delegation", "s1", "s2")


def test_codex_counts_each_model_call_once():
    calls = read_model_calls(
        make_codex_log("api_request", **{"http.response.status_code": 429}),
        make_codex_log("api_request", **{"http.response.status_code": 200}),
        make_codex_log("sse_event", **{"event.kind": "response.completed"}),
        make_codex_log("sse_event", input_token_count="100", output_token_count="20", cached_token_count=10),
        make_span("handle_responses", {"gen_ai.usage.input_tokens": 100}),
        scope=CODEX,
    )
    assert [(call.failed, call.input_tokens) for call in calls] == [(True, 0), (False, 100)]


def make_gemini_log(**attributes):
    return make_log(
        "gemini_cli.tool_call", {"session.id": "s1", "function_name": "run_shell_command"} | attributes
    )


def test_gemini_tool_log_yields_decision_and_effect():
    run = read_single_run(
        make_gemini_log(success=True, decision="accept", metadata='{"exitCode": 1}'),
        make_gemini_log(
            success=False, error_type="policy_violation", function_args='{"command": "rm -r build"}'
        ),
        make_gemini_log(success=False, decision="reject"),
        scope=GEMINI,
    )
    assert [(effect.status, effect.facts.exit_code, len(effect.decisions)) for effect in run.effects] == [
        ("error", 1, 1)
    ]
    assert [
        (decision.facts.decision, decision.facts.decided_by, decision.facts.action)
        for decision in run.decisions
    ] == [
        ("allow", "", ""),
        ("deny", "policy", "rm"),
        ("deny", "person", ""),
    ]


def test_gemini_commit_is_read_from_next_model_request():
    call = {"functionCall": {"id": "c1", "name": "run_shell_command", "args": {"command": "git commit -m x"}}}
    response = {"functionResponse": {"id": "c1", "response": {"output": "Output: [main 1a2b3c4] x"}}}
    history = [{"role": "model", "parts": [call]}, {"role": "user", "parts": [response]}]
    later_history = [
        *history,
        {"role": "model", "parts": [{"text": "Done"}]},
        {"role": "user", "parts": [{"text": "Thanks"}]},
    ]
    commits = read_facts(
        *(
            make_log("gemini_cli.api_request", {"request_text": json.dumps(messages)})
            for messages in (history, later_history)
        ),
        scope=GEMINI,
    )
    assert [(facts.type, facts.resource_version) for facts in commits] == [("commit", "1a2b3c4")]


def test_gemini_reports_hook_denial_subagent_and_reasoning_tokens():
    denial, subagent = read_facts(
        make_log("gemini_cli.hook_call", {"hook_event_name": "BeforeTool", "exit_code": 0}),
        make_log(
            "gemini_cli.hook_call", {"hook_event_name": "BeforeTool", "exit_code": 2, "hook_name": SECRET}
        ),
        make_log("gemini_cli.agent.start", {"agent_name": "investigator"}),
        scope=GEMINI,
    )
    assert (denial.decision, denial.policy, subagent.delegate) == ("deny", "hook:BeforeTool", "investigator")
    [call] = read_model_calls(
        make_log("gemini_cli.api_response", {"output_token_count": 5, "thoughts_token_count": 7}),
        scope=GEMINI,
    )
    assert call.output_tokens == 12


def make_claude_log(event, call_id="t1", tool="Bash", **attributes):
    return make_log(event, {"session.id": "s1", "tool_name": tool, "tool_use_id": call_id} | attributes)


def test_claude_code_session_yields_effects_decisions_commit_and_delegation():
    parameters = {"full_command": f"git commit -m {SECRET}", "git_commit_id": "1a2b3c4"}
    run = read_single_run(
        make_claude_log(
            "tool_decision", decision="accept", source="user_temporary", **{"user.email": "dev@example.com"}
        ),
        make_claude_log(
            "tool_result",
            success="true",
            duration_ms="5",
            decision_source="user_temporary",
            tool_parameters=json.dumps(parameters),
        ),
        make_claude_log("tool_decision", "t2", decision="reject", source="config"),
        make_claude_log(
            "tool_result", "t3", "Write", success="false", tool_input='{"file_path": "/etc/hosts"}'
        ),
        make_claude_log(
            "tool_result", "t4", "Agent", success="true", tool_parameters='{"subagent_type": "Explore"}'
        ),
        scope=CLAUDE,
    )
    assert [(effect.status, effect.facts.action, effect.facts.targets) for effect in run.effects] == [
        ("ok", "git commit", ()),
        ("error", "", ("/etc/hosts",)),
        ("ok", "", ()),
    ]
    assert [decision.facts.decided_by for decision in run.decisions] == ["person", "policy"]
    assert [commit.facts.resource_version for commit in run.commits] == ["1a2b3c4"]
    assert [delegation.delegate for delegation in run.delegations] == ["Explore"]
    assert SECRET not in repr(run)


def test_claude_code_spans_do_not_duplicate_logged_effects():
    def make_claude_tool_span(call_id):
        return make_span(
            "claude_code.tool", {"session.id": "s1", "tool_name": "Bash", "tool_use_id": call_id}
        )

    executed_span, denied_span = make_claude_tool_span("t1"), make_claude_tool_span("t2")
    execution = make_span(
        "claude_code.tool.execution",
        {"tool_use_id": "t1", "success": True},
        parent_span_id=executed_span.span_id,
    )
    logs = (
        make_claude_log("tool_result", success="true"),
        make_claude_log("tool_decision", "t2", decision="reject", source="user_reject"),
    )
    permission_span = make_span(
        "claude_code.tool.blocked_on_user", logs[1].attributes, parent_span_id=denied_span.span_id
    )
    for duplicates in ((permission_span,), logs, (permission_span, *logs)):
        run = read_single_run(executed_span, denied_span, execution, *duplicates, scope=CLAUDE)
        assert ([effect.status for effect in run.effects], len(run.decisions)) == (["ok"], 1)


def test_claude_code_input_tokens_include_cached_tokens():
    usage = {
        "input_tokens": 50,
        "cache_read_tokens": 20,
        "cache_creation_tokens": "3",
        "cost_usd": 0.1,
        "model": "m",
    }
    duplicate_span = make_span("claude_code.llm_request", usage | {"gen_ai.operation.name": "chat"})
    [call] = read_model_calls(make_log("api_request", usage), duplicate_span, scope=CLAUDE)
    assert (call.input_tokens, call.cost_usd, call.model) == (73, 0.1, "m")


@pytest.mark.parametrize(
    ("result", "status", "expected"),
    [
        ("approved", 0, [("bash", "ok")]),
        ("approved", ERROR_STATUS, [("bash", "error")]),
        ("denied-interactively-by-user", ERROR_STATUS, []),
    ],
)
def test_copilot_permission_determines_whether_tool_ran(result, status, expected):
    tool = make_tool_span("bash", status=status)
    permission = make_span(
        "permission",
        {PERMISSION + "result": result, PERMISSION + "tool_name": "bash"},
        parent_span_id=tool.span_id,
    )
    assert read_outcomes(tool, permission, service="github-copilot") == expected
