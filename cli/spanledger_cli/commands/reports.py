"""The `report` and `summaries rebuild` commands."""

import csv
import sys
from collections.abc import Sequence
from typing import Any

import click

from spanledger_analysis.reports import REPORTS, Column, Row
from spanledger_analysis.reports.selection import DEFAULT_LIMIT
from spanledger_analysis.reports.views import HAS_FILTERS, MODEL_CALLS, RUNS, TOOL_CALLS, VIA_VIEWS
from spanledger_cli.options import Function, create_filter_options, define_command
from spanledger_cli.output.rows import print_table
from spanledger_cli.output.terminal import ProgressReporter, escape_unprintable, format_count, print_notice
from spanledger_cli.session import Session
from spanledger_server.operations import reports as operations

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def _add_dimension_options(function: Function) -> Function:
    """Add a filter option to `function` for each report dimension."""
    dimensions = {**MODEL_CALLS.dimensions, **TOOL_CALLS.dimensions, **RUNS.dimensions}
    for name in reversed([name for name in operations.FILTER_NAMES if name in dimensions]):
        flag, label = f"--{name.replace('_', '-')}", dimensions[name].label.lower()
        function = click.option(flag, metavar="TEXT", help=f"Filter by {label}.")(function)
    return function


@define_command()
@click.argument("name", required=False)
@click.option(
    "--by",
    multiple=True,
    metavar="NAME,...",
    help="Group by a filter's name, or by a time unit such as hour, day or week.",
)
@create_filter_options("from", "to")
@_add_dimension_options
@click.option("--has", multiple=True, metavar="TRAIT,...", help=f"Only runs with: {', '.join(HAS_FILTERS)}.")
@click.option(
    "--overlapping", is_flag=True, help="Include runs that overlap the period but started before it."
)
@click.option(
    "--via",
    type=click.Choice(list(VIA_VIEWS)),
    help="Select the runs that this report counts, under the same filters and period.",
)
@click.option("--baseline", metavar="VERSION", help="The baseline version for the compare report.")
@click.option("--candidate", metavar="VERSION", help="The candidate version for the compare report.")
@click.option("--order", metavar="COLUMN", help="Sort by COLUMN, descending. Use +COLUMN for ascending.")
@click.option("--limit", type=int, help=f"The maximum number of rows. Defaults to {DEFAULT_LIMIT}.")
@click.option("--offset", type=int, help="Skip this many rows.")
@click.option(
    "--wait/--no-wait", default=True, help="Whether to wait for the newest records to be summarised."
)
@click.option("--wide", is_flag=True, help="Show every column in the table.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def run_report(
    session: Session,
    name: str | None,
    by: tuple[str, ...],
    has: tuple[str, ...],
    wide: bool,
    as_csv: bool,
    **options: Any,
) -> None:
    """Without NAME, lists the available reports."""
    if as_csv and session.as_json:
        raise click.UsageError("pass --csv or --json, not both")
    if name is None:
        catalog = [{"name": report.name, "summary": report.summary} for report in REPORTS.values()]
        session.print_rows([*catalog, operations.COMPLETENESS_REPORT], ("name", "summary"))
        return
    arguments = {"name": name, "by": ",".join(by), "has": ",".join(has) or None, **options}
    with ProgressReporter("summarising") as progress:
        rows = list(session.call_operation(operations.query_report, progress, **arguments))
    if name in REPORTS:
        query = operations.QueryReportArguments(name=name, by=arguments["by"])
        columns = REPORTS[name].get_columns(query.to_selection(""))
    else:
        columns = [Column(key, key, "text") for key in rows[0]]
    if session.as_json:
        session.print_rows(rows, ())
    elif as_csv:
        _print_csv(list(rows[0]) if rows else [column.name for column in columns], rows)
    elif name not in REPORTS:
        print_table(("measure", "value"), rows[0].items())
    else:
        _print_report_table([column for column in columns if wide or column.brief], rows)
    if len(rows) == (options["limit"] or DEFAULT_LIMIT) and (by or len(rows) > 1):
        print_notice(
            f"Limited to {format_count(len(rows), 'row')}. Use --limit or --offset to see any others."
        )


def _print_report_table(columns: Sequence[Column], rows: Sequence[Row]) -> None:
    cells = ([_format_value(row, column) for column in columns] for row in rows)
    if not print_table([column.name for column in columns], cells):
        print_notice("Nothing matches.")


def _format_value(row: Row, column: Column) -> object:
    """Format the value of `column` in `row` by its kind. A rate includes its confidence interval."""
    value = row[column.name]
    kind = row.get("kind", column.kind) if column.kind == "number" else column.kind
    if value is None:
        return "unknown" if kind == "usd" and not column.name.startswith(("from_", "change")) else None
    if kind in ("rate", "points"):
        low, high = (row.get(f"{column.name}_{bound}") for bound in ("low", "high"))
        if low is None or high is None:
            return f"{value:+.1%}"  # a difference between rates
        return f"{value:.1%} ({100 * low:.0f}-{100 * high:.0f})"
    if kind == "seconds":
        return f"{value * 1000:.0f} ms" if abs(value) < 1 else f"{value:,.1f} s"
    return round(value, 3) if kind in ("number", "minutes") else value


def _print_csv(column_names: Sequence[str], rows: Sequence[Row]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(column_names)
    writer.writerows([_escape_csv_cell(row[name]) for name in column_names] for row in rows)


def _escape_csv_cell(value: object) -> object:
    """Escape `value`. A leading apostrophe stops a spreadsheet from running an agent's text as a formula."""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


@define_command()
def rebuild_summaries(session: Session) -> None:
    """Reports stay available during the rebuild. Rows whose audit records were retired are not changed."""
    with ProgressReporter("summarising") as progress:
        result = session.call_one(operations.rebuild_summaries, progress)
    counts = f"{format_count(result.runs, 'run')} and {format_count(result.tool_calls, 'tool call')}"
    session.print_result(result, [f"The summaries contain {counts}."])
