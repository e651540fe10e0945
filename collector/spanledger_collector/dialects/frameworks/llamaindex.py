"""LlamaIndex, through OpenInference. Its spans are named `{class}.{method}`."""

import re

from spanledger_audit.events import ACTIVITY_TYPE
from spanledger_collector.dialects import values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import openinference
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.dialects.handoffs import read_handoff
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_TOOL_CALL_REPR = re.compile(r"ToolCall\(tool_name='([^']+)', .*, tool_id='([^']+)'\)", re.DOTALL)
_AGENT_OUTPUT_REPR = re.compile(r", current_agent_name='([^']{1,64})', raw=")
_AGENT_RUN_SPAN = re.compile(r"(?:AgentWorkflow|\w*Agent)\.run")


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Ignore methods such as `_prepare_chat_with_tools`, which have the kind LLM but call no model."""
    return [] if "._prepare_" in record.name else openinference.read_model_span(builder, record)


def _read_chain_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    if record.name.endswith(".call_tool"):
        return _read_tool_step(builder, record)
    if record.name.endswith(".parse_agent_output"):
        return _read_output_step(builder, record)
    if _AGENT_RUN_SPAN.fullmatch(record.name):
        return [openinference.build_run_end(builder, record, "")]
    return openinference.read_root_span(builder, record)


def _get_step_input(record: TelemetryRecord) -> str:
    """Return the repr of the workflow event that the step `record` received, or ""."""
    return values.parse_text(values.parse_object(record.attributes.get("input.value")).get("ev")) or ""


def _read_output_step(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Report the current agent, which is in no attribute. The join gives it the calls that follow."""
    names = _AGENT_OUTPUT_REPR.findall(_get_step_input(record))
    if len(names) != 1 or not values.parse_label(names[0]):  # another match would be in the model's text
        return []
    step = builder.build_event(record, ACTIVITY_TYPE, "inferred")
    step.facts.agent = names[0]
    step.arguments = step.result = None
    return [step]


def _read_tool_step(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Report the call id, which only this parent of the tool's span has. The join merges the two spans."""
    call = _TOOL_CALL_REPR.fullmatch(_get_step_input(record))
    if not call or not values.parse_name(call[1]):
        return []
    if (handoff := read_handoff(call[1], {})) and not handoff.is_execution:
        return []
    effect = builder.build_event(record, "effect", "inferred")
    facts = effect.facts
    facts.tool, facts.call_id = call[1], values.parse_name(call[2])
    facts.disposition, facts.status = "tentative", "unknown"
    effect.arguments = effect.result = None
    return [effect]


DIALECT = Dialect(
    name="llamaindex",
    scope=r"openinference\.instrumentation\.llama_index",
    spans={openinference.SPAN_KIND_KEY: {"LLM": _read_model_span, "CHAIN": _read_chain_span}},
)
