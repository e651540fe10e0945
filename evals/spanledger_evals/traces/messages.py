"""Extracts the input messages and the answer of a model or an agent from its telemetry."""

import re
from collections.abc import Iterator
from typing import Any

from spanledger_collector.dialects import keys, values
from spanledger_collector.records import TelemetryRecord

_ANSWER_KEYS = (
    "ai.response.text",  # Vercel
    "final_result",  # pydantic-ai
    "llm.output_messages.0.message.content",  # OpenInference
    "gen_ai.completion.0.content",  # OpenLLMetry
)
_INPUT_KEYS = (
    keys.INPUT_MESSAGES,
    "pydantic_ai.all_messages",
    "ai.prompt",  # Vercel
    "input.value",  # OpenInference
)
_MESSAGE_EVENT_PATTERN = re.compile(r"gen_ai\.(?P<role>\w+)\.message")
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant", "system": "system"}
_CHOICE_EVENT = "gen_ai.choice"
_FINISH_REASON_KEYS = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")
_TOOL_FINISH_REASONS = {"tool_call", "tool_calls", "tool-calls", "tool_use", "function_call"}


def has_tool_requests(record: TelemetryRecord) -> bool:
    """Return whether a finish reason in `record` shows that the model requested a tool call."""
    return any(
        reason in _TOOL_FINISH_REASONS
        for key in _FINISH_REASON_KEYS
        for reason in values.parse_text_list(record.attributes.get(key)) or ()
    )


def extract_answer(record: TelemetryRecord) -> str | None:
    """Return the last text output in `record`, which is an agent's span or a model call, or None."""
    attributes = record.attributes
    messages = values.parse_json(attributes.get(keys.OUTPUT_MESSAGES))
    for message in reversed(messages if isinstance(messages, list) else []):
        is_output = isinstance(message, dict) and message.get("role", "assistant") in ("assistant", "model")
        if is_output and (text := _extract_text(_get_message_content(message))):
            return text
    candidates = [attributes.get(key) for key in _ANSWER_KEYS]
    candidates += [
        _decode_parts(event.attributes.get("message"))
        for event in record.events
        if event.name == _CHOICE_EVENT
    ]
    # OpenInference marks a whole state or response object as JSON. Any other output is the answer itself.
    if attributes.get("output.mime_type") != "application/json":
        candidates.append(attributes.get("output.value"))
    return next(filter(None, map(_extract_text, candidates)), None)


def extract_conversation(record: TelemetryRecord) -> list[tuple[str, str]]:
    """Return the role and text of each message in the agent span `record`, up to the last user message."""
    event_messages = [
        (match["role"], _decode_parts(content))
        for event in record.events
        if (match := _MESSAGE_EVENT_PATTERN.fullmatch(event.name))
        and (content := event.attributes.get("content"))
    ]
    for messages in (*(_iter_messages(record.attributes.get(key)) for key in _INPUT_KEYS), event_messages):
        turns = [
            (_ROLES[role], text)
            for role, content in messages
            if role in _ROLES and (text := _extract_text(content))
        ]
        while turns and turns[-1][0] != "user":
            turns.pop()
        if turns:
            return turns
    return []


def _iter_messages(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the role and content of each message in the attribute `value`. Plain text is a user message."""
    decoded = values.parse_json(value)
    if isinstance(decoded, dict):
        decoded = value = decoded.get("messages") or decoded.get("prompt")
    for message in decoded if isinstance(decoded, list) else [value]:
        if isinstance(message, dict):
            yield str(message.get("role", message.get("type"))), _get_message_content(message)
        elif isinstance(message, list) and len(message) == 2:
            yield str(message[0]), message[1]
        else:
            yield "user", message


def _get_message_content(message: dict[str, Any]) -> Any:
    return message.get("parts", message.get("content"))


def _decode_parts(content: Any) -> Any:
    """Return the list of parts that `content` encodes as JSON, else `content` itself."""
    return parts if isinstance(parts := values.parse_json(content), list) else content


def _extract_text(content: Any) -> str:
    """Return `content` if it is a string, or its text parts joined if it is a list, without outer spaces."""
    if not isinstance(content, list):
        return content.strip() if isinstance(content, str) else ""
    parts = (part for part in content if isinstance(part, dict) and part.get("type", "text") == "text")
    return "".join(values.parse_text(part.get("content", part.get("text"))) or "" for part in parts).strip()
