"""OpenTelemetry's GenAI conventions, including deprecated keys and the proposed decision events."""

import re

from spanledger_audit.events import Facts
from spanledger_audit.evidence.joining.calls import is_same_tool
from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ERROR_STATUS_CODE, ObservationBuilder
from spanledger_collector.dialects.conventions.approvals import extract_message_approvals
from spanledger_collector.dialects.dialect import ANY_VALUE, Dialect, ignore_record
from spanledger_collector.dialects.tool_results import TOOL_ERROR_TYPE
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import SpanKind, TelemetryRecord
from spanledger_semconv.attributes import EVENT_TYPE, RUN_OUTCOME

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion", "embeddings")
_OTHER_OPERATIONS = ("create_agent", "retrieval", "plan", "agent_step", "execute_task", "execute_hook")
# Providers that run agents remotely. Some frameworks also give a local agent's span the kind CLIENT.
_AGENT_HOSTS = ("aws.bedrock", "azure.ai.agents", "az.ai.agents", "gcp.vertex_ai")
_MEMORY_WRITE_OPERATIONS = (
    *("create_memory", "update_memory", "upsert_memory", "delete_memory"),
    *("create_memory_store", "delete_memory_store"),
)
# The message may follow an exception's name and a JSON-RPC error code. agentgateway answers a denied call
# with the first form or, in newer versions, the second.
_UNKNOWN_TOOL_ERROR = re.compile(
    r"(?:[\w.]{1,64}: ){0,2}(?:(?:MCP|Mcp) error:? -\d+: ){0,2}"
    r"""(?:Unknown tool: ['"]?(?P<tool>[\w.:/-]+)['"]?|unknown resource)"""
)
_MCP_ERROR = re.compile(r"mcp ?error|-32602", re.IGNORECASE)
_MAX_ERROR_RESULT_LENGTH = 256  # characters searched at the start of a failed call's result
_AGGREGATE_OPERATION = re.compile("agent|workflow|chain|task|step|turn|run")


def build_effect(builder: ObservationBuilder, record: TelemetryRecord) -> ObservedEvent:
    """Return the effect that a tool span reports. The caller derives its action and targets."""
    event = builder.build_finished_event(record, "effect")
    if not event.facts.tool:
        event.facts.tool = values.parse_name(record.name.removeprefix("execute_tool "))
    return event


def read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return build_tool_call(builder, record, build_effect(builder, record))


def build_tool_call(
    builder: ObservationBuilder, record: TelemetryRecord, effect: ObservedEvent
) -> list[Observation]:
    """Return the events of the tool span `record`, which is no execution if its server has no such tool.

    If only the result says so, the status is "unknown", because a tool that ran can return any text.
    """
    facts = effect.facts
    if facts.status == "error" and _has_unknown_tool_error(record, facts):
        return build_unknown_tool_call(builder, record, effect)
    observations = builder.build_executed_call(effect)
    if facts.status == "error" and effect.result is not None:
        match = _UNKNOWN_TOOL_ERROR.search(str(effect.result)[:_MAX_ERROR_RESULT_LENGTH])
        if match and (is_same_tool(match["tool"], facts.tool) if match["tool"] else "-32602" in match.string):
            facts.disposition, facts.status = "tentative", "unknown"
    return observations


def _has_unknown_tool_error(record: TelemetryRecord, call: Facts) -> bool:
    """Return whether the status or an exception of `record` says that the tool of `call` does not exist.

    "unknown resource" names no tool, so it counts only as a protocol error that an MCP client received.
    """
    exceptions = [event.attributes for event in record.events if event.name == "exception"]
    is_mcp_client = "mcp.method.name" in record.attributes and record.span_kind != SpanKind.SERVER
    errors: list[tuple[object, object]] = [(call.error_type, record.status_message)]
    errors += [(error.get("exception.type"), error.get("exception.message")) for error in exceptions]
    for error_type, message in errors:
        if type(message) is not str or not (match := _UNKNOWN_TOOL_ERROR.fullmatch(message)):
            continue
        if match["tool"]:
            if is_same_tool(match["tool"], call.tool):
                return True
        elif call.error_type != TOOL_ERROR_TYPE and (
            is_mcp_client or _MCP_ERROR.search(f"{error_type} {message}")
        ):
            return True
    return False


