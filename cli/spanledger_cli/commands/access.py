"""The `tenant` and `token` commands."""

from datetime import datetime

import click

from spanledger_cli.options import TimeParamType, define_command
from spanledger_cli.output.terminal import print_notice
from spanledger_cli.session import Session
from spanledger_server.auth.roles import Role
from spanledger_server.operations import access

TENANT_COLUMNS = ("name", "created")
TOKEN_COLUMNS = ("id", "role", "tenant", "subject", "team", "state", "expires", "last_seen")


@define_command(tenant=False)
@click.argument("name")
def create_tenant(session: Session, name: str) -> None:
    """NAME is up to 63 lower-case letters, digits and hyphens."""
    session.print_rows(session.call_operation(access.create_tenant, name=name), TENANT_COLUMNS)


@define_command(tenant=False)
def list_tenants(session: Session) -> None:
    session.print_rows(session.call_operation(access.list_tenants), TENANT_COLUMNS)


@define_command()
@click.option(
    "--role", required=True, type=click.Choice([role.value for role in Role]), help="What the token permits."
)
@click.option("--subject", default="", help="The token's owner, as audit records will name them.")
@click.option("--team", default="", help="The team to which reports attribute the token's usage.")
@click.option(
    "--expires", type=TimeParamType(future=True), help="A date, a time, or a duration from now such as 90d."
)
def create_token(session: Session, role: str, subject: str, team: str, expires: datetime | None) -> None:
    """Only the token goes to standard output. It is stored as a hash, so it cannot be shown again."""
    new_token = session.call_one(access.create_token, role=role, subject=subject, team=team, expires=expires)
    session.print_result(new_token, [new_token.token])
    if new_token.ends_open_intake:
        print_notice("This is the first ingest token: from now on, telemetry without a token is refused.")


@define_command()
def list_tokens(session: Session) -> None:
    """Lists every tenant's tokens unless you pass --tenant."""
    session.print_rows(
        session.call_operation(access.list_tokens), TOKEN_COLUMNS, empty_message="There are no tokens."
    )


@define_command(tenant=False)
@click.argument("token_id", metavar="ID")
def revoke_token(session: Session, token_id: str) -> None:
    """ID is an id from `token list`, or the token itself. Revocation takes effect immediately."""
    session.print_rows(session.call_operation(access.revoke_token, token=token_id), TOKEN_COLUMNS)
