"""OTLP over HTTP, as protobuf or JSON."""

import asyncio
import re
from typing import Protocol

from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from spanledger_collector.ingest.admission import InFlightLimiter
from spanledger_collector.ingest.service import IngestResult
from spanledger_collector.limits.settings import BODY_TIMEOUT_SECONDS
from spanledger_collector.otlp import inflate
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.receivers import replies
from spanledger_collector.receivers.replies import StatusCodes
from spanledger_collector.records import Encoding, Signal
from spanledger_collector.tenants import Sender
from spanledger_common.errors import ForbiddenError, SpanledgerError, UnavailableError

_SIGNALS_BY_PATH = {f"/v1/{signal}": signal for signal in Signal}
# Langfuse's SDKs append this to their base URL, and send their secret key as the Basic password.
_LANGFUSE_PATH_PREFIX = "/api/public/otel"
_ENCODINGS_BY_CONTENT_TYPE = {encoding.value: encoding for encoding in Encoding} | {
    "application/protobuf": Encoding.PROTOBUF
}
_UNSUPPORTED_MEDIA_TYPE = StatusCodes(415, code_pb2.INVALID_ARGUMENT)
# The reason for a rejection is stored in the counters, so it quotes a header only if it looks like this.
_QUOTABLE_CODING = re.compile(r"[a-z0-9_.+, -]{1,40}")
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "POST"},
    503: {"Retry-After": str(replies.RETRY_DELAY_SECONDS)},
}


class HttpIngestService(Protocol):
    """The part of IngestService that this transport uses. The eval harness has its own implementation."""

    in_flight: InFlightLimiter

    def authenticate_sender(self, authorization: str | None) -> Sender: ...
    def check_size(self, size: int) -> None: ...
    def record_rejection(self, sender: Sender, error: SpanledgerError) -> None: ...
    async def submit_request(self, sender: Sender, request: OtlpRequest) -> IngestResult: ...


class _UnsupportedRequestError(SpanledgerError):
    """An unsupported path, method or header, with the status codes to answer it with."""

    def __init__(self, codes: StatusCodes, message: str) -> None:
        super().__init__(message)
        self.codes = codes


def create_app(service: HttpIngestService) -> ASGIApp:
    """Return an ASGI application that passes OTLP requests to `service`."""

    async def handle_connection(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            response = await _handle_request(service, HttpRequest(scope, receive))
            await response(scope, receive, send)

    return handle_connection


async def _handle_request(service: HttpIngestService, http_request: HttpRequest) -> Response:
    encoding = _ENCODINGS_BY_CONTENT_TYPE.get(
        http_request.headers.get("content-type", "").partition(";")[0].strip().lower()
    )
    try:
        signal = _get_signal(http_request)
        sender = _authenticate_sender(service, http_request)
        # The payload is never bound to a local, which the traceback of an error would keep in memory.
        result = await service.submit_request(
            sender, await _read_request(service, sender, http_request, signal, encoding)
        )
    except SpanledgerError as error:
        codes = (
            error.codes if isinstance(error, _UnsupportedRequestError) else replies.get_status_codes(error)
        )
        return _build_response(codes.http, replies.build_status_message(codes, str(error)), encoding)
    return _build_response(200, replies.build_export_response(signal, result), encoding)


def _get_signal(http_request: HttpRequest) -> Signal:
    # An endpoint set with a trailing slash gives //v1/traces in some SDKs.
    path = "/" + http_request.scope["path"].strip("/")
    signal = _SIGNALS_BY_PATH.get(path.removeprefix(_LANGFUSE_PATH_PREFIX))
    if signal is None:
        raise _UnsupportedRequestError(
            StatusCodes(404, code_pb2.NOT_FOUND), f"OTLP is served at {', '.join(_SIGNALS_BY_PATH)}"
        )
    if http_request.method != "POST":
        raise _UnsupportedRequestError(StatusCodes(405, code_pb2.UNIMPLEMENTED), "OTLP is sent with POST")
    return signal


def _authenticate_sender(service: HttpIngestService, http_request: HttpRequest) -> Sender:
    authorization = http_request.headers.get("authorization")
    # Through DNS rebinding a web page could reach a loopback port with no token. Only browsers send Origin.
    if authorization is None and "origin" in http_request.headers:
        raise ForbiddenError("a request from a web page needs a token")
    return service.authenticate_sender(authorization)


async def _read_request(
    service: HttpIngestService,
    sender: Sender,
    http_request: HttpRequest,
    signal: Signal,
    encoding: Encoding | None,
) -> OtlpRequest:
    """Check the headers and read the body. A failure is counted as a rejection."""
    try:
        if encoding is None:
            raise _UnsupportedRequestError(
                _UNSUPPORTED_MEDIA_TYPE, f"Content-Type must be {Encoding.PROTOBUF} or {Encoding.JSON}"
            )
        inflater = _create_inflater(http_request.headers.get("content-encoding", "").strip().lower())
        service.check_size(int(http_request.headers.get("content-length", 0)))
        return OtlpRequest(signal, encoding, await _read_body(service, sender.tenant, http_request, inflater))
    except SpanledgerError as error:
        service.record_rejection(sender, error)
        raise


def _create_inflater(coding: str) -> inflate.Inflater | None:
    if coding in ("", "identity"):
        return None
    if coding in inflate.INFLATERS:
        return inflate.INFLATERS[coding]()
    name = repr(coding) if _QUOTABLE_CODING.fullmatch(coding) else "(malformed)"
    raise _UnsupportedRequestError(
        _UNSUPPORTED_MEDIA_TYPE, f"Content-Encoding {name} is not supported: use gzip, deflate, zstd or none"
    )


async def _read_body(
    service: HttpIngestService, tenant: str, http_request: HttpRequest, inflater: inflate.Inflater | None
) -> bytes:
    """Read and decompress the body, reserving memory for it as it arrives."""
    pieces: list[bytes] = []
    reserved_bytes = received_bytes = 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in http_request.stream():
                received_bytes += len(chunk)
                for piece in inflater.inflate_chunk(chunk) if inflater else (chunk,):
                    service.check_size(max(received_bytes, reserved_bytes + len(piece)))
                    service.in_flight.reserve_bytes(tenant, len(piece))
                    reserved_bytes += len(piece)
                    pieces.append(piece)
        if inflater:
            inflater.check_complete()
        return b"".join(pieces)
    except TimeoutError, ClientDisconnect:
        raise UnavailableError(
            f"the body did not arrive whole within {BODY_TIMEOUT_SECONDS} seconds"
        ) from None
    finally:
        pieces.clear()  # or the traceback of an error would keep them in memory
        service.in_flight.release_bytes(tenant, reserved_bytes)


def _build_response(status: int, message: Message, encoding: Encoding | None) -> Response:
    """Encode `message` in the request's `encoding`, or as JSON if that is unsupported."""
    encoding = encoding or Encoding.JSON
    if encoding is Encoding.JSON:
        body = json_format.MessageToJson(message, indent=None).encode()
    else:
        body = message.SerializeToString()
    return Response(body, status, _HEADERS_BY_STATUS.get(status), encoding.value)
