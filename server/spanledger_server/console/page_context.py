"""The definition of a page, and the context that its handler receives.

A page is one function in `pages/` and one template. Both refer to the PageContext as `page`:

    @define_page("alerts", menu_item=MenuItem("Alerts", "Operations", order=50, shortcut_key="a"))
    def render_alerts(page: PageContext) -> Response:
        return page.render_response("alerts.html", alerts=page.call_operation(list_alerts))
"""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from starlette.responses import HTMLResponse, RedirectResponse, Response

from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_server.auth.roles import Caller, Role
from spanledger_server.console.rendering import render_template
from spanledger_server.console.time_range import TimeRange
from spanledger_server.console_urls import build_page_url, build_run_url
from spanledger_server.contexts import ReaderContext
from spanledger_server.operations import Operation

PAGE_TIMEOUT_SECONDS = 30  # checked before each operation, and whenever an operation reports progress
PERSISTENT_QUERY_PARAMETERS = ("period", "start", "end", "service")  # copied into links to other pages

type PageHandler = Callable[[PageContext], Response]


class MenuItem(NamedTuple):
    """A page's entry in the navigation menu. Typing `g` and then `shortcut_key` opens the page."""

    title: str
    section: str
    order: int
    shortcut_key: str


@dataclass(frozen=True)
class PageDefinition:
    path: str  # a Starlette route pattern, relative to /t/TENANT/
    handler: PageHandler
    method: str
    menu_item: MenuItem | None


def define_page(
    path: str, *, menu_item: MenuItem | None = None, method: str = "GET"
) -> Callable[[PageHandler], PageDefinition]:
    """Return a decorator that makes a function in `pages/` the handler of `method` requests for `path`."""
    return lambda handler: PageDefinition(path, handler, method, menu_item)


@dataclass
class PageContext:
    """One authenticated request. A handler reaches data only through operations, called as `caller`."""

    _context: ReaderContext
    caller: Caller
    tenant: str
    path: str  # percent-encoded, relative to /t/TENANT/
    path_params: Mapping[str, str]
    query: Mapping[str, str]
    form: Mapping[str, str]
    menu: list[tuple[str, MenuItem]]  # each item with its page's path
    _deadline: float = field(default_factory=lambda: time.monotonic() + PAGE_TIMEOUT_SECONDS)

    def call_operation[R](
        self, operation: Operation[Any, R], max_rows: int | None = None, /, **arguments: object
    ) -> list[R]:
        """Call `operation` for this tenant and return its first `max_rows` rows, or all of them.

        `arguments` are converted to the operation's types, and those that are None take their defaults.
        """
        raw_arguments = {name: value for name, value in arguments.items() if value is not None}
        try:
            typed_arguments = msgspec.convert(
                raw_arguments | {"tenant": self.tenant}, operation.arguments_type, strict=False
            )
        except msgspec.ValidationError as error:
            raise InvalidInputError(str(error).replace("`$.", "`")) from error
        self._check_deadline()
        rows = operation.invoke_handler(self._context, self.caller, typed_arguments, self._check_deadline)
        with closing(rows):
            return list(islice(rows, max_rows))

    def call_for_single_row[R](self, operation: Operation[Any, R], /, **arguments: object) -> R:
        """Call an `operation` that yields exactly one row, and return that row."""
        (row,) = self.call_operation(operation, **arguments)
        return row

    def _check_deadline(self, completed_count: int = 0, total_count: int = 0) -> None:
        """Raise UnavailableError after the deadline. The parameters make this a progress callback."""
        if time.monotonic() > self._deadline:
            raise UnavailableError(f"the page timed out after {PAGE_TIMEOUT_SECONDS} seconds")

    def has_role(self, role: str) -> bool:
        return self.caller.has_any_role(Role(role))

    @cached_property
    def time_range(self) -> TimeRange:
        return TimeRange.from_query(self.query)

    def get_int_parameter(self, name: str) -> int:
        """Return the query parameter `name` as a non-negative integer, or 0 if it is absent."""
        text = self.query.get(name) or "0"
        if not (text.isascii() and text.isdecimal() and len(text) < 10):
            raise InvalidInputError(f"{name} must be an integer from 0 to 999999999, not {text!r}")
        return int(text)

    def get_list_parameter(self, name: str) -> list[str]:
        """Return the items of the comma-separated query parameter `name`."""
        return [item for item in self.query.get(name, "").split(",") if item]

    def build_url(self, path: str = "", /, **query: object) -> str:
        """Return the URL of the page at `path`, with the current time range and service, and `query`."""
        inherited = {name: self.query[name] for name in PERSISTENT_QUERY_PARAMETERS if name in self.query}
        return build_page_url(self.tenant, path, **inherited | query)

    def build_url_with_query(self, /, **query: object) -> str:
        """Return this page's URL with `offset` reset and `query` applied. None removes a parameter."""
        return build_page_url(self.tenant, self.path, **{**self.query, "offset": None, **query})

    def build_toggle_url(self, name: str, item: str, /, **query: object) -> str:
        """Return this page's URL with `item` added to, or removed from, the list parameter `name`."""
        items = self.get_list_parameter(name)
        items = [other for other in items if other != item] if item in items else [*items, item]
        return self.build_url_with_query(**{name: ",".join(items) or None}, **query)

    def build_run_url(self, run_id: str) -> str:
        return build_run_url(self.tenant, run_id)

    def build_proof_url(self, **selector: object) -> str:
        """Return the download URL of a proof. `selector` is one of `run`, `event_id` and `index`."""
        return build_page_url(self.tenant, "proof", **selector)

    def render_response(self, template: str, status_code: int = 200, /, **variables: object) -> Response:
        """Render `template` with `variables`, and with this context as `page`."""
        return HTMLResponse(render_template(template, page=self, **variables), status_code)


def build_redirect(url: str) -> Response:
    return RedirectResponse(url, 303)
