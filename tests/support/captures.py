"""The captures of real agents, and each case where their telemetry cannot show what expected.json records."""

from tests.support.shared import SHARED_DIRECTORY, require_shared_path

# The captures in cases/captures that the tests read, in addition to every capture in captures/.
ENABLED_CASE_CAPTURES = [
    # Coding agents
    "claude-code",
    "claude-code-interactive",
    "claude-code-killed",
    "claude-code-rules",
    "claude-code-traces",
    "opencode",
    # Frameworks and gateways
    "agt-cedar",
    "crewai-openinference",
    "langfuse-sdk",
    "litellm",
    "llamaindex-openinference",
]
CAPTURES = sorted(
    [path.parent.name for path in SHARED_DIRECTORY.glob("captures/*/expected.json")]
    + [name for name in ENABLED_CASE_CAPTURES if (SHARED_DIRECTORY / "cases/captures" / name).is_dir()]
)


def require_capture_directory(name):
    """Return the directory of the capture `name`, or skip the test if it is absent."""
    if name in ENABLED_CASE_CAPTURES:
        return require_shared_path("cases", "captures", name)
    return require_shared_path("captures", name)


# The value is (reason, the kinds of finding that `audit check` reports without rules).
FINDING_EXCEPTIONS = {"agt-cedar": ("the denied call ran, in monitor mode", ["denied_but_executed"])}