def build_unknown_tool_call(
    builder: ObservationBuilder, record: TelemetryRecord, call: ObservedEvent
) -> list[Observation]:
    """Return `call` as one that did not run, and no decision: a gateway also answers a denial this way."""
    return builder.build_denied_call(record, call)[:1]


def _read_memory_write(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return an effect whose tool is the operation, and whose target is the memory store."""
    effect = builder.build_finished_event(record, "effect")
    effect.facts.tool = record.attributes[keys.OPERATION]
    if store_id := values.parse_name(record.attributes.get("gen_ai.memory.store.id")):
        builder.action_extractor.set_action_and_targets(effect.facts, targets=[store_id])
    return [effect]


def read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return [builder.build_model_call(record)]


def read_agent_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a "run.end" event and any approvals in the span's messages.

    If the span has a parent, the join decides whether it ends the run.
    """
    run_end = builder.build_finished_event(record, "run.end")
    run_end.arguments = run_end.result = None
    return [run_end, *extract_message_approvals(builder, record)]


def _read_invocation_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Also return the usage of a hosted agent, whose model calls its client cannot see.

    A model call in a child span replaces it, as spanledger_storage.call_deduplication describes.
    """
    observations = read_agent_span(builder, record)
    if record.span_kind == SpanKind.CLIENT:
        call = builder.build_model_call(record)
        if call.provider in _AGENT_HOSTS and (call.input_tokens or call.output_tokens):
            observations.append(call)
    return observations


def build_guardrail_decision(
    builder: ObservationBuilder, record: TelemetryRecord, policy_name: str, outcome: str
) -> ObservedEvent:
    """Return a decision by the guardrail `policy_name`, unless the record names another policy."""
    event = builder.build_decision(record, outcome, "policy")
    event.facts.policy = event.facts.policy or policy_name
    if record.status == ERROR_STATUS_CODE:
        event.facts.status = "error"
    return event


def read_guardrail_verdict(builder: ObservationBuilder, record: TelemetryRecord) -> ObservedEvent:
    """Return the decision that the record's `gen_ai.guardrail.*` attributes report."""
    get_attribute = record.attributes.get
    triggered = values.parse_boolean(get_attribute("gen_ai.guardrail.triggered"))
    outcome = values.parse_decision(
        not triggered if triggered is not None else get_attribute("gen_ai.guardrail.verdict.type")
    )
    policy_name = values.parse_text(
        get_attribute("gen_ai.guardrail.name") or get_attribute("gen_ai.guardrail.component.name")
    )
    return build_guardrail_decision(builder, record, policy_name or record.name, outcome or "")


def read_guardrail_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return [read_guardrail_verdict(builder, record)]


def build_handoff(
    builder: ObservationBuilder, record: TelemetryRecord, source_agent: str, target_agent: str
) -> ObservedEvent:
    """Return a delegation to `target_agent`. An empty `source_agent` defaults to the record's agent."""
    event = builder.build_finished_event(record, "delegation")
    event.facts.agent = source_agent or event.facts.agent
    event.facts.delegate = target_agent
    event.arguments = event.result = None
    return event


def _read_handoff_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    source_agent, target_agent = (
        values.parse_text(record.attributes.get(f"gen_ai.handoff.{direction}_agent"))
        for direction in ("from", "to")
    )
    return [build_handoff(builder, record, source_agent or "", target_agent or "")]


def _read_usage_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read a span with no known operation as a model call, if it has a model and token counts."""
    attributes = record.attributes
    if EVENT_TYPE in attributes or _AGGREGATE_OPERATION.search(str(attributes.get(keys.OPERATION))):
        return []  # these spans repeat the token totals of their child calls
    token_keys = builder.key_resolver.get_aliases(keys.INPUT_TOKENS, keys.OUTPUT_TOKENS)
    return [] if attributes.keys().isdisjoint(token_keys) else read_model_span(builder, record)


def _read_named_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read a span with a tool name but no known operation as a possible execution of that tool."""
    event = build_effect(builder, record)
    if not record.name.startswith("execute_tool"):
        event.facts.disposition = "tentative"
        if event.facts.status == "ok":
            event.facts.status = "unknown"
    return builder.build_executed_call(event)


def read_untyped_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read a span whose SDK gave it a type that has no rule: by the fallback rules, else as a plain root."""
    for key, rules in FALLBACK_DIALECT.spans.items():
        if key in record.attributes:
            return rules[ANY_VALUE](builder, record)
    is_run_root = not record.parent_span_id and builder.run_id_reader.read_run_id(record.attributes)
    return _read_outcome_span(builder, record) if is_run_root else []


def _read_outcome_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Read a span with a run outcome but no known operation as the agent's span."""
    return [] if EVENT_TYPE in record.attributes else read_agent_span(builder, record)


def _read_evaluation(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a verification. Its status is "unknown" without a pass or fail label, whatever its score."""
    event = builder.build_event(record, "verification")
    get_attribute = record.attributes.get
    event.facts.policy = (
        event.facts.policy or values.parse_text(get_attribute("gen_ai.evaluation.name")) or ""
    )
    event.facts.status = (
        event.facts.status or values.parse_status(get_attribute("gen_ai.evaluation.score.label")) or "unknown"
    )
    return [event]


def _read_call_decision(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    value = record.attributes.get("gen_ai.tool.call.decision.outcome")
    event = builder.build_decision(record, values.parse_decision(value) or ("unknown" if value else ""))
    event.facts.type = "policy"  # the event does not show that a person was asked
    return [event]


DIALECT = Dialect(
    name="genai",
    safe_keys={
        "gen_ai.system": keys.PROVIDER,
        "gen_ai.usage.prompt_tokens": keys.INPUT_TOKENS,
        "gen_ai.usage.completion_tokens": keys.OUTPUT_TOKENS,
        "gen_ai.usage.cache_creation.input_tokens": keys.CACHE_WRITE_TOKENS,
        "gen_ai.usage.cache_creation_input_tokens": keys.CACHE_WRITE_TOKENS,
        "gen_ai.usage.cache_write_input_tokens": keys.CACHE_WRITE_TOKENS,
        "gen_ai.usage.cache_read_input_tokens": keys.CACHE_READ_TOKENS,
        "gen_ai.usage.reasoning_tokens": keys.REASONING_TOKENS,
        "gen_ai.tool.call_id": keys.CALL_ID,
        **dict.fromkeys(
            (
                keys.COST,
                "gen_ai.usage.total_tokens",
                "gen_ai.tool.call.decision.outcome",
                "gen_ai.handoff.from_agent",
                "gen_ai.handoff.to_agent",
                "gen_ai.guardrail.name",
                "gen_ai.guardrail.triggered",
                "gen_ai.guardrail.component.name",
                "gen_ai.guardrail.verdict.type",
            )
        ),
    },
    aliases={"session.id": keys.SESSION, "gen_ai.workflow.name": keys.AGENT},
    spans={
        keys.OPERATION: {
            "execute_tool": read_tool_span,
            "invoke_agent": _read_invocation_span,
            "invoke_workflow": read_agent_span,
            "agent_handoff": _read_handoff_span,
            **dict.fromkeys(("guardrail_check", "run_guardrail", "apply_guardrail"), read_guardrail_span),
            **dict.fromkeys(_MODEL_OPERATIONS, read_model_span),
            **dict.fromkeys(_MEMORY_WRITE_OPERATIONS, _read_memory_write),
            **dict.fromkeys(_OTHER_OPERATIONS, ignore_record),
        }
    },
    names={"gen_ai.evaluation.result": _read_evaluation, "gen_ai.tool.call.decision": _read_call_decision},
)

# Listed last in CONVENTIONS, so it applies only to spans that no other rule matches.
FALLBACK_DIALECT = Dialect(
    name="genai",
    spans={
        keys.TOOL: {ANY_VALUE: _read_named_tool_span},
        keys.MODEL: {ANY_VALUE: _read_usage_span},
        RUN_OUTCOME: {ANY_VALUE: _read_outcome_span},
    },
)
