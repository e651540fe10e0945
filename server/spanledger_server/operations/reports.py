"""Operations that query, describe and rebuild reports."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, structs, to_builtins

from spanledger_common.errors import InvalidInputError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import (
    OperationArguments,
    OperationCall,
    PeriodArguments,
    WaitForSummaries,
    operation,
)
lazy from spanledger_analysis.reports import REPORTS, Selection, find_report, run_report
lazy from spanledger_analysis.reports.selection import DEFAULT_LIMIT
lazy from spanledger_audit.crypto.keyed_hash import PSEUDONYM_PATTERN
lazy from spanledger_server.operations.evidence import build_completeness_report

COMPLETENESS_REPORT = {"name": "completeness", "summary": "Whether the audit log has all that each run needs"}


class ReportFilterArguments(PeriodArguments, kw_only=True):
    """A report's filters. An empty string selects rows where the value was not reported."""

    service: str | None = None
    team: str | None = None
    actor: Annotated[str | None, Meta(description="An identity or its pseudonym.")] = None
    agent: str | None = None
    model: str | None = None
    used_model: str | None = None
    provider: str | None = None
    version: str | None = None
    run: str | None = None
    environment: str | None = None
    family: Annotated[str | None, Meta(description="A task family.")] = None
    risk: str | None = None
    task: str | None = None
    outcome: str | None = None
    state: str | None = None
    tool: str | None = None
    action: str | None = None
    error_type: str | None = None
    repository_size: str | None = None
    context_length: str | None = None
    failure_class: str | None = None
    cluster: str | None = None
    finding: str | None = None
    denied: str | None = None
    verifier: str | None = None
    has: Annotated[str | None, Meta(description="Comma-separated traits.")] = None


FILTER_NAMES = tuple(
    name for name in ReportFilterArguments.__struct_fields__ if name not in PeriodArguments.__struct_fields__
)


class QueryReportArguments(ReportFilterArguments, kw_only=True):
    name: Annotated[str, Meta(description="A name from `report.list`, or `completeness`.")]
    by: Annotated[str, Meta(description="Comma-separated dimensions to group by.")] = ""
    order: Annotated[str, Meta(description="A column, descending. Prefix `+` for ascending.")] = ""
    limit: int | None = None
    offset: int = 0
    baseline: Annotated[str, Meta(description="The first version of a comparison.")] = ""
    candidate: Annotated[str, Meta(description="The second version of a comparison.")] = ""
    overlapping: Annotated[
        bool, Meta(description="Include runs in progress during the period, not only those that start in it.")
    ] = False
    via: Annotated[str, Meta(description="Select the runs that have a matching row in this report.")] = ""
    wait: WaitForSummaries = True

    def to_selection(self, tenant: str) -> Selection:
        return Selection(
            tenant,
            self.start,
            self.end,
            {name: value for name in FILTER_NAMES if (value := getattr(self, name)) is not None},
            tuple(name.strip() for name in self.by.split(",") if name.strip()),
            self.order,
            DEFAULT_LIMIT if self.limit is None else self.limit,
            self.offset,
            self.baseline,
            self.candidate,
            self.overlapping,
            self.via,
        )


class ListReportsArguments(OperationArguments, kw_only=True):
    name: Annotated[str, Meta(description="Describe only this report.")] = ""
    by: Annotated[str, Meta(description="The grouping to list the columns for.")] = ""


class ReportDescription(Struct):
    name: str
    title: str
    summary: str
    groups: Annotated[tuple[str, ...], Meta(description="The dimensions that `by` accepts.")]
    default_by: tuple[str, ...]
    filters: tuple[str, ...]
    has: str
    columns: list[dict[str, Any]]


class RebuildResult(Struct):
    runs: int
    tool_calls: int


@operation("report", Role.VIEWER)
def query_report(
    call: OperationCall[WriterContext], arguments: QueryReportArguments
) -> Iterator[dict[str, Any]]:
    """Query a report, and get one row for each group.

    The keys of a row are the report's columns, which `report.list` describes. An empty string as a filter
    selects rows where the value was not reported.
    """
    if arguments.name == COMPLETENESS_REPORT["name"]:  # the one report that reads the log, not ClickHouse
        argument_names = {name for name, value in to_builtins(arguments).items() if value}
        if unsupported := sorted(argument_names - {"name", "wait", *PeriodArguments.__struct_fields__}):
            raise InvalidInputError(
                f"completeness covers all of a tenant's runs in a period, and takes no {unsupported[0]}"
            )
        yield build_completeness_report(call, PeriodArguments(start=arguments.start, end=arguments.end))
        return

    if arguments.actor and not re.fullmatch(PSEUDONYM_PATTERN, arguments.actor):
        arguments = structs.replace(arguments, actor=call.compute_pseudonym(arguments.actor))
    report, selection = find_report(arguments.name), arguments.to_selection(call.tenant)
    report.validate_selection(selection)
    clickhouse = (
        call.context.get_summaries().wait_for_summaries(call.tenant, call.progress, require_all_peers=True)
        if arguments.wait
        else call.context.telemetry.start_clickhouse()
    )
    yield from report.query_rows(clickhouse, selection)


@operation("report.list", Role.VIEWER)
def list_reports(
    call: OperationCall[ReaderContext], arguments: ListReportsArguments
) -> Iterator[ReportDescription]:
    """Describe the reports, with their groups, filters and columns."""
    selection = QueryReportArguments(name=arguments.name, by=arguments.by).to_selection(call.tenant)
    for report in [find_report(arguments.name)] if arguments.name else REPORTS.values():
        report.validate_grouping(selection)
        columns = [structs.asdict(column) for column in report.get_columns(selection)]
        yield ReportDescription(
            report.name,
            report.title,
            report.summary,
            report.groups,
            report.default_by,
            report.filters,
            report.has,
            columns,
        )


@operation("report.rebuild", Role.ADMIN, is_mutating=True)
def rebuild_summaries(
    call: OperationCall[WriterContext], arguments: OperationArguments
) -> Iterator[RebuildResult]:
    """Rebuild the tenant's summaries."""
    call.context.get_summaries().wait_for_summaries(
        call.tenant, call.progress, require_all_peers=True, restart=True
    )
    (totals,) = run_report(call.context.telemetry.start_clickhouse(), "runtime", Selection(call.tenant))
    yield RebuildResult(totals["runs"], totals["tool_calls"])
