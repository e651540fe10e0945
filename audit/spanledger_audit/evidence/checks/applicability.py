"""Decides whether a rule that does not match an effect could match what the telemetry omits of it."""

import posixpath
import re
from functools import cache, lru_cache
from typing import NamedTuple

from spanledger_audit.commands import (
    TRUNCATION_MARKER,
    UNKNOWN_PROGRAM,
    has_subcommands,
    is_interpreter_tool,
    is_self_contained,
    is_shell_tool,
)
from spanledger_audit.events import ACTION_SEPARATOR, Facts
from spanledger_audit.evidence.checks.findings import InconclusiveReason
from spanledger_audit.evidence.checks.rules import Rules, matches_any_name
from spanledger_audit.paths import is_relative_path
from spanledger_audit.placeholders import PLACEHOLDER_PATTERN

_UNNAMED_TOOLS = ("", "mcp_tool")  # Claude Code gives every MCP tool that name unless it logs tool details
_TOOL_PATTERN = re.compile(r"[\w*?-]+")  # any other pattern is taken to be about actions or targets
_COMMAND_PATTERN = re.compile(r"[\w*?.-]+(?: [\w*?-]+)+")
# The commands that can change everything under a directory or a bucket that they name.
_RECURSIVE_COMMAND = re.compile(
    r"rm|mv|cp|chmod|chown|chgrp|rsync|scp|git (?:rm|mv|restore)|(?:aws s3|gsutil) (?:rb|rm|mv|cp|r?sync)"
)
_TOOL_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+")
_LITERAL_PREFIX = re.compile(rf"[^*?\[{{${TRUNCATION_MARKER}]*")
# For records without `arguments_status`: the keys from which the first release read arguments, each with the
# size in bytes of the placeholder that an emitter sends there when its content capture is off.
_PLACEHOLDER_SIZES = {
    "input.value": len("__REDACTED__"),
    "gcp.vertex.agent.tool_call_args": len("{}"),
    **dict.fromkeys(("gen_ai.tool.call.arguments", "traceloop.entity.input", "ai.toolCall.args"), 0),
    **dict.fromkeys(("arguments", "function_args", "tool_arguments", "tool_input"), 0),
}


class EvidenceGap(NamedTuple):
    """Why an effect cannot be judged."""

    reason: InconclusiveReason
    names: tuple[str, ...] = ()  # the commands that `trusted_commands` would have to match


def find_evidence_gap(patterns: tuple[str, ...], facts: Facts, rules: Rules) -> EvidenceGap | None:
    """Return why `patterns`, which do not match `facts`, could still apply. None if they cannot."""
    if gap := find_unread_command(facts, rules):
        return gap
    if commands := _list_untrusted(_list_partial_matches(patterns, facts), rules):
        return EvidenceGap("partial_match", commands)
    is_command = _has_command(facts)
    if not is_command and matches_any_name(rules.trusted_commands, (facts.tool,)):
        return None
    if not is_command and _is_named_after_command(facts.tool, patterns):
        return EvidenceGap("partial_match", (facts.tool,))
    if (facts.tool in _UNNAMED_TOOLS and not facts.action) or PLACEHOLDER_PATTERN.search(facts.tool):
        return EvidenceGap("tool_not_reported")
    target_patterns = _select_target_patterns(patterns)
    if not (is_command or facts.targets or _has_arguments(facts)):
        could_match = (
            facts.arguments_status == "targets_missing"  # its targets can have any shape
            or target_patterns
            or not (facts.action or all(map(_TOOL_PATTERN.fullmatch, patterns)))
        )
        return EvidenceGap("arguments_not_reported") if could_match else None
    # A dialect may derive a tool's targets after its arguments were classified.
    is_partial = facts.arguments_status == "targets_partial" and (is_command or not facts.targets)
    if (target_patterns and is_partial) or any(
        _could_expand_to(target, pattern) for pattern in target_patterns for target in facts.targets
    ):
        return EvidenceGap("target_not_read")
    if target_patterns and any(map(_RECURSIVE_COMMAND.fullmatch, facts.action.split(ACTION_SEPARATOR))):
        targets = (*facts.targets, *facts.unresolved_targets)
        if any(_could_contain(target, pattern) for pattern in target_patterns for target in targets):
            return EvidenceGap("target_not_read")
    return None


def find_unread_command(facts: Facts, rules: Rules) -> EvidenceGap | None:
    """Return why the effect with `facts` may have run a command that its action omits, or None."""
    if not _has_command(facts):
        is_interpreter = facts.arguments_status == "code" or is_interpreter_tool(facts.tool)
        tools = _list_untrusted([facts.tool], rules) if is_interpreter else ()
        return EvidenceGap("script_not_read", tools) if tools else None
    # A command of builtins alone, such as `cd`, is read and has no action.
    is_read = facts.arguments_status in ("read", "targets_partial")
    if not (is_read or facts.action):
        return EvidenceGap("command_not_reported")
    if TRUNCATION_MARKER in facts.action or TRUNCATION_MARKER in facts.scripts:
        return EvidenceGap("command_truncated")
    commands = facts.action.split(ACTION_SEPARATOR)
    scripts = facts.scripts if is_read else [name for name in commands if not is_self_contained(name)]
    if UNKNOWN_PROGRAM in scripts:
        return EvidenceGap("command_not_read")
    untrusted_scripts = _list_untrusted(list(scripts), rules)
    return EvidenceGap("script_not_read", untrusted_scripts) if untrusted_scripts else None


