"""Runs a report for a page, and links each value to the runs that it counts. tables.html renders it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from spanledger_analysis.reports import Column, Report, Row, Selection, build_drilldown_selection, find_report
from spanledger_analysis.reports.views import VIA_VIEWS, Dimension
from spanledger_server.console.page_context import PageContext
from spanledger_server.operations.reports import query_report

ROWS_PER_PAGE = 50


class ReportTable(Struct):
    """The rows of `report` for `selection`."""

    page: PageContext
    report: Report
    selection: Selection
    columns: dict[str, Column]
    rows: list[Row]
    has_more: bool  # whether there are rows beyond `selection.limit`

    @property
    def dimensions(self) -> Mapping[str, Dimension]:
        return _get_dimensions(self.report, self.selection.via)

    def build_drilldown_url(self, row: Row, column_name: str = "") -> str:
        """Return the URL of the runs that `row` covers, or that its value in `column_name` counts."""
        column = self.columns.get(column_name)
        return _build_runs_url(self.page, build_drilldown_selection(self.report, self.selection, row, column))


def build_table(
    page: PageContext, report_name: str, where: Mapping[str, str] = {}, **selection_fields: Any
) -> ReportTable:
    """Run a report for the page's time range and service. `selection_fields` override Selection fields."""
    service_filter = {"service": page.query["service"]} if "service" in page.query else {}
    selection = Selection(
        page.tenant,
        page.time_range.start,
        page.time_range.end,
        service_filter | dict(where),
        limit=ROWS_PER_PAGE,
    )
    return build_table_for_selection(page, report_name, structs.replace(selection, **selection_fields))


def build_table_from_query(page: PageContext, report_name: str, **selection_fields: Any) -> ReportTable:
    """Run a report with the filters, order and offset in the page's query string."""
    query = page.query
    report, via = find_report(report_name), query.get("via", "")
    return build_table(
        page,
        report_name,
        {name: query[name] for name in (*report.filters, *_get_dimensions(report, via)) if name in query},
        order=query.get("order", ""),
        offset=page.get_int_parameter("offset"),
        overlapping=query.get("overlapping") == "true",
        via=via,
        **selection_fields,
    )


def build_table_for_selection(
    page: PageContext, report_name: str, selection: Selection, *, wait: bool = False
) -> ReportTable:
    """Run a report for `selection`.

    Without `wait`, a backlog of summaries does not delay the page, but the latest runs can be missing.
    """
    report = find_report(report_name)
    report.validate_selection(selection)
    arguments = structs.asdict(selection) | {"by": ",".join(selection.by), "limit": selection.limit + 1}
    del arguments["where"]
    rows = page.call_operation(query_report, name=report_name, wait=wait, **arguments, **selection.where)
    columns = {column.name: column for column in report.get_columns(selection)}
    return ReportTable(page, report, selection, columns, rows[: selection.limit], len(rows) > selection.limit)


def _get_dimensions(report: Report, via: str) -> Mapping[str, Dimension]:
    return {**report.view.dimensions, **(VIA_VIEWS[via].dimensions if via in VIA_VIEWS else {})}


def _build_runs_url(page: PageContext, selection: Selection) -> str:
    """Return the URL of the list of runs in `selection`, or of the run itself if it names one."""
    if "run" in selection.where:
        return page.build_run_url(selection.where["run"])
    query: dict[str, object] = {
        "service": None,
        **selection.where,
        "overlapping": "true" if selection.overlapping else None,
        "via": selection.via or None,
    }
    if (selection.start, selection.end) != (page.time_range.start, page.time_range.end):
        start, end = (bound and bound.isoformat() for bound in (selection.start, selection.end))
        query |= {"period": None if start or end else "all", "start": start, "end": end}
    return page.build_url("runs", **query)
