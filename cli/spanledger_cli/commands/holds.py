"""The legal hold commands: `audit hold`, `audit holds` and `audit release`."""

from datetime import datetime

import click

from spanledger_cli.options import TimeParamType, define_command
from spanledger_cli.output.terminal import print_notice
from spanledger_cli.session import Session
from spanledger_common.errors import NotFoundError
from spanledger_server.operations import ignore_progress, retention

COLUMNS = ("hold", "on", "run", "start", "end", "placed", "by", "reason")


@define_command()
@click.option("--run", metavar="ID", help="Hold this run, including its future records.")
@click.option(
    "--from", "start", type=TimeParamType(), help="Start of the period to hold: a date, a time or an age."
)
@click.option("--to", "end", type=TimeParamType(), help="End of the period to hold (exclusive).")
@click.option("--everything", is_flag=True, help="Hold the whole tenant.")
@click.option("--reason", required=True, help="Recorded in the audit log.")
def create_hold(session: Session, **arguments: str | datetime | bool | None) -> None:
    """Until the hold is released, its records can be neither retired nor erased."""
    hold = session.call_one(retention.create_hold, ignore_progress, **arguments)
    session.print_rows([hold], COLUMNS)
    if hold.records == 0:
        print_notice("No audit record matches this run yet. Check the spelling and the tenant.")


@define_command()
@click.option("--all", "include_released", is_flag=True, help="Include released holds.")
def list_holds(session: Session, include_released: bool) -> None:
    columns = (*COLUMNS, "released") if include_released else COLUMNS
    session.print_rows(
        session.call_operation(retention.list_holds, all=include_released),
        columns,
        empty_message="There are no holds.",
    )


@define_command()
@click.argument("hold_id", metavar="[HOLD]", type=click.IntRange(min=0), required=False)
@click.option("--run", default="", metavar="ID", help="Release the hold on this run.")
@click.option("--reason", default="", help="Recorded in the audit log.")
def release_hold(session: Session, hold_id: int | None, run: str, reason: str) -> None:
    """HOLD is a number from `audit holds`. The retention policy applies to its records again."""
    run = run.strip()
    if (hold_id is not None) == bool(run):
        raise click.UsageError("pass either a hold number or --run")
    if run:
        hold_ids = [row.hold for row in session.call_operation(retention.list_holds, run=run)]
        if not hold_ids:
            raise NotFoundError("there is no hold on this run")
        if len(hold_ids) > 1:
            raise click.UsageError(
                f"the run has the holds {', '.join(map(str, hold_ids))}: pass the number of one"
            )
        hold_id = hold_ids[0]
    session.print_rows(
        [session.call_one(retention.release_hold, hold=hold_id, reason=reason)], (*COLUMNS, "released")
    )
