"""The `audit rotate-key` and `audit cosign` commands."""

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.confirm import require_confirmation, yes_option
from spanledger_cli.session import Session
from spanledger_common.errors import RefusedError
from spanledger_server.operations import audit, signing_keys


@define_command()
@click.option("--reason", default="", help="Recorded in the audit log.")
@yes_option
def rotate_key(session: Session, reason: str, yes: bool) -> None:
    """Prints the new verifier key. Previous verifier keys can still verify the log."""
    if not yes:
        current_key = session.call_one(audit.get_key).key
        require_confirmation(
            [
                f"Would create a new signing key, and destroy the private key of {current_key}",
                "Witnesses stop cosigning until their operators have the new key.",
            ]
        )
    row = session.call_one(signing_keys.rotate_key, reason=reason)
    session.print_result(row, [row.key])


@define_command()
def cosign_checkpoint(session: Session) -> None:
    """A server does this periodically. The exit code is 1 if a witness did not cosign."""
    witnesses = list(session.call_operation(signing_keys.cosign_checkpoint))
    session.print_rows(witnesses, ("name", "cosigned_size", "behind", "cosigned_at", "trouble"))
    if any(witness.last_error for witness in witnesses):
        raise click.exceptions.Exit(RefusedError.exit_code)
