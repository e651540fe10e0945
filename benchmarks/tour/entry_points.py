"""Lists the commands, API operations and routes from the product's own registries, to check coverage."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import httpx
from starlette.routing import Match, Route

from spanledger_cli.main import COMMANDS
from spanledger_server.app.root import open_server
from spanledger_server.app.routes import create_console_app
from spanledger_server.data_directory import DataDir
from spanledger_server.endpoints import Endpoints
from spanledger_server.operations import discover_operations
from spanledger_server.settings import Settings
from spanledger_server.wire import API_PATH

_NEEDS_SERVER = "it needs a ClickHouse server"
_NEEDS_WITNESS = "it needs a witness, whose latency it would measure"
# The entry points that are not timed, and why.
EXCLUSIONS = {
    "demo": "it creates its own store",
    "audit cosign": _NEEDS_WITNESS,
    "API audit.cosign": _NEEDS_WITNESS,
    "clickhouse setup": _NEEDS_SERVER,
    "clickhouse account": _NEEDS_SERVER,
    "clickhouse move": _NEEDS_SERVER,
    "API clickhouse.move": _NEEDS_SERVER,
}


def list_routes() -> list[Route]:
    """Return the routes of the console port, from a server on an empty data directory that never listens."""
    endpoints = Endpoints("", "", "http://localhost", is_ingest_loopback_only=True)
    with tempfile.TemporaryDirectory() as directory:
        data_dir = DataDir(Path(directory))
        data_dir.ensure_layout()
        with open_server(data_dir, None, Settings(), endpoints) as server:
            return [route for route in create_console_app(server).routes if isinstance(route, Route)]


def list_entry_points(routes: Sequence[Route]) -> set[str]:
    commands = {name for name, (function, _) in COMMANDS.items() if function}
    operations = {f"API {name}" for name, operation in discover_operations().items() if operation.roles}
    route_names = {
        _format_route_name(method, route)
        for route in routes
        for method in route.methods or ()
        if method != "HEAD" and not route.path.startswith(API_PATH)
    }
    return commands | operations | route_names


def get_entry_point_name(request: httpx.Request, routes: Sequence[Route]) -> str:
    """Return the name of the entry point that handles `request`."""
    path = request.url.path
    if path.startswith(API_PATH):
        return f"API {path.removeprefix(API_PATH)}"
    scope = {
        "type": "http",
        "method": request.method,
        "path": path,
        "query_string": request.url.query,
        "headers": [(name.lower(), value) for name, value in request.headers.raw],
    }
    return _format_route_name(
        request.method, next(route for route in routes if route.matches(scope)[0] is Match.FULL)
    )


def check_coverage(names: set[str], timed_names: Iterable[str]) -> None:
    """Raise unless each of `names` is timed or excluded, and every exclusion is one of `names`."""
    if untimed_names := sorted(names - set(timed_names) - EXCLUSIONS.keys()):
        raise RuntimeError(
            f"entry points that are neither timed nor in EXCLUSIONS: {', '.join(untimed_names)}"
        )
    if unknown_names := sorted(EXCLUSIONS.keys() - names):
        raise RuntimeError(f"EXCLUSIONS has entry points that do not exist: {', '.join(unknown_names)}")


def _format_route_name(method: str, route: Route) -> str:
    return f"{method} {route.path_format}"
