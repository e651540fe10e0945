"""The `audit list`, `audit key` and `audit checkpoint` commands."""

from typing import Any

import click

from spanledger_cli.options import create_filter_options, define_command
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_document, truncate_to_seconds
from spanledger_cli.session import Session
from spanledger_server.operations import audit

COLUMNS = ("index", "time", "type", "actor", "tool", "result", "run_id", "detail")


@define_command()
@create_filter_options()
@click.option("--all", is_flag=True, help="Include control and access entries.")
def list_events(session: Session, **filters: Any) -> None:
    """This command does not verify the events. Use `audit verify` to check that none was altered."""
    rows = session.call_operation(audit.list_events, **filters)
    session.print_rows(
        rows if session.as_json else map(_build_table_row, rows), COLUMNS, empty_message="No events match."
    )


def _build_table_row(row: dict[str, Any]) -> dict[str, Any]:
    approver = row.get("approver") and f"by {row['approver']}"
    detail = (row.get("action"), *row.get("targets", ()), approver, row.get("policy"), row.get("delegate"))
    return {
        "index": row["index"],
        "time": truncate_to_seconds(row["time"] or row["received"]),
        "type": row["type"] or "(erased)",
        "actor": row["actor"] or row.get("agent") or row.get("service"),
        "tool": row["tool"],
        "result": row["decision"] or row.get("outcome") or row.get("status"),
        "run_id": row["run_id"],
        "detail": " ".join(filter(None, detail)),
    }


@define_command()
def print_key(session: Session) -> None:
    """Store the key outside the data directory, and pass it to `audit verify --key`."""
    row = session.call_one(audit.get_key)
    session.print_result(row, [row.key])


@define_command()
def print_checkpoint(session: Session) -> None:
    """Store it outside the data directory. `audit verify --checkpoint` can then detect a rollback."""
    row = session.call_one(audit.get_checkpoint)
    if session.as_json:
        print_json(row)
    else:
        print_document([row.checkpoint.encode()])
