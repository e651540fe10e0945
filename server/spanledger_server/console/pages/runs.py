"""The list of runs, which is the target of every drill-down link."""

from starlette.responses import Response

from spanledger_server.console.page_context import MenuItem, PageContext, define_page
from spanledger_server.console.tables import build_table, build_table_from_query

# The values of the `has` filter that are shown as toggles above the list, with their labels.
FILTER_TOGGLES = {
    "failure": "Failed",
    "tool_errors": "Tool errors",
    "denials": "Denials",
    "approvals": "Approvals",
    "findings": "Findings",
    "false_completion": "False completions",
}


@define_page("runs", menu_item=MenuItem("Runs", "Operations", order=20, shortcut_key="r"))
def render_runs(page: PageContext) -> Response:
    runs_table = build_table_from_query(page, "runs")
    selection = runs_table.selection
    totals_table = build_table(
        page, "overview", selection.where, overlapping=selection.overlapping, via=selection.via
    )
    return page.render_response(
        "runs.html", runs_table=runs_table, totals=totals_table.rows[0], toggles=FILTER_TOGGLES
    )
