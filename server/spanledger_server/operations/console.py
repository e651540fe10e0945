"""Operations for the console: sign-in links, and the OTLP address that it displays."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from msgspec import Meta, Struct, structs

from spanledger_common.errors import InvalidInputError
from spanledger_server.auth.registry import get_current_time
from spanledger_server.auth.roles import DEFAULT_TENANT, Role
from spanledger_server.auth.sessions import SIGN_IN_LINK_TTL_SECONDS
from spanledger_server.console_urls import SIGN_IN_PATH
from spanledger_server.contexts import ServerContext
from spanledger_server.operations import OperationArguments, OperationCall, operation


class SignInLinkArguments(OperationArguments, kw_only=True):
    role: Annotated[Role | None, Meta(description="Defaults to the token's role, and cannot exceed it.")] = (
        None
    )


class SignInLink(Struct):
    url: str
    path: Annotated[str, Meta(description="For a client that reaches the server at another address.")]
    tenant: str
    role: Role
    expires: datetime


class IngestAddress(Struct):
    url: Annotated[str, Meta(description="The OTLP/HTTP endpoint.")]
    needs_token: bool


@operation("console.link", Role.VIEWER, is_mutating=True)
def create_sign_in_link(
    call: OperationCall[ServerContext], arguments: SignInLinkArguments
) -> Iterator[SignInLink]:
    """Create a single-use link that signs in to the console."""
    role = arguments.role or call.caller.role or Role.AUDITOR
    if not role.includes_role(Role.VIEWER):
        raise InvalidInputError(f"the role {role} cannot use the console")
    call.context.authenticator.authorize_caller(call.caller, role)
    # With a role, even a local user is limited to one tenant, and their reads of audit bodies are logged.
    code = call.context.sign_in_links.issue_secret(
        structs.replace(call.caller, role=role, tenant=call.tenant)
    )
    path = f"{SIGN_IN_PATH}?{urlencode({'code': code})}"
    yield SignInLink(
        call.context.console_url + path,
        path,
        call.tenant,
        role,
        get_current_time() + timedelta(seconds=SIGN_IN_LINK_TTL_SECONDS),
    )


@operation("intake.address", Role.VIEWER)
def get_ingest_address(
    call: OperationCall[ServerContext], arguments: OperationArguments
) -> Iterator[IngestAddress]:
    """Get the URL to send telemetry to."""
    url = call.context.endpoints.http
    listen_url = urlsplit(url)
    if listen_url.hostname in ("0.0.0.0", "::"):  # a wildcard address is not a valid destination
        url = f"{listen_url.scheme}://{urlsplit(call.context.console_url).hostname}:{listen_url.port}"
    yield IngestAddress(
        url, call.tenant != DEFAULT_TENANT or not call.context.tenants.allows_anonymous_ingest()
    )
