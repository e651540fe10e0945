"""Detects an error that a tool call reports only in its result, while its span has no error status.

A result is also data: a tool that looks up a failed job has succeeded. So only the result types of protocols
and frameworks, and objects or lines that contain nothing but an error, count as errors.
"""

import re
from typing import Any

from spanledger_audit.events import Status
from spanledger_collector.dialects import values
from spanledger_collector.dialects.tool_arguments import MAX_NESTING_DEPTH, decode_content

TOOL_ERROR_TYPE = "tool_error"  # the `error.type` that the MCP conventions give such a result

# The text that the OpenAI Agents SDK, MCP servers and LangGraph return in place of a tool's exception.
_ERROR_TEXT = re.compile(
    r"An error occurred while running the tool\.|Error (?:executing|calling|invoking) tool\b"
    r"|Error: .{0,4096}\n Please fix your mistakes\.",
    re.DOTALL,
)
# Tools conventionally return a caught exception as "Error: ..." or "Error reading file: ...".
_ERROR_PREFIX = re.compile(r"(?:\w{0,64}Error|ERROR|error|Error \w{1,32}ing\b[^:\n]{0,200}):\s+")
# A line that reports a failed process. It may also be data, such as a line of a log file.
_PROCESS_FAILURE = re.compile(
    r"^\W{0,4}(?:Traceback \(most recent call last\):"
    r"|(?:(?:command|process) (?:failed|finished) with )?(?:exit|return)[ _]?(?:code|status)[:= ]{1,3}-?[1-9]"
    r"|(?:(?:command|process) )?exited with (?:exit )?(?:code|status):? -?[1-9])",
    re.IGNORECASE | re.MULTILINE,
)
# `repr` and `str` of MCP's CallToolResult, in which the error flag is the last field.
_RESULT_REPR_PREFIXES = ("CallToolResult(", "meta=")
_ERROR_FLAG_REPR = re.compile(r" (?:isError|is_error)=True\)?\Z")
_ERROR_FLAG_KEYS = ("isError", "is_error")  # MCP, Anthropic and LlamaIndex
_SUCCESS_FLAG_KEYS = ("success", "ok")
_EXIT_CODE_KEYS = ("exit_code", "exitCode", "returncode", "return_code")
_MAX_TEXT_BLOCKS = 16
_OUTPUT_KEYS = ("stdout", "stderr", "output")
_TOOL_MESSAGE_KEYS = ("tool_call_id", "toolUseId", "tool_use_id")  # LangChain, Bedrock and Anthropic
_ERROR_RESULT_TYPES = ("error-text", "error-json", "tool-error")  # Vercel AI
_ERROR_MESSAGE_KEYS = ("error", "error_message", "errorMessage")
_NO_ERROR_TEXTS = ("", "none", "null", "false", "ok", "no error")
_SUCCESS_STATUSES = ("ok", "success")
_FAILURE_STATUSES = ("failed", "failure")
_ERROR_OBJECT_KEYS = frozenset(
    {
        *_ERROR_MESSAGE_KEYS,
        *("status", "message", "reason", "code", "status_code", "error_code", "error_type"),
        *("detail", "details", "traceback", "jsonrpc", "statusCode", "errorType", "stackTrace"),
    }
)
_ENVELOPE_KEYS = ("result", "output", "response")


def read_result_status(content: Any, is_shell: bool = False, depth: int = 0) -> Status | None:
    """Return "error" if the result `content` reports one, "unknown" if it may, and otherwise None.

    If `is_shell`, a traceback or an exit code counts on any line, and otherwise only on the first.
    """
    for level in range(depth + 1, MAX_NESTING_DEPTH + 1):
        if type(content) is str:
            if not _may_report_error(content):
                return None
            content = decode_content(content)
        if type(content) is str:
            return _read_text_status(content, is_shell)
        if type(content) is list and len(content) == 1 and _is_result_block(content[0]):
            content = content[0]
        if type(content) is dict and (status := _read_object_status(content)):
            return status
        if any(read_result_status(text, is_shell, level) for text in _list_block_texts(content)):
            return "unknown"  # the protocol's own error flag is not set
        if type(content) is not dict:
            return None
        content = _get_wrapped_result(content)
    return None


