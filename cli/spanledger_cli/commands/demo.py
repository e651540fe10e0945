"""The `demo` command. Each command that it displays is really run, in a subprocess."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import msgspec

from spanledger_cli.commands.console import LINK_VALIDITY_TEXT
from spanledger_cli.demo import fleet
from spanledger_cli.output.terminal import print_line
from spanledger_cli.session import Session
from spanledger_common.errors import SpanledgerError
from spanledger_server.data_directory import DataDir
from spanledger_server.endpoints import Endpoints
from spanledger_server.operations import access, alerts, failures
from spanledger_server.operations.console import create_sign_in_link

CLI_COMMAND = (sys.executable, "-m", "spanledger_cli")
EPHEMERAL_ADDRESS = "localhost:0"
BUCKET, TAMPERED_BUCKET = b"s3://old-reports", b"s3://tmp-scratch"
QUERY = (
    "SELECT SpanName, count() AS spans, round(avg(Duration) / 1e6, 1) AS mean_ms "
    "FROM otel_traces GROUP BY SpanName ORDER BY mean_ms DESC"
)


@click.command()
@click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the demo's data in this directory.",
)
@click.option(
    "--grpc",
    metavar="HOST:PORT",
    default=EPHEMERAL_ADDRESS,
    help="The OTLP/gRPC address. Defaults to a free port.",
)
@click.option(
    "--http",
    metavar="HOST:PORT",
    default=EPHEMERAL_ADDRESS,
    help="The OTLP/HTTP address. Defaults to a free port.",
)
@click.option(
    "--console",
    metavar="HOST:PORT",
    default=EPHEMERAL_ADDRESS,
    help="The console's address. Defaults to a free port.",
)
def run_demo(data_dir: Path | None, grpc: str, http: str, console: str) -> None:
    """The demo ignores settings in the environment, so it cannot affect your own data.

    On a terminal, the server runs until Ctrl-C so that you can open the console.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind the stack to stop the server
    with tempfile.TemporaryDirectory(prefix="spanledger-demo-") as temporary_directory:
        runner = _DemoRunner(
            Path(temporary_directory), data_dir.absolute() if data_dir else Path(temporary_directory, "data")
        )
        _print_heading("1. Start the server")
        with runner.run_server("--grpc", grpc, "--http", http, "--console", console) as endpoints:
            print_line(f"OTLP over gRPC at {endpoints.grpc}, and over HTTP at {endpoints.http}")
            _run_agent_steps(runner, endpoints)
            _run_fleet_steps(runner, endpoints)
            _open_console(runner)
    _print_heading(
        "Next: run `spanledger serve`, and point your own agent's OpenTelemetry exporter at localhost:4317."
    )


def _run_agent_steps(runner: _DemoRunner, endpoints: Endpoints) -> None:
    _print_heading("2. Run an example agent, which uses the stock OpenTelemetry SDK and gRPC exporter")
    runner.run_agent(endpoints.grpc)
    print_line(
        "Its scripted model lists a bucket, waits for a person's approval and reports deleting the bucket."
    )

    _print_heading("3. The audit trail: who did what, and who approved. Prompts and arguments are not stored")
    runner.run_command("audit", "list")

    _print_heading("4. An export verifies with the public key alone")
    key = runner.run_command("audit", "key").strip()
    runner.run_command("audit", "export", "export")
    runner.run_command("audit", "verify", "export", "--key", key)

    _print_heading(
        f"5. A tampered copy, in which {BUCKET.decode()} became {TAMPERED_BUCKET.decode()}, does not verify"
    )
    shutil.copytree(runner.working_directory / "export", runner.working_directory / "tampered")
    for path in filter(Path.is_file, (runner.working_directory / "tampered").rglob("*")):
        path.write_bytes(path.read_bytes().replace(BUCKET, TAMPERED_BUCKET))
    runner.run_command("audit", "verify", "tampered", "--key", key, exit_code=1)

    _print_heading("6. The same spans in ClickHouse")
    runner.run_command("sql", QUERY)
    runner.run_command("report", "usage", "--by", "model")


