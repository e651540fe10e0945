"""The real `spanledger` command and server, for tests.

def test_on_shared_server(tenant):        # a new tenant on the session's server
    tenant.send_requests(make_traces(make_tool_span("rm")))
    assert tenant.run_json("audit", "list")[0]["tool"] == "rm"
    tenant.make_remote_runner("viewer").run_command("audit", "list", code=1)

def test_on_own_server(ledger):           # a new data directory, with no server running
    ledger.run_command("ingest", path)
    with ledger.start_server("--keep-all") as server:
        post_otlp(server.http, make_traces(make_span()))
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from tests.support import otlp

COMMAND = [sys.executable, "-m", "spanledger_cli"]
EPHEMERAL_PORT_OPTIONS = ["--grpc", "localhost:0", "--http", "localhost:0", "--console", "localhost:0"]
_tenant_numbers = itertools.count(1)


def build_environment(**variables):
    """Return os.environ plus `variables`, without the developer's own settings.

    Bytecode caching is enabled, because it halves the time of a command.
    """
    excluded_prefixes = ("SPANLEDGER_", "OTEL_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    return {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    } | variables


def run_spanledger(*arguments, code=0, env=None, **options):
    """Run the command, and check its exit code unless `code` is None."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        env=build_environment(**env or {}),
        **options,
    )
    assert code in (None, result.returncode), (
        f"exit code {result.returncode}, expected {code}\n{result.stdout}\n{result.stderr}"
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def wait_until(condition, timeout_seconds=20):
    """Poll `condition` and return its first true result, or fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"the condition still returns {result!r} after {timeout_seconds} s"
        )
        time.sleep(0.05)
    return result


class CommandRunner:
    """Runs commands, with `options` appended to each."""

    def __init__(self, *options):
        self.options = [str(option) for option in options]

    def run_command(self, *arguments, **options):
        return run_spanledger(*arguments, *self.options, **options)

    def get_output(self, *arguments, **options):
        return self.run_command(*arguments, **options).stdout.strip()

    def run_json(self, *arguments, **options):
        return [
            json.loads(line) for line in self.run_command(*arguments, "--json", **options).stdout.splitlines()
        ]

    def start_command(self, *arguments, env=None, **options):
        """Start a command, with its output piped, and do not wait for it."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments), *self.options], env=build_environment(**env or {}), **pipes
        )


class LocalInstance(CommandRunner):
    """A data directory, and local commands on it."""

    def __init__(self, path):
        super().__init__("--data-dir", path)
        self.path = Path(path)

    def write_settings(self, toml):
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "spanledger.toml").write_text(toml)

    def start_server(self, *arguments, env=None):
        """Start a server on ephemeral ports and wait until it is ready. Use it as a context manager."""
        return ServerProcess(self.path, arguments, env)

    def query_sql(self, query):
        return self.run_json("sql", query)


class ServerProcess(LocalInstance):
    """A running server. `grpc` is HOST:PORT, and `http` and `console` are URLs."""

    def __init__(self, path, arguments=(), env=None):
        super().__init__(path)
        self._log_file = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115
        self.process = self.start_command(
            "serve", "--json", *EPHEMERAL_PORT_OPTIONS, *arguments, env=env, stderr=self._log_file
        )
        ready_line = self.process.stdout.readline()
        assert ready_line, f"the server exited with {self.process.wait()}\n{self.log_text}"
        endpoints = json.loads(ready_line)
        self.grpc = endpoints["grpc"].partition("://")[2]
        self.http, self.console = endpoints["http"], endpoints["console"]
        self.sign_in_url = endpoints["sign_in"]
        self.client = httpx.Client(base_url=self.console, trust_env=False, timeout=60, verify=False)

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        try:
            if self.process.poll() is None:
                exit_code = self.stop_process()
                assert exception_type or exit_code == 0, f"the server exited with {exit_code}"
        finally:
            self.kill_process()
            print(self.log_text)  # pytest shows it when the test failed
            self.client.close()
            self.process.stdout.close()

    @property
    def log_text(self):
        return Path(self._log_file.name).read_text()

    def stop_process(self):
        """Send SIGTERM and return the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(40)

    def kill_process(self):
        self.process.kill()
        self.process.wait()

    def post_api(self, operation, token, /, **arguments):
        """Call the JSON API on the console port, and return the response."""
        return self.client.post(
            f"/api/v1/{operation}", json=arguments, headers={"authorization": f"Bearer {token}"}
        )

    def call_operation(self, operation, /, **arguments):
        """Call an operation over the server's Unix socket, and return its rows. Faster than a command."""
        directory_fd = os.open(self.path / "run", os.O_RDONLY)
        # The full path can exceed the length limit of a socket address.
        socket_directory = f"/proc/self/fd/{directory_fd}" if sys.platform == "linux" else self.path / "run"
        try:
            transport = httpx.HTTPTransport(uds=f"{socket_directory}/api.sock", verify=False)
            with httpx.Client(transport=transport, timeout=90) as client:
                response = client.post(f"http://localhost/api/v1/{operation}", json=arguments)
        finally:
            os.close(directory_fd)
        assert response.status_code == 200, response.text
        return parse_rows(response)

    def create_token(self, role, **arguments):
        return self.call_operation("token.create", role=role, **arguments)[0]["token"]

    def make_remote_runner(self, token):
        """Return a runner whose commands use --server and `token`."""
        return CommandRunner("--server", self.console, "--token", token)

    def create_tenant(self, name=None):
        return TenantClient(
            self,
            self.call_operation("tenant.create", name=name or f"tenant-{next(_tenant_numbers)}")[0]["name"],
        )


class TenantClient(CommandRunner):
    """Local commands for one tenant of a running server."""

    def __init__(self, server, name):
        super().__init__(*server.options, "--tenant", name)
        self.server, self.name = server, name
        self.ingest_token = self.create_token("ingest", subject="test-agent")

    def create_token(self, role, **arguments):
        return self.server.create_token(role, tenant=self.name, **arguments)

    def make_remote_runner(self, role):
        """Return a runner whose commands use --server and a new token with `role`."""
        return self.server.make_remote_runner(self.create_token(role))

    def call_operation(self, operation, /, **arguments):
        return self.server.call_operation(operation, tenant=self.name, **arguments)

    def send_requests(self, *requests):
        """Send OTLP request messages over HTTP."""
        for request in requests:
            otlp.post_otlp(self.server.http, request, token=self.ingest_token).raise_for_status()


def parse_rows(response):
    return [json.loads(line) for line in response.content.splitlines()]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for all tests that can share it. Ingest requires a token."""
    ledger = LocalInstance(tmp_path_factory.mktemp("shared"))
    # Otherwise the periodic alert jobs would keep evaluating the tenant of every finished test.
    ledger.write_settings("[alerts]\nevery_seconds = 86400\nrules.log-verification.enabled = false\n")
    with ledger.start_server() as process:
        process.create_token("ingest")
        yield process


@pytest.fixture
def tenant(server):
    return server.create_tenant()


@pytest.fixture
def ledger(tmp_path):
    return LocalInstance(tmp_path / "data")
