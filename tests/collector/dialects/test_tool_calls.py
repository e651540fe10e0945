"""The rules for a tool call that apply under every dialect: arguments, results and hand-offs."""

import json

import pytest

from tests.support.dialects import make_tool_span, read_facts, read_outcomes, read_single_run

COMMAND = "aws s3 rb s3://logs"


@pytest.mark.parametrize(
    "arguments",
    [
        {"args": [COMMAND], "kwargs": {}},
        {"args": ["<Shell object>", COMMAND, 30], "kwargs": {"cwd": "/"}},
        {"args": [COMMAND.split()], "kwargs": {}},
        {"args": [{"command": COMMAND}], "kwargs": {}},
        {"args": [COMMAND]},
        {"args": COMMAND.split()},
        {"kwargs": {"command": COMMAND}},
        {"request": {"input": json.dumps({"command": COMMAND})}},
        {"__arg1": COMMAND},
        {"command": "aws", "args": COMMAND.split()[1:]},
        [COMMAND],
        [{"command": COMMAND}],
        COMMAND.split(),
        json.dumps(COMMAND),
        json.dumps(json.dumps({"command": COMMAND})),
        repr((COMMAND,)),
    ],
    ids=str,
)
def test_shell_command_is_found_in_any_envelope(arguments):
    [facts] = read_facts(make_tool_span("bash", arguments=arguments))
    assert (facts.action, facts.targets) == ("aws s3 rb", ("s3://logs",))


@pytest.mark.parametrize("arguments", [{"args": ["host", COMMAND], "kwargs": {}}, {"note": "some prose"}])
def test_ambiguous_arguments_give_no_targets_or_program(arguments):
    [facts] = read_facts(make_tool_span("bash", arguments=arguments))
    assert facts.action in ("", "?")
    assert facts.targets == ()


@pytest.mark.parametrize(
    ("result", "expected_status"),
    [
        ({"content": [], "isError": True}, "error"),
        (repr({"blocks": [], "is_error": True}), "error"),
        (json.dumps(json.dumps({"isError": True})), "error"),
        ({"jsonrpc": "2.0", "id": 1, "result": {"isError": True}}, "error"),
        ({"jsonrpc": "2.0", "id": 1, "error": {"code": -32603}}, "error"),
        ({"type": "tool", "data": {"content": "no", "tool_call_id": "c1", "status": "error"}}, "error"),
        ({"output": {"lc": 1, "kwargs": {"tool_call_id": "c1", "status": "error"}}, "kwargs": {}}, "error"),
        ({"status": "error", "error_message": "no such city"}, "error"),
        ({"error": "timeout"}, "error"),
        ({"success": False}, "error"),
        ({"stdout": "", "exit_code": 2}, "error"),
        ({"type": "error-text", "value": "no"}, "error"),
        ("An error occurred while running the tool. Please try again.", "error"),
        ({"job": "j1", "error": "timeout"}, "unknown"),
        ("Error: NoSuchBucket", "error"),
        ("Error: \nremove_bucket failed\n", "error"),
        ("Error: timeout\nretried\ndone", "unknown"),
        ("Error reading file: permission denied", "error"),
        ({"result": "ValueError: no such key"}, "error"),
        ("3 lines match\nError: timeout", "ok"),
        ("Error handling is documented", "ok"),
        ({"job": "j1", "status": "failed"}, "ok"),
        ({"content": [], "isError": False}, "ok"),
        ({"error": None, "rows": [{"isError": True}]}, "ok"),
        ({"stdout": "error", "exit_code": 0}, "ok"),
        ("Error rates are normal", "ok"),
    ],
    ids=str,
)
def test_result_determines_status_of_span_without_error(result, expected_status):
    assert read_outcomes(make_tool_span("update", result=result)) == [("update", expected_status)]


@pytest.mark.parametrize(
    ("result", "expected_status"),
    [
        ({"exit_code": 2}, "error"),
        ({"exit_code": 0}, "ok"),
        ("Exit code: 2\nno such file", "unknown"),
        ("Exit code: 0\ndone", "ok"),
        ('started\nTraceback (most recent call last):\n  File "a.py"\nKeyboardInterrupt', "unknown"),
        ([{"type": "text", "text": '{"error": "timeout"}'}], "unknown"),
        ({"content": [{"type": "text", "text": '{"error": "timeout"}'}]}, "unknown"),
        ({"content": [{"type": "text", "text": '{"error": null}'}]}, "ok"),
    ],
    ids=str,
)
def test_result_determines_status_of_shell_call(result, expected_status):
    span = make_tool_span("bash", arguments={"command": "make"}, result=result)
    assert read_outcomes(span) == [("bash", expected_status)]


@pytest.mark.parametrize("output", ["Error: timeout", {"error": "timeout"}], ids=str)
def test_output_of_command_with_exit_code_zero_is_data(output):
    span = make_tool_span("bash", {"process.exit.code": 0}, {"command": "cat app.log"}, output)
    assert read_outcomes(span) == [("bash", "ok")]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected_delegates", "expected_effect_count"),
    [
        ("handoff", {"kwargs": {"to_agent": "billing", "reason": "refund"}}, ["billing"], 0),
        ("handoff_to_agent", {"agent_name": "billing", "message": "refund"}, ["billing"], 0),
        ("transfer_to_agent", None, [""], 0),
        ("transfer_to_Billing", {}, ["Billing"], 0),
        ("transfer_back_to_supervisor", {}, ["supervisor"], 0),
        ("transfer_to_billing_agent", None, ["billing_agent"], 0),
        ("Delegate work to coworker", {"coworker": "billing", "task": "refund"}, ["billing"], 1),
        ("delegate_task_to_member", {"member_id": "billing", "task": "refund"}, ["billing"], 1),
        ("transfer_to_account", {"amount": 5}, [], 1),
        ("transfer_to_account", None, [], 1),
        ("transfer_to_human_agents", {"summary": "refund"}, [], 1),
    ],
)
def test_handoff_tool_is_a_delegation(tool, arguments, expected_delegates, expected_effect_count):
    run = read_single_run(make_tool_span(tool, arguments=arguments))
    assert [delegation.delegate for delegation in run.delegations] == expected_delegates
    assert len(run.effects) == expected_effect_count
