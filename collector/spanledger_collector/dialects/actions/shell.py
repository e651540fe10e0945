"""Summarizes a shell command as the programs it runs and the locators it names, without its other text."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile

from spanledger_audit.commands import TRUNCATION_MARKER, UNKNOWN_PROGRAM, is_self_contained
from spanledger_audit.paths import resolve_path
from spanledger_collector.dialects.actions import locators, syntax
from spanledger_collector.dialects.actions.arguments import AmbiguousOperand, ParsedArguments
from spanledger_collector.dialects.actions.programs import (
    AWS_VERBS,
    IGNORED_BUILTINS,
    PROGRAMS,
    SHELL_OPTIONS,
    SHELLS,
    UNREAD_TARGET_ARGUMENTS,
    ProgramSpec,
)
from spanledger_collector.dialects.actions.runners import (
    BACKGROUND_OPTIONS,
    DIRECTORY_OPTIONS,
    RUNNERS,
    WrappedCommand,
    extract_wrapped_command,
)
from spanledger_collector.dialects.actions.scripts import (
    list_code_variables,
    list_scripts,
    sanitize_script_path,
)
from spanledger_collector.dialects.actions.shell_state import ShellState, sanitize_directory

_DEFAULT_PROGRAM_SPEC = ProgramSpec()
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[[^\]]*\])?\+?=")
_PROGRAM_NAME = re.compile(
    r"(?=.{1,32}\Z)[a-z]{1,16}\d{0,3}(?:[._+-]+(?:[a-z]{1,16}\d{0,3}|\d{1,2}))*\+*|\.|[a-z]\d[a-z]+"
)
_AWS_OPERATION = re.compile(r"([a-z]+)(?:-[a-z]{1,20}[0-9]?){0,7}")
# A bin directory, except a project's ./bin.
_INSTALL_DIRECTORY = re.compile(r"(?!\./bin\Z).*/(?:s?bin|\.bin)")
_SYSTEM_DIRECTORY = re.compile(r"(?:/usr|/usr/local|/opt/homebrew|/snap)?/s?bin")
_PACKAGE_DIRECTORY = re.compile(r"(?:.*/)?(?:\.?venv/bin|node_modules/\.bin)")
_DECLARATION_BUILTINS = ("export", "declare", "local", "readonly")
_XARGS_REPLACE_OPTIONS = ("-I", "-i", "--replace")
_STATE_CHANGE = re.compile(r"cd|pushd|popd|(?<![&>])&(?![&>])")
_SED_SUFFIX = re.compile(r"[\w.~-]+")
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")
# What emitters put in place of the part of a long value that they omit.
_EMITTER_TRUNCATION = re.compile(
    r"(?:…|\.\.\.) ?[\[(<]\+?\d+ (?:more )?(?:char|byte)"
    r"|[\[(<…](?:[\w. ]{1,24})?truncated\b|…\Z|\A.{200,}[^/]\.\.\.\Z",
    re.IGNORECASE | re.DOTALL,
)
_NOT_FILES = ("-", "{}", "/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr")


class CommandSummary:
    """The `actions` and `targets` of `command`, a script or an argv list, in order and with duplicates.

    Relative paths are resolved against `directory` and any `cd` before them.
    """

    def __init__(self, command: str | list[str], directory: str = "") -> None:
        self.final_directory = self._directory = directory
        self.has_background_job = False
        self.unresolved_targets: list[str] = []  # the paths that were resolved, as written
        self.actions: list[str] = []
        self.targets: list[str] = []
        self.scripts: list[str] = []  # the code that it runs but that was not read; see `list_scripts`
        self.has_omitted_targets = False  # an operand is computed at run time, or was unsafe to store
        self._budget = syntax.ParseBudget()
        self._is_script = isinstance(command, str)
        if isinstance(command, str):
            self._add_script(command, 0)
        else:
            self._add_command(syntax.SimpleCommand(command[: syntax.MAX_STEPS]), 0)
            if len(command) > syntax.MAX_STEPS:
                self.actions.append(TRUNCATION_MARKER)
        if self._budget.has_skipped_substitution:
            self.scripts.append(UNKNOWN_PROGRAM)
        if any(map(_is_truncated_by_emitter, [command] if isinstance(command, str) else command)):
            self.scripts.append(TRUNCATION_MARKER)
        self.has_omitted_targets |= (
            "xargs" in command or "find" in self.actions or "find -delete" in self.actions
        )

    def _add_script(self, text: str, depth: int) -> None:
        commands, is_complete = syntax.split_commands(text, self._budget, depth)
        if _STATE_CHANGE.search(text):
            self._add_commands_with_state(commands, depth)
        else:
            for command in commands:
                self._add_command(command, depth)
        if not is_complete:
            self.actions.append(TRUNCATION_MARKER)

    def _add_commands_with_state(self, commands: list[syntax.SimpleCommand], depth: int) -> None:
        initial_directory = self._directory
        state = ShellState(initial_directory)
        for command in commands:
            self._directory = state.get_directory(command.subshells)
            self._add_command(command, depth)
            state.apply_command(command, *_parse_invocation(command.words)[1:])
        self._directory = initial_directory
        self.has_background_job |= state.has_background_job
        if depth == 0:
            self.final_directory = state.get_directory()

    def _add_command(self, command: syntax.SimpleCommand, depth: int) -> None:
        directory, name, arguments = _parse_invocation(command.words)
        is_project_program = bool(directory) and not _INSTALL_DIRECTORY.fullmatch(directory)
        if directory and not _is_installed_program(directory, name):
            self.scripts.append(sanitize_script_path(f"{directory}/{name}"))
        prefix_length = len(command.words) - (0 if name in _DECLARATION_BUILTINS else len(arguments))
        self.scripts += list_code_variables(command.words[:prefix_length])
        if depth > syntax.MAX_DEPTH:
            self.actions.append(TRUNCATION_MARKER)
        elif is_project_program and not PROGRAMS.get(name, _DEFAULT_PROGRAM_SPEC).subcommands:
            # A project's `./watch` or `scripts/test` is not the system program of that name.
            script_count = len(self.scripts)
            self._add_unlisted_program(name, arguments)
            del self.scripts[script_count:]  # its path names it
        elif (runner := RUNNERS.get(name)) and (
            wrapped_command := extract_wrapped_command(runner, arguments)
        ):
            if runner.is_action:
                self._add_runner(f"{name} {wrapped_command.subcommand}".rstrip(), wrapped_command.words)
            self._add_wrapped_command(name, wrapped_command, command.stdin_text, depth + 1)
        elif name == "find":
            self._add_find_command(arguments, depth + 1)
        elif name in PROGRAMS:
            self._add_program(name, PROGRAMS[name], arguments)
        elif name in SHELLS and (script := _get_shell_script(arguments, command)):
            self._add_nested_script(f"{name} {UNKNOWN_PROGRAM}", script, depth + 1)
        elif name == "eval":
            self._add_nested_script(UNKNOWN_PROGRAM, " ".join(arguments), depth + 1)
        elif name not in IGNORED_BUILTINS:
            self._add_unlisted_program(name, arguments)
        if command.redirect_paths:
            self._add_paths(command.redirect_paths)

    def _add_wrapped_command(self, runner: str, command: WrappedCommand, stdin_text: str, depth: int) -> None:
        words, options, initial_directory = command.words, command.options, self._directory
        if runner == "xargs" and options.keys().isdisjoint(_XARGS_REPLACE_OPTIONS):
            words = [*words, syntax.WordSplitExpansion(syntax.EXPANSION_PLACEHOLDER)]
        elif runner == "xargs" and any(word.rpartition("/")[2] in SHELLS for word in words):
            self.scripts.append(UNKNOWN_PROGRAM)  # its input becomes part of the shell's script
        for option, value in options.items():
            self.has_background_job |= option in BACKGROUND_OPTIONS.get(runner, ())
            if option in DIRECTORY_OPTIONS.get(runner, ()):
                self._directory = resolve_path(initial_directory, sanitize_directory(value))
        self._add_command(syntax.SimpleCommand(words, stdin_text=stdin_text), depth)
        self._directory = initial_directory

    def _add_runner(self, action: str, words: list[str]) -> None:
        self.actions.append(action)
        if words and words[0] in IGNORED_BUILTINS:  # as in `pdm run test`, a project's script
            self.scripts.append(f"{action} {words[0]}")

    def _add_nested_script(self, script_name: str, text: str, depth: int) -> None:
        """Add the commands in `text`, and `script_name` if an outer shell may have expanded more into it."""
        if (depth > 1 or self._is_script) and _has_expansion(text):
            self.scripts.append(script_name)
        self._add_script(text, depth)

    def _add_find_command(self, arguments: list[str], depth: int) -> None:
        self.actions.append("find -delete" if "-delete" in arguments else "find")
        self._add_paths(takewhile(lambda word: not word.startswith(("-", "(", "!")), arguments))
        words = iter(arguments)
        for word in words:
            if word in _FIND_ACTIONS:
                self._add_command(syntax.SimpleCommand(list(_take_find_command(words))), depth)

    def _add_unlisted_program(self, name: str, arguments: list[str]) -> None:
        self._add_program(
            name if _PROGRAM_NAME.fullmatch(name) else UNKNOWN_PROGRAM, _DEFAULT_PROGRAM_SPEC, arguments
        )

    def _add_program(self, name: str, program: ProgramSpec, words: list[str]) -> None:
        text = "".join(words) if program.operand_kind != "text" else ""
        self.has_omitted_targets |= _has_expansion(text)
        if pattern := UNREAD_TARGET_ARGUMENTS.get(name):
            self.has_omitted_targets |= bool(pattern.search("\n".join(words)))
        # Fast path: every locator except a path contains a colon, so most commands need no argument parsing.
        has_address = ":" in text
        if not (has_address or program.subcommands or program.operand_kind == "paths"):
            self.actions.append(name)
            self.scripts += list_scripts([name], words)
            return
        arguments = ParsedArguments(program, words)
        operands = arguments.operands

        action = [name]
        while (
            operands
            and len(action) <= program.subcommand_depth
            and _is_subcommand(program, action, operands[0])
        ):
            action.append(operands.pop(0))
        self.actions.append(" ".join(action))
        self.scripts += list_scripts(action, words)

        subcommand = "" if isinstance(action[-1], AmbiguousOperand) else action[-1]
        if program.operand_kind == "paths" or subcommand in program.path_subcommands:
            definite_operands = [word for word in operands if not isinstance(word, AmbiguousOperand)]
            skip_count = (
                _count_sed_script_operands(definite_operands, arguments.options)
                if name == "sed"
                else program.skipped_operand_count
            )
            self.has_omitted_targets |= len(definite_operands) < len(operands)
            initial_directory = self._directory
            if name == "git":
                self._directory = _resolve_git_directory(initial_directory, words)
            self._add_paths(_skip_operands(skip_count, definite_operands))
            self._directory = initial_directory
        elif has_address:
            first_index = len(self.targets)
            takes_addresses = program.operand_kind == "remotes" or subcommand in program.remote_subcommands
            for word in operands:
                is_remote = takes_addresses and not isinstance(word, AmbiguousOperand)
                self.targets.append(
                    locators.sanitize_remote_address(word)
                    if is_remote
                    else locators.sanitize_cloud_resource(word)
                )
            self.targets += (locators.sanitize_cloud_resource(value) for _, value in arguments.values)
            address_count = sum(("://" in word or "arn:" in word) and " " not in word for word in words)
            self.has_omitted_targets |= sum(map(bool, self.targets[first_index:])) < address_count
        if action[1:2] == ["s3api"] and (bucket := (option_values := dict(arguments.values)).get("--bucket")):
            key = option_values.get("--key")
            self.targets.append(locators.sanitize_uri(f"s3://{bucket}{f'/{key}' if key else ''}"))

    def _add_paths(self, words: Iterable[str]) -> None:
        for word in words:
            if word not in _NOT_FILES:
                path = locators.sanitize_path(word)
                self.targets.append(resolve_path(self._directory, path))
                if self.targets[-1] != path:
                    self.unresolved_targets.append(path)
                self.has_omitted_targets |= not path


def _is_installed_program(directory: str, name: str) -> bool:
    """Return whether `name` in `directory` can be taken for the program that `name` alone runs."""
    if _PACKAGE_DIRECTORY.fullmatch(directory):
        is_wrapper = name in RUNNERS and not RUNNERS[name].is_action
        return not (is_wrapper or is_self_contained(name) or name in SHELLS or name in IGNORED_BUILTINS)
    return bool(_SYSTEM_DIRECTORY.fullmatch(directory))


def _resolve_git_directory(directory: str, arguments: list[str]) -> str:
    """Return `directory` after each `-C` option in Git's `arguments`."""
    for option, value in pairwise(arguments):
        if option == "-C":
            directory = resolve_path(directory, sanitize_directory(value))
    return directory


