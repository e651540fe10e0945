"""The route on the console port that serves calls from peers."""

import hmac

from msgspec import DecodeError, msgpack
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from spanledger_common.errors import InvalidInputError, NotFoundError, SpanledgerError, UnauthenticatedError
from spanledger_server.api.operations import read_body
from spanledger_server.api.streaming import build_error_response
from spanledger_server.peers.protocol import RPC_METHODS, RPC_PATH, PeerApi
from spanledger_server.settings.collectors import CollectorSettings

MAX_BODY_BYTES = 256 << 20  # the tags of ten million runs


def build_peer_route(service: PeerApi, settings: CollectorSettings) -> Route:
    expected_header = settings.build_authorization_header().encode()
    methods = {
        method.wire_name: (getattr(service, name), method.arguments_type)
        for name, method in RPC_METHODS.items()
    }

    async def handle_call(request: Request) -> Response:
        try:
            if not hmac.compare_digest(request.headers.get("authorization", "").encode(), expected_header):
                raise UnauthenticatedError("peer authentication failed: collectors.secret_file differs")
            if (wire_name := request.path_params["name"]) not in methods:
                raise NotFoundError("its release does not support this call")
            function, arguments_type = methods[wire_name]
            arguments = msgpack.decode(await read_body(request, MAX_BODY_BYTES), type=arguments_type)
            return Response(msgpack.encode(await run_in_threadpool(function, *arguments)))
        except DecodeError as error:
            return build_error_response(InvalidInputError(f"it cannot decode the call's arguments: {error}"))
        except SpanledgerError as error:
            return build_error_response(error)

    return Route(RPC_PATH + "{name}", handle_call, methods=["POST"])
