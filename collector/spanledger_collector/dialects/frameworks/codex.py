"""OpenAI's Codex CLI. Its log records contain the facts, and its spans repeat a few without content."""

import re

from spanledger_audit.evidence.joining.emitters.codex import HEADLESS_SERVICE
from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.actions import locators
from spanledger_collector.dialects.actions.resources import iter_cloud_resources
from spanledger_collector.dialects.builder import ObservationBuilder, apply_logged_duration
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord
from spanledger_semconv.attributes import HARNESS_VERSION

MAX_HEADER_LENGTH = 512

# Codex writes these before a command's output, so a command cannot forge them.
_REJECTED = re.compile(
    r'\w+ failed[^\n"]*"?Rejected\(\\?"(?P<person>rejected by user)?'
    r"|(?:exec command|patch) rejected(?P<person_before> by user)?"
)
_EXIT_CODE = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d{1,10})$", re.MULTILINE)
_STILL_RUNNING = "Process running with session ID"
_DECIDED_BY_SOURCE = {"user": "person", "config": "policy", "automatedreviewer": "policy"}


def _read_tool_result(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    record = apply_logged_duration(record)
    effect = builder.build_event(record, "effect")
    facts, output = effect.facts, effect.result
    facts.status = values.parse_status(record.attributes.get("success")) or "unknown"
    if type(output) is not str:
        facts.disposition = "tentative"
        facts.status = "ok" if facts.status == "ok" else "unknown"
    elif not record.attributes.get("mcp_server"):
        if facts.status == "error" and (rejection := _REJECTED.match(output, 0, MAX_HEADER_LENGTH)):
            decided_by = _get_decided_by(facts.service, "user" if rejection.lastgroup else "config")
            return builder.build_denied_call(record, effect, decided_by, "inferred")
        _apply_exit_status(effect, output)
    if facts.tool == "apply_patch" and type(effect.arguments) is str:
        patch = values.parse_text(values.parse_object(effect.arguments).get("input")) or effect.arguments
        builder.action_extractor.set_action_and_targets(facts, targets=locators.iter_patched_paths(patch))
    observations = builder.build_executed_call(effect)
    if record.attributes.get("mcp_server"):
        resources = iter_cloud_resources(values.parse_json(effect.arguments))
        builder.action_extractor.set_action_and_targets(facts, targets=resources)
    return observations


def _get_decided_by(service: str, source: str) -> str:
    """Return who made a decision from `source`, in lower case, or "" if that is unknown."""
    decided_by = _DECIDED_BY_SOURCE.get(source.replace("_", ""), "")
    return "" if decided_by == "person" and service == HEADLESS_SERVICE else decided_by


def _apply_exit_status(effect: ObservedEvent, output: str) -> None:
    """Set the exit code and status from the header of `output`.

    `success` means only that the tool returned.
    """
    facts = effect.facts
    header, separator, _ = output[:MAX_HEADER_LENGTH].partition("\nOutput:")
    if separator and (exit_match := _EXIT_CODE.search(header)):
        facts.exit_code = int(exit_match[1])
    elif separator and _STILL_RUNNING in header:
        facts.status = "unknown"
    elif output.startswith('{"output"'):  # older versions send JSON
        facts.exit_code = values.parse_integer(
            values.parse_object(values.parse_object(output).get("metadata")).get("exit_code")
        )
    if facts.exit_code:
        facts.status = "error"


def _read_tool_decision(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    decision, source = (str(record.attributes.get(key)).lower() for key in ("decision", "source"))
    is_denied = decision.startswith("denied") or decision in ("abort", "timed_out")
    outcome = "allow" if decision.startswith("approved") else "deny" if is_denied else ""
    service = builder.build_event(record, "policy").facts.service
    decided_by = "policy" if decision == "timed_out" else _get_decided_by(service, source)
    event = builder.build_decision(record, outcome, decided_by)
    event.facts.standing = decision.startswith("approved_")  # approved for the session, or by amending a rule
    if decision == "denied_with_network_policy_deny":
        _convert_to_guardrail(event, "network")
    return [event]


def _read_guardian_assessment(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    get_attribute = record.attributes.get
    event = builder.build_decision(
        record, values.parse_decision(get_attribute("outcome") or get_attribute("status")) or "", "policy"
    )
    event.facts.policy = "guardian"
    event.facts.call_id = values.parse_text(get_attribute("item.id")) or ""
    return [event]


def _read_sandbox_outcome(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    if record.attributes.get("outcome") != "denied":
        return []
    event = builder.build_decision(record, "deny", "policy")
    _convert_to_guardrail(event, "sandbox")
    return [event]


def _convert_to_guardrail(event: ObservedEvent, policy_name: str) -> None:
    """Detach `event` from its call: it blocked part of a command that did run, so the call was not denied."""
    event.facts.policy, event.facts.tool, event.facts.call_id = policy_name, "", ""


def _read_conversation_start(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return [builder.build_event(record, "run.start")]


def _read_agent_communication(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    get_attribute = record.attributes.get
    if get_attribute("kind") != "spawn" or not get_attribute("receiver_thread_id"):
        return []
    event = builder.build_event(record, "delegation")
    event.facts.session_id = values.parse_text(get_attribute("sender_thread_id")) or event.facts.session_id
    event.facts.delegate = event.facts.delegate_run = (
        values.parse_text(get_attribute("receiver_thread_id")) or ""
    )
    return [event]


def _read_stream_event(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a model call for the `response.completed` record with token counts.

    Each call has another without. A stream that ends with an error is a failed call.
    """
    get_attribute = record.attributes.get
    event_kind = get_attribute("event.kind")
    has_failed = event_kind == "response.failed" or (
        event_kind == "response.completed" and bool(get_attribute("error.message"))
    )
    if record.kind != "log" or (get_attribute("input_token_count") is None and not has_failed):
        return []
    call = builder.build_model_call(record)
    call.operation, call.failed = "chat", call.failed or has_failed
    return [call]


def _read_api_request(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a failed request as a model call, since it has no stream event to be counted from."""
    status_code = values.parse_integer(record.attributes.get("http.response.status_code")) or 0
    has_error = record.attributes.get("error.message") or record.attributes.get("success") in ("false", False)
    if record.kind != "log" or not (status_code >= 400 or has_error):
        return []
    call = builder.build_model_call(apply_logged_duration(record))
    call.operation, call.failed, call.error_type = "chat", True, str(status_code or "")
    return [call]


DIALECT = Dialect(
    name="codex",
    scope=r"codex([_-].*)?",
    agent="codex",
    safe_keys={
        "conversation.id": keys.SESSION,
        "tool_name": keys.TOOL,
        "call_id": keys.CALL_ID,
        "model": keys.MODEL,
        "provider_name": keys.PROVIDER,
        "input_token_count": keys.INPUT_TOKENS,
        "output_token_count": keys.OUTPUT_TOKENS,
        "cached_token_count": keys.CACHE_READ_TOKENS,
        "cache_write_token_count": keys.CACHE_WRITE_TOKENS,
        "reasoning_token_count": keys.REASONING_TOKENS,
        **dict.fromkeys(
            ("app.version", "originator", "approval_policy", "sandbox_policy", "turn.id", "turn_id")
        ),
        **dict.fromkeys(
            ("decision", "source", "success", "duration_ms", "attempt", "event.kind", "risk_level")
        ),
        **dict.fromkeys(("tool_namespace", "mcp_server", "agent_name", "outcome", "prompt_length")),
        **dict.fromkeys(("output_truncated", "tool_result_seq", "event.timestamp", "busy_ns", "idle_ns")),
    },
    aliases={"arguments": keys.ARGUMENTS, "output": keys.RESULT, "app.version": HARNESS_VERSION},
    sequence_key="tool_result_seq",
    join_keys=("decision", "source"),
    names={
        "codex.conversation_starts": _read_conversation_start,
        "codex.tool_result": _read_tool_result,
        "codex.tool_decision": _read_tool_decision,
        "codex.guardian_assessment": _read_guardian_assessment,
        "codex.sandbox_outcome": _read_sandbox_outcome,
        "codex.agent_communication": _read_agent_communication,
        "codex.sse_event": _read_stream_event,
        "codex.websocket_event": _read_stream_event,
        "codex.websocket_request": _read_api_request,
        "codex.api_request": _read_api_request,
    },
)
