"""Which tools run commands, and which commands run no other code. Ingest and the checks share these rules."""

import re
from functools import lru_cache

UNKNOWN_PROGRAM = "?"  # replaces a program name that is computed at run time, or may be other text
TRUNCATION_MARKER = "…"  # marks that a limit or a syntax error cut a list or a locator short

_MAX_TOOL_LENGTH = 128
# A shell tool's name, after any server prefix. Not every "*_shell" matches: a database shell has its own
# language.
_SHELL_TOOL = re.compile(
    r"(?:.*(?:__|\.))?(?:(?:local|run|run_in|exec|execute)[_ -]?)?"
    r"(?:(?:bash|sh|zsh|shell|terminal)(?:[_ -]?(?:command|cmd|tool|exec|execute|run))?|commands?|cmd|exec)",
    re.IGNORECASE,
)
_INTERPRETER_TOOL = re.compile(
    r"(?:.*(?:__|\.))?(?:(?:local|run|exec|execute|eval)[_ -]?)?"
    r"(?:code|script|i?python|javascript|js|node|powershell|pwsh|write[_ -]?(?:stdin|bash))"
    r"(?:[_ -]?(?:code|repl(?:_ast)?|interpreter|execution|executor|exec|tool))*",
    re.IGNORECASE,
)

_SUBCOMMAND_PROGRAMS = "git|gh|aws|gcloud|az|gsutil|helm|systemctl|terraform|tofu|kubectl|oc"
_SUBCOMMAND_PROGRAM = re.compile(_SUBCOMMAND_PROGRAMS)
# An allowlist: any other program may be a script, or may run one. Hooks and plugins are not considered.
_SELF_CONTAINED_COMMAND = re.compile(
    rf"""(?: base64|basename|cat|chgrp|chmod|chown|cmp|column|comm|cp|curl|cut|date|dd|df|diff|dig|dirname|du
          | echo|egrep|env|expr|fgrep|file|find|fold|free|grep|gunzip|gzip|head|hostname|id|jq|kill|ln|logger
          | ls|md5sum|mkdir|mktemp|mv|nl|nproc|od|paste|pgrep|ping|pkill|printenv|printf|ps|pwd|read|readlink
          | realpath|rev|rg|rm|rmdir|rsync|scp|sed|seq|sha1sum|sha256sum|shred|sleep|sort|stat|tac|tail|tar
          | tee|touch|tr|tree|truncate|type|umask|uname|uniq|unlink|unzip|uptime|wait|wc|wget|which|whoami
          | xxd|yq|zip|awk|psql|pg_dump|mysql|mongosh|redis-cli
          | {_SUBCOMMAND_PROGRAMS}
        )(?!\ (?:bisect|exec)\b)(?:\ .*)?
      | (?:docker|podman|docker-compose)(?:\ (?:compose|container|image|network|system|volume))?
        \ (?:cp|down|images|info|inspect|kill|login|logout|logs|ls|prune|ps|pull|push|rm|rmi|stop|tag)
      | (?:npm|pnpm|yarn|pip3?|uv\ pip|poetry|apt|dnf|brew|gem)\ (?:audit|list|outdated|show)""",
    re.VERBOSE,
)


def is_shell_tool(tool: str) -> bool:
    """Return whether `tool` has a usual name for a tool that runs a POSIX shell command."""
    return len(tool) <= _MAX_TOOL_LENGTH and _matches_tool(_SHELL_TOOL, tool)


def is_interpreter_tool(tool: str) -> bool:
    """Return whether `tool` has a usual name for a tool that runs code which Spanledger does not parse."""
    return len(tool) <= _MAX_TOOL_LENGTH and _matches_tool(_INTERPRETER_TOOL, tool)


def is_self_contained(command: str) -> bool:
    """Return whether `command`, one command of an action, is known to start no script or other command."""
    return bool(_SELF_CONTAINED_COMMAND.fullmatch(command))


def has_subcommands(program: str) -> bool:
    """Return whether `program` is self-contained, and its subcommand determines what it does."""
    return bool(_SUBCOMMAND_PROGRAM.fullmatch(program))


@lru_cache(2048)
def _matches_tool(pattern: re.Pattern[str], tool: str) -> bool:
    return bool(pattern.fullmatch(tool))
