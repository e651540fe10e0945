"""pydantic-ai. It reports the response to every approval request, whether or not content is enabled."""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_DEFERRAL_KEY = "pydantic_ai.tool.deferral.name"
_FAILURE_STAGE_KEY = "pydantic_ai.tool.failure_stage"
_APPROVED_KEY = "pydantic_ai.approval.approved"


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    deferral = record.attributes.get(_DEFERRAL_KEY)
    if deferral == "ApprovalRequired":
        return builder.build_paused_call(effect)
    if deferral is not None:  # deferred to an external executor, whose result is not reported
        effect.facts.status, effect.facts.error_type = "unknown", ""
    return builder.build_executed_call(effect)


def _read_approval_event(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return [builder.build_decision(record, values.parse_decision(record.attributes.get(_APPROVED_KEY)) or "")]


DIALECT = Dialect(
    name="pydantic-ai",
    scope="pydantic-ai",
    safe_keys={
        "agent_name": keys.AGENT,
        "model_name": keys.MODEL,
        "operation.cost": keys.COST,
        **dict.fromkeys((_DEFERRAL_KEY, _FAILURE_STAGE_KEY, _APPROVED_KEY, "gen_ai.agent.call.id")),
        **dict.fromkeys(("gen_ai.aggregated_usage.input_tokens", "gen_ai.aggregated_usage.output_tokens")),
        **dict.fromkeys(("pydantic_ai.tool.retry.attempt", "pydantic_ai.tool.retry.cause")),
    },
    aliases={"tool_arguments": keys.ARGUMENTS, "tool_response": keys.RESULT},
    spans={keys.OPERATION: {"execute_tool": _read_tool_span}},
    # The first two are span names of instrumentation format 2, which older versions send without an
    # operation.
    names={
        "running tool": _read_tool_span,
        "agent run": genai.read_agent_span,
        "pydantic_ai.approval.decision": _read_approval_event,
    },
)
