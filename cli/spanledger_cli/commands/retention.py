"""The `retention show`, `retention set` and `audit retire` commands."""

from collections.abc import Iterator
from typing import Any, override

import click

from spanledger_cli.options import define_command
from spanledger_cli.output.confirm import dry_run_option, require_confirmation, yes_option
from spanledger_cli.output.rows import print_json, print_table
from spanledger_cli.output.terminal import ProgressReporter, format_count
from spanledger_cli.periods import format_period, parse_period
from spanledger_cli.session import Session
from spanledger_server.operations import retention
from spanledger_server.operations.retention import PolicyRow, RetentionClass
from spanledger_server.results.lifecycle import RetirementResult

# For each retention class: its description, and the text to print if the policy sets no period for it.
_CLASSES: dict[RetentionClass, tuple[str, str]] = {
    "audit": ("Bodies of audit records", "unlimited"),
    "extended": ("Runs with a failure, denial, takeover or finding", "as other runs"),
    "vault": ("Vault content", "as its record"),
    "spans": ("Spans and logs in ClickHouse", "30 days"),
    "summaries": ("Summaries in ClickHouse", "397 days"),
    "floor": ("Minimum for the audit records stored so far", "none"),
}


class PeriodParamType(click.ParamType[int | str]):
    """A retention period, converted to seconds, or the word `default`."""

    name = "period"

    @override
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if value == "default":
            return "default"
        seconds = parse_period(value)
        if seconds is None:
            self.fail(f"{value!r} is not a period such as 12h, 90d, 6mo or 7y, nor `default`", param, ctx)
        return seconds


@define_command()
def show_policy(session: Session) -> None:
    """Periods are measured from the time that a record was received."""
    _print_policy(session, session.call_one(retention.show_policy))


@define_command()
@click.option("--audit", type=PeriodParamType(), help="How long to keep the bodies of audit records.")
@click.option(
    "--extended",
    type=PeriodParamType(),
    help="How long to keep runs with a failure, denial, takeover or finding.",
)
@click.option("--vault", type=PeriodParamType(), help="How long to keep vault content.")
@click.option("--spans", type=PeriodParamType(), help="How long to keep spans and logs.")
@click.option("--summaries", type=PeriodParamType(), help="How long to keep summaries.")
@click.option(
    "--floor",
    type=PeriodParamType(),
    help="A minimum period for the audit records stored so far, which no later policy can shorten.",
)
@click.option("--reason", default="", help="Recorded in the audit log.")
@yes_option
def set_policy(session: Session, reason: str, yes: bool, **options: int | str | None) -> None:
    """A PERIOD is a duration such as 90d, 6mo or 7y, or `default`. Omitted periods are unchanged."""
    periods = {
        name: None if value == "default" else value for name, value in options.items() if value is not None
    }
    if not periods:
        raise click.UsageError("pass at least one period, such as --audit 1y")
    if not yes:
        old_policy = session.call_one(retention.show_policy)
        new_policy = session.call_one(retention.set_policy, periods=periods, dry_run=True)
        changes = [
            f"{description}: {_format_class_period(old_policy, name)} -> "
            f"{_format_class_period(new_policy, name)}"
            for name, (description, _) in _CLASSES.items()
            if name in periods
        ]
        require_confirmation([*changes, "A running server deletes expired data within an hour."])
    _print_policy(session, session.call_one(retention.set_policy, periods=periods, reason=reason))


@define_command()
@click.option("--reason", default="", help="Recorded in the audit log.")
@dry_run_option
@yes_option
def retire_entries(session: Session, reason: str, dry_run: bool, yes: bool) -> None:
    """A server does this every hour. After a clock jump, it stops until you run this command."""
    if not (yes or dry_run):
        require_confirmation(
            _format_retirement(session.call_one(retention.retire_entries, dry_run=True), dry_run=True)
        )
    with ProgressReporter("Retiring") as progress:
        result = session.call_one(retention.retire_entries, progress, reason=reason, dry_run=dry_run)
    session.print_result(result, _format_retirement(result, dry_run=dry_run))


def _format_retirement(result: RetirementResult, *, dry_run: bool) -> Iterator[str]:
    if result.suspension:
        yield f"Check the clock: {result.suspension}." if dry_run else "The clock is confirmed."
    yield "Would retire:" if dry_run else "Retired:"
    records = format_count(result.records, "audit record")
    yield f"  {records} and {format_count(result.vault, 'item')} of vault content"
    yield f"  spans and logs received before {result.spans_before:%Y-%m-%d}, unless held or kept longer"
    yield f"  summaries received before {result.summaries_before:%Y-%m-%d}, unless held or kept longer"
    if result.held:
        yield f"Expired, but kept by a hold: {format_count(result.held, 'record')}."


def _print_policy(session: Session, policy: PolicyRow) -> None:
    if session.as_json:
        print_json(policy)
    else:
        rows = [
            (name, _format_class_period(policy, name), description)
            for name, (description, _) in _CLASSES.items()
        ]
        print_table(("class", "period", "covers"), rows)


def _format_class_period(policy: PolicyRow, name: RetentionClass) -> str:
    seconds = policy.periods[name]
    if seconds is None or (name, seconds) == ("floor", 0):
        return _CLASSES[name][1]
    return format_period(seconds)
