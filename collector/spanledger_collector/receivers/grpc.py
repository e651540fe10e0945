"""OTLP over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

import grpc

from spanledger_collector.ingest.service import IngestResult
from spanledger_collector.limits.settings import MIB, IngestSettings
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.receivers import replies
from spanledger_collector.receivers.read_limiter import MAX_WAITING_CALLS, ReadLimiter
from spanledger_collector.records import Encoding, Signal
from spanledger_collector.tenants import Sender
from spanledger_common.errors import InvalidInputError, SpanledgerError

_SERVICE_NAMES = {
    Signal.TRACES: "opentelemetry.proto.collector.trace.v1.TraceService",
    Signal.LOGS: "opentelemetry.proto.collector.logs.v1.LogsService",
    Signal.METRICS: "opentelemetry.proto.collector.metrics.v1.MetricsService",
}
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
_LOOKAHEAD_BYTES = 128 * 1024  # the flow-control window of a call that has no read slot yet
_MIN_READ_SLOTS = 4
# gRPC answers an unknown grpc-encoding itself and removes the header. The handler sees only a cancellation.
_CANCELLED_REASON = (
    "a gRPC call was cancelled before its message was read: the client disconnected or timed out, "
    "or used a compression other than gzip or deflate (send zstd over HTTP)"
)

ServicerContext = grpc.aio.ServicerContext[bytes, bytes]


class GrpcIngestService(Protocol):
    """The part of IngestService that this transport uses. The eval harness has its own implementation."""

    settings: IngestSettings

    def authenticate_sender(self, authorization: str | None) -> Sender: ...
    def record_rejection(self, sender: Sender, error: SpanledgerError) -> None: ...
    async def submit_request(self, sender: Sender, request: OtlpRequest) -> IngestResult: ...


async def start_grpc_server(
    service: GrpcIngestService, addresses: Sequence[str], credentials: grpc.ServerCredentials | None
) -> tuple[grpc.aio.Server, list[int]]:
    """Start a gRPC server for `service`, and return it with the port bound for each of `addresses`."""
    settings = service.settings
    read_limiter = ReadLimiter(
        max(2 * settings.max_inflight_bytes // settings.max_request_bytes, _MIN_READ_SLOTS)
    )
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # or a second server would share the port silently
            ("grpc.max_receive_message_length", settings.max_request_bytes),
            ("grpc.http2.max_frame_size", MIB),
            ("grpc.http2.bdp_probe", 0),  # or every call's window would grow to megabytes
            ("grpc.http2.lookahead_bytes", _LOOKAHEAD_BYTES),
            ("grpc.server.max_pending_requests", MAX_WAITING_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", MAX_WAITING_CALLS),
            # By default a client that pings more often than every five minutes is disconnected.
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        ]
    )
    # A unary call is a stream of one. Handled as a stream, it is authenticated before its message is read.
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(
                service_name,
                {
                    "Export": grpc.stream_unary_rpc_method_handler(
                        partial(_handle_export, service, read_limiter, signal)
                    )
                },
            )
            for signal, service_name in _SERVICE_NAMES.items()
        ]
    )
    ports = [_bind_address(server, address, credentials) for address in addresses]
    await server.start()
    return server, ports


def _bind_address(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> int:
    try:
        return (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise InvalidInputError(
            f"cannot listen for gRPC on {address}: the port is in use or not allowed"
        ) from None


async def _handle_export(
    service: GrpcIngestService,
    read_limiter: ReadLimiter,
    signal: Signal,
    _: AsyncIterator[bytes],
    context: ServicerContext,
) -> bytes:
    """Handle one Export call, and return the encoded response."""
    try:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        sender = service.authenticate_sender(metadata.get("authorization"))
        # The payload is never bound to a local, which the traceback of an error would keep in memory.
        result = await service.submit_request(
            sender,
            OtlpRequest(
                signal, Encoding.PROTOBUF, await _read_message(service, read_limiter, sender, context)
            ),
        )
    except SpanledgerError as error:
        await _abort_call(context, error)
    return replies.build_export_response(signal, result).SerializeToString()


async def _read_message(
    service: GrpcIngestService, read_limiter: ReadLimiter, sender: Sender, context: ServicerContext
) -> bytes:
    """Read the call's message in a slot of `read_limiter`. A failure is counted as a rejection."""
    try:
        async with read_limiter.acquire_slot(sender.tenant):
            payload = await context.read()
        if isinstance(payload, bytes):
            return payload
        # gRPC itself has answered: RESOURCE_EXHAUSTED if the message was too large.
        limit = service.settings.max_request_bytes
        raise InvalidInputError(
            f"a gRPC message was cut off, could not be inflated or was over {limit:,} bytes"
        )
    except SpanledgerError as error:
        service.record_rejection(sender, error)
        raise
    except asyncio.CancelledError:
        service.record_rejection(sender, InvalidInputError(_CANCELLED_REASON))
        raise


async def _abort_call(context: ServicerContext, error: SpanledgerError) -> NoReturn:
    codes = replies.get_status_codes(error)
    trailers = [
        ("grpc-status-details-bin", replies.build_status_message(codes, str(error)).SerializeToString())
    ]
    if codes == replies.RETRYABLE_CODES:
        # Go reads the hint from the status details; Python reads it only from this trailer.
        trailers.append(("google.rpc.retryinfo-bin", replies.RETRY_INFO.SerializeToString()))
    await context.abort(_STATUS_CODES[codes.grpc], str(error), tuple(trailers))
