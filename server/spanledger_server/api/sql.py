"""ClickHouse's HTTP interface, read-only, for tokens with the `sql` role."""

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from spanledger_common.errors import SpanledgerError
from spanledger_server.api.operations import read_body
from spanledger_server.api.streaming import API_HEADERS, build_error_response
from spanledger_server.auth.authenticator import Authenticator
from spanledger_server.auth.roles import Role
from spanledger_storage import ClickHouse
from spanledger_storage.gateway import MAX_QUERY_BYTES, handle_http_query

MAX_CONCURRENT_QUERIES = 8  # further queries wait


def build_sql_routes(authenticator: Authenticator, clickhouse: ClickHouse) -> list[Route]:
    limiter = anyio.CapacityLimiter(MAX_CONCURRENT_QUERIES)

    async def handle_query(request: Request) -> Response:
        try:
            authenticator.authorize_caller(
                authenticator.authenticate_header(_get_authorization(request)), Role.SQL
            )
            body = bytes(await read_body(request, MAX_QUERY_BYTES))
        except SpanledgerError as error:
            return build_error_response(error)
        response = await anyio.to_thread.run_sync(
            handle_http_query, clickhouse, request.url.query, body, request.headers, limiter=limiter
        )
        return Response(
            response.body,
            response.status,
            API_HEADERS | {name.lower(): value for name, value in response.headers.items()},
        )

    async def handle_ping(request: Request) -> Response:
        return PlainTextResponse("Ok.\n")

    return [Route("/", handle_query, methods=["GET", "POST"]), Route("/ping", handle_ping)]


def _get_authorization(request: Request) -> str | None:
    """Return the Authorization header, or build one from ClickHouse's own password header or parameter."""
    password = request.headers.get("x-clickhouse-key") or request.query_params.get("password")
    return request.headers.get("authorization") or (password and f"Bearer {password}")
