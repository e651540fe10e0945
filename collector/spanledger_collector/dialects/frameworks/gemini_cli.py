"""Google's Gemini CLI. One log record contains a call's decision and result, but no call id."""

import re

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.actions.resources import iter_cloud_resources
from spanledger_collector.dialects.builder import ObservationBuilder, apply_logged_duration
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect, ignore_record
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_CANCELLED = re.compile(r'Tool "[^"]*" was canceled by the user\.')
_FAILED = re.compile(r"^Exit Code: [1-9]", re.MULTILINE)
# "accept" is both a person's "allow once" and an automatic approval. "auto_accept" is a person's "always
# allow". "reject" on a call that ran is "allow for all future sessions", which has no value of its own.
_STANDING_APPROVALS = ("auto_accept", "reject")
_APPROVALS = ("accept", "modify", *_STANDING_APPROVALS)


def _read_tool_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    record = apply_logged_duration(record)
    get_attribute = record.attributes.get
    effect = builder.build_event(record, "effect")
    facts, decision = effect.facts, str(get_attribute("decision"))
    facts.status = values.parse_status(get_attribute("success")) or "unknown"
    person = "" if values.parse_boolean(get_attribute("interactive")) is False else "person"
    if facts.status != "ok":
        if facts.error_type == "policy_violation":
            return builder.build_denied_call(record, effect, "policy")
        is_cancelled = bool(_CANCELLED.fullmatch(str(get_attribute("error"))))
        has_error = bool(facts.error_type or get_attribute("error")) and not is_cancelled
        if decision == "reject" and not has_error:
            return builder.build_denied_call(record, effect, person)
        # Editor (ACP) mode reports a denial only in the error text.
        if decision not in _APPROVALS and is_cancelled:
            return builder.build_denied_call(record, effect, person, "inferred")
        if facts.status == "error" and not has_error and not get_attribute("metadata"):
            if decision not in _APPROVALS:  # cancelled with its batch, before any decision about it
                return builder.build_denied_call(record, effect)[:1]
            facts.status = "unknown"  # allowed, and cancelled before or during its execution

    metadata = values.parse_object(get_attribute("metadata"))
    facts.exit_code = values.parse_integer(metadata.get("exitCode"))
    if facts.exit_code or metadata.get("isError") is True:
        facts.status = "error"
    arguments = values.parse_object(effect.arguments)
    if facts.status == "ok" and values.parse_boolean(arguments.get("is_background")):
        facts.status = "unknown"  # `success` means only that it was launched
    builder.action_extractor.annotate_call(effect)
    if get_attribute("tool_type") == "mcp":
        builder.action_extractor.set_action_and_targets(facts, targets=iter_cloud_resources(arguments))
    observations: list[Observation] = [effect]
    if decision in _APPROVALS:
        approval = builder.build_call_decision(
            record, effect, "allow", "" if decision == "accept" else person
        )
        approval.facts.standing = decision in _STANDING_APPROVALS
        observations.append(approval)
    return observations


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    effect.facts.disposition = "tentative"  # its status is OK whatever the exit code
    return [effect]


def _read_commits(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return the commits in a model request, the only record with a command's output and so the commit id."""
    history = record.attributes.get("request_text")
    if (
        type(history) is not str
        or "commit" not in history
        or str(record.attributes.get("role")).startswith("util")
    ):
        return []
    messages = values.filter_objects(values.parse_json(history))[-2:]
    parts = [part for message in messages for part in values.filter_objects(message.get("parts"))]
    calls = [values.parse_object(part.get("functionCall")) for part in parts]
    function_responses = [values.parse_object(part.get("functionResponse")) for part in parts]
    responses = {
        values.parse_name(response.get("id")): values.parse_object(response.get("response"))
        for response in function_responses
        if response
    }

    observations: list[Observation] = []
    for call in calls:
        call_id = values.parse_name(call.get("id"))
        if call_id and (output := values.parse_text(responses.get(call_id, {}).get("output"))):
            effect = builder.build_event(record, "effect")
            effect.facts.tool, effect.facts.call_id = values.parse_name(call.get("name")), call_id
            effect.facts.status = "error" if _FAILED.search(output) else "ok"
            effect.arguments, effect.result = call.get("args"), output
            # Omit the effect, which has its own record.
            observations += builder.build_executed_call(effect)[1:]
    return observations


def _read_model_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(apply_logged_duration(record))
    call.operation = "generate_content"
    call.output_tokens += call.reasoning_tokens  # Gemini's output count excludes reasoning tokens
    call.failed = record.name.endswith("error")
    return [call]


def _read_subagent_start(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    event = builder.build_event(record, "delegation")
    event.facts.delegate = values.parse_text(record.attributes.get("agent_name")) or ""
    return [event]


def _read_safety_verdict(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    verdict = str(record.attributes.get("verdict")).lower().removesuffix("_user")
    return [genai.build_guardrail_decision(builder, record, "conseca", values.parse_decision(verdict) or "")]


def _read_hook_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Report a hook that blocked, by exit code 2 or a "deny" decision.

    Its name, a command line, is omitted.
    """
    get_attribute = record.attributes.get
    hook_decision = values.parse_decision(values.parse_object(get_attribute("hook_output")).get("decision"))
    if hook_decision != "deny" and values.parse_integer(get_attribute("exit_code")) != 2:
        return []
    denial = genai.build_guardrail_decision(
        builder, record, f"hook:{values.parse_name(get_attribute('hook_event_name'))}", "deny"
    )
    denial.facts.basis = "inferred" if hook_decision == "deny" else "mapped"
    return [denial]


DIALECT = Dialect(
    name="gemini-cli",
    scope="gemini-cli",
    agent="gemini-cli",
    safe_keys={
        "function_name": keys.TOOL,
        "model": keys.MODEL,
        "model_name": keys.MODEL,
        "error_type": keys.ERROR_TYPE,
        "input_token_count": keys.INPUT_TOKENS,
        "output_token_count": keys.OUTPUT_TOKENS,
        "cached_content_token_count": keys.CACHE_READ_TOKENS,
        "thoughts_token_count": keys.REASONING_TOKENS,
        **dict.fromkeys(("decision", "success", "duration_ms", "prompt_id", "tool_type", "mcp_server_name")),
        **dict.fromkeys(
            ("approval_mode", "from_mode", "to_mode", "interactive", "sandbox_enabled", "verdict")
        ),
        **dict.fromkeys(("agent_id", "agent_name", "terminate_reason", "hook_event_name", "exit_code")),
        **dict.fromkeys(("status_code", "total_token_count", "prompt_length", "event.timestamp")),
    },
    aliases={"function_args": keys.ARGUMENTS},
    spans={keys.OPERATION: {"tool_call": _read_tool_span, "llm_call": ignore_record}},
    names={
        "gemini_cli.tool_call": _read_tool_log,
        "gemini_cli.api_request": _read_commits,
        "gemini_cli.api_response": _read_model_log,
        "gemini_cli.api_error": _read_model_log,
        "gemini_cli.agent.start": _read_subagent_start,
        "gemini_cli.conseca.verdict": _read_safety_verdict,
        "gemini_cli.hook_call": _read_hook_log,
    },
    targets=dict.fromkeys(("read_file", "write_file", "replace"), ("file_path",)),
)
