"""Anthropic's Claude Code. Its log records contain every fact, and its optional spans repeat most of them."""

import re

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.actions.resources import iter_cloud_resources
from spanledger_collector.dialects.builder import ObservationBuilder, apply_logged_duration
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect, ignore_record
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord
from spanledger_semconv.attributes import HARNESS_VERSION

_SUBAGENT_TOOLS = ("Agent", "Task")
_EXIT_COMMANDS = ("exit", "quit")
_COMMIT_ID = re.compile(r"[0-9a-f]{7,64}")


def _attach_arguments(event: ObservedEvent, record: TelemetryRecord) -> dict[str, object]:
    """Set and return `event.arguments`, merged from the attributes that each contain part of them.

    `tool_input` has all the arguments, truncated. `tool_parameters` has a few of them in full.
    """
    get_attribute = record.attributes.get
    arguments = values.parse_object(get_attribute("tool_input")) | values.parse_object(
        get_attribute("tool_parameters")
    )
    arguments |= {key: get_attribute(key) for key in ("full_command", "file_path") if get_attribute(key)}
    event.arguments = arguments or None
    return arguments


def _get_mcp_name(arguments: dict[str, object]) -> tuple[str, str] | None:
    """Return the server and the tool of an MCP call, which log records name only `mcp_tool`."""
    tool = values.parse_name(arguments.get("mcp_tool_name"))
    return (values.parse_name(arguments.get("mcp_server_name")), tool) if tool else None


