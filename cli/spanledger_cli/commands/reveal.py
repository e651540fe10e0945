"""The `audit reveal` command."""

import json

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_line
from spanledger_cli.session import Session
from spanledger_server.operations import vault


@define_command()
@click.option("--run", default="", metavar="ID", help="Show the content of this run.")
@click.option("--event", "event_id", default="", metavar="ID", help="Show the content of this event.")
@click.option("--index", type=click.IntRange(min=0), help="Show the content of the entry at this index.")
@click.option("--pseudonym", metavar="P_...", help="Show the identity behind this pseudonym.")
@click.option(
    "--purpose",
    required=True,
    help="The reason for access. It is logged with your identity before anything is shown.",
)
def reveal_content(
    session: Session, run: str, event_id: str, index: int | None, pseudonym: str | None, purpose: str
) -> None:
    """Content is stored in the vault only while the privacy.vault setting is enabled."""
    if pseudonym is not None:
        if run or event_id or index is not None:
            raise click.UsageError("--pseudonym cannot be combined with --run, --event or --index")
        person = session.call_one(vault.reveal_pseudonym, pseudonym=pseudonym, purpose=purpose)
        session.print_rows([person], ("pseudonym", "name"))
        return
    for item in session.call_operation(
        vault.reveal_content, run=run, event_id=event_id, index=index, purpose=purpose
    ):
        if session.as_json:
            print_json(item)
            continue
        print_line(f"Entry {item.index} ({item.classification})")
        for key, value in item.content.items():
            print_line(f"  {key}")
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for line in text.split("\n"):
                print_line(f"    {line}")
