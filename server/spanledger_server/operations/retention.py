"""Operations on retention policies, retirement, legal holds and erasure."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, structs

from spanledger_audit.model.controls import SECONDS_PER_DAY, LegalHold, RetentionPolicy
from spanledger_audit.store.reader import EntryFilter, LogReader
from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.erasure_journal import ErasureRequest
from spanledger_server.operations import (
    AwareDatetime,
    OperationArguments,
    OperationCall,
    PeriodArguments,
    operation,
)
from spanledger_server.results.lifecycle import ErasureReceipt, RetirementResult, nanoseconds_to_datetime

MAX_PERIOD_SECONDS = 100 * 366 * SECONDS_PER_DAY

RetentionClass = Literal["audit", "extended", "vault", "spans", "summaries", "floor"]
DryRun = Annotated[bool, Meta(description="Report the result without changing anything.")]
PeriodSeconds = Annotated[int, Meta(ge=0, le=MAX_PERIOD_SECONDS)]


class PolicyRow(Struct):
    """A retention policy."""

    periods: Annotated[
        dict[RetentionClass, int | None],
        Meta(description="Seconds by class. Null keeps audit records, and means the default elsewhere."),
    ]
    entry: Annotated[int | None, Meta(description="Index of the log entry that set the policy.")]


class SetPolicyArguments(OperationArguments, kw_only=True):
    periods: Annotated[
        dict[RetentionClass, PeriodSeconds | None],
        Meta(description="Seconds by class. Omitted classes do not change."),
    ]
    reason: str = ""
    dry_run: DryRun = False


class RetireEntriesArguments(OperationArguments, kw_only=True):
    reason: str = ""
    dry_run: DryRun = False


class CreateHoldArguments(PeriodArguments, kw_only=True):
    reason: str
    run: str | None = None
    everything: Annotated[bool, Meta(description="Hold all of the tenant's records.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.run is not None) + bool(self.start or self.end) + self.everything != 1:
            raise ValueError("a hold must cover exactly one of a run, a time range and everything")


class ReleaseHoldArguments(OperationArguments, kw_only=True):
    hold: Annotated[int, Meta(description="The hold's id.")]
    reason: str = ""


class ListHoldsArguments(OperationArguments, kw_only=True):
    all: Annotated[bool, Meta(description="Include released holds.")] = False
    run: Annotated[str, Meta(description="List only holds on this run.")] = ""


class HoldRow(Struct):
    hold: Annotated[int, Meta(description="The hold's id, which is the index of its log entry.")]
    on: Literal["run", "range", "tenant"]
    run: str | None
    start: AwareDatetime | None
    end: AwareDatetime | None
    placed: AwareDatetime
    by: str | None
    reason: str | None
    released: Annotated[int | None, Meta(description="Index of the log entry that released it.")]


class CreatedHoldRow(HoldRow):
    records: Annotated[int | None, Meta(description="Number of audit events of the held run so far.")]


class EraseArguments(OperationArguments, kw_only=True):
    reason: str
    run: str = ""
    person: Annotated[str, Meta(description="Specify either `run` or `person`.")] = ""
    force: Annotated[
        bool, Meta(description="Erase a `run` that has no records, and drop its future events.")
    ] = False
    dry_run: DryRun = False

    def __post_init__(self) -> None:
        if bool(self.run) == bool(self.person):
            raise ValueError("specify either run or person")


class SweepResult(Struct):
    erasures: Annotated[int, Meta(description="Number of erasures in the log.")]


@operation("retention.show", Role.VIEWER)
def show_policy(call: OperationCall[ReaderContext], arguments: OperationArguments) -> Iterator[PolicyRow]:
    """Get the retention policy."""
    yield _read_policy(call.context.logs.create_reader(call.tenant))


@operation("retention.set", Role.ADMIN, is_mutating=True)
def set_policy(call: OperationCall[WriterContext], arguments: SetPolicyArguments) -> Iterator[PolicyRow]:
    """Change the retention policy."""
    log = call.context.tenants.get_log(call.tenant)
    with call.context.replication.propagate_change(), log.lock_writes():
        periods = _read_policy(log.reader).periods | arguments.periods
        policy = structs.replace(
            RetentionPolicy(), **{name: seconds for name, seconds in periods.items() if seconds is not None}
        )
        index = None
        if not arguments.dry_run:
            index = log.set_policy(policy, by=call.caller.subject, reason=arguments.reason)
    yield PolicyRow(periods, index)


@operation("audit.retire", Role.ADMIN, is_mutating=True)
def retire_entries(
    call: OperationCall[WriterContext], arguments: RetireEntriesArguments
) -> Iterator[RetirementResult]:
    """Retire the entries whose retention period has ended."""
    yield call.context.get_retention().retire_entries(
        call.tenant, call.caller.subject, arguments.reason, arguments.dry_run, call.progress
    )


@operation("audit.hold", Role.ADMIN, is_mutating=True)
def create_hold(
    call: OperationCall[WriterContext], arguments: CreateHoldArguments
) -> Iterator[CreatedHoldRow]:
    """Place a legal hold on a run, a time range or the whole tenant."""
    log = call.context.tenants.get_log(call.tenant)
    run = arguments.run and arguments.run.strip()
    since, until = _convert_to_nanoseconds(arguments.start), _convert_to_nanoseconds(arguments.end)
    with call.context.replication.propagate_change():
        index = log.add_hold(
            by=call.caller.subject, reason=arguments.reason, run=run, since=since, until=until
        )
    event_count = None
    if run:
        with suppress(UnavailableError):  # the hold applies even if a peer's events cannot be counted
            reader = call.context.get_peers().create_union_reader(call.tenant, by_run=True)
            event_count = sum(1 for _ in reader.iter_events(EntryFilter(run=run)))
    yield CreatedHoldRow(**structs.asdict(next(_iter_holds(log.reader, index))), records=event_count)


@operation("audit.release", Role.ADMIN, is_mutating=True)
def release_hold(call: OperationCall[WriterContext], arguments: ReleaseHoldArguments) -> Iterator[HoldRow]:
    """Release a legal hold."""
    log = call.context.tenants.get_log(call.tenant)
    with call.context.replication.propagate_change():
        log.release_hold(arguments.hold, by=call.caller.subject, reason=arguments.reason)
    yield next(_iter_holds(log.reader, arguments.hold))


@operation("audit.holds", Role.AUDITOR)
def list_holds(call: OperationCall[ReaderContext], arguments: ListHoldsArguments) -> Iterator[HoldRow]:
    """List the legal holds."""
    call.record_access("holds", arguments)
    run = arguments.run.strip()
    rows = _iter_holds(call.context.logs.create_reader(call.tenant, by_run=bool(run)), run=run)
    yield from (row for row in rows if arguments.all or not row.released)


@operation("audit.erase", Role.ADMIN, is_mutating=True)
def erase_records(call: OperationCall[WriterContext], arguments: EraseArguments) -> Iterator[ErasureReceipt]:
    """Erase a run or a person on every collector, and get a receipt."""
    request = ErasureRequest(
        tenant=call.tenant,
        kind="run" if arguments.run else "person",
        name=(arguments.run or arguments.person).strip(),
        by=call.caller.subject,
        reason=arguments.reason,
    )
    yield call.context.get_group_erasure().erase_on_all_collectors(
        request, arguments.dry_run, arguments.force
    )


@operation("audit.sweep", Role.ADMIN, is_mutating=True)
def sweep_erasures(
    call: OperationCall[WriterContext], arguments: OperationArguments
) -> Iterator[SweepResult]:
    """Apply the tenant's erasures again, and finish any that are pending."""
    call.context.get_erasure().schedule_sweep(call.tenant)
    if error := call.context.get_erasure().resume_pending(call.tenant).get(call.tenant):
        raise UnavailableError(f"an erasure is not finished: {error}")
    yield SweepResult(call.context.tenants.get_log(call.tenant).erasure_count)


