"""Strands Agents. By default its content is in span events."""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord

_STATUS_KEY = "gen_ai.tool.status"


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    for event in record.events:
        if event.name == "gen_ai.tool.message" and effect.arguments is None:
            effect.arguments = event.attributes.get("content")
        elif event.name == "gen_ai.choice" and effect.result is None:
            effect.result = event.attributes.get("message")
    if effect.facts.status == "ok":
        # A tool that raised an interrupt, or was abandoned, has no status.
        reported_status = record.attributes.get(_STATUS_KEY, record.attributes.get("tool.status"))
        effect.facts.status = values.parse_status(reported_status) or "unknown"
    return (
        _build_shell_call(builder, effect)
        if effect.facts.tool == "shell"
        else builder.build_executed_call(effect)
    )


def _build_shell_call(builder: ObservationBuilder, effect: ObservedEvent) -> list[Observation]:
    """Build a call of the `shell` tool, for which a list is several commands and not one command's argv."""
    original_arguments = effect.arguments
    if type(items := values.parse_object(original_arguments).get("command")) is list:
        commands = (item.get("command") if type(item) is dict else item for item in items)
        effect.arguments = {"commands": [command for command in commands if type(command) is str]}
    observations = builder.build_executed_call(effect)
    effect.arguments = original_arguments  # the digest must cover the arguments as sent
    return observations


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(record)
    if call.provider == "strands-agents":
        call.provider = ""
    return [call]


DIALECT = Dialect(
    name="strands",
    scope=r"strands(\..*|-agents)?",
    safe_keys=dict.fromkeys(
        (
            _STATUS_KEY,
            "tool.status",
            "gen_ai.agent.tools",
            "gen_ai.server.time_to_first_token",
            "finish_reason",
        )
    ),
    spans={keys.OPERATION: {"execute_tool": _read_tool_span, "chat": _read_model_span}},
)
