"""The home page: regressions, firing alerts, totals and charts."""

from starlette.responses import Response

from spanledger_analysis.reports import Row
from spanledger_server.console.charts import Series
from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.console.tables import build_table
from spanledger_server.console.time_series import TimeSeriesReport
from spanledger_server.operations.alerts import list_alerts
from spanledger_server.operations.status import get_status

OUTCOME_SERIES = (Series("failed", "bad"), Series("succeeded", "good"), Series("other", "neutral"))
MAX_DISPLAYED_ROWS = 8


@define_page("", menu_item=MenuItem("Overview", "Operations", order=10, shortcut_key="o"))
def render_overview(page: PageContext) -> Response:
    totals_table = build_table(page, "overview")
    alerts = page.call_operation(list_alerts, wait=False)
    firing_alerts = [alert for alert in alerts if alert.state == "firing"]
    service_problems = page.call_for_single_row(get_status).tenants[0].service_problems
    if not totals_table.rows[0]["runs"]:
        return page.render_response(
            "overview.html",
            totals_table=None,
            firing_alerts=firing_alerts,
            service_problems=service_problems,
            regressions=[],
        )
    time_series = TimeSeriesReport(page, "overview")
    return page.render_response(
        "overview.html",
        totals_table=totals_table,
        firing_alerts=firing_alerts,
        service_problems=service_problems,
        regressions=[row for row in build_table(page, "regressions").rows if row["verdict"] == "regressed"],
        interval=time_series.interval,
        outcomes_chart=time_series.build_stacked_chart(OUTCOME_SERIES, _count_outcomes, "runs"),
        cost_chart=time_series.build_column_chart("cost_usd", "model cost"),
        duration_chart=time_series.build_column_chart("duration_p95", "at p95"),
        versions_table=build_table(
            page, "overview", by=("service", "version"), order="failure_rate", limit=MAX_DISPLAYED_ROWS
        ),
        families_table=build_table(page, "failures", limit=MAX_DISPLAYED_ROWS),
    )


def _count_outcomes(row: Row) -> list[float]:
    """Return the run counts of an overview `row`, in the order of OUTCOME_SERIES."""
    failed_count, succeeded_count = (
        round((row[rate] or 0) * row[f"{rate}_of"]) for rate in ("failure_rate", "success_rate")
    )
    return [failed_count, succeeded_count, row["runs"] - failed_count - succeeded_count]
