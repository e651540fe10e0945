"""Programs that run another program: `sudo`, `uv run`, `ssh` and `docker exec`."""

import re

from msgspec import Struct, structs

from spanledger_collector.dialects.actions.options import (
    OptionSpec,
    make_option_spec,
    parse_option_set,
    parse_word_set,
)
from spanledger_collector.dialects.actions.syntax import EXPANSION_PLACEHOLDER, WordSplitExpansion

_VERSION = re.compile(r"(?<=\w)(?:@|==)(?:latest|next|[\^~v]?\d{1,4}(?:\.\w{1,8}){0,3})\Z")
_PROGRAM_OF_PACKAGE = {"awscli": "aws"}


class RunnerSpec(Struct, frozen=True):
    options: OptionSpec
    subcommands: frozenset[str] = frozenset({""})  # the subcommands that run a program; "" if it needs none
    # Each subcommand, and the first word of each two-word subcommand.
    subcommand_prefixes: frozenset[str] = frozenset()
    script_options: frozenset[str] = frozenset()  # options that take a shell script
    lookup_options: frozenset[str] = frozenset()  # options with which it only looks up a program
    skipped_operand_count: int = 0  # operands before the program, such as a container
    has_command_after_dashes: bool = False  # the command is whatever follows `--`
    uses_shell: bool = False  # the command's words are joined into a script
    is_action: bool = True  # whether the runner itself is recorded as an action


class WrappedCommand(Struct):
    subcommand: str  # the runner's
    words: list[str]
    options: dict[str, str]  # the runner's options, each with its value or ""


def _make_runner(
    subcommands: str = "",
    value_options: str = "",
    flags: str = "",
    script_options: str = "",
    skipped_operand_count: int = 0,
) -> RunnerSpec:
    """Return a runner that is recorded as an action. `subcommands` are separated by ", "."""
    phrases = frozenset(subcommands.split(", "))
    prefixes = phrases | {phrase.partition(" ")[0] for phrase in phrases}
    options = make_option_spec(f"{flags} -qv --quiet --verbose", f"{value_options} {script_options}")
    return RunnerSpec(
        options,
        phrases,
        prefixes,
        parse_option_set(script_options),
        skipped_operand_count=skipped_operand_count,
    )


def _make_wrapper(
    value_options: str = "", flags: str = "", suffix_options: str = "", skipped_operand_count: int = 0
) -> RunnerSpec:
    """Return a runner that is not recorded as an action, such as `sudo`."""
    return RunnerSpec(
        make_option_spec(flags, value_options, suffix_options),
        skipped_operand_count=skipped_operand_count,
        is_action=False,
    )


_UV_VALUE_OPTIONS = """
    -p -w --python --with --with-editable --with-requirements --from --extra --group --only-group --no-group
    --package --project --directory --env-file --index --index-url --default-index --extra-index-url
    --color --cache-dir"""
_UV_FLAGS = """
    -m -s -n --module --script --frozen --locked --isolated --active --offline --dev --no-dev --no-sync
    --no-project --no-cache --all-extras --all-groups --all-packages"""
_NPM_VALUE_OPTIONS = "-w --package --workspace --prefix --registry --loglevel"
_NPM_FLAGS = "-y --yes --no --no-install --silent --workspaces"
_PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(6, 20)))

