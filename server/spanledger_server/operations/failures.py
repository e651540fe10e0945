"""Operations on failure attribution and its manual corrections."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from spanledger_analysis import attribution
from spanledger_analysis.attribution import Attribution, Correction, FailureClass, FailureLabel
from spanledger_analysis.attribution.model import FailedRun, FailureCluster
from spanledger_audit.evidence.failure import has_failed
from spanledger_audit.evidence.lookup import load_run
from spanledger_audit.store.reader import EntryFilter
from spanledger_common.errors import InvalidInputError, NotFoundError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import (
    OperationArguments,
    OperationCall,
    PeriodArguments,
    WaitForSummaries,
    operation,
)
lazy from spanledger_analysis.attribution import queries
lazy from spanledger_analysis.reports import Selection
lazy from spanledger_storage import ClickHouse

MAX_ROWS = 50_000
MAX_NOTE_LENGTH = 4000


class FailureFilterArguments(PeriodArguments, kw_only=True):
    service: str | None = None
    version: str | None = None
    family: Annotated[str | None, Meta(description="A task family.")] = None
    cluster: str | None = None
    failure_class: Annotated[str | None, Meta(description="An empty string selects unclassified runs.")] = (
        None
    )
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = 100
    wait: WaitForSummaries = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.failure_class not in (None, "", *FailureClass):
            raise ValueError(f"failure_class must be one of {', '.join(FailureClass)}")

    def to_selection(self, tenant: str) -> Selection:
        names = ("service", "version", "family", "cluster", "failure_class")
        filters = {name: value for name in names if (value := getattr(self, name)) is not None}
        return Selection(tenant, self.start, self.end, filters, limit=self.limit)


class ListFailuresArguments(FailureFilterArguments, kw_only=True):
    below_confidence: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="Select runs classified with less confidence than this."),
    ] = None


class RunArguments(OperationArguments, kw_only=True):
    run: Annotated[str, Meta(min_length=1)]


class ShowFailureArguments(RunArguments, kw_only=True):
    wait: WaitForSummaries = True


class LabelFailureArguments(RunArguments, kw_only=True):
    labels: tuple[FailureLabel, ...]
    event_id: Annotated[str, Meta(description="The event that caused the failure.")] = ""
    note: Annotated[str, Meta(max_length=MAX_NOTE_LENGTH)] = ""


@operation("failure.clusters", Role.VIEWER)
def list_clusters(
    call: OperationCall[WriterContext], arguments: FailureFilterArguments
) -> Iterator[FailureCluster]:
    """List clusters of failed runs, largest first."""
    yield from queries.query_clusters(
        get_summary_store(call, arguments.wait), arguments.to_selection(call.tenant)
    )


@operation("failure.list", Role.VIEWER)
def list_failures(
    call: OperationCall[WriterContext], arguments: ListFailuresArguments
) -> Iterator[FailedRun]:
    """List failed runs with their failure class."""
    clickhouse = get_summary_store(call, arguments.wait)
    yield from queries.query_failed_runs(
        clickhouse, arguments.to_selection(call.tenant), arguments.below_confidence
    )


@operation("failure.show", Role.AUDITOR)
def show_failure(
    call: OperationCall[WriterContext], arguments: ShowFailureArguments
) -> Iterator[Attribution]:
    """Get a run's failure labels, candidate causes and corrections."""
    reader = call.context.get_peers().create_union_reader(call.tenant, by_run=True)
    run = load_run(reader, arguments.run)
    corrections = attribution.extract_corrections(reader.iter_entries(EntryFilter(run=run.id)))
    passing_runs = []
    if corrections or has_failed(run):
        for run_id in queries.query_passing_runs(get_summary_store(call, arguments.wait), call.tenant, run):
            with suppress(NotFoundError):  # summaries may outlive the records
                passing_runs.append(load_run(reader, run_id))
    call.record_access("failure.show", arguments, run=run.id)
    complete_runs = [passing_run for passing_run in passing_runs if not passing_run.retired]
    yield attribution.attribute_failure(run, complete_runs, corrections)


@operation("failure.label", Role.AUDITOR, is_mutating=True)
def label_failure(
    call: OperationCall[WriterContext], arguments: LabelFailureArguments
) -> Iterator[Correction]:
    """Record a correction of a run's failure labels."""
    log, event_id = call.context.tenants.get_log(call.tenant), arguments.event_id
    run = load_run(call.context.get_peers().create_union_reader(call.tenant, by_run=True), arguments.run)
    if event_id and all(event.facts.event_id != event_id for event in run.events):
        raise InvalidInputError(f"the run {run.id!r} has no event {event_id!r}")
    with log.lock_writes():  # so that a note cannot be appended after the run is erased
        if not run.events or log.is_erased(run.id):
            raise NotFoundError(f"the records of the run {arguments.run!r} were retired or erased")
        correction = attribution.record_correction(
            log, run.id, arguments.labels, by=call.caller.subject, event_id=event_id, note=arguments.note
        )
    yield correction


def get_summary_store(call: OperationCall[WriterContext], wait: bool) -> ClickHouse:
    """Return ClickHouse. With `wait`, first wait until the tenant's summaries are up to date."""
    if wait:
        return call.context.get_summaries().wait_for_summaries(call.tenant, call.progress)
    return call.context.telemetry.start_clickhouse()
