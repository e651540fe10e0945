"""The `console` command."""

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_line, print_notice
from spanledger_cli.session import Session
from spanledger_server.auth.roles import Role
from spanledger_server.auth.sessions import SIGN_IN_LINK_TTL_SECONDS
from spanledger_server.operations import console as operations

LINK_VALIDITY_TEXT = f"works once, within {SIGN_IN_LINK_TTL_SECONDS // 60} minutes"


@define_command()
@click.option(
    "--role",
    type=click.Choice([role.value for role in Role if role.includes_role(Role.VIEWER)]),
    help="The role to sign in with. Defaults to the token's role, or else auditor.",
)
def print_sign_in_link(session: Session, role: str | None) -> None:
    """Only the link goes to standard output."""
    link = session.call_one(operations.create_sign_in_link, role=role)
    if session.remote:
        link.url = session.remote.url.rstrip("/") + link.path
    if session.as_json:
        print_json(link)
    else:
        print_line(link.url)
        print_notice(f"It signs in to the tenant {link.tenant} as {link.role}, and {LINK_VALIDITY_TEXT}.")
