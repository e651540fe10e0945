"""A PreToolUse hook for Claude Code. It applies a policy and reports each decision to Spanledger.

Replace `evaluate_policy` with your own policy, and change POLICY_VERSION whenever its decisions change.
The report contains no arguments. This file needs only the standard library.
"""

import json
import re
import sys
import threading
import time
import urllib.request
import uuid
from http.client import HTTPException
from typing import Any

ENDPOINT = ""
AUTHORIZATION = ""
POLICY_NAME = "claude-code-hook"
POLICY_VERSION = "1"
TIMEOUT_SECONDS = 3
BLOCKING_EXIT_CODE = 2  # after any other error, Claude Code runs the tool


def evaluate_policy(tool_name: str, tool_input: dict[str, Any]) -> str:
    """Return "allow", "deny" or "require_approval". This example asks before a command with `git push`."""
    if tool_name == "Bash" and re.search(r"\bgit\b.*\bpush\b", tool_input.get("command", "")):
        return "require_approval"
    return "allow"


def report_decision(call: dict[str, Any], outcome: str, decision_time: int) -> None:
    """Send an OTLP log record. Its session id and call id join it to Claude Code's own records."""
    attributes = {
        "spanledger.event.type": "policy",
        "spanledger.event.id": uuid.uuid4().hex,
        "spanledger.decision.outcome": outcome,
        "spanledger.decision.decided_by": "policy",
        "spanledger.policy.name": POLICY_NAME,
        "spanledger.policy.version": POLICY_VERSION,
        "gen_ai.conversation.id": call["session_id"],
        "gen_ai.tool.call.id": call["tool_use_id"],
    }
    if not call["tool_name"].startswith("mcp__"):  # Claude Code's records give an MCP tool other names
        attributes["gen_ai.tool.name"] = call["tool_name"]
    record = {"timeUnixNano": str(decision_time), "attributes": encode_attributes(attributes)}
    resource_logs = {
        "resource": {"attributes": encode_attributes({"service.name": "claude-code"})},
        "scopeLogs": [{"scope": {"name": "spanledger.claude_code_hook"}, "logRecords": [record]}],
    }
    body = json.dumps({"resourceLogs": [resource_logs]}).encode()
    request = urllib.request.Request(f"{ENDPOINT}/v1/logs", body, {"Content-Type": "application/json"})
    if AUTHORIZATION:
        request.add_unredirected_header("Authorization", AUTHORIZATION)
    urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()


def try_report_decision(call: dict[str, Any], outcome: str) -> None:
    try:
        report_decision(call, outcome, time.time_ns())
    except (OSError, HTTPException, KeyError) as error:  # the decision still applies
        sys.stderr.write(f"the decision was not reported to Spanledger: {error!r}\n")


def encode_attributes(attributes: dict[str, str]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]


def main() -> int:
    try:
        call = json.load(sys.stdin.buffer)
        outcome = evaluate_policy(call["tool_name"], call["tool_input"])
        # "allow" prints no decision, because that would bypass Claude Code's own permission prompts.
        permission = {"allow": None, "deny": "deny", "require_approval": "ask"}[outcome]
    except Exception as error:
        sys.stderr.write(f"the policy {POLICY_NAME} failed, so the call is blocked: {error!r}\n")
        return BLOCKING_EXIT_CODE
    # A socket timeout does not cover name resolution, and Claude Code runs the tool if the hook times out.
    reporter = threading.Thread(target=try_report_decision, args=(call, outcome), daemon=True)
    reporter.start()
    reporter.join(TIMEOUT_SECONDS)
    if permission:
        output = {
            "hookEventName": "PreToolUse",
            "permissionDecision": permission,
            "permissionDecisionReason": f"Policy {POLICY_NAME}, version {POLICY_VERSION}",
        }
        json.dump({"hookSpecificOutput": output}, sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