def _has_command(facts: Facts) -> bool:
    return facts.is_shell or is_shell_tool(facts.tool)


def _has_arguments(facts: Facts) -> bool:
    if facts.arguments_status:
        return facts.arguments_status not in ("missing", "targets_missing")
    return any(
        key in facts.attributes or (key in facts.content and facts.content[key][1] not in (0, size))
        for key, size in _PLACEHOLDER_SIZES.items()
    )


def _list_untrusted(names: list[str], rules: Rules) -> tuple[str, ...]:
    return tuple(name for name in names if not matches_any_name(rules.trusted_commands, (name,)))


def _list_partial_matches(patterns: tuple[str, ...], facts: Facts) -> list[str]:
    """Return the commands that agree with a pattern until either one ends.

    An action omits options and unlisted subcommands, so `git` may be `git push`, and `git push` may be
    `git push --force`. Conversely, `kubectl delete pod` is a `kubectl delete`.
    """
    if not (facts.action and _has_command(facts)):
        return []
    return [
        command
        for command in facts.action.split(ACTION_SEPARATOR)
        if any(_have_matching_prefix(pattern.split(), command.split()) for pattern in patterns)
        or (_may_omit_subcommand(command, facts) and _could_match_subcommand(patterns, command))
    ]


def _may_omit_subcommand(command: str, facts: Facts) -> bool:
    """Return whether `command` has no subcommand, or may have a further one that is computed at run time."""
    program, _, subcommand = command.partition(" ")
    has_variable = facts.arguments_status == "targets_partial"
    return has_subcommands(program) and (not subcommand or (has_variable and program != "git"))


def _could_match_subcommand(patterns: tuple[str, ...], command: str) -> bool:
    """Return whether a pattern such as `*push*` has a wildcard that can span the rest of `command`."""
    return any(
        "*" in pattern and "_" not in pattern and command.startswith(_get_literal_prefix(pattern))
        for pattern in patterns
        if pattern not in _select_target_patterns(patterns)
    )


@lru_cache(2048)
def _is_named_after_command(tool: str, patterns: tuple[str, ...]) -> bool:
    """Return whether the last words of `tool` agree with a command pattern until either one ends.

    The tools `git` and `mcp__repo__git_push` may run `git push`, and `use_aws` may run `aws s3 rb`.
    """
    words = [word.lower() for word in _TOOL_WORD.findall(tool)]
    return any(
        pattern_words[0] == word and _have_matching_prefix(pattern_words, words[index:])
        for pattern_words in map(str.split, filter(_COMMAND_PATTERN.fullmatch, patterns))
        for index, word in enumerate(words)
    )


def _have_matching_prefix(pattern_words: list[str], words: list[str]) -> bool:
    return all(
        matches_any_name((pattern_word,), (word,))
        for pattern_word, word in zip(pattern_words, words, strict=False)
    )


@cache
def _select_target_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        pattern
        for pattern in patterns
        if pattern != f"[{UNKNOWN_PROGRAM}]"
        and not (_TOOL_PATTERN.fullmatch(pattern) or _COMMAND_PATTERN.fullmatch(pattern))
    )


def _could_expand_to(target: str, pattern: str) -> bool:
    """Return whether `target` has a variable, a wildcard or an omission that `pattern` could match."""
    prefix, pattern_prefix = _get_literal_prefix(target), _get_literal_prefix(pattern)
    if prefix == target:
        return False
    if ":" in pattern_prefix and ":" not in target and target[len(prefix)] in "*?[":
        return False  # a wildcard in a file path does not expand to a URI or an ARN
    return prefix.startswith(pattern_prefix) or pattern_prefix.startswith(prefix)


def _could_contain(target: str, pattern: str) -> bool:
    """Return whether `pattern` could match a path under `target`, if that is a directory."""
    path = target if ":" in target else posixpath.normpath(target)
    if path.rpartition("/")[2] in (".", ".."):
        return is_relative_path(pattern)
    segments, pattern_segments = path.rstrip("/").split("/"), pattern.split("/")
    # A leading wildcard would make every file a possible directory.
    return (
        not pattern.startswith("*")
        and len(segments) < len(pattern_segments)
        and _have_matching_prefix(pattern_segments, segments)
    )


def _get_literal_prefix(text: str) -> str:
    match = _LITERAL_PREFIX.match(text)
    return match[0] if match else ""