RUNNERS = {
    "sudo": _make_wrapper(
        "-ghprtuCDRTU --chdir --group --host --prompt --user",
        "-bknisAEHPS --login --non-interactive --preserve-env --set-home --stdin",
    ),
    "doas": _make_wrapper("-u", "-n"),
    "env": _make_wrapper("-uC --chdir --unset", "-iv --ignore-environment"),
    "xargs": _make_wrapper(
        "-adnsEILP --arg-file --delimiter --max-args --max-procs",
        "-0oprtx --no-run-if-empty --null --replace --verbose",
        suffix_options="-i",
    ),
    "timeout": _make_wrapper(
        "-ks --kill-after --signal", "-v --foreground --preserve-status --verbose", skipped_operand_count=1
    ),
    "nice": _make_wrapper("-n --adjustment", "-0123456789"),
    "time": _make_wrapper("-fo --format --output", "-alpv --verbose"),
    "stdbuf": _make_wrapper("-eio"),
    "exec": _make_wrapper("-a", "-cl"),
    "setsid": _make_wrapper(flags="-cfw --fork --wait"),
    **dict.fromkeys(parse_word_set("nohup builtin"), _make_wrapper()),
    "command": RunnerSpec(make_option_spec("-pvV"), lookup_options=parse_option_set("-vV"), is_action=False),
    "watch": RunnerSpec(
        make_option_spec("-bcdegt --color --differences", "-n --interval"), uses_shell=True, is_action=False
    ),
    "ssh": RunnerSpec(
        make_option_spec("-46afgknqtvxyACKMNTXY", "-bceilmopwBDEFIJLOPRSW"),
        skipped_operand_count=1,
        uses_shell=True,
    ),
    "uv": _make_runner("run, tool run", _UV_VALUE_OPTIONS, _UV_FLAGS),
    "uvx": _make_runner("", _UV_VALUE_OPTIONS, _UV_FLAGS),
    "pipx": _make_runner("run", "--spec --python --index-url --pip-args", "--no-cache"),
    "poetry": _make_runner("run", "-C -P --directory --project", "-n --no-interaction"),
    "pdm": _make_runner("run", "-p --project --venv"),
    "pixi": _make_runner("run, exec", "-e -s --environment --manifest-path --spec", "--frozen --locked"),
    **dict.fromkeys(("pipenv", "hatch", "rye"), _make_runner("run")),
    **dict.fromkeys(
        ("conda", "mamba", "micromamba"),
        _make_runner("run", "-n -p --name --prefix --cwd", "--no-capture-output --live-stream"),
    ),
    **dict.fromkeys(_PYTHONS, _make_runner("-m", "-W -X", "-B -E -I -O -P -s -u")),
    "npx": _make_runner("", f"-p {_NPM_VALUE_OPTIONS}", _NPM_FLAGS, "-c --call"),
    "npm": _make_runner("exec, x", _NPM_VALUE_OPTIONS, _NPM_FLAGS, "-c --call"),
    "pnpm": _make_runner("exec, dlx", "-C -F --dir --filter --package", "-r -w --recursive --silent"),
    "yarn": _make_runner("exec, dlx", "-p --package --cwd", "--silent"),
    "bun": _make_runner("x", "-p --package", "--bun"),
    "bunx": _make_runner("", "-p --package", "--bun"),
    "bundle": _make_runner("exec", "--gemfile"),
    "direnv": _make_runner("exec", skipped_operand_count=1),
    "dotenv": _make_runner("run", "-f --file", "--override --no-override"),
    "doppler": _make_runner("run", "-p -c -t --project --config --token", script_options="--command"),
    "op": _make_runner("run", "--env-file --account", "--no-masking"),
    "aws-vault": _make_runner(
        "exec", "-d -t --duration --mfa-token --region", "-n --no-session", skipped_operand_count=1
    ),
    # Not `docker run`: what follows the image may be only arguments for its entry point.
    **dict.fromkeys(
        ("docker", "podman", "docker-compose"),
        _make_runner(
            "exec, compose exec, container exec",
            """-efpuwH --context --env --env-file --file --host --index --profile --project-name --user
            --workdir""",
            "-ditT --detach --interactive --no-TTY --privileged --tty",
            skipped_operand_count=1,
        ),
    ),
    **dict.fromkeys(
        ("kubectl", "oc"),
        structs.replace(
            _make_runner("exec", "-ns --context --kubeconfig --namespace --server"),
            has_command_after_dashes=True,
        ),
    ),
}


# The options with which a runner returns before its command ends.
BACKGROUND_OPTIONS = {
    "setsid": parse_option_set("-f --fork"),
    "sudo": parse_option_set("-b"),
    "ssh": parse_option_set("-f"),
    **dict.fromkeys(("docker", "podman", "docker-compose"), parse_option_set("-d --detach")),
}
# The options whose value is the working directory of a runner's command.
DIRECTORY_OPTIONS = {
    "env": parse_option_set("-C --chdir"),
    "sudo": parse_option_set("-D --chdir"),
    **dict.fromkeys(("uv", "uvx", "poetry", "pnpm"), parse_option_set("-C --dir --directory")),
    **dict.fromkeys(("yarn", "conda", "mamba", "micromamba"), parse_option_set("--cwd")),
    **dict.fromkeys(("docker", "podman", "docker-compose"), parse_option_set("-w --workdir")),
}


def extract_wrapped_command(runner: RunnerSpec, arguments: list[str]) -> WrappedCommand | None:
    """Return the command that `runner` runs, or None if `arguments` run none.

    An unknown option may take a value or replace an operand. Any later word could then be the program or one
    of its arguments, so the program is returned as EXPANSION_PLACEHOLDER.
    """
    subcommand, operands_to_skip = "", runner.skipped_operand_count
    words = iter(arguments)
    options: dict[str, str] = {}
    for word in words:
        if (
            subcommand not in runner.subcommands
            and (extended_subcommand := f"{subcommand} {word}".lstrip()) in runner.subcommand_prefixes
        ):
            subcommand = extended_subcommand
            if runner.has_command_after_dashes:
                return WrappedCommand(subcommand, _get_words_after_dashes(list(words)), options)
        elif operands_to_skip and (word == "--" or isinstance(word, WordSplitExpansion)):
            break  # the position of the skipped operand is now unknown
        elif word.startswith("-"):
            option = runner.options.parse_option(word)
            if not runner.lookup_options.isdisjoint(option.names):
                return None
            if not option.is_known and word != "--":
                break
            value = next(words, "") if option.consumes_next_word else option.value
            options |= dict.fromkeys(option.names, value or "")
            if option.names[-1] in runner.script_options and subcommand in runner.subcommands:
                return WrappedCommand(subcommand, ["sh", "-c", value or ""], options)
        elif subcommand not in runner.subcommands:
            return None
        elif not operands_to_skip:
            command = [_get_program_name(word), *words]
            command = ["sh", "-c", " ".join(command)] if runner.uses_shell else command
            return WrappedCommand(subcommand, command, options)
        else:
            operands_to_skip -= 1
    remaining_words = list(words)
    return (
        WrappedCommand(subcommand, [EXPANSION_PLACEHOLDER, *remaining_words], options)
        if remaining_words and subcommand in runner.subcommands
        else None
    )


def _get_words_after_dashes(words: list[str]) -> list[str]:
    return words[words.index("--") + 1 :] if "--" in words else [EXPANSION_PLACEHOLDER, *words]


def _get_program_name(word: str) -> str:
    """Return the program that a package specifier such as `ruff@0.5.1` runs."""
    word = _VERSION.sub("", word)
    return _PROGRAM_OF_PACKAGE.get(word, word)
