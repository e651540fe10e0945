"""A listener that accepts an agent's telemetry through the collector's receivers, and serves its mocks.

Concurrent trials use different ports, so their telemetry cannot mix, whatever headers or ids they send.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import uvicorn
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from spanledger_collector.ingest.admission import InFlightLimiter
from spanledger_collector.ingest.service import IngestResult
from spanledger_collector.limits.settings import MIB, IngestSettings
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.receivers.http import create_app
from spanledger_collector.tenants import Sender
from spanledger_common.errors import InvalidInputError, SpanledgerError, TooLargeError
from spanledger_evals.agents.interface import MockOptions, TrialContext
from spanledger_evals.http_client import LOOPBACK_HOSTS
from spanledger_evals.mocks import server as mocks
from spanledger_evals.mocks.client import MOCK_TOOLS_URL_VARIABLE
from spanledger_evals.mocks.responder import MockResponder
lazy from spanledger_collector.receivers.grpc import start_grpc_server

HOST = "127.0.0.1"
MAX_TRIAL_BYTES = 256 * MIB

# If inherited, these would drop or redirect the trial's telemetry, or send credentials for another backend.
_EXPORT_VARIABLE_PREFIXES = (
    "OTEL_EXPORTER_OTLP_",
    "OTEL_SDK_DISABLED",
    "OTEL_TRACES_SAMPLER",
    MOCK_TOOLS_URL_VARIABLE,
)
# With these, the agent under test could record its own results or use the judge's API key.
_SECRET_VARIABLES = ("SPANLEDGER_TOKEN", "SPANLEDGER_EVAL_API_KEY")
_EXCLUDED_VARIABLE_PREFIXES = _EXPORT_VARIABLE_PREFIXES + _SECRET_VARIABLES


class TrialReceiver:
    """Implements the ingest interface of the collector's receivers, without authentication or storage.

    `on_request` is called with each OTLP request, and `on_loss` with the reason for each rejected one.
    """

    settings = IngestSettings()

    def __init__(self) -> None:
        self.url = self.grpc_url = ""
        self.mock_responder: MockResponder | None = None
        self.on_request: Callable[[OtlpRequest], None] = lambda request: None
        self.on_loss: Callable[[str], None] = lambda reason: None
        self.in_flight = InFlightLimiter(self.settings.max_inflight_bytes, self.settings.max_request_bytes)
        self._otlp_app = create_app(self)

    def authenticate_sender(self, authorization: str | None) -> Sender:
        return Sender("evals")

    def check_size(self, size: int) -> None:
        if size > self.settings.max_request_bytes:
            raise TooLargeError(f"a request is over {self.settings.max_request_bytes:,} bytes")

    def record_rejection(self, sender: Sender, error: SpanledgerError) -> None:
        self.on_loss(str(error))

    async def submit_request(self, sender: Sender, request: OtlpRequest) -> IngestResult:
        try:
            self.on_request(request)
        except SpanledgerError as error:
            self.record_rejection(sender, error)
            raise
        return IngestResult()

    def bind_trial(self, context: TrialContext) -> None:
        """Route all further telemetry and mock requests to the trial in `context`."""
        remaining_bytes = MAX_TRIAL_BYTES

        def add_request(request: OtlpRequest) -> None:
            nonlocal remaining_bytes
            if (remaining_bytes := remaining_bytes - len(request.payload)) < 0:
                raise TooLargeError(f"the trial sent over {MAX_TRIAL_BYTES // MIB} MiB")
            context.telemetry.add_request(request)

        self.mock_responder = context.mock_responder
        self.on_request = add_request
        self.on_loss = lambda reason: context.telemetry.loss_counts.update([reason])

    def build_environment(self, mock_options: MockOptions) -> dict[str, str]:
        """Return this process's environment, with the exporter and mock variables set to this receiver."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)
        }
        overrides = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.grpc_url or self.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc" if self.grpc_url else "http/protobuf",
            "OTEL_EXPORTER_OTLP_INSECURE": "true",
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_LOGS_EXPORTER": "otlp",
            "OTEL_TRACES_SAMPLER": "always_on",
        }
        no_proxy = ",".join(
            filter(None, (inherited.get("no_proxy") or inherited.get("NO_PROXY"), *LOOPBACK_HOSTS[:2]))
        )
        overrides |= {"no_proxy": no_proxy, "NO_PROXY": no_proxy}
        if mock_options.model:
            overrides["OPENAI_BASE_URL"] = self.url + mocks.MODEL_PATH
            overrides["OPENAI_API_KEY"] = inherited.get("OPENAI_API_KEY") or "unused"
        if mock_options.tools:
            overrides[MOCK_TOOLS_URL_VARIABLE] = self.url + mocks.TOOLS_PATH
        return inherited | overrides

    async def handle_asgi_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.mock_responder and scope["path"].startswith(mocks.MOCKS_PATH):
            response = await mocks.handle_mock_request(self.mock_responder, HttpRequest(scope, receive))
            await response(scope, receive, send)
            return
        try:
            await self._otlp_app(scope, receive, send)
        except Exception as error:
            self.on_loss(f"the harness could not read a request ({type(error).__name__})")
            raise


@asynccontextmanager
async def open_trial_receiver(
    *, grpc: bool = False, host: str = HOST, port: int = 0
) -> AsyncIterator[TrialReceiver]:
    """Listen on `host` and `port`. With `grpc`, that port serves gRPC and a second one serves the mocks."""
    receiver = TrialReceiver()
    # uvicorn.Server installs signal handlers and polls every 100 ms, so only its protocol class is used.
    config = uvicorn.Config(
        receiver.handle_asgi_request,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
    )
    state = ServerState()

    def create_protocol() -> Any:
        return HttpToolsProtocol(config, state, {})

    async with AsyncExitStack() as stack:
        try:
            address = (HOST, 0) if grpc else (host, port)
            listener = await asyncio.get_running_loop().create_server(create_protocol, *address)
        except OSError as error:
            raise InvalidInputError(
                f"cannot listen for telemetry on {host}:{port}: {error.strerror}"
            ) from None
        stack.callback(_close_listener, listener, state)
        receiver.url = f"http://{HOST}:{listener.sockets[0].getsockname()[1]}"
        if grpc:
            grpc_host = f"[{host}]" if ":" in host else host
            server, (grpc_port,) = await start_grpc_server(receiver, [f"{grpc_host}:{port}"], None)
            stack.push_async_callback(server.stop, None)
            receiver.grpc_url = f"http://{HOST}:{grpc_port}"
        yield receiver


def _close_listener(listener: asyncio.Server, state: ServerState) -> None:
    listener.close()
    for connection in list(state.connections):
        connection.shutdown()
