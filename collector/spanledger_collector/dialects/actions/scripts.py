"""Names the code that a command runs but does not contain, such as a script file or a `make` target.

The names are stored, so that a tenant can trust them. Each is a program followed by at most a subcommand and
one operand, which is `?` unless it has the shape of a name or a path.
"""

import re

from spanledger_audit.commands import UNKNOWN_PROGRAM, is_self_contained

_NAME_PATTERN = r"(?=[^/]{1,48}(?:/|\Z))[a-z]{1,16}\d{0,3}(?:[._:-]{1,2}(?:[a-z]{1,16}\d{0,3}|\d{1,2}))*"
_TASK_NAME = re.compile(_NAME_PATTERN)
# No segment is `..`, so that a trusted pattern such as `scripts/*` stays within its directory.
_SCRIPT_PATH = re.compile(rf"(?=.{{1,128}}\Z)(?:[.~]?/)?(?:\.?{_NAME_PATTERN}/)*{_NAME_PATTERN}")
_INTERPRETER = re.compile(r"python[\d.]*|node|tsx|ruby|perl|php|(?:ba|z|da|k|a|fi)?sh|source|\.")
_TASK_RUNNERS = ("make", "gmake", "just", "task", "rake")
_PACKAGE_RUNNERS = ("npm run", "pnpm run", "yarn run", "bun run")
_NEUTRAL_OPTION = re.compile(r"-[ks]|-j\d*|--silent")  # selects no other file or target

# The arguments with which an otherwise self-contained program runs a command.
_COMMAND_ARGUMENTS = {
    program: re.compile(pattern, re.MULTILINE)
    for program, pattern in {
        "awk": r"system\s*\(|\|\s*(?:getline|&)|\bprintf?\b[^;}]*\||^-f",
        "sed": r"(?:^|[;{\d$/])\s*e(?:\s|$)|^s(.).*\1[gpiI\d]*e[gpiI\d]*$|^-f|^--file",
        "git": r"^--(?:exec|upload-pack|receive-pack)\b|^foreach$|^rebase\n(?:.*\n)*-x"
        r"|^-c\n(?:alias\.|core\.|credential\.|diff\.|filter\.|sequence\.)",
        "tar": r"^--(?:to-command|checkpoint-action|use-compress-program)|^-I",
        "rg": r"^--pre\b",
        "rsync": r"^-e|^--(?:rsh|rsync-path)",
        "scp": r"^-S|ProxyCommand",
        "env": r"^-S|^--split-string",
        "psql": r"\\!|(?i:\bprogram\b)",
        "mysql": r"\\!|(?i:\bsystem\b)",
    }.items()
}

# The environment variables that select a program, or code or configuration that a program loads.
_CODE_VARIABLE = re.compile(
    r"""(?: ENV|HOME|IFS|PS4|VISUAL|ZDOTDIR|MAKEFLAGS|(?:BASH|LD|DYLD|TF_CLI)_\w+|LESS\w+
          | GIT_(?!AUTHOR_|COMMITTER_|TERMINAL_PROMPT)\w+|(?:\w*_)?CONFIG\w*|KUBECONFIG
          | \w*(?:PATH|PAGER|EDITOR|ASKPASS|SHELL|BROWSER|COMMAND|OPTIONS|STARTUP|_RSH|_HOME|_DIFF)
        )(?=\+?=)""",
    re.VERBOSE,
)
_DISABLED_PROGRAM = re.compile(r"\w*(?:PAGER|EDITOR)=(?:cat|true|)")
_VARIABLE_NAME = re.compile(r"[A-Z_]{1,32}")


def list_code_variables(words: list[str]) -> list[str]:
    """Return `NAME=` for each assignment in `words` that can make a later program run other code."""
    return [
        f"{match[0]}=" if _VARIABLE_NAME.fullmatch(match[0]) else UNKNOWN_PROGRAM
        for word in words
        if "=" in word and (match := _CODE_VARIABLE.match(word)) and not _DISABLED_PROGRAM.fullmatch(word)
    ]


def list_scripts(action: list[str], arguments: list[str]) -> list[str]:
    """Return the names of the unread code that a program runs, given its `action` words and `arguments`."""
    program, command = action[0], " ".join(action)
    if is_self_contained(command):
        pattern = _COMMAND_ARGUMENTS.get(program)
        return [command] if pattern and pattern.search("\n".join(arguments)) else []
    if program in _TASK_RUNNERS:
        operands = [word for word in arguments if not _NEUTRAL_OPTION.fullmatch(word)]
        if not all(map(_TASK_NAME.fullmatch, operands)):  # an option or a variable can replace any recipe
            operands = [UNKNOWN_PROGRAM]
        return [f"{program} {operand}" for operand in operands] or [program]
    if command in _PACKAGE_RUNNERS:
        operands = [word for word in arguments if not _NEUTRAL_OPTION.fullmatch(word)]
        is_named = len(operands) > 1 and operands[0] == "run" and _TASK_NAME.fullmatch(operands[1])
        return [f"{command} {operands[1] if is_named else UNKNOWN_PROGRAM}"]
    if _INTERPRETER.fullmatch(program):
        return [f"{program} {sanitize_script_path(arguments[0] if arguments else '')}"]
    return [command]


def sanitize_script_path(word: str) -> str:
    """Return `word` if it is a path with a directory or an extension, and otherwise UNKNOWN_PROGRAM."""
    return word if ("/" in word or "." in word) and _SCRIPT_PATH.fullmatch(word) else UNKNOWN_PROGRAM
