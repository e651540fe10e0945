"""MLflow Tracing. It encodes each attribute value as JSON, so a string usually arrives in quotes."""

from typing import Any

from msgspec.structs import replace

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai, openinference, usage
from spanledger_collector.dialects.dialect import ANY_VALUE, Dialect, DialectRule
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord
from spanledger_semconv.attributes import IDENTITY_KEYS, RUN_ID

_TYPE_KEY = "mlflow.spanType"
_MODEL_KEY = "mlflow.llm.model"
_PROVIDER_KEY = "mlflow.llm.provider"
_NAME_KEYS = (_TYPE_KEY, _MODEL_KEY, _PROVIDER_KEY, keys.TOOL, keys.CALL_ID, keys.AGENT, keys.MODEL)
# MLflow defines `session.id` and `user.id`. An application may set the others on a span.
_IDENTIFIER_KEYS = frozenset({"session.id", keys.SESSION, RUN_ID, *keys.USER_KEYS, *IDENTITY_KEYS})


def decode_identifiers(records: list[TelemetryRecord]) -> list[TelemetryRecord]:
    """Return `records` with the run, session and user ids of MLflow's spans decoded.

    The privacy filter and the span rows read these ids too, so a rule cannot do this. Returns the same list
    if it has no MLflow span.
    """
    if not [record for record in records if _TYPE_KEY in record.attributes]:
        return records
    return list(map(_decode_record_identifiers, records))


def _decode_record_identifiers(record: TelemetryRecord) -> TelemetryRecord:
    attributes = record.attributes
    if _TYPE_KEY not in attributes or not (present_keys := attributes.keys() & _IDENTIFIER_KEYS):
        return record
    decoded = {key: _decode_string(attributes[key]) for key in present_keys}
    return replace(record, attributes=attributes | decoded)


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    attributes = record.attributes
    call = builder.build_model_call(record)
    call.operation = "embeddings" if attributes[_TYPE_KEY] == "EMBEDDING" else "chat"
    call.model = call.model or values.parse_name(_decode_string(attributes.get("model")))  # older versions
    usage.apply_usage_object(call, attributes.get("mlflow.chat.tokenUsage"))
    usage.apply_cost_object(call, attributes.get("mlflow.llm.cost"))
    return [call]


_RULES_BY_TYPE: dict[str, DialectRule] = {
    "TOOL": genai.read_tool_span,
    **dict.fromkeys(("CHAT_MODEL", "LLM", "EMBEDDING"), _read_model_span),
    "AGENT": openinference.read_agent_span,
    **dict.fromkeys(("CHAIN", "WORKFLOW"), openinference.read_root_span),
    "GUARDRAIL": genai.read_guardrail_span,
}


def _read_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    attributes = record.attributes
    names = {key: _decode_string(attributes[key]) for key in _NAME_KEYS if key in attributes}
    rule = _RULES_BY_TYPE.get(str(names[_TYPE_KEY]), genai.read_untyped_span)
    return rule(builder, replace(record, attributes=attributes | names))


def _decode_string(value: Any) -> Any:
    if value == "null":
        return None
    return values.parse_json(value) if type(value) is str and value.startswith('"') else value


DIALECT = Dialect(
    name="mlflow",
    scope=r"mlflow(\..*)?",
    safe_keys={_TYPE_KEY: None, _MODEL_KEY: keys.MODEL, _PROVIDER_KEY: keys.PROVIDER},
    aliases={"mlflow.spanInputs": keys.ARGUMENTS, "mlflow.spanOutputs": keys.RESULT},
    spans={_TYPE_KEY: {ANY_VALUE: _read_span}},
)
