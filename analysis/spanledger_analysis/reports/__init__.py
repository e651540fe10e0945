"""Report definitions and their execution.

A `Report` (report.py) aggregates measures (measures.py) over a view (views.py), filtered and grouped by a
`Selection`. Start with `run_report`. A report in REPORTS is available in the CLI, the API and the console.
"""

from spanledger_analysis.reports import breakdowns, metrics
from spanledger_analysis.reports.columns import Column
from spanledger_analysis.reports.cost import COST_DRIVERS, USAGE
from spanledger_analysis.reports.reliability import RELIABILITY
from spanledger_analysis.reports.report import Report, Row
from spanledger_analysis.reports.run_list import RUN_LIST
from spanledger_analysis.reports.selection import Selection
from spanledger_analysis.reports.versions import COMPARE, REGRESSIONS
from spanledger_common.errors import NotFoundError
from spanledger_storage import ClickHouse

__all__ = [
    "REPORTS",
    "Column",
    "Report",
    "Row",
    "Selection",
    "build_drilldown_selection",
    "find_report",
    "run_report",
]

REPORTS: dict[str, Report] = {
    report.name: report
    for report in (
        metrics.OVERVIEW,
        RUN_LIST,
        USAGE,
        metrics.BUSINESS,
        metrics.TASKS,
        metrics.RUNTIME,
        metrics.SAFETY,
        metrics.TOOLS,
        RELIABILITY,
        breakdowns.FAILURES,
        breakdowns.FAILURE_ORIGINS,
        REGRESSIONS,
        breakdowns.HUMAN_COST,
        COST_DRIVERS,
        breakdowns.DENIALS,
        breakdowns.VERIFIERS,
        COMPARE,
    )
}


def find_report(name: str) -> Report:
    """Return the report `name`, or raise NotFoundError."""
    if name not in REPORTS:
        raise NotFoundError(f"there is no report {name!r}; use one of: {', '.join(REPORTS)}")
    return REPORTS[name]


def run_report(clickhouse: ClickHouse, name: str, selection: Selection) -> list[Row]:
    """Return the rows of the report `name`. Raises InvalidInputError if it does not support `selection`."""
    report = find_report(name)
    report.validate_selection(selection)
    return report.query_rows(clickhouse, selection)


def build_drilldown_selection(
    report: Report, selection: Selection, row: Row, column: Column | None = None
) -> Selection:
    """Return the selection for the report `runs` that lists the runs counted in `row`, or in its `column`."""
    return report.build_drilldown_selection(selection, row, column)
