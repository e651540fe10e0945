"""The list of reports, and a generic page that renders any report from its definition."""

from urllib.parse import quote

from starlette.responses import Response

from spanledger_analysis.reports import REPORTS, find_report
from spanledger_server.console.page_context import MenuItem, PageContext, build_redirect, define_page
from spanledger_server.console.tables import build_table_from_query
from spanledger_server.operations.reports import COMPLETENESS_REPORT, query_report

REPORTS_WITH_DEDICATED_PAGE = ("runs", "compare")  # the page's path is the report's name
REPORT_ROWS_PER_PAGE = 200


@define_page("reports", menu_item=MenuItem("Reports", "Operations", order=55, shortcut_key="p"))
def render_report_index(page: PageContext) -> Response:
    reports = [
        (report.name, report.title, report.summary)
        for report in REPORTS.values()
        if report.name not in REPORTS_WITH_DEDICATED_PAGE
    ]
    reports.append((COMPLETENESS_REPORT["name"], "Completeness", COMPLETENESS_REPORT["summary"]))
    return page.render_response("reports.html", reports=reports)


@define_page("reports/completeness")
def render_completeness(page: PageContext) -> Response:
    """Render the only report that reads the audit log, and therefore has no groups or filters."""
    measures = page.call_for_single_row(
        query_report, name=COMPLETENESS_REPORT["name"], start=page.time_range.start, end=page.time_range.end
    )
    return page.render_response(
        "completeness.html", description=COMPLETENESS_REPORT["summary"], measures=measures
    )


@define_page("reports/{name}")
def render_report(page: PageContext) -> Response:
    name = find_report(page.path_params["name"]).name
    if name in REPORTS_WITH_DEDICATED_PAGE:
        return build_redirect(page.build_url(name, **page.query))
    group_by = tuple(page.get_list_parameter("by"))
    table = build_table_from_query(page, name, by=group_by, limit=REPORT_ROWS_PER_PAGE)
    return page.render_response(
        "report.html", table=table, grouping=table.report.get_grouping(table.selection)
    )


@define_page("refine")
def apply_filter(page: PageContext) -> Response:
    """Redirect to the path in the `page` parameter, with the parameter named by `filter` set to `value`.

    The filter form needs this step, because an HTML form cannot take one field's name from another field.
    """
    query = dict(page.query)
    path, filter_name, value = (query.pop(name, "") for name in ("page", "filter", "value"))
    if filter_name:
        query[filter_name] = value.strip()
    return build_redirect(page.build_url(quote(path), **query))
