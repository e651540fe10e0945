"""LangChain and LangGraph, through OpenLLMetry or OpenInference."""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder, get_exception_type
from spanledger_collector.dialects.conventions import genai, openinference, openllmetry
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord

_INTERRUPT_ERROR_TYPES = ("GraphInterrupt", "NodeInterrupt")


def _is_interrupted(record: TelemetryRecord, event: ObservedEvent) -> bool:
    return (event.facts.error_type or get_exception_type(record)).endswith(_INTERRUPT_ERROR_TYPES)


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    facts = effect.facts
    if not facts.call_id:
        facts.call_id = values.parse_name(
            values.parse_object(record.attributes.get("metadata")).get("lc_tool_call_id")
        )
    if _is_interrupted(record, effect):
        facts.error_type = ""
        return builder.build_paused_call(effect, "interrupted")
    return builder.build_executed_call(effect)


def _read_graph_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read a graph's span as the agent's. Ignore a node's, which OpenInference may label AGENT by name."""
    metadata = values.parse_text(record.attributes.get("metadata")) or ""
    if record.parent_span_id:
        is_graph = record.attributes[openinference.SPAN_KIND_KEY] == "AGENT" or '"langgraph"' in metadata
        if not is_graph or '"langgraph_node"' in metadata:
            return []
    return openinference.read_agent_span(builder, record)


def _read_agent_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Ignore `{graph}.workflow`, a duplicate span that OpenLLMetry nests in `invoke_agent {graph}`."""
    if record.parent_span_id and record.attributes.get(openllmetry.SPAN_KIND_KEY) == "workflow":
        return []
    return genai.read_agent_span(builder, record)


DIALECT = Dialect(
    name="langgraph",
    scope=r".*instrumentation[.-]lang(chain|graph)",
    safe_keys=dict.fromkeys(
        (
            *(openllmetry.PROPERTY_PREFIX + key for key in ("langgraph_node", "langgraph_step")),
            "gen_ai.workflow.nodes",
            "gen_ai.workflow.edges",
        )
    ),
    spans={
        keys.OPERATION: {"execute_tool": _read_tool_span, "invoke_agent": _read_agent_span},
        openinference.SPAN_KIND_KEY: {
            "TOOL": _read_tool_span,
            "AGENT": _read_graph_span,
            "CHAIN": _read_graph_span,
        },
        openllmetry.SPAN_KIND_KEY: {"tool": _read_tool_span},
    },
)
