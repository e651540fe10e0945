"""Recovers a tool call's arguments from the encodings and envelopes in which emitters send them."""

import ast
import re
from contextlib import suppress
from typing import Any

from spanledger_collector.dialects import values

MAX_REPR_LENGTH = 64 * 1024  # characters; its syntax tree can be hundreds of times the size
MAX_NESTING_DEPTH = 8  # of encodings, and of envelopes
POSITIONAL_ARGUMENTS_KEY = "*args"  # not a valid identifier, so no keyword argument has this name

_FRAMEWORK_KEYS = ("args", "kwargs", "sanitize_inputs_outputs")  # the last is smolagents'
# A serialized tool call has its arguments under one of the first keys, and otherwise only the second.
_CALL_ARGUMENT_KEYS = ("arguments", "args", "tool_input", "tool_kwargs")
_CALL_KEYS = frozenset(
    {
        *("name", "tool_name", "toolName", "type", "_meta"),
        *("id", "call_id", "tool_id", "tool_call_id", "toolCallId", "toolUseId"),
    }
)
_CALL_TYPES = ("tool_use", "tool-call", "tool_call", "function", "function_call")
_CONTEXT_KEYS = ("self", "ctx", "run_context", "tool_context")  # parameters that frameworks inject
_ENCODED_TEXT = re.compile(r'\s*+[{\[("]')
_REPR_PREFIXES = ("{'", "['", "[{'", "('")


def unwrap_arguments(content: Any) -> Any:
    """Return the arguments in `content`: a dict by parameter name wherever the emitter sent the names.

    Positional arguments are kept under POSITIONAL_ARGUMENTS_KEY. Text that encodes nothing, such as the bare
    value of a tool's only parameter, is returned unchanged.
    """
    arguments = decode_content(content)
    if type(arguments) is list and list(map(type, arguments)) == [list, dict]:  # the tuple `(args, kwargs)`
        arguments = {"args": arguments[0], "kwargs": arguments[1]}
    for _ in range(MAX_NESTING_DEPTH):
        if type(arguments) is not dict or (inner := _remove_envelope(arguments)) is arguments:
            break
        arguments = inner
    return arguments


def list_argument_objects(arguments: Any) -> list[dict[str, Any]]:
    """Return the objects in which to look up a named argument among unwrapped `arguments`, outermost first.

    A tool's only parameter may be an object, as in `{"input": {"command": "ls"}}`. `unwrap_arguments` keeps
    that level, because it may be the tool's real signature.
    """
    objects: list[dict[str, Any]] = []
    for _ in range(MAX_NESTING_DEPTH):
        if type(arguments) is dict:
            objects.append(arguments)
            arguments = [value for key, value in arguments.items() if key not in _CONTEXT_KEYS]
        if type(arguments) is not list or len(arguments) != 1:
            break
        arguments = unwrap_arguments(arguments[0])
    return objects


def _remove_envelope(arguments: dict[str, Any]) -> Any:
    """Return the content of the envelope `arguments`, or `arguments` itself if it is not an envelope."""
    if "input_str" in arguments:  # OpenLLMetry's LangChain instrumentation; `kwargs` here are the callback's
        inputs = decode_content(arguments.get("inputs"))
        return inputs if type(inputs) is dict else decode_content(arguments["input_str"])
    if "kwargs" in arguments:  # a decorator's `*args, **kwargs`
        keywords, positional = decode_content(arguments["kwargs"]), decode_content(arguments.get("args"))
        if type(keywords) is dict and (positional is None or type(positional) is list):
            named = {key: value for key, value in arguments.items() if key not in _FRAMEWORK_KEYS}
            if not named or "sanitize_inputs_outputs" in arguments:
                return named | keywords | ({POSITIONAL_ARGUMENTS_KEY: positional} if positional else {})
    if arguments.get("method") == "tools/call" and type(arguments.get("params")) is dict:  # an MCP request
        return arguments["params"]
    # These keys are also common parameter names, so they need other evidence of a serialized call.
    is_typed_call = (
        arguments.get("type") in _CALL_TYPES or "toolCallId" in arguments or "toolUseId" in arguments
    )
    for key in _CALL_ARGUMENT_KEYS + (("input", "parameters", "function") if is_typed_call else ()):
        is_call = key in arguments and arguments.keys() - {key} <= _CALL_KEYS
        if is_call and type(inner := decode_content(arguments[key])) is dict:
            return inner
    return arguments


def decode_content(content: Any) -> Any:
    """Return the object, list or string that `content` encodes as JSON or as a Python repr, however often.

    Any other `content` is returned unchanged.
    """
    for _ in range(MAX_NESTING_DEPTH):
        if type(content) is not str or not _ENCODED_TEXT.match(content):
            break
        if (decoded := values.parse_json(content)) is None:
            return _parse_repr(content)
        content = decoded
    return content


def _parse_repr(text: str) -> Any:
    """LangChain gives its tracers `str(arguments)`, and hand-written instrumentation often does the same."""
    if text.startswith(_REPR_PREFIXES) and len(text) <= MAX_REPR_LENGTH:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if type(literal := ast.literal_eval(text)) in (dict, list, tuple):
                return _convert_to_json_types(literal)
    return text


def _convert_to_json_types(literal: Any) -> Any:
    match literal:
        case str():
            return literal.encode(errors="replace").decode()  # an escape can spell a lone surrogate
        case dict():
            return {str(_convert_to_json_types(key)): _convert_to_json_types(literal[key]) for key in literal}
        case list() | tuple():
            return [_convert_to_json_types(item) for item in literal]
        case int() | float() | None:
            return literal
    return repr(literal)
