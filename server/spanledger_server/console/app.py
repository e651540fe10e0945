"""The console's routes. Every request has its origin validated, and every page its role and tenant."""

import importlib
import logging
import mimetypes
import pkgutil
from collections.abc import Awaitable, Callable
from functools import partial
from typing import override
from urllib.parse import parse_qsl

import anyio
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Match, Route
from starlette.types import Scope

from spanledger_common.errors import ForbiddenError, NotFoundError, SpanledgerError, UnauthenticatedError
from spanledger_server.api.operations import read_body
from spanledger_server.auth.roles import Role
from spanledger_server.console import pages
from spanledger_server.console.page_context import PageContext, PageDefinition, build_redirect
from spanledger_server.console.rendering import STATIC_FILES, render_template
from spanledger_server.console.security import SECURITY_HEADERS, OriginValidator
from spanledger_server.console.sign_in import FormData, SessionAuthenticator, render_sign_in_page
from spanledger_server.console_urls import SIGN_IN_PATH
from spanledger_server.contexts import ServerContext
from spanledger_server.wire import encode_error

MAX_CONCURRENT_PAGES = 4  # further requests wait, which leaves CPU time for ingest
MAX_FORM_BYTES = 256 << 10

logger = logging.getLogger(__name__)

type RequestHandler = Callable[[Request, FormData], Response]


class _TextConvertor(PathConvertor):
    regex = r"[\s\S]+"  # a run id can contain slashes and line breaks


register_url_convertor("text", _TextConvertor())


class _BrowserRoute(Route):
    """Matches only a GET that accepts HTML and has no query string. Other requests for `/` are SQL."""

    @override
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        accepts_html = b"text/html" in dict(scope["headers"]).get(b"accept", b"")
        if scope["method"] == "GET" and accepts_html and not scope["query_string"]:
            return super().matches(scope)
        return Match.NONE, {}


def discover_pages() -> list[PageDefinition]:
    """Import every module in `pages/` and return the pages that they define."""
    module_names = (f"{pages.__name__}.{module.name}" for module in pkgutil.iter_modules(pages.__path__))
    return [
        member
        for module in map(importlib.import_module, module_names)
        for member in vars(module).values()
        if isinstance(member, PageDefinition)
    ]


class Console:
    """Serves the pages, which call operations in `context`."""

    def __init__(
        self, context: ServerContext, origin_validator: OriginValidator, sessions: SessionAuthenticator
    ) -> None:
        self._context = context
        self._origin_validator = origin_validator
        self._sessions = sessions
        self._pages = discover_pages()
        self._menu = sorted(
            ((definition.path, definition.menu_item) for definition in self._pages if definition.menu_item),
            key=lambda entry: entry[1].order,
        )

    def build_routes(self) -> list[Route]:
        # Separate limiters, so that slow pages do not block signing in.
        page_endpoint = partial(self._build_endpoint, anyio.CapacityLimiter(MAX_CONCURRENT_PAGES))
        session_endpoint = partial(self._build_endpoint, anyio.CapacityLimiter(MAX_CONCURRENT_PAGES))
        tenant_pages = [
            *((f"/{definition.path}", definition) for definition in self._pages),
            ("/{rest:text}", PageDefinition("{rest:text}", _raise_not_found, "GET", None)),
            ("", PageDefinition("", _redirect_to_overview, "GET", None)),
        ]
        return [
            _BrowserRoute("/", session_endpoint(self._sessions.redirect_to_home)),
            Route(SIGN_IN_PATH, session_endpoint(self._sessions.sign_in), methods=["GET", "POST"]),
            Route("/sign-out", session_endpoint(self._sessions.sign_out), methods=["POST"]),
            Route("/static/{name}", _serve_static_file),
            *(
                Route(
                    "/t/{tenant}" + path,
                    page_endpoint(partial(self._serve_page, definition)),
                    methods=[definition.method],
                )
                for path, definition in tenant_pages
            ),
        ]

    def _build_endpoint(
        self, thread_limiter: anyio.CapacityLimiter, handler: RequestHandler
    ) -> Callable[[Request], Awaitable[Response]]:
        """Return an endpoint that validates the origin, parses the form and runs `handler` in a thread."""

        async def handle_request(request: Request) -> Response:
            try:
                self._origin_validator.validate_request(request)
                body = await read_body(request, MAX_FORM_BYTES)
                form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
                response = await anyio.to_thread.run_sync(handler, request, form, limiter=thread_limiter)
            except SpanledgerError as error:
                html = render_template("rejected.html", error_message=str(error))
                response = HTMLResponse(html, encode_error(error)[0])
            response.headers.update(SECURITY_HEADERS)
            return response

        return handle_request

    def _serve_page(self, definition: PageDefinition, request: Request, form: FormData) -> Response:
        """Authorize the caller and run the page's handler. Errors are rendered as pages."""
        raw_path = request.scope["raw_path"].decode("latin-1")
        tenant = request.path_params["tenant"]
        try:
            caller = self._sessions.authenticate_request(request)
            self._context.authenticator.authorize_caller(caller, Role.VIEWER, tenant=tenant)
        except (UnauthenticatedError, ForbiddenError) as error:
            query_string = request.scope["query_string"].decode("latin-1")
            url = f"{raw_path}?{query_string}" if query_string else raw_path
            return render_sign_in_page(url if definition.method == "GET" else "", error)
        page = PageContext(
            self._context,
            caller,
            tenant,
            path="".join(raw_path.split("/", 3)[3:]),
            path_params=request.path_params,
            query=request.query_params,
            form=form,
            menu=self._menu,
        )
        try:
            return definition.handler(page)
        except SpanledgerError as error:
            return _render_error_page(page, error)
        except Exception:
            logger.exception("rendering the console page %r failed", definition.path)
            return _render_error_page(page, SpanledgerError("internal server error: see the server's log"))


def _render_error_page(page: PageContext, error: SpanledgerError) -> Response:
    status_code = encode_error(error)[0]
    return page.render_response("error.html", status_code, error_message=str(error), status_code=status_code)


def _raise_not_found(page: PageContext) -> Response:
    raise NotFoundError("there is no such page")


def _redirect_to_overview(page: PageContext) -> Response:
    return build_redirect(page.build_url())


async def _serve_static_file(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in STATIC_FILES:
        return Response(status_code=404)
    # The URL contains a hash of the content, so the response can be cached indefinitely.
    headers = SECURITY_HEADERS | {"cache-control": "public, max-age=31536000, immutable"}
    return Response(STATIC_FILES[name], headers=headers, media_type=mimetypes.guess_type(name)[0])
