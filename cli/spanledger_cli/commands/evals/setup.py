"""Building agents, suites, gates and harnesses from the eval commands' options."""

import os
import signal
import subprocess
from typing import Any

import click
import msgspec

from spanledger_cli.commands.evals.options import Options
from spanledger_cli.output.terminal import print_notice
from spanledger_cli.session import Session
from spanledger_common.errors import InvalidInputError
from spanledger_evals.cases.documents import convert_document
from spanledger_evals.cases.model import Gate
from spanledger_evals.cases.suite import Suite
from spanledger_evals.results.model import Report
from spanledger_evals.user_code import load_module
from spanledger_server.auth.roles import DEFAULT_TENANT
lazy from spanledger_evals import Command, Endpoint, Function, Harness, Judge
lazy from spanledger_server.operations import case_sets
lazy from spanledger_server.settings import load_settings


def get_api_key() -> str:
    return os.environ.get("SPANLEDGER_EVAL_API_KEY", "")


def build_agents(options: Options) -> list[tuple[str, Any]]:
    """Return (name, agent) for each agent in `options`, and install the signal handlers that stop agents."""
    use_grpc, headers = options["protocol"] == "grpc", parse_key_values(options["headers"])
    agents_by_kind: list[list[Any]] = [
        [Command(command, use_grpc) for command in options["commands"]],
        [Function(target) for target in options["functions"]],
        [Endpoint(url, options["listen"], use_grpc, headers) for url in options["urls"]],
    ]
    if sum(map(bool, agents_by_kind)) != 1:
        raise click.UsageError("specify the agent with exactly one of --command, --python and --url")
    agents = next(filter(None, agents_by_kind))
    names = options["names"] or [agent.name for agent in agents]
    if len(names) != len(agents):
        raise click.UsageError(f"pass one --name for each agent, or none: got {len(names)} for {len(agents)}")
    # Agents run in their own process sessions, so SIGTERM must unwind the stack for the harness to stop them.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # A shell script starts background jobs with SIGINT ignored, which would discard SIGTERM too.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    return list(zip(names, agents, strict=True))


def build_single_agent(options: Options) -> tuple[str, Any]:
    agents = build_agents(options)
    if len(agents) > 1:
        raise click.UsageError(f"this command takes one agent, got {len(agents)}")
    return agents[0]


def parse_key_values(pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.UsageError("write --header and --pin as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def fetch_pinned_suite(session: Session, name: str, **arguments: Any) -> Suite:
    """Fetch the version of a set that `name`, in the form SET or SET@VERSION, identifies."""
    name, separator, version = name.partition("@")
    if separator and not version.isdecimal():
        raise click.UsageError(f"{version!r} is not a version: use a number, as in {name}@2")
    return session.call_one(
        case_sets.pin_set, set=name, version=int(version) if separator else None, **arguments
    )


def load_tenant_settings() -> dict[str, Any]:
    """Return the Harness arguments from the --config file, or else from the data directory's settings file.

    With --server, the data directory is not used.
    """
    context = click.get_current_context()
    session: Session = context.obj
    config = context.params["config"]
    settings_file = config if session.remote else session.data_dir.find_settings_file(config)
    if not settings_file:
        return {}
    settings = load_settings(settings_file, {})
    tenant_settings = settings.get_tenant_settings(session.tenant or DEFAULT_TENANT)
    return {"dialects": tenant_settings.dialects, "rules": tenant_settings.rules, "prices": settings.prices}


def has_case_filter(options: Options) -> bool:
    filter_names = ("ids", "tags", "limit", "changed", "changed_since")
    return any(map(options.get, filter_names)) or options.get("priority", "P2") != "P2"


def build_gate(gate: Gate, options: Options) -> Gate:
    """Return `gate` with the values that are set in `options` overriding its own."""
    fields = msgspec.structs.fields(Gate)
    overrides = {
        field.encode_name: options[field.name] for field in fields if options.get(field.name) is not None
    }
    return convert_document(msgspec.to_builtins(gate) | overrides, Gate, "the gate's options")


def build_harness(suite: Suite, options: Options, **harness_options: Any) -> Harness:
    """Build a harness for the cases of `suite` that `options` select. `harness_options` are passed on."""
    if has_case_filter(options):
        total_count = len(suite.cases)
        filters = {name: options[name] for name in ("ids", "tags", "priority", "limit")}
        suite = suite.select(**filters, changed=_list_changed_files(options))
        if len(suite.cases) < total_count:
            print_notice(f"selected {len(suite.cases):,} of {total_count:,} cases")
    if bool(options["judge_url"]) != bool(options["judge_model"]):
        raise click.UsageError("a judge needs both --judge-url and --judge-model")
    judge = Judge(options["judge_url"], options["judge_model"], get_api_key(), options["judge_samples"])
    plugins = [_load_plugin(name) for name in options["plugin"]]
    return Harness(
        msgspec.structs.replace(suite, gate=build_gate(suite.gate, options)),
        baseline=Report.load(options["baseline"]) if options["baseline"] else None,
        parallel=options["parallel"],
        include_pending=options["include_pending"],
        judge=judge if judge.url else None,
        evaluators=[evaluator for plugin in plugins for evaluator in getattr(plugin, "EVALUATORS", ())],
        tool_mocks={
            name: mock for plugin in plugins for name, mock in getattr(plugin, "TOOL_MOCKS", {}).items()
        },
        **harness_options,
        **load_tenant_settings(),
    )


def _list_changed_files(options: Options) -> list[str] | None:
    """Return the files from --changed and --changed-since, or None if neither was passed."""
    changed = list(options["changed"])
    if revision := options["changed_since"]:
        _run_git("rev-parse")  # outside a repository, `git diff` would report a misleading usage error
        diff_arguments = ("diff", "--name-only", "--no-renames", "-z", "--merge-base", "--end-of-options")
        return changed + [name for name in _run_git(*diff_arguments, revision, "--").split("\0") if name]
    return changed or None


def _run_git(*arguments: str) -> str:
    process = subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace")
    if process.returncode:
        raise InvalidInputError("git cannot list the changed files: " + process.stderr.partition("\n")[0])
    return process.stdout


def _load_plugin(name: str) -> object:
    try:
        plugin = load_module(name)
    except Exception as error:
        raise InvalidInputError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if not (hasattr(plugin, "EVALUATORS") or hasattr(plugin, "TOOL_MOCKS")):
        raise InvalidInputError(f"{name} has neither EVALUATORS nor TOOL_MOCKS")
    return plugin
