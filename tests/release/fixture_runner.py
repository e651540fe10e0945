"""Runs `spanledger` on a copy of the release fixture.

Independent of tests/support, so that a refactoring there never edits the compatibility tests.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

FIXTURE_DIRECTORY = Path(__file__).parent / "fixture"
MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())
COMMAND = [sys.executable, "-m", "spanledger_cli"]
TIMEOUT_SECONDS = 120


def load_answers(name):
    return json.loads((FIXTURE_DIRECTORY / "answers" / f"{name}.json").read_text())


def read_request(file_name):
    return (FIXTURE_DIRECTORY / "requests" / file_name).read_bytes()


def post_with_token(url, token_name, **options):
    headers = {"authorization": f"Bearer {MANIFEST['tokens'][token_name]}"} | options.pop("headers", {})
    return httpx.post(url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False, **options)


def send_otlp(server, tenant, signal, payload):
    headers = {"content-type": "application/x-protobuf"}
    response = post_with_token(
        f"{server.http}/v1/{signal}", f"ingest-{tenant}", content=payload, headers=headers
    )
    # A non-empty response body is a partial success: some records were rejected.
    assert (response.status_code, response.content) == (200, b"")


class FixtureCopy:
    """A working directory with the fixture's files. `data` in it is the default data directory."""

    def __init__(self, directory):
        self.directory = directory
        with tarfile.open(FIXTURE_DIRECTORY / "state.tar.xz") as archive:
            archive.extractall(directory, filter="tar")  # The "data" filter drops directory modes.
        shutil.copytree(FIXTURE_DIRECTORY / "evals", directory, dirs_exist_ok=True)
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("SPANLEDGER_", "OTEL_"))
        }
        self.environment = inherited | {
            "SPANLEDGER_DATA_DIR": str(directory / "data"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def run_process(self, command, **variables):
        return subprocess.run(
            command,
            cwd=self.directory,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def run_command(self, *arguments, exit_code=0):
        """Run `spanledger` with `arguments` and `--json`, and return its rows."""
        result = self.run_process([*COMMAND, *arguments, "--json"])
        assert result.returncode == exit_code, f"{arguments}\n{result.stdout}\n{result.stderr}"
        return [json.loads(line) for line in result.stdout.splitlines()]

    @contextmanager
    def start_server(self):
        """Yield the `http` and `console` URLs of a server on the data directory."""
        addresses = ["--grpc", "localhost:0", "--http", "localhost:0", "--console", "localhost:0"]
        with subprocess.Popen(
            [*COMMAND, "serve", "--json", *addresses],
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
        ) as process:
            try:
                ready_line = process.stdout.readline()
                assert ready_line, f"the server exited with {process.wait()} before it was ready"
                yield SimpleNamespace(**json.loads(ready_line))
                process.terminate()
                assert process.wait(TIMEOUT_SECONDS) == 0
            finally:
                process.kill()