def _run_fleet_steps(runner: _DemoRunner, endpoints: Endpoints) -> None:
    _print_heading("7. Send a simulated fleet's runs over OTLP, with a token for each team")
    session = runner.session
    tokens_by_team = {
        team: session.call_one(access.create_token, role="ingest", subject="simulated-fleet", team=team)
        for team in fleet.TEAMS
    }
    summary = fleet.send_fleet(
        endpoints.http, {team: new_token.token for team, new_token in tokens_by_team.items()}
    )
    for new_token in tokens_by_team.values():
        session.call_one(access.revoke_token, token=new_token.details.id)
    print_line(f"{summary.run_count} runs of {summary.service_count} agents over {summary.day_count} days.")

    _print_heading("8. What is firing, for whom, and since which version")
    list(session.call_operation(alerts.check_alerts, verify=True))
    runner.run_command("alert", "list")

    _print_heading("9. Clusters of similar failures, and where one run could have been corrected")
    runner.run_command("failure", "clusters", "--limit", "5")
    largest_cluster = session.call_one(failures.list_clusters, limit=1)
    runner.run_command("failure", "show", largest_cluster.examples[0])


def _open_console(runner: _DemoRunner) -> None:
    _print_heading("10. The console")
    print_line(runner.session.call_one(create_sign_in_link).url)
    if not sys.stdout.isatty():
        print_line(
            "Standard output is not a terminal, so the server stops now. On a terminal it keeps running."
        )
        return
    console_command = f"spanledger console --data-dir {runner.session.data_dir.path}"
    print_line(f"That link {LINK_VALIDITY_TEXT}. `{console_command}` prints another.")
    with suppress(KeyboardInterrupt):
        print_line("Ctrl-C stops the demo.")
        threading.Event().wait()


def _print_heading(title: str) -> None:
    click.secho(f"\n{title}", bold=True)


class _DemoRunner:
    """Runs the demo's subprocesses on `data_dir`, without the user's SPANLEDGER_ and OTEL_ variables."""

    def __init__(self, working_directory: Path, data_dir: Path) -> None:
        self.working_directory = working_directory
        self.session = Session(DataDir(data_dir))
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("SPANLEDGER_", "OTEL_"))
        }
        self._environment = inherited | {"SPANLEDGER_DATA_DIR": str(data_dir)}

    @contextmanager
    def run_server(self, *options: str) -> Iterator[Endpoints]:
        """Run `spanledger serve` with `options`, and yield its endpoints once it is ready."""
        command = [*CLI_COMMAND, "serve", "--json", *options]
        with (
            (self.working_directory / "server.log").open("w+") as log,
            subprocess.Popen(command, env=self._environment, stdout=subprocess.PIPE, stderr=log) as server,
        ):
            try:
                assert server.stdout
                if not (ready_line := server.stdout.readline()):
                    log.seek(0)
                    raise SpanledgerError(
                        f"the server did not start: {log.read().strip().removeprefix('error: ')}"
                    )
                yield msgspec.json.decode(ready_line, type=Endpoints)
            finally:
                server.terminate()

    def run_agent(self, endpoint: str) -> None:
        environment = self._environment | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
        environment["no_grpc_proxy"] = endpoint.partition("://")[2].rpartition(":")[0]
        if subprocess.run([sys.executable, "-m", "spanledger_cli.demo.agent"], env=environment).returncode:
            raise SpanledgerError("the example agent failed")

    def run_command(self, *arguments: str, exit_code: int = 0) -> str:
        """Print and run a command, check that it exits with `exit_code`, and return its output."""
        click.secho(f"$ spanledger {shlex.join(arguments)}", dim=True)
        process = subprocess.run(
            [*CLI_COMMAND, *arguments],
            cwd=self.working_directory,
            env=self._environment,
            capture_output=True,
            text=True,
        )
        click.echo(process.stdout, nl=False)
        click.echo(process.stderr, nl=False, err=True)  # last, because its notices refer to the output
        if process.returncode != exit_code:
            raise SpanledgerError(f"the command exited with {process.returncode}, expected {exit_code}")
        return process.stdout
