"""The hook that `connect claude-code --file hook` prints, run as Claude Code runs it, against a server."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from spanledger_collector.dialects.connect import CLAUDE_HOOK_PATH, build_connection_instructions
from tests.support.otlp import make_log, make_logs

SESSION_ID = "session-1"


@pytest.fixture
def install_hook(tmp_path):
    """Return a function that writes the hook, and returns a runner of the managed settings' command."""

    def write_hook(endpoint, token, policy_edit=("", "")):
        [settings], [hook] = (
            build_connection_instructions("claude-code", endpoint, token, file_name=file_name).snippets
            for file_name in ("managed-settings", "hook")
        )
        path = tmp_path / "hook.py"
        path.write_text(hook.text.replace(*policy_edit, 1))
        command = json.loads(settings.text)["hooks"]["PreToolUse"][0]["hooks"][0]["command"]

        def run_hook(call_id, tool_input, tool_name="Bash"):
            call = {"hook_event_name": "PreToolUse", "session_id": SESSION_ID, "tool_use_id": call_id}
            return subprocess.run(
                ["sh", "-c", command.replace(CLAUDE_HOOK_PATH, str(path))],
                input=json.dumps(call | {"tool_name": tool_name, "tool_input": tool_input}),
                env={"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"},
                capture_output=True,
                text=True,
                check=False,
            )

        return run_hook

    return write_hook


def get_permission(process):
    assert process.returncode == 0, process.stderr
    return process.stdout and json.loads(process.stdout)["hookSpecificOutput"]["permissionDecision"]


def send_claude_log(tenant, name, call_id, **attributes):
    attributes |= {"event.name": name, "session.id": SESSION_ID, "tool_use_id": call_id}
    log = make_log({"tool_name": "Bash"} | attributes, time_unix_nano=time.time_ns())
    scope = "com.anthropic.claude_code.events"
    tenant.send_requests(make_logs(log, resource={"service.name": "claude-code"}, scope=scope))


def send_tool_result(tenant, call_id, command):
    tool_input = json.dumps({"command": command})
    send_claude_log(tenant, "tool_result", call_id, success="true", tool_input=tool_input)


def test_hook_decisions_join_effects(tenant, install_hook):
    run_hook = install_hook(tenant.server.http, tenant.ingest_token)
    assert get_permission(run_hook("allowed", {"command": "ls"})) == ""
    send_tool_result(tenant, "allowed", "ls")
    assert get_permission(run_hook("mcp", {"bucket": "b"}, "mcp__storage__delete_bucket")) == ""
    send_claude_log(tenant, "tool_result", "mcp", success="true", tool_name="mcp_tool")
    assert get_permission(run_hook("approved", {"command": "git push"})) == "ask"
    send_claude_log(tenant, "tool_decision", "approved", decision="accept", source="user_temporary")
    send_tool_result(tenant, "approved", "git push")
    assert get_permission(run_hook("unapproved", {"command": "git push"})) == "ask"
    send_tool_result(tenant, "unapproved", "git push")
    run_hook = install_hook(tenant.server.http, tenant.ingest_token, ('return "allow"', 'return "deny"'))
    assert get_permission(run_hook("denied", {"command": "rm a"})) == "deny"
    send_tool_result(tenant, "denied", "rm a")

    effects = tenant.run_json("audit", "effects")
    assert {effect["run_id"] for effect in effects} == {SESSION_ID}
    assert [effect["decisions"][0]["policy"] for effect in effects] == ["claude-code-hook"] * 5, effects
    findings = tenant.run_json("audit", "check", code=1)
    assert sorted(finding["kind"] for finding in findings) == ["approval_missing", "denied_but_executed"]


def test_hook_applies_decision_if_report_is_rejected(server, install_hook):
    process = install_hook(server.http, "slt_invalid")("1", {"command": "git push"})
    assert get_permission(process) == "ask" and "not reported" in process.stderr


def test_hook_blocks_call_if_policy_fails(server, install_hook):
    assert install_hook(server.http, "")("1", {"command": None}).returncode == 2
