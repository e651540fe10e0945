"""Runs the real `spanledger` command and server as subprocesses."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.clients import create_http_client
from benchmarks.support.resources import MIB, ResourceMonitor

COMMAND = (sys.executable, "-m", "spanledger_cli")
# With bytecode caching, as in an installed copy.
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
_WAIT_TIMEOUT_SECONDS = 600


def wait_until(condition: Callable[[], bool], description: str, interval_seconds: float = 0.05) -> None:
    """Poll until `condition` is true. `description` names it in the TimeoutError."""
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {_WAIT_TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(interval_seconds)


class ServerProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    data_directory: Path
    grpc_address: str
    http_url: str
    console_url: str

    def run_command(self, *arguments: str) -> str:
        """Run a command on the server's data directory, and return its output."""
        command = [*COMMAND, *arguments, "--data-dir", str(self.data_directory)]
        result = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=_ENVIRONMENT)
        return result.stdout.strip()

    def run_json(self, *arguments: str) -> list[Any]:
        """Run a command with --json, and return its rows."""
        return [json.loads(line) for line in self.run_command(*arguments, "--json").splitlines()]

    def create_token(self, role: str) -> str:
        """Create a token with a subject for each `role`, since a case's labeller cannot also approve it."""
        return self.run_command("token", "create", "--role", role, "--subject", f"the-{role}")

    def wait_for_spool_drain(self) -> None:
        """Wait until ClickHouse has every acknowledged record, except those in the tail-sampling buffer."""
        with create_http_client(self.console_url) as client:
            wait_until(lambda: "spanledger_spool_bytes 0.0" in client.get("/metrics").text, "an empty spool")


@contextmanager
def run_server(data_directory: Path, *options: str) -> Iterator[ServerProcess]:
    """Run `spanledger serve` with `options` on ephemeral loopback ports, and yield it once it is ready."""
    port_options = [f"--{listener}=127.0.0.1:0" for listener in ("grpc", "http", "console")]
    command = [*COMMAND, "serve", "--json", "--data-dir", str(data_directory), *port_options, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=_ENVIRONMENT) as process:
        try:
            assert process.stdout
            if not (ready_line := process.stdout.readline()):
                raise RuntimeError("the server exited before it was ready; its error is above")
            endpoints = json.loads(ready_line)
            grpc_address = endpoints["grpc"].partition("://")[2]
            yield ServerProcess(
                process, data_directory, grpc_address, endpoints["http"], endpoints["console"]
            )
        finally:
            process.terminate()


class CommandResult(NamedTuple):
    seconds: float
    peak_mib: float  # including its descendants
    output: bytes


def time_command(*arguments: object, expected_exit_codes: Collection[int] = (0,)) -> CommandResult:
    """Run `spanledger` with `arguments`, and measure the whole process, including its start-up."""
    argv = list(map(str, arguments))
    with tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        with (
            subprocess.Popen(
                [*COMMAND, *argv], stdout=subprocess.PIPE, stderr=stderr, env=_ENVIRONMENT
            ) as process,
            ResourceMonitor(process.pid, interval_seconds=0.1) as usage,
        ):
            assert process.stdout
            output = process.stdout.read()
            seconds = time.perf_counter() - start_time
        if process.returncode not in expected_exit_codes:
            stderr.seek(0)
            raise RuntimeError(
                f"spanledger {' '.join(argv)} exited with {process.returncode}: {stderr.read()}"
            )
    return CommandResult(seconds, usage.peak_bytes / MIB, output)
