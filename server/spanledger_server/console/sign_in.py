"""Exchanges a sign-in link or a token for a session cookie, and authenticates console requests."""

import re
from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from spanledger_common.errors import ForbiddenError, RefusedError, UnauthenticatedError
from spanledger_server.auth.authenticator import Authenticator
from spanledger_server.auth.roles import DEFAULT_TENANT, TENANT_NAME_PATTERN, Caller, Role
from spanledger_server.auth.sessions import SESSION_TTL_SECONDS, SIGN_IN_LINK_TTL_SECONDS, SessionStore
from spanledger_server.console.page_context import build_redirect
from spanledger_server.console.rendering import render_template
from spanledger_server.console_urls import SIGN_IN_PATH, build_page_url
from spanledger_server.wire import encode_error

type FormData = Mapping[str, str]


class NoSessionError(UnauthenticatedError):
    """The request has no valid session. This is routine, so the sign-in page shows no message for it."""


class SessionAuthenticator:
    """Manages browser sessions. `console_url` is the public URL, and `listen_url` is the bound one."""

    def __init__(
        self, authenticator: Authenticator, sign_in_links: SessionStore, console_url: str, listen_url: str
    ) -> None:
        self._authenticator = authenticator
        self._sign_in_links = sign_in_links
        self._sessions = SessionStore(SESSION_TTL_SECONDS)
        self._is_https = console_url.startswith("https:")
        # Browsers share cookies between a host's ports, so each server on a host needs its own cookie name.
        port = listen_url.rpartition(":")[2]
        self._cookie_name = f"{'__Host-' if self._is_https else ''}spanledger-{port}"

    def authenticate_request(self, request: Request) -> Caller:
        """Return the caller that the Authorization header identifies, or else the session cookie."""
        if authorization := request.headers.get("authorization"):
            return self._authenticator.authenticate_header(authorization)
        caller = self._sessions.get_caller(request.cookies.get(self._cookie_name, ""))
        if caller is None:
            raise NoSessionError("the request has no valid session cookie")
        return self._authenticator.revalidate_caller(caller)

    def sign_in(self, request: Request, form: FormData) -> Response:
        """Start a session from a posted `token` or a link's `code`. Without either, render the form."""
        next_url = request.query_params.get("next", "")
        try:
            if request.method == "POST":
                caller = self._authenticator.authenticate_header(f"Bearer {form.get('token', '')}")
            elif request.method == "GET" and "code" in request.query_params:  # HEAD must not consume it
                caller = self._consume_link(request.query_params["code"])
            else:
                return render_sign_in_page(next_url)
            if not caller.has_any_role(Role.VIEWER):
                raise ForbiddenError(f"a token with the role {caller.role} cannot use the console")
        except RefusedError as error:
            return render_sign_in_page(next_url, error)
        self._end_session(request)
        response = build_redirect(_select_redirect_url(caller, next_url))
        secret = self._sessions.issue_secret(caller)
        response.set_cookie(
            self._cookie_name, secret, SESSION_TTL_SECONDS, secure=self._is_https, httponly=True
        )
        return response

    def sign_out(self, request: Request, form: FormData) -> Response:
        self._end_session(request)
        response = build_redirect(SIGN_IN_PATH)
        response.delete_cookie(self._cookie_name, secure=self._is_https, httponly=True)
        return response

    def redirect_to_home(self, request: Request, form: FormData) -> Response:
        """Redirect to the overview of the caller's tenant, or to the sign-in page."""
        try:
            return build_redirect(_select_redirect_url(self.authenticate_request(request), ""))
        except UnauthenticatedError:
            return build_redirect(SIGN_IN_PATH)

    def _consume_link(self, code: str) -> Caller:
        caller = self._sign_in_links.get_caller(code, consume=True)
        if caller is None:
            raise UnauthenticatedError(
                f"this link has been used, or is over {SIGN_IN_LINK_TTL_SECONDS // 60} minutes old"
            )
        return self._authenticator.revalidate_caller(caller)

    def _end_session(self, request: Request) -> None:
        self._sessions.get_caller(request.cookies.get(self._cookie_name, ""), consume=True)


def render_sign_in_page(next_url: str, error: RefusedError | None = None) -> Response:
    """Render the sign-in form, which redirects to `next_url` on success. `error` sets the status code."""
    tenant_match = re.match(f"/t/({TENANT_NAME_PATTERN.pattern})/", next_url)
    html = render_template(
        "sign_in.html",
        next_url=next_url,
        tenant=tenant_match and tenant_match[1],
        error_message=None if error is None or isinstance(error, NoSessionError) else str(error),
    )
    return HTMLResponse(html, encode_error(error)[0] if error else 200)


def _select_redirect_url(caller: Caller, next_url: str) -> str:
    """Return `next_url` if it is printable ASCII and within the caller's tenant, or else the overview."""
    home_url = build_page_url(caller.tenant or DEFAULT_TENANT)
    return next_url if next_url.startswith(home_url) and re.fullmatch(r"[!-~]+", next_url) else home_url
