"""Operations on tenants and tokens."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_server.auth.registry import Tenant, Token
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, ServerContext, WriterContext
from spanledger_server.operations import (
    AwareDatetime,
    OperationArguments,
    OperationCall,
    operation,
)

TokenLabel = Annotated[str, Meta(max_length=256)]


class CreateTenantArguments(OperationArguments, kw_only=True):
    name: Annotated[str, Meta(description="Up to 63 lower-case letters, digits and hyphens.")]


class CreateTokenArguments(OperationArguments, kw_only=True):
    role: Role
    subject: Annotated[TokenLabel, Meta(description="The person or service that uses it.")] = ""
    team: Annotated[TokenLabel, Meta(description="The team that its telemetry is attributed to.")] = ""
    expires: AwareDatetime | None = None


class RevokeTokenArguments(OperationArguments, kw_only=True):
    token: Annotated[str, Meta(description="The token's id, or the token itself.")]


class IssuedToken(Struct):
    token: Annotated[str, Meta(description="The secret. It cannot be retrieved later.")]
    details: Token
    ends_open_intake: Annotated[
        bool, Meta(description="This is the first ingest token, so ingest now needs one.")
    ]


@operation("tenant.create", Role.OPERATOR, is_mutating=True, creates_data_dir=True)
def create_tenant(call: OperationCall[WriterContext], arguments: CreateTenantArguments) -> Iterator[Tenant]:
    """Create a tenant with its own audit log and signing key."""
    with call.context.replication.propagate_change():
        tenant = call.context.tenants.create_tenant(arguments.name)
    yield tenant


@operation("tenant.list", Role.OPERATOR)
def list_tenants(call: OperationCall[ReaderContext], arguments: OperationArguments) -> Iterator[Tenant]:
    """List the tenants."""
    yield from call.context.registry.list_tenants()


@operation("token.create", Role.OPERATOR, is_mutating=True, creates_data_dir=True)
def create_token(
    call: OperationCall[WriterContext], arguments: CreateTokenArguments
) -> Iterator[IssuedToken]:
    """Create a token."""
    role, registry = arguments.role, call.context.registry
    if role.is_cross_tenant and call.explicit_tenant:
        raise InvalidInputError(
            f"a token with the role {role} has access to every tenant, so it cannot be limited to one"
        )
    if arguments.expires and arguments.expires <= datetime.now(UTC):
        raise InvalidInputError(f"the expiry {arguments.expires.isoformat()} is in the past")
    ends_open_intake = role is Role.INGEST and not registry.has_issued_ingest_token()
    tenant = None if role.is_cross_tenant else call.tenant
    with call.context.replication.propagate_change():
        details, secret = registry.add_token(
            role, tenant, arguments.subject, arguments.team, arguments.expires
        )
    yield IssuedToken(secret, details, ends_open_intake)


def _list_stored_tokens(call: OperationCall[ReaderContext], arguments: OperationArguments) -> Iterator[Token]:
    tokens = call.context.registry.list_tokens()
    yield from (token for token in tokens if call.explicit_tenant in (None, token.tenant))


@operation("token.list", Role.OPERATOR, offline_handler=_list_stored_tokens)
def list_tokens(call: OperationCall[ServerContext], arguments: OperationArguments) -> Iterator[Token]:
    """List the tokens, without their secrets."""
    call.context.authenticator.flush_token_usage()
    yield from _list_stored_tokens(call, arguments)


@operation("token.revoke", Role.OPERATOR, is_mutating=True)
def revoke_token(call: OperationCall[WriterContext], arguments: RevokeTokenArguments) -> Iterator[Token]:
    """Revoke a token on every collector."""
    with call.context.replication.propagate_change() as peer_errors:
        token = call.context.registry.revoke_token(arguments.token)
    if peer_errors:
        raise UnavailableError(
            "the token is revoked here, but not yet on every collector; each applies the revocation when it "
            f"next replicates from a peer that has it: {'; '.join(peer_errors)}"
        )
    yield token
