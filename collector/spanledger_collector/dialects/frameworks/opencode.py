"""opencode. It uses Vercel's AI SDK, but each `ai.streamText` is one model call, not a run."""

import re

from spanledger_audit.events import ACTIVITY_TYPE
from spanledger_audit.evidence.joining.emitters.opencode import ACTION_KEY, PERMISSION_KEY
from spanledger_collector.dialects import values
from spanledger_collector.dialects.actions import locators
from spanledger_collector.dialects.actions.resources import iter_cloud_resources
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai, vercel
from spanledger_collector.dialects.dialect import Dialect, ignore_record
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

# A rejection is either a person's or, in `opencode run`, automatic.
_DECIDED_BY_ERROR = {
    "PermissionDeniedError": "policy",
    "PermissionRejectedError": "",
    "PermissionCorrectedError": "",
}
_TASK_RUNNING = re.compile(r'<task [^>\n]*state="running"')


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    facts = effect.facts
    arguments, result = values.parse_object(effect.arguments), values.parse_object(effect.result)
    metadata = values.parse_object(result.get("metadata"))
    if patch := values.parse_text(arguments.get("patchText")):
        builder.action_extractor.set_action_and_targets(facts, targets=locators.iter_patched_paths(patch))
    if facts.error_type in _DECIDED_BY_ERROR:
        return builder.build_denied_call(record, effect, _DECIDED_BY_ERROR[facts.error_type])

    if facts.tool == "bash":
        facts.exit_code = values.parse_integer(metadata.get("exit"))
        if facts.status == "ok" and facts.exit_code != 0:  # there is none after a timeout, or without content
            facts.status = "error" if facts.exit_code else "unknown"
    elif facts.tool == "task" and _TASK_RUNNING.match(str(result.get("output"))):
        facts.status = "unknown"
    observations = builder.build_executed_call(effect)
    if not facts.action and facts.tool != "task":
        builder.action_extractor.set_action_and_targets(facts, targets=iter_cloud_resources(arguments))
    if facts.tool == "task":
        delegation = builder.build_delegation(effect, values.parse_label(arguments.get("subagent_type")))
        delegation.facts.delegate_session = values.parse_name(metadata.get("sessionId"))
        observations.append(delegation)
    return observations


def _read_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return an `activity` event for the evaluation of a permission rule. The join links it to its call."""
    match record.body:
        case ["evaluated", details]:
            evaluation = values.parse_object(details)
            action = values.parse_object(evaluation.get("action")).get("action")
            event = builder.build_event(record, ACTIVITY_TYPE, "inferred")
            event.facts.attributes[PERMISSION_KEY] = values.parse_name(evaluation.get("permission"))
            event.facts.attributes[ACTION_KEY] = action if action in ("allow", "ask", "deny") else ""
            return [event]
    return []


DIALECT = Dialect(
    name="opencode",
    scope="opencode",
    agent="opencode",
    ignored_keys=("ai.telemetry.functionId",),  # always "session.llm", which is not an agent
    spans={
        vercel.OPERATION_KEY: {
            "ai.toolCall": _read_tool_span,
            **dict.fromkeys(
                ("ai.streamText", "ai.generateText", "ai.streamObject", "ai.generateObject"), ignore_record
            ),
        }
    },
    names={"": _read_log},  # its log records have no event name
    targets={**dict.fromkeys(("read", "write", "edit", "multiedit"), ("filePath",)), "webfetch": ("url",)},
)
