"""Recognizes the tools through which frameworks pass work to another agent."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from spanledger_collector.dialects import values
from spanledger_collector.dialects.tool_arguments import POSITIONAL_ARGUMENTS_KEY, unwrap_arguments

MAX_TOOL_NAME_LENGTH = 128
MAX_ARGUMENT_COUNT = 64  # more than any hand-off has

# These match the tool's name in lower case, with "_" between words. A transfer passes control and runs
# nothing: ADK, LlamaIndex, Strands, AutoGen, LangGraph, the OpenAI Agents SDK, and Semantic Kernel, which
# prefixes its plugin's name.
_TRANSFER_TOOL = re.compile(r"hand_?off|(?:handoff_)?(?:hand_?off|transfer(?:_back)?)_to_(?P<target>.+)")
# These run the other agent and return its answer: CrewAI and Agno.
_AGENT_CALL_TOOL = re.compile(
    r"(?:delegate_work|ask_question)_to_co_?worker|(?:delegate|transfer|forward)_task_to_(?:members?|agent)"
    r"|delegate_to_(?P<target>.+)"
)
_DELEGATE_ARGUMENTS = ("agent_name", "to_agent", "target_agent", "agent", "coworker", "member_id")
# The other arguments of a transfer: a note for the delegate, and state that the framework injects.
_TRANSFER_ARGUMENTS = frozenset(
    {
        *_DELEGATE_ARGUMENTS,
        *("reason", "message", "context", "task", "task_description", "summary"),
        *("ctx", "state", "runtime", "tool_call_id", "tool_context"),
    }
)
_AGENT_CALL_ARGUMENTS = _TRANSFER_ARGUMENTS | {
    *("query", "question", "prompt", "input", "request", "instruction", "instructions", "description"),
    *("expected_output", POSITIONAL_ARGUMENTS_KEY),
}
_WORD_BOUNDARY = re.compile(r"[ -]|(?<=[a-z])(?=[A-Z])")


class Handoff(NamedTuple):
    delegate: str  # empty if the telemetry does not name it
    is_execution: bool  # whether the call is an effect as well


def read_handoff(tool: str, content: Any) -> Handoff | None:
    """Return the hand-off that a call of `tool` with the arguments `content` makes, or None.

    A name alone is not proof, since `transfer_to_account` may move money. The arguments must be those of a
    hand-off or, if they were not reported, the name must end in "agent".
    """
    match = _match_tool_name(tool) if len(tool) <= MAX_TOOL_NAME_LENGTH else None
    if match is None:
        return None
    unwrapped = unwrap_arguments(content)
    arguments = unwrapped if type(unwrapped) is dict else {}
    argument_names = {_convert_to_snake_case(key): key for key in list(arguments)[:MAX_ARGUMENT_COUNT]}
    target = match["target"] or ""
    delegate_keys = [argument_names[name] for name in _DELEGATE_ARGUMENTS if name in argument_names]
    named_delegate = next(filter(None, (values.parse_label(arguments[key]) for key in delegate_keys)), "")
    delegate = named_delegate if target in ("", "agent") else values.parse_label(_get_suffix(tool, target))
    names_agent = not target or target.endswith("agent")
    if target == "user" or "human" in target.split("_"):  # asks a person, and starts no agent
        return None
    if match.re is _AGENT_CALL_TOOL:
        is_agent_call = names_agent or argument_names.keys() <= _AGENT_CALL_ARGUMENTS
        return Handoff(delegate, is_execution=True) if is_agent_call else None
    if not argument_names.keys() <= _TRANSFER_ARGUMENTS:
        return Handoff(delegate, is_execution=True) if named_delegate else None
    if type(unwrapped) is dict or names_agent:
        return Handoff(delegate, is_execution=False)
    return None


def _convert_to_snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name[:MAX_TOOL_NAME_LENGTH]).lower()


def _get_suffix(tool: str, target: str) -> str:
    """Return the end of `tool` that `target` matched, in its original spelling."""
    suffixes = (tool[index:] for index in range(len(tool) - 1, -1, -1))
    return next((suffix for suffix in suffixes if _convert_to_snake_case(suffix) == target), target)


@lru_cache(1024)
def _match_tool_name(tool: str) -> re.Match[str] | None:
    name = _convert_to_snake_case(tool)
    return _TRANSFER_TOOL.fullmatch(name) or _AGENT_CALL_TOOL.fullmatch(name)
