"""Operations that read the audit log's entries, key and checkpoint."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from spanledger_audit.events import RecordedEvent
from spanledger_audit.store.reader import EntryFilter
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext
from spanledger_server.operations import (
    OperationArguments,
    OperationCall,
    PeriodArguments,
    operation,
)
from spanledger_server.results.audit import build_entry_row, build_event_row

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class EventFilterArguments(PeriodArguments, kw_only=True):
    run: str = ""
    actor: str = ""
    service: str = ""
    tool: str = ""
    target: Annotated[str, Meta(description="A resource that a tool acted on.")] = ""

    def to_filter(self) -> EntryFilter:
        since, until = (
            (bound - _EPOCH) // _MICROSECOND * 1000 if bound else None for bound in (self.start, self.end)
        )
        return EntryFilter(since, until, self.run, self.actor, self.service, self.tool, self.target)


class ListEventsArguments(EventFilterArguments, kw_only=True):
    all: Annotated[bool, Meta(description="Include control and access entries.")] = False


class KeyRow(msgspec.Struct):
    key: Annotated[str, Meta(description="A verifier key in the C2SP signed-note format.")]


class CheckpointRow(msgspec.Struct):
    checkpoint: Annotated[str, Meta(description="A checkpoint in the C2SP format.")]


@operation("audit.list", Role.AUDITOR)
def list_events(
    call: OperationCall[ReaderContext], arguments: ListEventsArguments
) -> Iterator[dict[str, Any]]:
    """List audit events.

    Every row has `index`, `event_id`, `type`, `time`, `received`, `run_id`, `trace_id`, `span_id`, `actor`,
    `tool`, `decision` and `origin`, which are null where unknown, followed by any other reported fields.
    `run_id` is the event's run id, or else its session id, or else its trace id. `erased` lists the parts of
    the event that were deleted.
    """
    reader = call.context.logs.create_reader(call.tenant, by_run=bool(arguments.run))
    call.record_access("list", arguments, run=arguments.run)
    for entry in (reader.iter_entries if arguments.all else reader.iter_events)(arguments.to_filter()):
        yield build_event_row(entry) if isinstance(entry, RecordedEvent) else build_entry_row(entry)


@operation("audit.key", Role.VIEWER)
def get_key(call: OperationCall[ReaderContext], arguments: OperationArguments) -> Iterator[KeyRow]:
    """Get the public key that verifies the audit log."""
    yield KeyRow(call.context.logs.create_reader(call.tenant).get_verifier_key())


@operation("audit.checkpoint", Role.VIEWER)
def get_checkpoint(
    call: OperationCall[ReaderContext], arguments: OperationArguments
) -> Iterator[CheckpointRow]:
    """Get the audit log's latest signed checkpoint."""
    yield CheckpointRow(call.context.logs.create_reader(call.tenant).get_checkpoint())
