"""Protection against cross-site requests and DNS rebinding: request validation and response headers."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import Request

from spanledger_common.errors import ForbiddenError
from spanledger_server.settings import ListenSettings, split_address

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",  # with `no-referrer`, the console's forms would send `Origin: null`
    "x-content-type-options": "nosniff",
}


class OriginValidator:
    """Validates a request's Host, Origin and Sec-Fetch-* headers against the `listen` settings."""

    def __init__(self, listen: ListenSettings) -> None:
        self._allowed_host_names = {"localhost", split_address(listen.console)[0].lower()}
        self._public_origin: str | None = None
        public_url = urlsplit(listen.console_url)
        if public_url.hostname:
            self._allowed_host_names.add(public_url.hostname)
            self._public_origin = f"{public_url.scheme}://{public_url.netloc}".lower()

    def validate_request(self, request: Request) -> None:
        """Raise ForbiddenError if `request` has an unknown host name or is a disallowed cross-site one."""
        if not self._is_allowed_host(request.headers.get("host", "")):
            raise ForbiddenError("the Host header has an unknown name: set listen.console_url to allow it")
        is_allowed = self._is_same_origin(request) if request.method == "POST" else _is_read_allowed(request)
        if not is_allowed:
            raise ForbiddenError("cross-site and prefetch requests are not allowed")

    def _is_allowed_host(self, host: str) -> bool:
        """Any IP address is allowed, because DNS rebinding needs a host name."""
        with suppress(ValueError):
            host_name = urlsplit(f"//{host}").hostname or ""
            return host_name in self._allowed_host_names or bool(ipaddress.ip_address(host_name))
        return False

    def _is_same_origin(self, request: Request) -> bool:
        if fetch_site := request.headers.get("sec-fetch-site"):
            return fetch_site == "same-origin"
        # Over plain HTTP, browsers send Sec-Fetch-Site only to loopback addresses.
        origin = request.headers.get("origin", "").lower()
        return origin == self._public_origin or origin.partition("://")[2] == request.headers["host"].lower()


def _is_read_allowed(request: Request) -> bool:
    """Allow cross-site navigation, but no background load, which would log a read in the user's name."""
    headers = request.headers
    if "prefetch" in headers.get("sec-purpose", ""):
        return False
    is_same_origin = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    return is_same_origin or headers.get("sec-fetch-dest") == "document"