def _read_tool_result(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    record = apply_logged_duration(record)
    effect = builder.build_event(record, "effect")
    facts = effect.facts
    facts.status = values.parse_status(record.attributes.get("success")) or "unknown"
    arguments = _attach_arguments(effect, record)
    if facts.status != "ok" and record.attributes.get("decision_type") == "reject":
        return builder.build_denied_call(
            record, effect, _parse_decided_by(record.attributes.get("decision_source"))
        )
    is_background = values.parse_boolean(arguments.get("run_in_background"))
    if facts.status == "ok" and is_background:
        facts.status = "unknown"  # `success` means only that it was launched
    if mcp_name := _get_mcp_name(arguments):
        builder.action_extractor.annotate_call(effect)  # for the tenant's settings that name `mcp_tool`
        facts.tool = "mcp__{}__{}".format(*mcp_name)

    observations = builder.build_executed_call(effect)
    if is_background:
        facts.directory_change = ""  # it has a shell of its own
    if mcp_name:
        builder.action_extractor.set_action_and_targets(
            facts, ["/".join(mcp_name)], iter_cloud_resources(arguments)
        )
    if _COMMIT_ID.fullmatch(version := str(arguments.get("git_commit_id"))):
        return [effect, builder.build_commit(effect, version, "mapped")]
    if facts.tool in _SUBAGENT_TOOLS:
        observations.append(
            builder.build_delegation(effect, values.parse_label(arguments.get("subagent_type")))
        )
    return observations


def _read_tool_decision(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    source = record.attributes.get("source")
    event = builder.build_decision(
        record, values.parse_decision(record.attributes.get("decision")) or "", _parse_decided_by(source)
    )
    event.facts.standing = source == "user_permanent"
    if mcp_name := _get_mcp_name(_attach_arguments(event, record)):
        event.facts.tool = "mcp__{}__{}".format(*mcp_name)
    builder.action_extractor.annotate_call(event)
    return [event]


def _read_permission_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    # Older versions send no call id.
    call_id = builder.key_resolver.get_value(record.attributes, keys.CALL_ID)
    return _read_tool_decision(builder, record) if call_id else []


def _parse_decided_by(source: object) -> str:
    """Return "policy" or "". Only the session's other records show whether a `user_*` source is a person."""
    return "policy" if source in ("config", "hook") else ""


def _read_prompt_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a `run.end` for the built-in command that ends the session."""
    get_attribute = record.attributes.get
    if get_attribute("command_name") not in _EXIT_COMMANDS or get_attribute("command_source") != "builtin":
        return []
    event = builder.build_event(record, "run.end")
    event.facts.status = "ok"
    return [event]


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a tentative effect, because the span also covers the wait for permission.

    Only its child span, `claude_code.tool.execution`, shows that the tool ran.
    """
    effect = builder.build_event(record, "effect")
    effect.facts.status, effect.facts.disposition = "unknown", "tentative"
    _attach_arguments(effect, record)
    builder.action_extractor.annotate_call(effect)
    return [effect]


def _read_execution_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = builder.build_finished_event(record, "effect")
    effect.facts.status = values.parse_status(record.attributes.get("success")) or effect.facts.status
    # Without a call id, the join could not merge it with its parent span.
    return [effect] if effect.facts.call_id else []


def _read_model_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(apply_logged_duration(record))
    call.operation, call.provider = "chat", call.provider or "anthropic"
    uncached_tokens = values.parse_token_count(record.attributes.get("input_tokens"))
    call.input_tokens = uncached_tokens + call.cache_read_tokens + call.cache_write_tokens
    if record.name.endswith("api_error"):
        call.failed = True
        call.error_type = call.error_type or values.parse_name(
            values.parse_text(record.attributes.get("status_code"))
        )
    return [call]


def _read_mode_change(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return [
        genai.build_guardrail_decision(
            builder, record, f"permission_mode:{values.parse_name(record.attributes.get('to_mode'))}", ""
        )
    ]


def _read_hook_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Report a prompt that a hook blocked. A hook's decision on a tool call arrives as a `tool_decision`."""
    get_attribute = record.attributes.get
    blocked = get_attribute("hook_event") == "UserPromptSubmit" and values.parse_integer(
        get_attribute("num_blocking")
    )
    return (
        [genai.build_guardrail_decision(builder, record, "hook:UserPromptSubmit", "deny")] if blocked else []
    )


_LOG_RULES = {
    "tool_result": _read_tool_result,
    "tool_decision": _read_tool_decision,
    "user_prompt": _read_prompt_log,
    "api_request": _read_model_log,
    "api_error": _read_model_log,
    "permission_mode_changed": _read_mode_change,
    "hook_execution_complete": _read_hook_log,
}

DIALECT = Dialect(
    name="claude-code",
    scope=r"com\.anthropic\.claude_code.*",
    agent="claude-code",
    safe_keys={
        "tool_name": keys.TOOL,
        "tool_use_id": keys.CALL_ID,
        "model": keys.MODEL,
        "request_id": keys.RESPONSE_ID,
        "error_type": keys.ERROR_TYPE,
        "output_tokens": keys.OUTPUT_TOKENS,
        "cache_read_tokens": keys.CACHE_READ_TOKENS,
        "cache_creation_tokens": keys.CACHE_WRITE_TOKENS,
        "cost_usd": keys.COST,
        "input_tokens": None,  # unlike the standard key, this excludes cached tokens
        **dict.fromkeys(("decision", "source", "decision_type", "decision_source", "tool_source", "success")),
        **dict.fromkeys(("prompt.id", "event.sequence", "event.timestamp", "duration_ms", "status_code")),
        **dict.fromkeys(("from_mode", "to_mode", "trigger", "hook_event", "num_blocking", "prompt_length")),
        **dict.fromkeys(
            ("agent_id", "parent_agent_id", "app.version", "attempt", "permission_mode", "ttft_ms")
        ),
        **dict.fromkeys(("query_source", "agent_type", "agent.name")),
    },
    aliases={"app.version": HARNESS_VERSION},
    # On spans, the standard keys have a subagent's id, and an MCP tool's name without its server.
    preferred_keys=("session.id", "tool_name"),
    sequence_key="event.sequence",
    join_keys=("source", "decision_source", "query_source", "agent_id", "agent_type", "agent.name"),
    names={
        **_LOG_RULES,
        **{f"claude_code.{name}": rule for name, rule in _LOG_RULES.items()},
        "claude_code.tool": _read_tool_span,
        "claude_code.tool.execution": _read_execution_span,
        "claude_code.tool.blocked_on_user": _read_permission_span,
        "claude_code.llm_request": ignore_record,  # counted from its log record, which also has the cost
        "claude_code.interaction": ignore_record,  # one turn, which does not end the session
    },
    targets={
        **dict.fromkeys(("Read", "Write", "Edit", "MultiEdit"), ("file_path",)),
        "NotebookEdit": ("notebook_path",),
        "WebFetch": ("url",),
    },
)
