"""The OpenAI Agents SDK, through OpenTelemetry's instrumentation or OpenInference's."""

import re

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ERROR_STATUS_CODE, ObservationBuilder
from spanledger_collector.dialects.conventions import genai, openinference
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import SpanKind, TelemetryRecord

_PLACEHOLDER_AGENT = "OpenAI Agent"
_HANDOFF_PREFIX = "handoff to "
_TRIPWIRE = re.compile(r"Guardrail tripwire triggered(?:: \{'guardrail': '([^']{1,128})')?")
_REJECTED = re.compile(r"(?!Error running tool).* was manually rejected by user\.'\}", re.DOTALL)


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    if effect.facts.agent == _PLACEHOLDER_AGENT:
        effect.facts.agent = ""
    if record.status == ERROR_STATUS_CODE and _REJECTED.fullmatch(record.status_message):
        return builder.build_denied_call(record, effect, basis="inferred")
    # A missing result is ambiguous: the call paused for approval, the tool returned None, or content is off.
    if effect.facts.status == "ok" and effect.result in (None, "__REDACTED__"):
        effect.facts.status = "unknown"
    return builder.build_executed_call(effect)


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(record)
    if call.agent == _PLACEHOLDER_AGENT:
        call.agent = ""
    return [call]


def _read_guardrail_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    decision = genai.read_guardrail_verdict(builder, record)
    if decision.facts.agent == _PLACEHOLDER_AGENT:
        decision.facts.agent = ""
    return [decision]


def _read_workflow_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """End the run at the SERVER span, named after the workflow, or at the unnamed root of a resumed run."""
    if record.parent_span_id and record.span_kind != SpanKind.SERVER:
        return []
    run_end = builder.build_finished_event(record, "run.end")
    run_end.facts.agent = "" if record.name == "unknown" else record.name
    return [run_end]


def _read_tool_or_handoff_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    if "tool.name" in record.attributes or not record.name.startswith(_HANDOFF_PREFIX.split()[0]):
        return _read_tool_span(builder, record)
    source_agent = values.parse_label(record.attributes.get("input.value"))
    return [
        genai.build_handoff(
            builder, record, source_agent.replace("__REDACTED__", ""), record.name[len(_HANDOFF_PREFIX) :]
        )
    ]


def _read_agent_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    is_agent_in_workflow = record.parent_span_id and "graph.node.id" in record.attributes
    return [] if is_agent_in_workflow else openinference.read_agent_span(builder, record)


def _read_turn_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Report a triggered guardrail from the enclosing turn's error.

    Its own span looks like one that passed.
    """
    if record.status == ERROR_STATUS_CODE and (tripwire := _TRIPWIRE.match(record.status_message)):
        denial = builder.build_decision(record, "deny", "policy", "inferred")
        denial.facts.policy = values.parse_label(tripwire[1]) or "guardrail"
        return [denial]
    return openinference.read_root_span(builder, record)


DIALECT = Dialect(
    name="openai-agents",
    scope=r"(opentelemetry|openinference)\.instrumentation\.openai_agents",
    spans={
        keys.OPERATION: {
            "execute_tool": _read_tool_span,
            "chat": _read_model_span,
            "guardrail_check": _read_guardrail_span,
            "invoke_agent": _read_workflow_span,
            "unknown": _read_workflow_span,
        },
        openinference.SPAN_KIND_KEY: {
            "TOOL": _read_tool_or_handoff_span,
            "AGENT": _read_agent_span,
            "CHAIN": _read_turn_span,
        },
    },
)
