"""The list of versions, and the comparison of a baseline version with a candidate."""

from typing import NamedTuple

from starlette.responses import Response

from spanledger_analysis.reports import Row
from spanledger_server.console.page_context import MenuItem, PageContext, build_redirect, define_page
from spanledger_server.console.tables import ReportTable, build_table

MAX_VERSIONS = 200
MAX_GROUPS = 1000
MAX_DISPLAYED_ROWS = 6


class Breakdown(NamedTuple):
    """A grouping of failures: the rate column `measure` of `report_name`, grouped by `dimension`."""

    report_name: str
    dimension: str
    measure: str


BREAKDOWNS = {
    "families": Breakdown("failures", "family", "failure_rate"),
    "tools": Breakdown("tools", "tool", "error_rate"),
    "tasks": Breakdown("failures", "task", "failure_rate"),
}

type RowPair = list[tuple[ReportTable, Row | None]]  # the baseline's row, then the candidate's


@define_page("compare", menu_item=MenuItem("Versions", "Operations", order=30, shortcut_key="v"))
def render_comparison(page: PageContext) -> Response:
    baseline, candidate = page.query.get("baseline"), page.query.get("candidate")
    if not (baseline and candidate):
        return _render_version_list(page, candidate)
    versions = build_table(page, "failures", by=("version",), limit=MAX_VERSIONS)
    return page.render_response(
        "compare.html",
        baseline_version=baseline,
        candidate_version=candidate,
        version_names=sorted({*_list_version_names(versions), baseline, candidate}),
        measures_table=build_table(page, "compare", baseline=baseline, candidate=candidate),
        breakdowns={
            name: _pair_rows(page, baseline, candidate, breakdown) for name, breakdown in BREAKDOWNS.items()
        },
        failed_runs_table=build_table(
            page, "runs", {"version": candidate, "has": "failure"}, limit=MAX_DISPLAYED_ROWS
        ),
    )


def _render_version_list(page: PageContext, candidate: str | None) -> Response:
    """List the versions or, if `candidate` has a predecessor, redirect to their comparison."""
    regressions = build_table(page, "regressions", limit=MAX_VERSIONS)
    if baseline := next((row["baseline"] for row in regressions.rows if row["version"] == candidate), None):
        return build_redirect(page.build_url_with_query(baseline=baseline))
    versions = build_table(page, "overview", by=("service", "version"), limit=MAX_VERSIONS)
    return page.render_response(
        "versions.html",
        regressions_table=regressions,
        versions_table=versions,
        version_names=_list_version_names(versions),
    )


def _list_version_names(versions: ReportTable) -> list[str]:
    return sorted({row["version"] for row in versions.rows} - {""})


def _pair_rows(page: PageContext, baseline: str, candidate: str, breakdown: Breakdown) -> list[RowPair]:
    """Return the groups in which `candidate` fails most, each paired with the same group of `baseline`."""
    report_name, dimension, measure = breakdown
    baseline_table, candidate_table = (
        build_table(page, report_name, {"version": version}, by=(dimension,), limit=MAX_GROUPS)
        for version in (baseline, candidate)
    )
    baseline_rows = {row[dimension]: row for row in baseline_table.rows}
    failing_rows = sorted(
        (row for row in candidate_table.rows if row[measure] and row[dimension]),
        key=lambda row: -row[f"{measure}_low"],
    )
    return [
        [(baseline_table, baseline_rows.get(row[dimension])), (candidate_table, row)]
        for row in failing_rows[:MAX_DISPLAYED_ROWS]
    ]
