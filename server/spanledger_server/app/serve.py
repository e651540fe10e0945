"""Starts the listeners and periodic jobs of a server, and stops them on a signal."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import override

import uvicorn
import uvloop
from starlette.types import ASGIApp

from spanledger_collector.receivers.grpc import start_grpc_server
from spanledger_collector.receivers.http import create_app
from spanledger_server.app.listeners import (
    LISTEN_BACKLOG,
    Listener,
    create_grpc_credentials,
    create_ssl_context,
)
from spanledger_server.app.process_limits import set_process_limits
from spanledger_server.app.root import list_periodic_jobs, open_server
from spanledger_server.app.routes import create_console_app, create_local_app
from spanledger_server.app.scheduler import run_periodic_jobs
from spanledger_server.contexts import ServerContext
from spanledger_server.data_directory import DataDir
from spanledger_server.endpoints import Endpoints
from spanledger_server.settings import load_settings

DRAIN_TIMEOUT_SECONDS = 3  # for requests in flight; exporting the spool has a separate timeout
KEEP_ALIVE_SECONDS = 120  # longer than clients keep an idle connection, so that they close it first
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

logger = logging.getLogger(__name__)


def run_server(
    data_dir: DataDir,
    config: Path | None,
    flags: Mapping[str, object],
    on_ready: Callable[[ServerContext], None],
) -> None:
    """Serve until SIGTERM or SIGINT. An invalid setting raises before anything is stored."""
    os.umask(0o077)
    set_process_limits()
    settings_file = data_dir.find_settings_file(config)
    settings = load_settings(settings_file, flags)
    ssl_context = create_ssl_context(settings.tls)
    data_dir.ensure_layout()
    with ExitStack() as stack:
        stack.enter_context(
            data_dir.acquire_server_lock(
                lambda: logger.info("waiting for a command to finish with %s", data_dir.path)
            )
        )
        grpc, http, console = (
            stack.enter_context(closing(Listener(purpose, address)))
            for purpose, address in (
                ("OTLP over gRPC", settings.listen.grpc),
                ("OTLP over HTTP", settings.listen.http),
                ("the console", settings.listen.console),
            )
        )
        unix_socket = stack.enter_context(closing(data_dir.bind_socket()))
        endpoints = Endpoints(
            grpc.build_url(settings.tls),
            http.build_url(settings.tls),
            console.build_url(settings.tls),
            is_ingest_loopback_only=grpc.is_loopback and http.is_loopback,
        )
        server = stack.enter_context(open_server(data_dir, settings_file, settings, endpoints))
        http_servers = [
            _HttpServer(create_app(server.start_ingest()), http.sockets, ssl_context),
            _HttpServer(create_console_app(server), console.sockets, ssl_context),
            _HttpServer(create_local_app(server), [unix_socket], None),
        ]
        _log_startup_warnings(
            server, is_exposed=not (endpoints.is_ingest_loopback_only and console.is_loopback)
        )
        stack.enter_context(run_periodic_jobs(list_periodic_jobs(server)))
        uvloop.run(_serve_until_stopped(server, grpc, http_servers, lambda: on_ready(server)))
        # The remaining shutdown steps have timeouts, and a second signal must not interrupt them.
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)


def _log_startup_warnings(server: ServerContext, is_exposed: bool) -> None:
    for tenant in server.get_settings().tenants:
        if not server.registry.has_tenant(tenant):
            logger.warning("the settings have [tenants.%s], but that tenant does not exist yet", tenant)
    if server.telemetry.start_clickhouse().has_unmoved_rows:
        logger.warning("the embedded engine still has rows: run `spanledger clickhouse move`")
    if is_exposed and not server.get_settings().tls.certificate:
        logger.warning(
            "tokens will be sent over the network unencrypted: set tls.certificate or use a TLS proxy"
        )


class _HttpServer(uvicorn.Server):
    """Serves one ASGI application on sockets that are already bound."""

    def __init__(
        self, app: ASGIApp, sockets: list[socket.socket], ssl_context: ssl.SSLContext | None
    ) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,  # a malformed request is reported to the client, not logged
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=LISTEN_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS + 1,
        )
        config.load()
        config.ssl = ssl_context
        super().__init__(config)
        self.sockets = sockets
        self.listening = asyncio.Event()

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listening.set()

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # At its own timeout uvicorn responds with 500, which makes an OTLP exporter drop the batch. Exporters
        # retry after an aborted connection.
        asyncio.get_running_loop().call_later(DRAIN_TIMEOUT_SECONDS, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @override
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # one signal handler in _serve_until_stopped stops all servers


async def _serve_until_stopped(
    server: ServerContext, grpc: Listener, http_servers: list[_HttpServer], on_ready: Callable[[], None]
) -> None:
    stop = asyncio.Event()
    for signal_number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    grpc.close()  # gRPC binds its own sockets; these only reserved the port
    grpc_server, _ = await start_grpc_server(
        server.start_ingest(), grpc.addresses, create_grpc_credentials(server.get_settings().tls)
    )
    async with asyncio.TaskGroup() as tasks:
        for http_server in http_servers:
            tasks.create_task(http_server.serve(http_server.sockets))
            await http_server.listening.wait()
        on_ready()
        await stop.wait()
        logger.info("stopping: finishing the requests in flight and exporting the spool")
        for http_server in http_servers:
            http_server.should_exit = True
        await grpc_server.stop(DRAIN_TIMEOUT_SECONDS)