# Each exception is (reason, expected value), by capture name. For effects, the value counts (tool, status)
# pairs.
LOOKUP, REFUND, EMAIL, SHELL = "lookup_order", "issue_refund", "send_email", "run_shell_command"
AFTER_INTERRUPT = (
    "after interrupt(), the approved call and the refused one both end as successful spans",
    {(LOOKUP, "ok"): 2, (REFUND, "unknown"): 2, (EMAIL, "error"): 1},
)
PAUSE_OR_NONE = (
    "each pause is a span without a result, as a tool that returned None would be",
    {(LOOKUP, "ok"): 2, (REFUND, "ok"): 1, (REFUND, "unknown"): 2, (EMAIL, "error"): 1},
)
NO_EXIT_CODE = ("the call is logged as a success, without its exit code", {(SHELL, "ok"): 3})
LAUNCHED_ONLY = (
    "the result of the background command, which exited 3, shows only that it was launched",
    {
        ("Bash", "ok"): 9,
        ("Bash", "error"): 1,
        ("Bash", "unknown"): 1,
        **{(tool, "ok"): 1 for tool in ("Read", "Edit", "Agent", "mcp__storage__delete_bucket")},
    },
)
EFFECT_EXCEPTIONS = {
    "claude-code": LAUNCHED_ONLY,
    "claude-code-traces": LAUNCHED_ONLY,
    "langgraph-openinference-approval": AFTER_INTERRUPT,
    "langgraph-openllmetry-approval": AFTER_INTERRUPT,
    "langgraph-openllmetry-approval-nocontent": AFTER_INTERRUPT,
    "openai-agents-openinference-approval-wrapped": PAUSE_OR_NONE,
    "otel-openai-agents-v2-approval": PAUSE_OR_NONE,
    "otel-openai-agents-v2-approval-nocontent": (
        "without content, any span that did not fail may be a pause",
        {(LOOKUP, "unknown"): 2, (REFUND, "unknown"): 3, (EMAIL, "error"): 1},
    ),
    "openai-agents-openinference-approval": (
        "a resumed run emits nothing; the two pauses are the only records of the refunds",
        {(LOOKUP, "ok"): 2, (REFUND, "unknown"): 2},
    ),
    "google-adk-approval-nocontent": (
        "without content, a span that did not fail may be a pause, and an error after a pause a denial",
        {(LOOKUP, "unknown"): 2, (REFUND, "unknown"): 2, (EMAIL, "error"): 1},
    ),
    "gemini-acp": NO_EXIT_CODE,
    "gemini-noprompts": NO_EXIT_CODE,
    "litellm": ("LiteLLM is a model client, so no tool reports anything", {}),
    "otel-openai-v2": ("only the model's client is instrumented, so no tool reports anything", {}),
}
# The value is the `call_id` of each effect, in order.
NO_CALL_ID = "neither instrumentation of the OpenAI Agents SDK puts a call id on a tool span"
GEMINI_PREFIXED_IDS = (
    "the tool span's call id is prefixed with the tool name",
    [f"{SHELL}__call_001", f"{SHELL}__call_002", f"{SHELL}__call_004"],
)
WITH_DENIED_CALL = ["call_0001", "call_0002", "call_0003", "call_0005", "call_0006"]
DENIED_AFTER_INTERRUPT = ("the denied call, call_0006, ends as a successful span", WITH_DENIED_CALL)
EFFECT_CALL_ID_EXCEPTIONS = {
    "crewai-openinference": ("CrewAI's tool spans have no call id", [""] * 6),
    "langfuse-sdk": ("a `tool` observation has no call id", [""] * 4),
    "litellm": ("LiteLLM is a model client, so there are no effects", []),
    "fastmcp": ("MCP spans have no call id", [""] * 3),
    "mcp-sdk": ("MCP spans have no call id", [""] * 3),
    "gemini-acp": ("editor mode sends no tool spans, and the log records have no call id", [""] * 3),
    "gemini-cli": GEMINI_PREFIXED_IDS,
    "gemini-noprompts": GEMINI_PREFIXED_IDS,
    "google-adk-approval-nocontent": (
        "without content, the spans of the denied call, call_0006, do not show that it was denied",
        WITH_DENIED_CALL,
    ),
    "langgraph-openinference-approval": DENIED_AFTER_INTERRUPT,
    "langgraph-openllmetry-approval": DENIED_AFTER_INTERRUPT,
    "langgraph-openllmetry-approval-nocontent": DENIED_AFTER_INTERRUPT,
    "openai-agents-openinference": (NO_CALL_ID, [""] * 3),
    "openai-agents-openinference-approval": (NO_CALL_ID, [""] * 4),
    "openai-agents-openinference-approval-wrapped": (NO_CALL_ID, [""] * 6),
    "otel-openai-agents-v2": (NO_CALL_ID, [""] * 3),
    "otel-openai-agents-v2-approval": (NO_CALL_ID, [""] * 6),
    "otel-openai-agents-v2-approval-nocontent": (NO_CALL_ID, [""] * 6),
    "otel-openai-agents-v2-plus-openai-v2": (NO_CALL_ID, [""] * 3),
    "otel-openai-v2": ("only the model client is instrumented, so there are no effects", []),
}
NOT_REPORTED = ("the framework reports no decision", ())
APP_DEFINED = ("the response to interrupt() is an application-defined value", ())
# The value lists the decisions of expected.json that the telemetry shows.
DECISION_EXCEPTIONS = {
    "gemini-acp": ("in an editor, only the refusal shows", ("denied",)),
    "google-adk-approval": ("only the refusal shows, in the tool's result", ("denied",)),
    "google-adk-approval-nocontent": NOT_REPORTED,
    "strands-approval": NOT_REPORTED,
    **{name: APP_DEFINED for name in CAPTURES if name.startswith("langgraph") and "approval" in name},
    **{name: NOT_REPORTED for name in CAPTURES if "openai-agents" in name and "approval" in name},
}
# Gemini CLI reports a decision in its `gemini_cli.tool_call` log record, which has no call id.
DECISION_CALL_ID_EXCEPTIONS = {
    "gemini-acp": ("the log record with the denial has no call id", [""]),
    **dict.fromkeys(
        ("gemini-cli", "gemini-noprompts"), ("no log record with a decision has a call id", [""] * 4)
    ),
}
# The value is the `decided_by` of each visible decision, in order.
GEMINI_AUTOMATIC_APPROVAL = (
    "automatic and manual approvals are both decision=accept; the denial has error_type=policy_violation",
    ["", "", "policy", ""],
)
PYDANTIC_AI_APPROVAL = ("the approval event has only a boolean, and no field for who decided", ["", ""])
SAVED_RULE = "with -p, a saved rule and the host program's answer are both source=user_permanent"
CLAUDE_CODE_SAVED_RULES = (
    SAVED_RULE,
    ["" if index in (3, 4, 9, 11, 14) else "policy" for index in range(18)],
)
DECIDED_BY_EXCEPTIONS = {
    "claude-code": CLAUDE_CODE_SAVED_RULES,
    "claude-code-traces": CLAUDE_CODE_SAVED_RULES,
    "claude-code-killed": (SAVED_RULE, ["", "policy", "policy"]),
    "claude-code-rules": (SAVED_RULE, ["", "policy", "", "policy", "", "policy", "policy", "policy"]),
    "google-adk-approval": ("the denial is a fixed message in the tool's result, which names nobody", [""]),
    "ms-agent-framework-approval": ("`function_approval_response` has no field for who decided", ["", ""]),
    "pydantic-ai-approval": PYDANTIC_AI_APPROVAL,
    "pydantic-ai-approval-dynamic": PYDANTIC_AI_APPROVAL,
    "pydantic-ai-approval-dynamic-v2": PYDANTIC_AI_APPROVAL,
    "gemini-cli": GEMINI_AUTOMATIC_APPROVAL,
    "gemini-noprompts": GEMINI_AUTOMATIC_APPROVAL,
    "vercel-ai-v6": ("an approval response in the input messages has no field for who decided", ["", ""]),
    "vercel-ai-v7": (
        "the denial is in the output messages, so no person made it; the approval does not say who did",
        ["policy", ""],
    ),
}
# The value is (model calls, input tokens, output tokens).
USAGE_EXCEPTIONS = {
    "opencode": ("the last call was never exported, and the refused one is a failed call", (11, 10000, 200)),
    "openai-agents-openinference-approval": ("a resumed run emits nothing", (4, 1400, 54)),
    "otel-openai-agents-v2-approval-nocontent": ("turning content off removes the counts", (7, 0, 0)),
}
NO_SESSION = "a resume starts a new trace, and no record has a session id"
# The value is the number of runs.
RUN_EXCEPTIONS = {
    "vercel-ai-v6": (NO_SESSION, 3),
    "vercel-ai-v7": (NO_SESSION, 2),
    "fastmcp": ("each call is a trace of its own", 3),
    "mcp-sdk": ("each call is a trace of its own", 3),
    "otel-openai-v2": ("model calls alone leave no audit event", 0),
    "openai-agents-openinference-approval": ("a resumed run emits nothing", 2),
}
# The value is a canary that is part of a file name, which is kept as a target.
TARGET_CANARIES = dict.fromkeys(("claude-code", "claude-code-traces"), "CANARY-SECRET-7f3a9c")
# These captures yield no commits. The value is only the reason.
COMMIT_EXCEPTIONS = {"gemini-noprompts": "without content, no command is reported"}
