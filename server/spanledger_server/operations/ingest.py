"""Operations that ingest OTLP requests from files, through the same service as the receivers."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_collector.ingest.service import IngestOutcome, IngestResult
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.tenants import Sender
from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_common.retry import Backoff, call_with_retries
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import (
    MAX_ARGUMENT_BYTES,
    OperationArguments,
    OperationCall,
    operation,
)
lazy from spanledger_server.settings import Settings

MAX_BATCH_REQUESTS = 256
# The first retry is immediate, since waiting for an earlier request may have been enough. The last delay is
# long, since the requests that were read ahead can exceed a small quota by several seconds.
RETRY_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=8)
MAX_RETRIES = 6


class IngestArguments(OperationArguments, kw_only=True):
    requests: Annotated[
        list[OtlpRequest],
        Meta(max_length=MAX_BATCH_REQUESTS, description="Each is `[signal, content type, base64 payload]`."),
    ]


class IngestLimits(Struct):
    max_request_bytes: Annotated[
        int, Meta(description="Limit on the total size of the payloads in one call.")
    ]


class IngestResultRow(Struct):
    outcome: IngestResult
    unreadable: Annotated[str, Meta(description="Why the whole request was rejected, if it was.")] = ""


def _get_max_batch_bytes(settings: Settings) -> int:
    return settings.intake.max_request_bytes * 4 // 3 + MAX_ARGUMENT_BYTES  # payloads are base64-encoded


@operation("ingest.limits", Role.INGEST, creates_data_dir=True)
def get_ingest_limits(
    call: OperationCall[WriterContext], arguments: OperationArguments
) -> Iterator[IngestLimits]:
    """Get the size limit of `ingest`."""
    yield IngestLimits(call.context.get_settings().intake.max_request_bytes)


@operation(
    "ingest",
    Role.INGEST,
    is_mutating=True,
    creates_data_dir=True,
    get_max_argument_bytes=_get_max_batch_bytes,
)
def ingest_requests(
    call: OperationCall[WriterContext], arguments: IngestArguments
) -> Iterator[IngestResultRow]:
    """Ingest OTLP requests in order and without sampling, and get one row for each."""
    ingest, caller = call.context.start_ingest(), call.caller
    sender = Sender(call.tenant, caller.subject, caller.team, caller.token_id)

    def resubmit_request(request: OtlpRequest) -> IngestOutcome:
        (outcome,) = ingest.submit_requests_in_order(sender, [request])
        if isinstance(outcome, UnavailableError):
            raise outcome
        return outcome

    outcomes = ingest.submit_requests_in_order(sender, arguments.requests)
    for request, outcome in zip(arguments.requests, outcomes, strict=True):
        if isinstance(outcome, UnavailableError):
            outcome = call_with_retries(partial(resubmit_request, request), RETRY_BACKOFF, MAX_RETRIES)
        match outcome:
            case IngestResult():
                yield IngestResultRow(outcome)
            case InvalidInputError():
                yield IngestResultRow(IngestResult(), unreadable=str(outcome))
            case _:
                raise outcome
