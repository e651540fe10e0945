"""Shared options, and the decorator that turns a function into a command with a Session."""

import functools
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, override

import click
from click.core import ParameterSource

from spanledger_cli.session import Session
from spanledger_server.data_directory import DataDir, get_default_data_dir
lazy from spanledger_cli.client import RemoteServer

type Function = Callable[..., Any]
type Decorator = Callable[[Function], Function]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_TIMEDELTA_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class TimeParamType(click.ParamType[datetime]):
    """An ISO 8601 date or time (UTC unless it has an offset), or a duration such as 90m or 7d.

    A duration is subtracted from the current time, or added to it if `future` is true.
    """

    name = "time"

    def __init__(self, *, future: bool = False) -> None:
        self._direction = 1 if future else -1

    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        try:
            if match := re.fullmatch(r"(\d+)([smhdw])", value):
                return datetime.now(UTC) + self._direction * timedelta(
                    **{_TIMEDELTA_UNITS[match[2]]: int(match[1])}
                )
            timestamp = datetime.fromisoformat(value)
            return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
        except ValueError, OverflowError:
            self.fail(
                f"{value!r} is not a time such as 2027-01-31, 2027-01-31T09:30:00Z, 90m or 7d", param, ctx
            )


def compose_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def apply_decorators(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def _create_environment_option(flag: str, description: str, **settings: Any) -> Decorator:
    """Create an option with an environment variable: SPANLEDGER_DATA_DIR for the `flag` --data-dir."""
    variable = "SPANLEDGER_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, help=description, **settings)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
tenant_option = click.option(
    "--tenant", metavar="NAME", help="Defaults to the token's tenant, or else `default`."
)
local_options = compose_decorators(
    _create_environment_option(
        "--data-dir",
        "The data directory. Defaults to ~/.local/share/spanledger.",
        type=click.Path(file_okay=False, path_type=Path),
        default=get_default_data_dir,
    ),
    _create_environment_option(
        "--config",
        "The settings file. Defaults to spanledger.toml in the data directory.",
        type=EXISTING_FILE,
    ),
)
_remote_options = compose_decorators(
    _create_environment_option(
        "--server", "Use the API at this URL instead of a data directory.", metavar="URL"
    ),
    _create_environment_option("--token", "The token for --server.", metavar="TOKEN"),
    _create_environment_option("--ca-cert", "The CA certificate to trust for --server.", type=EXISTING_FILE),
    _create_environment_option("--client-cert", "The client certificate for --server.", type=EXISTING_FILE),
    _create_environment_option("--client-key", "The private key of --client-cert.", type=EXISTING_FILE),
)

_FILTER_OPTIONS = {
    "from": click.option(
        "--from",
        "start",
        type=TimeParamType(),
        help="Start of the period: a date, a time or an age such as 2h.",
    ),
    "to": click.option("--to", "end", type=TimeParamType(), help="End of the period (exclusive)."),
    "run": click.option("--run", metavar="ID", help="Filter by run."),
    "actor": click.option("--actor", metavar="ID", help="Filter by actor."),
    "service": click.option("--service", metavar="NAME", help="Filter by service."),
    "tool": click.option("--tool", metavar="NAME", help="Filter by tool."),
    "target": click.option("--target", metavar="TEXT", help="Filter by text that a target contains."),
}
version_option = click.option("--version", metavar="NAME", help="Filter by version.")
family_option = click.option("--family", metavar="NAME", help="Filter by task family.")


export_options = compose_decorators(
    click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(exists=True, path_type=Path)),
    click.option(
        "--key", "keys", multiple=True, metavar="VKEY", help="A key from `audit key`. Required with PATH."
    ),
    click.option("--partial", is_flag=True, help="Continue even if a collector's log is missing."),
)


def get_single_key(keys: Sequence[str]) -> str | None:
    """Return the --key for verifying this collector's own log, or None if `keys` is empty."""
    if len(keys) > 1:
        raise click.UsageError(
            f"--key was passed {len(keys)} times: without PATH, pass only the key of this collector's log"
        )
    return keys[0] if keys else None


def create_filter_options(*names: str) -> Decorator:
    """Return a decorator that adds the filter options in `names`, or all of them if `names` is empty.

    The command receives --from as `start`, --to as `end`, and the others under their own names.
    """
    return compose_decorators(*(_FILTER_OPTIONS[name] for name in names or _FILTER_OPTIONS))


def define_command(*, tenant: bool = True) -> Callable[[Function], click.Command]:
    """Return a decorator that makes a command from a function whose first parameter is a Session.

    The command takes the function's own options, followed by the shared options that configure the session.
    `tenant=False` omits --tenant.
    """

    def create_command(function: Function) -> click.Command:
        @functools.wraps(function)
        def run_in_session(**options: Any) -> None:
            with _create_session(options) as session:
                click.get_current_context().obj = session
                function(session, **options)

        own_parameters = vars(run_in_session).pop("__click_params__", [])
        add_shared_options = compose_decorators(
            *([tenant_option] if tenant else []), json_option, local_options, _remote_options
        )
        command = click.command()(add_shared_options(run_in_session))
        command.params[:0] = reversed(own_parameters)
        return command

    return create_command


def _create_session(options: dict[str, Any]) -> Session:
    """Create a session from the shared options, and remove those from `options`."""
    get_source = click.get_current_context().get_parameter_source
    url, token = options.pop("server"), options.pop("token")
    tls_paths = [options.pop(name) for name in ("ca_cert", "client_cert", "client_key")]
    if get_source("data_dir") is ParameterSource.COMMANDLINE:
        if get_source("server") is ParameterSource.COMMANDLINE:
            raise click.UsageError("pass --data-dir or --server, not both")
        url = None  # --data-dir overrides SPANLEDGER_SERVER
    if not url and get_source("token") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--token requires --server: a local command runs as your OS user")
    return Session(
        DataDir(options.pop("data_dir")),
        options.pop("config"),
        remote=RemoteServer(url, token, *tls_paths) if url else None,
        tenant=options.pop("tenant", None),
        as_json=options.pop("as_json"),
    )
