"""Extracts decisions that appear only in messages, as in Vercel AI, Microsoft Agent Framework and CrewAI."""

from itertools import takewhile
from typing import Any

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

type MessagePart = dict[str, Any]

# The results that frameworks give the model for a denied call, each with its `decided_by`. The tool's name
# may follow the text.
_DENIAL_RESULTS = {
    "Tool execution blocked by hook. Tool: ": "policy",  # CrewAI
    "Function call was rejected by the user": "",  # Agno, also if the application's code rejected the call
}
_CALL_TYPES = ("tool_call", "tool-call")
_REQUEST_TYPES = ("tool_approval_request", "tool-approval-request", "function_approval_request")
_RESPONSE_TYPES = ("tool_approval_response", "tool-approval-response", "function_approval_response")


def extract_message_approvals(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return the approval requests and responses that are new in this agent invocation.

    Input messages up to the last assistant message are history, which earlier invocations have reported.
    """
    inputs = _parse_messages(builder.key_resolver.get_value(record.attributes, keys.INPUT_MESSAGES))
    outputs = _parse_messages(builder.key_resolver.get_value(record.attributes, keys.OUTPUT_MESSAGES))
    if not inputs and not outputs:
        return []

    parts = _list_parts(inputs + outputs)
    calls = {
        _get_identifier(part, "toolCallId", "id"): part for part in parts if part.get("type") in _CALL_TYPES
    }
    requests = {_get_approval_id(part): part for part in parts if part.get("type") in _REQUEST_TYPES}
    new_inputs = list(takewhile(lambda message: message.get("role") != "assistant", reversed(inputs)))

    observations: list[Observation] = []
    # A response in the outputs arrived without the agent pausing, so a policy made it.
    for new_parts, decided_by in ((_list_parts(new_inputs[::-1]), ""), (_list_parts(outputs), "policy")):
        answered_ids = {_get_approval_id(part) for part in new_parts if part.get("type") in _RESPONSE_TYPES}
        for part in new_parts:
            approval_id = _get_approval_id(part)
            if part.get("type") in _RESPONSE_TYPES:
                event = builder.build_decision(
                    record, values.parse_decision(part.get("approved")) or "", decided_by, "inferred"
                )
            elif part.get("type") in _REQUEST_TYPES and approval_id not in answered_ids:
                event = builder.build_decision(record, "require_approval", basis="inferred")
            else:
                continue
            request = requests.get(approval_id, part)
            call = values.parse_object(request.get("function_call"))
            call = call or calls.get(_get_identifier(request, "tool_call_id", "toolCallId")) or {}
            facts = event.facts
            facts.decision_id = approval_id
            facts.call_id = _get_identifier(request, "tool_call_id", "toolCallId") or _get_identifier(
                call, "call_id"
            )
            facts.tool = _get_identifier(call, "name", "toolName")
            facts.duration, facts.error_type = 0, ""
            event.arguments = call.get("arguments", call.get("input"))
            builder.action_extractor.annotate_call(event)
            observations.append(event)
    return observations


def extract_result_denials(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a denial for each denied call in the request of an OpenInference model span.

    Only the tool results after the last assistant message are new.
    """
    request = record.attributes.get("input.value")
    if type(request) is not str or not any(map(request.__contains__, _DENIAL_RESULTS)):
        return []
    messages = values.filter_objects(values.parse_object(request).get("messages"))
    last_index = max(
        (index for index, message in enumerate(messages) if message.get("role") == "assistant"), default=None
    )
    if last_index is None:
        return []
    calls = {
        _get_identifier(call, "id"): values.parse_object(call.get("function"))
        for call in values.filter_objects(messages[last_index].get("tool_calls"))
    }
    observations: list[Observation] = []
    for message in messages[last_index + 1 :]:
        call_id = _get_identifier(message, "tool_call_id")
        tool = _get_identifier(calls.get(call_id, {}), "name")
        for text, decided_by in _DENIAL_RESULTS.items():
            if not tool or message.get("content") not in (text, text + tool):
                continue
            event = builder.build_decision(record, "deny", decided_by, "inferred")
            facts = event.facts
            # With a decision id, the join removes the copy in a retried request.
            facts.tool, facts.call_id, facts.decision_id = tool, call_id, call_id
            facts.duration, facts.error_type = 0, ""
            event.arguments, event.result = calls[call_id].get("arguments"), None
            builder.action_extractor.annotate_call(event)
            observations.append(event)
    return observations


def _parse_messages(content: Any) -> list[MessagePart]:
    if content is None or (type(content) is str and "approval" not in content):
        return []
    messages = values.parse_json(content)
    if type(messages) is dict:
        messages = messages.get("messages") or messages.get("prompt")
    return values.filter_objects(messages)


def _list_parts(messages: list[MessagePart]) -> list[MessagePart]:
    return [
        part
        for message in messages
        for part in values.filter_objects(message.get("parts") or message.get("content"))
    ]


def _get_approval_id(part: MessagePart) -> str:
    return _get_identifier(part, "approval_id", "approvalId", "id")


def _get_identifier(part: MessagePart, *candidate_keys: str) -> str:
    return next((values.parse_name(part[key]) for key in candidate_keys if key in part), "")
