"""Vercel's AI SDK. Version 7 follows the GenAI conventions.

Version 6 sends these `ai.*` attributes under any tracer name, so they are a convention rather than a
framework.
"""

from spanledger_collector.dialects import keys
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

OPERATION_KEY = "ai.operationId"

_RUN_OPERATIONS = ("ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject")
_MODEL_OPERATIONS = {
    "ai.generateText.doGenerate": "chat",
    "ai.streamText.doStream": "chat",
    "ai.generateObject.doGenerate": "chat",
    "ai.streamObject.doStream": "chat",
    "ai.embed.doEmbed": "embeddings",
    "ai.embedMany.doEmbed": "embeddings",
}


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(record)
    call.operation = _MODEL_OPERATIONS[record.attributes[OPERATION_KEY]]
    call.provider = call.provider.partition(".")[0]  # "openai.chat" becomes "openai"
    return [call]


DIALECT = Dialect(
    name="vercel-ai",
    scope="ai|gen_ai",
    safe_keys={
        "ai.telemetry.functionId": keys.AGENT,
        "ai.telemetry.metadata.sessionId": keys.SESSION,
        "ai.toolCall.name": keys.TOOL,
        "ai.toolCall.id": keys.CALL_ID,
        "ai.model.id": keys.MODEL,
        "ai.model.provider": keys.PROVIDER,
        "ai.response.model": keys.RESPONSE_MODEL,
        "ai.response.id": keys.RESPONSE_ID,
        "ai.usage.inputTokens": keys.INPUT_TOKENS,
        "ai.usage.promptTokens": keys.INPUT_TOKENS,
        "ai.usage.tokens": keys.INPUT_TOKENS,
        "ai.usage.outputTokens": keys.OUTPUT_TOKENS,
        "ai.usage.completionTokens": keys.OUTPUT_TOKENS,
        "ai.usage.inputTokenDetails.cacheReadTokens": keys.CACHE_READ_TOKENS,
        "ai.usage.cachedInputTokens": keys.CACHE_READ_TOKENS,
        "ai.usage.inputTokenDetails.cacheWriteTokens": keys.CACHE_WRITE_TOKENS,
        "ai.usage.outputTokenDetails.reasoningTokens": keys.REASONING_TOKENS,
        "ai.usage.reasoningTokens": keys.REASONING_TOKENS,
        **dict.fromkeys((OPERATION_KEY, "ai.usage.totalTokens", "ai.response.finishReason")),
        **dict.fromkeys(("ai.settings.maxRetries", "ai.response.msToFirstChunk")),
    },
    aliases={
        "ai.toolCall.args": keys.ARGUMENTS,
        "ai.toolCall.result": keys.RESULT,
        "ai.prompt": keys.INPUT_MESSAGES,
    },
    spans={
        OPERATION_KEY: {
            "ai.toolCall": genai.read_tool_span,
            **dict.fromkeys(_RUN_OPERATIONS, genai.read_agent_span),
            **dict.fromkeys(_MODEL_OPERATIONS, _read_model_span),
        }
    },
)
