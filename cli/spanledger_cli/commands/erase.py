"""The `audit erase` and `audit sweep` commands."""

from collections.abc import Iterator

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.confirm import dry_run_option, require_confirmation, yes_option
from spanledger_cli.output.terminal import format_count
from spanledger_cli.session import Session
from spanledger_common.errors import RefusedError
from spanledger_server.operations import ignore_progress, retention
from spanledger_server.results.lifecycle import ErasureReceipt


@define_command()
@click.option("--run", default="", metavar="ID", help="Erase the run with this run, session or trace id.")
@click.option(
    "--person",
    default="",
    metavar="NAME",
    help="Erase the person with this name or address. Their actions remain provable.",
)
@click.option("--reason", required=True, help="Recorded in the audit log, such as a request number.")
@click.option("--force", is_flag=True, help="Erase a run id that has no records, and drop its future events.")
@dry_run_option
@yes_option
def erase_records(session: Session, dry_run: bool, yes: bool, **arguments: str | bool) -> None:
    """Returns once the data is deleted from every store. The exit code is 1 if a legal hold kept any."""
    is_person = bool(arguments["person"])
    receipt = None
    if dry_run or not yes:
        receipt = session.call_one(retention.erase_records, ignore_progress, dry_run=True, **arguments)
    if not (dry_run or (receipt and receipt.refused)):
        if receipt:
            require_confirmation(_format_receipt(receipt, is_person, dry_run=True))
        receipt = session.call_one(retention.erase_records, ignore_progress, dry_run=False, **arguments)
    assert receipt
    session.print_result(receipt, _format_receipt(receipt, is_person, dry_run=dry_run))
    if receipt.holds:
        raise click.exceptions.Exit(RefusedError.exit_code)


def _format_receipt(receipt: ErasureReceipt, is_person: bool, *, dry_run: bool) -> Iterator[str]:
    """Yield the lines that describe `receipt`, the erasure of a person or of a run."""
    holds = ", ".join(map(str, receipt.holds))
    if receipt.refused:
        yield f"Nothing can be erased: hold {holds} covers it. `spanledger audit holds` shows the reason."
        return
    yield "Would erase permanently:" if dry_run else "Erased:"
    yield f"  {'the identities in ' * is_person}{format_count(receipt.records, 'audit record')}"
    yield f"  {format_count(receipt.vault, 'item')} of vault content"
    yield f"  mentions in {format_count(receipt.notes, 'other entry', 'other entries')}"
    if not is_person:
        yield f"  {'its rows' if receipt.rows is None else format_count(receipt.rows, 'row')} in ClickHouse"
    elif not holds:
        yield "  their pseudonym in ClickHouse"
    if receipt.identifiers:
        yield f"  {format_count(receipt.identifiers, 'other identifier')} of theirs"
    if receipt.candidates:
        yield f"  {format_count(receipt.candidates, 'candidate')} for an eval case"
    if receipt.cases:
        yield f"  these cases, from every set; delete their files too: {', '.join(receipt.cases)}"
    if receipt.tokens:
        yield f"  the subject of these tokens, which stop working: {', '.join(receipt.tokens)}"
    if not (receipt.records or receipt.vault or receipt.notes or receipt.rows or receipt.tokens):
        yield "No record matches. Check the spelling and the tenant."
    yield from _format_remaining_data(receipt, holds)
    if receipt.entries:
        yield f"Recorded in the audit log at index {', '.join(map(str, receipt.entries))}."


def _format_remaining_data(receipt: ErasureReceipt, holds: str) -> Iterator[str]:
    if holds:
        yield f"Kept by hold {holds}: {format_count(receipt.held, 'entry', 'entries')}, also in ClickHouse."
        yield "Erase again after the hold is released."
    if receipt.remaining:
        yield "Remaining:"
        yield from (f"  {item}" for item in receipt.remaining)
    if receipt.copies:
        yield "These copies still contain the data. Update each export, and replace each backup:"
        yield from (
            f"  {copy.kind} {copy.destination} of {copy.made:%Y-%m-%d %H:%M}Z" for copy in receipt.copies
        )


@define_command()
def sweep_erasures(session: Session) -> None:
    """Run this after restoring ClickHouse from a backup, or to finish an erasure without a server."""
    result = session.call_one(retention.sweep_erasures)
    session.print_result(
        result, [f"Every store reflects the log's {format_count(result.erasures, 'erasure')}."]
    )
