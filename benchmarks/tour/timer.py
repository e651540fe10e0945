"""Times commands and HTTP requests, and checks that each has the expected result."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import httpx
import msgspec

from benchmarks.support.clients import create_http_client
from benchmarks.support.resources import ResourceMonitor, Timing, get_children_cpu_seconds
from benchmarks.support.server import ServerProcess, time_command
from benchmarks.tour import entry_points
from spanledger_server.auth.roles import Role
from spanledger_server.operations import discover_operations
from spanledger_server.wire import API_PATH, ERROR_PREFIX

PAGE_PATH_PREFIX = "/t/default/"
REASON = "timing"  # the value of every `reason` and `purpose` argument

_decode_lines = msgspec.json.Decoder().decode_lines


class OperationTimer:
    """Collects timings by label: an entry point's name, and a `note` that distinguishes its variants."""

    def __init__(self, server: ServerProcess) -> None:
        self.server = server
        self.timings: dict[str, Timing] = {}
        self.timed_names: set[str] = set()  # as in entry_points.list_entry_points
        self.tokens = {role: server.create_token(role) for role in Role}
        self._operations = discover_operations()
        self._routes = entry_points.list_routes()
        self._client = create_http_client(server.console_url)
        self._client.headers["origin"] = server.console_url

    def close(self) -> None:
        self._client.close()

    def time_command(self, name: str, *arguments: object, expected_exit_code: int = 0, note: str = "") -> str:
        """Time the command `name` as a whole process, and return its output."""
        has_target = "--server" in arguments or "--data-dir" in arguments
        target_options = () if has_target else ("--data-dir", self.server.data_directory)
        with self._record_timing(name, f"{name} {note}"):
            result = time_command(
                *name.split(), *target_options, *arguments, expected_exit_codes=(expected_exit_code,)
            )
        return result.output.decode()

    def time_json_command(
        self, name: str, *arguments: object, expected_exit_code: int = 0, note: str = ""
    ) -> list[Any]:
        """Time the command `name` with --json, and return its rows."""
        output = self.time_command(
            name, *arguments, "--json", expected_exit_code=expected_exit_code, note=note
        )
        return _decode_lines(output)

    def time_api(self, name: str, /, note: str = "", **arguments: object) -> list[Any]:
        """Time the operation `name`, with a token of its first allowed role, and return its rows."""
        role = self._operations[name].roles[0]
        response = self.time_request("POST", API_PATH + name, role, note=note, json=arguments)
        if (last_line := response.content.rstrip().rpartition(b"\n")[2]).startswith(ERROR_PREFIX):
            raise RuntimeError(f"{name} failed while streaming its response: {last_line.decode()}")
        return _decode_lines(response.content)

    def time_page(self, path: str, note: str = "", **query: object) -> httpx.Response:
        return self.time_request("GET", PAGE_PATH_PREFIX + path, Role.AUDITOR, note=note, params=query)

    def time_form(self, path: str, role: Role = Role.AUDITOR, **fields: object) -> httpx.Response:
        return self.time_request("POST", PAGE_PATH_PREFIX + path, role, data=fields)

    def time_request(
        self,
        method: str,
        path: str,
        role: Role | None,
        note: str = "",
        expected_error_status: int | None = None,
        **options: Any,
    ) -> httpx.Response:
        """Time a request without following redirects. It must succeed, or return `expected_error_status`."""
        request = self._client.build_request(method, path, **options)
        if role:
            request.headers["authorization"] = f"Bearer {self.tokens[role]}"
        name = entry_points.get_entry_point_name(request, self._routes)
        with self._record_timing(name, f"{name} {note}"):
            response = self._client.send(request)
        if (response.status_code if response.is_error else None) != expected_error_status:
            raise RuntimeError(f"{method} {path} returned {response.status_code}: {response.text[-2000:]}")
        return response

    @contextmanager
    def _record_timing(self, name: str, label: str) -> Iterator[None]:
        """Time the block, with the CPU time of commands and the server. A label keeps its slowest timing."""
        label = label.strip()
        print(f"\r{label:70}", end="", file=sys.stderr)
        with ResourceMonitor(self.server.process.pid) as usage:
            initial_cpu_seconds, start_time = get_children_cpu_seconds(), perf_counter()
            yield
            seconds = perf_counter() - start_time
        timing = Timing(seconds, get_children_cpu_seconds() - initial_cpu_seconds + usage.cpu_seconds)
        self.timings[label] = max(timing, self.timings.get(label, timing))
        self.timed_names.add(name)
