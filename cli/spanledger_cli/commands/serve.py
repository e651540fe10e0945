"""The `serve` command."""

import logging
import signal
import sys
from pathlib import Path
from typing import override

import click
from msgspec import to_builtins

from spanledger_cli.commands.console import LINK_VALIDITY_TEXT
from spanledger_cli.options import json_option, local_options
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import escape_unprintable, print_line
from spanledger_server.auth.roles import Caller, get_os_user
from spanledger_server.contexts import ServerContext
from spanledger_server.data_directory import DataDir
from spanledger_server.operations.console import SignInLinkArguments, create_sign_in_link
lazy from spanledger_server.app.serve import run_server


@click.command()
@click.option("--grpc", metavar="HOST:PORT", help="The OTLP/gRPC address. Defaults to localhost:4317.")
@click.option("--http", metavar="HOST:PORT", help="The OTLP/HTTP address. Defaults to localhost:4318.")
@click.option(
    "--console",
    metavar="HOST:PORT",
    help="The address of the console, API and SQL. Defaults to localhost:4319.",
)
@click.option(
    "--clickhouse", metavar="URL", help="Use this ClickHouse server instead of the embedded engine."
)
@click.option("--keep-all", is_flag=True, help="Disable sampling and keep every span.")
@json_option
@local_options
def start_server(
    grpc: str | None,
    http: str | None,
    console: str | None,
    clickhouse: str | None,
    keep_all: bool,
    as_json: bool,
    data_dir: Path,
    config: Path | None,
) -> None:
    """`localhost` binds the IPv4 and IPv6 loopback addresses, and port 0 selects a free port.

    SIGTERM or Ctrl-C shuts the server down cleanly.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the server installs its own handler
    _configure_logging()

    setting_overrides = {
        "listen.grpc": grpc,
        "listen.http": http,
        "listen.console": console,
        "clickhouse.url": clickhouse,
        "sampling.keep_all": keep_all or None,
    }

    def print_endpoints(server: ServerContext) -> None:
        (sign_in,) = create_sign_in_link.invoke_handler(server, Caller(get_os_user()), SignInLinkArguments())
        if as_json:
            print_json(to_builtins(server.endpoints) | {"sign_in": sign_in.url})
        else:
            _print_banner(server)
            print_line(f"Open the console: {sign_in.url}")
            print_line(f"That link {LINK_VALIDITY_TEXT}. `spanledger console` prints another.")
        sys.stdout.flush()

    run_server(DataDir(data_dir), config, setting_overrides, print_endpoints)


def _print_banner(server: ServerContext) -> None:
    print_line("Spanledger is ready.")
    print_line(f"  OTLP over gRPC  {server.endpoints.grpc}")
    print_line(f"  OTLP over HTTP  {server.endpoints.http}")
    print_line(f"  API and SQL     {server.endpoints.console}")
    print_line(f"  Data            {server.data_dir.path}")
    print_line(f"  ClickHouse      {server.telemetry.start_clickhouse().description}")
    if server.tenants.allows_anonymous_ingest():
        print_line(
            "Until an ingest token is created, telemetry needs no token and goes to the tenant `default`."
        )
    else:
        print_line("Telemetry needs a token: `spanledger token create --role ingest` creates one.")
    print_line("Traces and logs are stored. Metrics are accepted but not stored.")


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters in log messages, which can include an agent's text."""

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("spanledger_server").setLevel(logging.INFO)
    # These libraries log every retry, whereas the spool exporter logs each error once.
    for logger_name in ("clickhouse_connect", "urllib3"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
