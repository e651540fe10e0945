"""Langfuse's SDKs. Other tracers send these attributes too, so they are a convention."""

from msgspec.structs import replace

from spanledger_collector.dialects import keys
from spanledger_collector.dialects.builder import ERROR_STATUS_CODE, ObservationBuilder
from spanledger_collector.dialects.conventions import genai, openinference, usage
from spanledger_collector.dialects.dialect import ANY_VALUE, Dialect, DialectRule
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_PREFIX = "langfuse.observation."
_TYPE_KEY = _PREFIX + "type"
_LEVEL_KEY = _PREFIX + "level"


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    attributes = record.attributes
    call = builder.build_model_call(record)
    call.operation = call.operation or ("embeddings" if attributes[_TYPE_KEY] == "embedding" else "chat")
    usage.apply_usage_object(call, attributes.get(_PREFIX + "usage_details"), has_disjoint_counts=True)
    usage.apply_cost_object(call, attributes.get(_PREFIX + "cost_details"))
    return [call]


_RULES_BY_TYPE: dict[str, DialectRule] = {
    "tool": genai.read_tool_span,
    "generation": _read_model_span,
    "embedding": _read_model_span,
    "agent": openinference.read_agent_span,
    "chain": openinference.read_root_span,
    "guardrail": genai.read_guardrail_span,
}


def _read_observation(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Apply the rule for the observation's type. The level ERROR may be the only sign of a failure."""
    if record.attributes.get(_LEVEL_KEY) == "ERROR":
        record = replace(record, status=ERROR_STATUS_CODE)
    return _RULES_BY_TYPE.get(str(record.attributes[_TYPE_KEY]), genai.read_untyped_span)(builder, record)


DIALECT = Dialect(
    name="langfuse",
    scope="langfuse-sdk",
    safe_keys={
        _PREFIX + "model.name": keys.MODEL,
        "langfuse.session.id": keys.SESSION,
        **dict.fromkeys((_TYPE_KEY, _LEVEL_KEY, "langfuse.environment", "langfuse.release")),
    },
    aliases={_PREFIX + "input": keys.ARGUMENTS, _PREFIX + "output": keys.RESULT},
    spans={_TYPE_KEY: {ANY_VALUE: _read_observation}},
)
