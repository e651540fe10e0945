"""Failed runs, grouped by cluster and by failure class."""

from starlette.responses import Response

from spanledger_analysis.attribution import FAILURE_CLASS_DESCRIPTIONS
from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.console.tables import ROWS_PER_PAGE, build_table
from spanledger_server.console.time_series import TimeSeriesReport
from spanledger_server.operations.failures import MAX_ROWS, list_clusters


@define_page("failures", menu_item=MenuItem("Failures", "Operations", order=40, shortcut_key="f"))
def render_failures(page: PageContext) -> Response:
    origins_table = build_table(page, "failure-origins")
    offset = page.get_int_parameter("offset")
    clusters = page.call_operation(
        list_clusters,
        start=page.time_range.start,
        end=page.time_range.end,
        service=page.query.get("service"),
        limit=min(offset + ROWS_PER_PAGE + 1, MAX_ROWS),
        wait=False,
    )[offset:]
    time_series = TimeSeriesReport(page, "overview", {"has": "attribution"})
    return page.render_response(
        "failures.html",
        origins_table=origins_table,
        class_descriptions=FAILURE_CLASS_DESCRIPTIONS,
        interval=time_series.interval,
        chart=time_series.build_column_chart("runs", "runs", "bad"),
        clusters=clusters[:ROWS_PER_PAGE],
        has_more=len(clusters) > ROWS_PER_PAGE,
        page_size=ROWS_PER_PAGE,
    )