def _has_expansion(text: str) -> bool:
    return "$" in text or syntax.EXPANSION_PLACEHOLDER in text


def _is_truncated_by_emitter(text: str) -> bool:
    has_marker = "…" in text or "..." in text or "truncated" in text.lower()
    return has_marker and bool(_EMITTER_TRUNCATION.search(text))


def _parse_invocation(words: list[str]) -> tuple[str, str, list[str]]:
    """Return the program's directory, name and arguments, skipping leading keywords and assignments."""
    for word_number, word in enumerate(words, 1):
        if word == "function" or (word_number == 2 and words[0] == "function"):
            continue  # its body may start on the same line
        if word not in syntax.KEYWORDS and not ("=" in word and _ASSIGNMENT.match(word)):
            directory, _, name = word.rpartition("/")
            is_text = (
                "://" in word or "=" in word or (" " in word and not _INSTALL_DIRECTORY.fullmatch(directory))
            )
            return directory, UNKNOWN_PROGRAM if is_text else name, words[word_number:]
    return "", ":", []


def _take_find_command(words: Iterator[str]) -> Iterator[str]:
    """Consume and yield the command after find's `-exec` or a similar action, up to its terminator."""
    previous = ""
    for word in words:
        if word == ";" or (previous, word) == ("{}", "+"):
            return
        yield (previous := word)


