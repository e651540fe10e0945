"""The part of the composition root that builds the applications of the console port and the Unix socket."""

from starlette.applications import Starlette
from starlette.routing import Route

from spanledger_server.api.health import MetricsCollector, ReadinessProbe, build_health_routes
from spanledger_server.api.operations import build_api_route, get_local_caller
from spanledger_server.api.sql import build_sql_routes
from spanledger_server.console.app import Console
from spanledger_server.console.security import OriginValidator
from spanledger_server.console.sign_in import SessionAuthenticator
from spanledger_server.contexts import ServerContext
lazy from spanledger_server.api.peer_route import build_peer_route
lazy from spanledger_server.api.peer_service import PeerService


def create_console_app(server: ServerContext) -> Starlette:
    authenticator, telemetry, counters = server.authenticator, server.telemetry, server.get_counters()
    api_route = build_api_route(
        server, lambda request: authenticator.authenticate_header(request.headers.get("authorization"))
    )
    probe = ReadinessProbe(server.registry, server.tenants, telemetry.open_spool(), counters)
    metrics = MetricsCollector(
        server.data_dir.path,
        server.registry,
        counters,
        server.start_ingest(),
        telemetry.start_exporter(),
        server.get_peers(),
        server.replication,
    )
    sessions = SessionAuthenticator(
        authenticator, server.sign_in_links, server.console_url, server.endpoints.console
    )
    console = Console(server, OriginValidator(server.get_settings().listen), sessions)
    return Starlette(
        routes=[
            api_route,
            *build_health_routes(probe, metrics),
            *_build_peer_routes(server),
            *console.build_routes(),
            *build_sql_routes(authenticator, telemetry.start_clickhouse()),
        ]
    )


def create_local_app(server: ServerContext) -> Starlette:
    return Starlette(routes=[build_api_route(server, get_local_caller)])


def _build_peer_routes(server: ServerContext) -> list[Route]:
    settings = server.get_settings().collectors
    if not settings.urls:
        return []
    service = PeerService(
        settings,
        server.registry,
        server.logs,
        server.tenants,
        server.telemetry,
        server.replication,
        server.get_summaries(),
        server.get_group_erasure(),
    )
    return [build_peer_route(service, settings)]
