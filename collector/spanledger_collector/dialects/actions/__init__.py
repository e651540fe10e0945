"""Derives a tool call's action and targets from its arguments, before the privacy filter drops them.

For example, `aws s3 rb s3://logs --force` has the action "aws s3 rb" and the target "s3://logs". Both are
stored, so neither may contain free text. Start at `ActionExtractor.annotate_call`.

- shell.py: summarizes a shell command, using the parsers in syntax.py, arguments.py and options.py.
- shell_state.py: follows `cd` and background jobs through a script.
- resources.py: finds cloud resources in the arguments of a tool whose parameters are unknown.
- programs.py, runners.py: the known programs, and those that run another program.
- scripts.py: names the code that a command runs but does not contain.
- locators.py: removes credentials and other content from paths, URIs and ARNs.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from spanledger_audit.commands import TRUNCATION_MARKER, UNKNOWN_PROGRAM, is_shell_tool
from spanledger_audit.events import ACTION_SEPARATOR, ArgumentsStatus, Facts
from spanledger_collector.dialects import values
from spanledger_collector.dialects.actions import locators
from spanledger_collector.dialects.actions.shell import CommandSummary
from spanledger_collector.dialects.actions.shell_state import sanitize_directory
from spanledger_collector.dialects.settings import DialectSettings
from spanledger_collector.dialects.tool_arguments import (
    POSITIONAL_ARGUMENTS_KEY,
    list_argument_objects,
    unwrap_arguments,
)
from spanledger_collector.observations import ObservedEvent

MAX_ACTIONS = 32
MAX_TARGETS = 64
MAX_SEARCHED_OUTPUT_LENGTH = 256 * 1024  # characters at each end of a command's output

_COMMAND_ARGUMENTS = ("full_command", "command", "cmd", "command_line", "commands", "script")
_DIRECTORY_ARGUMENTS = ("workdir", "cwd", "dir_path", "directory", "working_directory")
_BACKGROUND_ARGUMENTS = (
    "run_in_background",
    "is_background",
    "isBackground",
    "background",
    "async",
    "detach",
)
_BACKGROUND_MODES = ("async", "background", "detached")
_COMMAND_KEY = re.compile(r"(?:\w*_|[a-z]+(?=[A-Z]))?(?i:commands?|cmd|script|argv)(?:_line|Line)?|code")
_UNNAMED_ARGUMENTS = ("__arg1", "input", "tool_input")  # what frameworks call a tool's only parameter
# Truncated JSON, a redaction marker, or `str` of a Pydantic model, which would parse as an assignment.
_NO_COMMAND = re.compile(r'\s*+[{\["_<]|(?:\w+=\S*+ ){0,8}(?:commands?|cmd|script)=')
_MAX_PLACEHOLDER_LENGTH = 64
_PLACEHOLDER = re.compile(
    r"\W*|null|n/a|[\W_]+(?:redacted|elided|omitted|hidden|masked|not spec)[\w\W]*", re.IGNORECASE
)
# An argument, in JSON or a Python repr, whose name suggests code and whose value is a list, a path or
# several words.
_CODE_ARGUMENT = re.compile(
    r"""(?:["'](?:script|code|argv)|(?:["'_][cC]|[a-z]C)(?:ommands?|md)(?:_line|Line)?)\\*+["']:\s*+"""
    r"""(?:\[|\\*+["']\s*+[^\s"'(/]*+[\s(/])"""
)
# Git's summary line, "[main (root-commit) 8adfa21] subject", which may be inside JSON text.
_COMMIT_SUMMARY = re.compile(
    r"\[(?:detached HEAD|[^\s\[\]]{1,255}) (?:\([\w -]{1,40}\) )?([0-9a-f]{7,64})\] [^\n\\]*"
)


class ActionExtractor:
    """Derives actions and targets for shell tools, built-in tools, and the tools in `settings.targets`."""

    def __init__(self, settings: DialectSettings, built_in_arguments: Mapping[str, tuple[str, ...]]) -> None:
        self._enabled = settings.actions
        self._shell_tools = frozenset(settings.shell_tools)
        self._built_in_arguments = built_in_arguments
        self._tenant_arguments: dict[str, tuple[str, ...]] = {}
        for tool_targets in settings.targets:
            self._tenant_arguments[tool_targets.tool] = (
                self._tenant_arguments.get(tool_targets.tool, ()) + tool_targets.arguments
            )

    def is_shell(self, tool: str) -> bool:
        return tool in self._shell_tools or is_shell_tool(tool)

    def annotate_call(self, call: ObservedEvent) -> str | None:
        """Set the action and targets of `call` from its arguments, and record what they leave unknown.

        Returns the id of the Git commit that the call made, "" if it may have made one whose id is not in its
        output, or None if it made none.
        """
        facts, tool = call.facts, call.facts.tool
        facts.is_shell = is_shell = self.is_shell(tool)
        if not (is_shell or tool in self._tenant_arguments or tool in self._built_in_arguments):
            if call.arguments is not None:
                facts.arguments_status = _get_arguments_status(call.arguments) if self._enabled else "missing"
            return None

        unwrapped = unwrap_arguments(call.arguments)
        argument_objects = list_argument_objects(unwrapped)
        actions: list[str] = []
        targets: list[str] = []
        if tool in self._built_in_arguments:
            targets += map(
                locators.sanitize_path, _get_argument_values(argument_objects, self._built_in_arguments[tool])
            )
        if tool in self._tenant_arguments:
            targets += map(
                _sanitize_tenant_target, _get_argument_values(argument_objects, self._tenant_arguments[tool])
            )
        summary = None
        if is_shell and (command := _find_command(tool, unwrapped, argument_objects)):
            directory = _find_directory(argument_objects)
            summary = CommandSummary(command, directory)
            # Claude Code reports its one command under several keys, some of them truncated.
            if facts.dialect != "claude-code" and _has_several_commands(argument_objects):
                summary.scripts.append(UNKNOWN_PROGRAM)
            is_background = _has_background_flag(argument_objects)
            if self._enabled and not (directory or is_background):
                facts.directory_change = str(summary.final_directory)
            if self._enabled and summary.unresolved_targets and not facts.targets:
                facts.unresolved_targets = _deduplicate_and_truncate(summary.unresolved_targets, MAX_TARGETS)
            if (
                (is_background or summary.has_background_job)
                and facts.status == "ok"
                and facts.basis != "declared"
            ):
                facts.status = "unknown"  # the shell reports only that the job was launched
            actions = summary.actions
            targets += summary.targets
        self.set_action_and_targets(facts, actions, targets)
        if not is_shell:
            is_read = self._enabled and argument_objects and call.arguments != "{}" and all(targets)
            facts.arguments_status = "read" if is_read else "targets_missing"
        elif summary and self._enabled:
            facts.arguments_status = "targets_partial" if summary.has_omitted_targets else "read"
            # A declared action replaces the derived one, so the rules do not see these commands.
            recorded_commands = facts.action.split(ACTION_SEPARATOR)
            replaced_commands = [action for action in actions if action not in recorded_commands]
            facts.scripts = _deduplicate_and_truncate(summary.scripts + replaced_commands, MAX_ACTIONS)
        return _find_commit_version(call) if "git commit" in actions else None

    def set_action_and_targets(
        self, facts: Facts, actions: Iterable[str] = (), targets: Iterable[str] = ()
    ) -> None:
        """Set `facts.action` and `facts.targets`, unless already set or `dialects.actions` is false."""
        if self._enabled:
            if actions and not facts.action:
                facts.action = ACTION_SEPARATOR.join(_deduplicate_and_truncate(actions, MAX_ACTIONS))
            if targets and not facts.targets:
                facts.targets = _deduplicate_and_truncate(targets, MAX_TARGETS)


def _deduplicate_and_truncate(items: Iterable[str], limit: int) -> tuple[str, ...]:
    """Return plain `str` values, because msgspec cannot encode the parsers' subclasses of `str`."""
    unique_items = tuple(map(str, dict.fromkeys(filter(None, items))))
    return unique_items if len(unique_items) <= limit else (*unique_items[:limit], TRUNCATION_MARKER)


def _get_arguments_status(arguments: Any) -> ArgumentsStatus:
    """Classify the `arguments` of a tool that is not a shell, without parsing them."""
    text = arguments if type(arguments) is str else str(arguments)
    if text == "{}":
        return ""  # the checks know which emitter sends this instead of the arguments
    if len(text) <= _MAX_PLACEHOLDER_LENGTH and _PLACEHOLDER.fullmatch(text):
        return "missing"
    has_code_word = (
        "ommand" in text
        or "cmd" in text
        or "Cmd" in text
        or "script" in text
        or "code" in text
        or "argv" in text
    )
    if has_code_word and _CODE_ARGUMENT.search(text):
        return "code"
    return "targets_partial" if "s3://" in text or "gs://" in text or "arn:aws" in text else "read"


def _has_background_flag(argument_objects: list[dict[str, Any]]) -> bool:
    return any(arguments.get("mode") in _BACKGROUND_MODES for arguments in argument_objects) or any(
        values.parse_boolean(arguments[name])
        for arguments in argument_objects
        for name in _BACKGROUND_ARGUMENTS
        if name in arguments
    )


def _has_several_commands(argument_objects: list[dict[str, Any]]) -> bool:
    """Return whether `argument_objects` have different values under keys that name a command."""
    commands = {
        str(value)
        for arguments in argument_objects
        for key, value in arguments.items()
        if value and type(value) in (str, list) and _COMMAND_KEY.fullmatch(str(key))
    }
    return len(commands) > 1


def _find_directory(argument_objects: list[dict[str, Any]]) -> str:
    """Return the working directory in a shell tool's arguments, or "" if it is the default."""
    for arguments in argument_objects:
        for name in _DIRECTORY_ARGUMENTS:
            if type(directory := arguments.get(name)) is str and directory not in ("", "."):
                return sanitize_directory(directory)
    return ""


def _find_command(tool: str, unwrapped: Any, argument_objects: list[dict[str, Any]]) -> str | list[str]:
    """Return the command line or argv in a shell tool's arguments, or "" if none is certain."""
    for arguments in argument_objects:
        if command := _get_command(arguments):
            return command
    if not argument_objects:
        if _is_argv(unwrapped) and len(unwrapped) > 1 and " " not in unwrapped[0] + unwrapped[1]:
            return list(unwrapped)
        return _get_unnamed_command(tool, unwrapped if type(unwrapped) is list else [unwrapped])
    arguments = argument_objects[-1]
    if type(positional := arguments.get(POSITIONAL_ARGUMENTS_KEY, arguments.get("args"))) is list:
        return (
            _find_command(tool, positional, [])
            if "args" in arguments
            else _get_unnamed_command(tool, positional)
        )
    return _get_unnamed_command(tool, [arguments.get(key) for key in _UNNAMED_ARGUMENTS])


def _get_unnamed_command(tool: str, unnamed_values: list[Any]) -> str | list[str]:
    """Return the only one of `unnamed_values` that can be a command. Of several, any may be a path."""
    commands = [value for value in unnamed_values if _is_argv(value) or _get_bare_command(tool, value)]
    return commands[0] if len(commands) == 1 else ""


def _is_argv(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(word) is str for word in value)


def _get_command(arguments: dict[str, Any]) -> str | list[str]:
    if type(arguments.get("action")) is dict:  # OpenAI's own shell tools
        arguments = arguments["action"] | arguments
    for key in _COMMAND_ARGUMENTS:
        command = arguments.get(key)
        if type(command) is str:
            words: Any = arguments.get("args") or arguments.get("arguments")  # may be a separate parameter
            if _is_argv(words):
                return f"{command} {shlex.join(words)}"
            return f"{command} {words}" if type(words) is str else command
        if type(command) is list and all(type(word) is str for word in command):
            return "\n".join(command) if key == "commands" else command
    return ""


def _get_bare_command(tool: str, content: Any) -> str:
    """Return `content` if it is a plain command string, which a tool with one parameter may receive.

    Codex's `exec` is excluded, because its plain string is JavaScript.
    """
    is_bare = type(content) is str and tool != "exec" and not _NO_COMMAND.match(content)
    return content if is_bare else ""


def _get_argument_values(argument_objects: list[dict[str, Any]], names: tuple[str, ...]) -> list[str]:
    texts = []
    for arguments, name in product(argument_objects, names):
        value: Any = arguments
        for key_part in (name,) if name in arguments else name.split("."):
            value = value.get(key_part) if type(value) is dict else None
        items = value[: MAX_TARGETS + 1] if type(value) is list else [value]
        texts += [text for item in items if (text := values.parse_text(item))]
    return texts


def _sanitize_tenant_target(word: str) -> str:
    if "://" in word:
        return locators.sanitize_uri(word)
    return word if len(word) <= locators.MAX_LOCATOR_LENGTH and word.isprintable() else ""


def _find_commit_version(call: ObservedEvent) -> str | None:
    output = "" if call.result is None else str(call.result)
    if len(output) > 2 * MAX_SEARCHED_OUTPUT_LENGTH:
        output = output[:MAX_SEARCHED_OUTPUT_LENGTH] + output[-MAX_SEARCHED_OUTPUT_LENGTH:]
    if versions := _COMMIT_SUMMARY.findall(output):
        return str(versions[-1])
    return None if call.facts.status == "error" else ""