def _get_shell_script(arguments: list[str], command: syntax.SimpleCommand) -> str:
    """Return the script that a shell receives with -c or on standard input, or "" if it is unknown."""
    words, has_command_option = iter(arguments), False
    for word in words:
        if not word.startswith(("-", "+")):
            # Without -c, this is a script file followed by its arguments.
            return word if has_command_option else ""
        if word not in ("-", "--"):
            option = SHELL_OPTIONS.parse_option(word)
            if not option.is_known:
                return ""
            has_command_option |= "-c" in option.names
            if option.consumes_next_word:
                next(words, None)
    return command.stdin_text


def _skip_operands(skip_count: int, operands: list[str]) -> list[str]:
    """Drop the first `skip_count` operands. A split expansion may contain options, so it is not counted."""
    index = 0
    while skip_count and index < len(operands):
        skip_count -= not isinstance(operands[index], syntax.WordSplitExpansion)
        index += 1
    return operands[index:]


def _count_sed_script_operands(operands: list[str], options: set[str]) -> int:
    """Return the number of operands before sed's files. BSD sed takes a suffix after -i, then the script."""
    if not PROGRAMS["sed"].options.value_options.isdisjoint(options):  # -e and -f supply the script
        return 0
    return 2 if "-i" in options and len(operands) > 2 and _SED_SUFFIX.fullmatch(operands[0]) else 1


def _is_subcommand(program: ProgramSpec, action: list[str], word: str) -> bool:
    if action[0] == "aws" and len(action) == 2:
        operation = _AWS_OPERATION.fullmatch(word)
        return operation is not None and operation[1] in AWS_VERBS
    return word in program.subcommands
