"""Follows the working directory and the background jobs through the commands of one shell script."""

import re

from spanledger_audit.paths import UNKNOWN_DIRECTORY, resolve_path
from spanledger_collector.dialects.actions import locators
from spanledger_collector.dialects.actions.syntax import SimpleCommand

_DIRECTORY_COMMAND = re.compile(r"\b(?:cd|pushd|popd)\b")
_PIPES = ("|", "|&")
_LIST_OPERATORS = ("&&", "||", *_PIPES)
_BLOCK_STARTS = frozenset({"if", "while", "until", "for", "select", "case", "{", "function"})
_BLOCK_ENDS = frozenset({"fi", "done", "esac", "}"})


def sanitize_directory(word: str) -> str:
    """Return `word` if it is a literal path, else UNKNOWN_DIRECTORY."""
    is_literal = word != "-" and ":" not in word and not any(character in word for character in "*?[")
    return (is_literal and locators.sanitize_path(word)) or UNKNOWN_DIRECTORY


class ShellState:
    """The state of a script that starts in `directory`. Call `apply_command` for each command, in order."""

    def __init__(self, directory: str) -> None:
        self.has_background_job = False  # one that no later `wait` waits for
        self._directories: dict[tuple[int, ...], str] = {(): directory}  # by `SimpleCommand.subshells`
        self._list_start_directories: dict[tuple[int, ...], str] = {}
        self._previous_operator = ""
        self._block_depth = 0

    def get_directory(self, subshells: tuple[int, ...] = ()) -> str:
        """Return the current directory within `subshells`. A subshell starts in its parent's."""
        while subshells not in self._directories:
            subshells = subshells[:-1]
        return self._directories[subshells]

    def apply_command(self, command: SimpleCommand, name: str, arguments: list[str]) -> None:
        """Update the state after `command`, which runs the program `name` with `arguments`."""
        scope, operator = command.subshells, command.operator
        directory = self.get_directory(scope)
        self._list_start_directories.setdefault(scope, directory)
        for word in command.words:
            if word not in ("then", "else", "do") and word not in _BLOCK_STARTS | _BLOCK_ENDS:
                break
            self._block_depth += (word in _BLOCK_STARTS) - (word in _BLOCK_ENDS)
        if name in ("builtin", "command") and arguments:
            name, *arguments = arguments

        if name == "wait":
            self.has_background_job = False
        elif name == "eval" and _DIRECTORY_COMMAND.search(" ".join(arguments)):
            self._directories[scope] = UNKNOWN_DIRECTORY
        elif name in ("cd", "pushd", "popd") and not {operator, self._previous_operator} & set(_PIPES):
            operands = [word for word in arguments if word not in ("-L", "-P", "--")]
            is_conditional = self._block_depth > 0 or self._previous_operator == "||"
            if is_conditional or name == "popd" or (name == "pushd" and not operands):
                destination = UNKNOWN_DIRECTORY
            else:
                destination = sanitize_directory(operands[0]) if operands else "~"
            self._directories[scope] = resolve_path(directory, destination)

        if operator not in _LIST_OPERATORS:
            list_start_directory = self._list_start_directories.pop(scope)
            if operator == "&":  # the whole list runs in a subshell
                self._directories[scope], self.has_background_job = list_start_directory, True
        self._previous_operator = operator
