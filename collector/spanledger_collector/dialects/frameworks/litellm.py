"""LiteLLM's `otel` callback, in its SDK and its proxy. It reports model calls, and no tool executions."""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import usage
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_REQUEST_TYPE_KEY = "llm.request.type"
_CACHE_HIT_KEY = "litellm.cache_hit"
# LiteLLM sends the name of the function that was called as the operation.
_OPERATIONS = {
    **dict.fromkeys(("chat", "completion", "acompletion", "responses", "aresponses"), "chat"),
    "anthropic_messages": "chat",
    **dict.fromkeys(("text_completion", "atext_completion"), "text_completion"),
    **dict.fromkeys(("embeddings", "embedding", "aembedding"), "embeddings"),
}


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    attributes = record.attributes
    call = builder.build_model_call(record)
    call.operation = _OPERATIONS.get(call.operation, call.operation)
    usage.apply_usage_object(call, attributes.get("metadata.usage_object"))  # has the cached tokens
    if values.parse_boolean(attributes.get(_CACHE_HIT_KEY)):
        call.cost_usd = 0.0  # answered from LiteLLM's cache, with the token counts of the original call
    elif call.cost_usd == 0:
        call.cost_usd = None  # also reported for a model that LiteLLM has no price for
    return [call]


DIALECT = Dialect(
    name="litellm",
    scope="litellm",
    safe_keys={"gen_ai.cost.total_cost": keys.COST, **dict.fromkeys((_CACHE_HIT_KEY, "litellm.call_id"))},
    spans=dict.fromkeys((keys.OPERATION, _REQUEST_TYPE_KEY), dict.fromkeys(_OPERATIONS, _read_model_span)),
)
