"""OpenLLMetry, Traceloop's instrumentations and decorators. Newer versions send the GenAI keys as well."""

from spanledger_collector.dialects import keys
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect, ignore_record
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

SPAN_KIND_KEY = "traceloop.span.kind"
PROPERTY_PREFIX = "traceloop.association.properties."


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    if keys.TOOL not in record.attributes:
        effect.facts.tool = effect.facts.tool.removesuffix(".tool")
    return builder.build_executed_call(effect)


DIALECT = Dialect(
    name="openllmetry",
    scope=r"traceloop\..*|@traceloop/.*",
    safe_keys={
        PROPERTY_PREFIX + "thread_id": keys.SESSION,
        PROPERTY_PREFIX + "session_id": keys.SESSION,
        PROPERTY_PREFIX + "lc_tool_call_id": keys.CALL_ID,
        "traceloop.workflow.name": "gen_ai.workflow.name",
        "llm.request.type": keys.OPERATION,
        **dict.fromkeys(
            (SPAN_KIND_KEY, "traceloop.entity.name", "traceloop.entity.path", "gen_ai.task.status")
        ),
        "llm.usage.total_tokens": None,
    },
    aliases={
        "traceloop.entity.input": keys.ARGUMENTS,
        "traceloop.entity.output": keys.RESULT,
        "traceloop.workflow.name": keys.AGENT,
    },
    spans={
        SPAN_KIND_KEY: {
            "tool": _read_tool_span,
            "agent": genai.read_agent_span,
            "workflow": genai.read_agent_span,
            "task": ignore_record,
        },
        "llm.request.type": dict.fromkeys(("chat", "completion", "embedding"), genai.read_model_span),
    },
)