def _list_block_texts(content: Any) -> list[Any]:
    """Return the text of each text block in `content`: a block, a list of them, or a result with either."""
    if type(content) is dict:
        content = content.get("content", content)
    blocks = content[:_MAX_TEXT_BLOCKS] if type(content) is list else [content]
    return [
        block["text"]
        for block in blocks
        if type(block) is dict and "text" in block and block.get("type", "text") == "text"
    ]


def _is_result_block(item: Any) -> bool:
    return type(item) is dict and item.get("type") in ("tool_result", *_ERROR_RESULT_TYPES)


def _may_report_error(text: str) -> bool:
    """Return False for most results without decoding them. Substring searches are much cheaper."""
    return (
        "rror" in text
        or "alse" in text
        or "ail" in text
        or "AIL" in text
        or "ode" in text
        or "RROR" in text
        or "xit" in text
        or "Traceback" in text
    )


def _read_text_status(text: str, is_shell: bool) -> Status | None:
    if _ERROR_TEXT.match(text) or (
        text.startswith(_RESULT_REPR_PREFIXES) and _ERROR_FLAG_REPR.search(text[-64:])
    ):
        return "error"
    if prefix := _ERROR_PREFIX.match(text):
        # Several lines may be data, such as a log file that starts with an error.
        return "unknown" if "\n" in text[prefix.end() :].rstrip() else "error"
    has_failure = _PROCESS_FAILURE.search(text) if is_shell else _PROCESS_FAILURE.match(text)
    return "unknown" if has_failure else None


def _read_object_status(result: dict[str, Any]) -> Status | None:
    if any(result.get(key) is True for key in _ERROR_FLAG_KEYS) or result.get("type") in _ERROR_RESULT_TYPES:
        return "error"
    if any(values.parse_integer(result.get(key)) for key in _EXIT_CODE_KEYS):
        # Beside other data and no output, it may be the exit code of a job that the tool looked up.
        return "error" if len(result) == 1 or any(key in result for key in _OUTPUT_KEYS) else "unknown"

    status = (values.parse_text(result.get("status")) or "").lower()
    has_error_message = any(_is_error_message(result.get(key)) for key in _ERROR_MESSAGE_KEYS)
    has_data = any(value for key, value in result.items() if key not in _ERROR_OBJECT_KEYS)
    if any(result.get(key) is False for key in _SUCCESS_FLAG_KEYS):
        has_explanation = has_error_message or result.get("message") or result.get("reason")
        return "unknown" if has_data and not has_explanation else "error"
    if status in _SUCCESS_STATUSES or any(result.get(key) is True for key in _SUCCESS_FLAG_KEYS):
        return "unknown" if has_error_message else None
    if status in _FAILURE_STATUSES and not has_data:  # a status query returns the same object
        return "error" if has_error_message else "unknown"
    if status == "error" and any(key in result for key in _TOOL_MESSAGE_KEYS):
        return "error"
    if status == "error" or has_error_message:
        return "unknown" if has_data and "jsonrpc" not in result else "error"
    return None


def _is_error_message(value: Any) -> bool:
    """A number is a measurement or a count, and some APIs write "none" for the absence of an error."""
    if type(value) is str:
        return value.lower() not in _NO_ERROR_TEXTS
    return bool(value) and type(value) not in (int, float)


def _get_wrapped_result(envelope: dict[str, Any]) -> Any:
    """Return the result inside `envelope`, or None if it is not an envelope."""
    if envelope.get("type") == "tool":  # LangChain's `message_to_dict`, or the message itself
        return envelope.get("data", envelope.get("content"))
    if "lc" in envelope:  # LangChain's `dumpd`
        return envelope.get("kwargs")
    return next((envelope[key] for key in _ENVELOPE_KEYS if key in envelope), None)
