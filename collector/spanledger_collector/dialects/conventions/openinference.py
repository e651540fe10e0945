"""OpenInference, the conventions of Arize's instrumentations."""

import re

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.conventions.approvals import extract_result_denials
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord

SPAN_KIND_KEY = "openinference.span.kind"
MAX_EVALUATIONS = 64  # per span

_MODEL_OPERATIONS = {"LLM": "chat", "EMBEDDING": "embeddings", "DECISION": "decision"}  # by span kind
# Instrumentations name an agent's span `{agent}.{method}`. Other suffixes may be part of the agent's name.
_RUN_METHOD_SUFFIX = re.compile(r"(?<=.)\.a?(?:continue_)?run(?:_async|_sync|_stream)?\Z")


def read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(record)
    call.operation = call.operation or _MODEL_OPERATIONS[record.attributes[SPAN_KIND_KEY]]
    return [call, *extract_result_denials(builder, record)]


def build_run_end(builder: ObservationBuilder, record: TelemetryRecord, default_agent: str) -> ObservedEvent:
    run_end = builder.build_finished_event(record, "run.end")
    run_end.facts.agent = run_end.facts.agent or default_agent
    run_end.arguments = run_end.result = None
    return run_end


def read_agent_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a "run.end" event, whose agent defaults to the span's name without a run method."""
    return [build_run_end(builder, record, _RUN_METHOD_SUFFIX.sub("", record.name))]


def _read_evaluator_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a verification for each evaluation. Without a pass or fail label, its status is "unknown"."""
    observations: list[Observation] = []
    for index in range(MAX_EVALUATIONS):
        prefix = f"evaluations.{index}.evaluation."
        if record.attributes.keys().isdisjoint((prefix + "name", prefix + "label", prefix + "score")):
            break
        event = builder.build_event(record, "verification")
        event.facts.policy = values.parse_label(record.attributes.get(prefix + "name"))
        event.facts.status = values.parse_status(record.attributes.get(prefix + "label")) or "unknown"
        event.arguments = event.result = None
        observations.append(event)
    return observations


def read_root_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read the span as the agent's span if it has no parent, and otherwise ignore it."""
    return [] if record.parent_span_id else read_agent_span(builder, record)


def _read_guardrail_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read the outcome from `validator_result`, which Guardrails AI adds. OpenInference has no key for it."""
    status = values.parse_status(record.attributes.get("validator_result"))
    return [
        genai.build_guardrail_decision(
            builder, record, record.name, {"ok": "allow", "error": "deny"}.get(status or "", "")
        )
    ]


DIALECT = Dialect(
    name="openinference",
    scope=r".*openinference.*",
    safe_keys={
        "tool.name": keys.TOOL,
        "tool.id": keys.CALL_ID,
        "tool_call.id": keys.CALL_ID,
        "agent.name": keys.AGENT,
        "llm.model_name": keys.MODEL,
        "embedding.model_name": keys.MODEL,
        "llm.provider": keys.PROVIDER,
        "llm.system": keys.PROVIDER,
        "llm.token_count.prompt": keys.INPUT_TOKENS,
        "llm.token_count.completion": keys.OUTPUT_TOKENS,
        "llm.token_count.prompt_details.cache_read": keys.CACHE_READ_TOKENS,
        "llm.token_count.prompt_details.cache_write": keys.CACHE_WRITE_TOKENS,
        "llm.token_count.completion_details.reasoning": keys.REASONING_TOKENS,
        "decision.model_name": keys.MODEL,
        "decision.provider": keys.PROVIDER,
        "decision.token_count.input": keys.INPUT_TOKENS,
        "decision.token_count.output": keys.OUTPUT_TOKENS,
        "llm.cost.total": keys.COST,
        **dict.fromkeys((SPAN_KIND_KEY, "llm.token_count.total", "llm.finish_reason", "input.mime_type")),
        **dict.fromkeys(("output.mime_type", "graph.node.id", "graph.node.name", "graph.node.parent_id")),
    },
    aliases={"input.value": keys.ARGUMENTS, "output.value": keys.RESULT},
    spans={
        SPAN_KIND_KEY: {
            "TOOL": genai.read_tool_span,
            **dict.fromkeys(_MODEL_OPERATIONS, read_model_span),
            "EVALUATOR": _read_evaluator_span,
            "AGENT": read_agent_span,
            "CHAIN": read_root_span,
            "GUARDRAIL": _read_guardrail_span,
        }
    },
)
