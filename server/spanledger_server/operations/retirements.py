"""The operation that lists what was deleted from the audit log, and why."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from spanledger_audit.model.controls import RunErasure
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
from spanledger_server.results.lifecycle import list_part_names, nanoseconds_to_datetime

RetirementCause = Literal["retention", "run_erasure", "person_erasure"]


class RetirementRow(Struct):
    """A retirement, read from the permanent part of its entry, which names no run or person."""

    entry: Annotated[int, Meta(description="Index of the entry in the audit log.")]
    time: datetime
    cause: RetirementCause
    under: Annotated[int, Meta(description="Index of the entry of the policy or the erasure.")]
    entries: Annotated[int, Meta(description="Number of entries affected.")]
    parts: Annotated[list[str], Meta(description="The parts of those entries that were deleted.")]


@operation("audit.retirements", Role.VIEWER)
def list_retirements(
    call: OperationCall[ReaderContext], arguments: OperationArguments
) -> Iterator[RetirementRow]:
    """List past retirements and erasures of log entries, newest first."""
    log_state = call.context.logs.create_reader(call.tenant).read_log_state()
    for entry in reversed(log_state.retirements):
        retirement = entry.control
        erasure = log_state.erasures.get(retirement.under)
        yield RetirementRow(
            entry.index,
            nanoseconds_to_datetime(retirement.as_of),
            _get_cause(erasure),
            retirement.under,
            sum(stop - start for start, stop in retirement.ranges),
            list_part_names(retirement.parts),
        )


def _get_cause(erasure: object) -> RetirementCause:
    if erasure is None:
        return "retention"
    return "run_erasure" if isinstance(erasure, RunErasure) else "person_erasure"