def _read_policy(reader: LogReader) -> PolicyRow:
    policies = reader.read_log_state().policies
    policy = policies[-1].control if policies else RetentionPolicy()
    periods = {name: getattr(policy, name) for name in get_args(RetentionClass)}
    return PolicyRow(periods, policies[-1].index if policies else None)


def _iter_holds(reader: LogReader, start: int = 0, run: str = "") -> Iterator[HoldRow]:
    """Yield the holds from log index `start` on, optionally only those on `run`.

    `run` is matched by its tag, because a hold on an erased run no longer has the run's id.
    """
    release_indexes = reader.read_log_state().hold_releases
    for entry in reader.iter_records("hold", start):
        if isinstance(scope := entry.control, LegalHold) and (
            not run or scope.run == reader.compute_tag(run)
        ):
            body = entry.body or {}
            since, until = (
                None if bound is None else nanoseconds_to_datetime(bound)
                for bound in (scope.since, scope.until)
            )
            yield HoldRow(
                entry.index,
                "run" if scope.run else "range" if since or until else "tenant",
                body.get("run"),
                since,
                until,
                nanoseconds_to_datetime(entry.received),
                entry.by,
                body.get("reason"),
                release_indexes.get(entry.index),
            )


def _convert_to_nanoseconds(time: datetime | None) -> int | None:
    if time and not 1970 <= time.year <= 2261:
        raise InvalidInputError(f"a hold's times must be in the years 1970 to 2261, not {time.year}")
    return round(time.timestamp() * 1e6) * 1000 if time else None
