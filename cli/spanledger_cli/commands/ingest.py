"""The `ingest` command."""

from collections.abc import Iterator
from pathlib import Path

import click
from msgspec import Struct

from spanledger_cli.options import EXISTING_FILE, define_command
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import ProgressReporter, format_count, print_line, print_notice
from spanledger_cli.session import Session
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.otlp.files import read_requests
from spanledger_collector.records import Signal
from spanledger_common.errors import InvalidInputError
from spanledger_server.operations import ingest as operations

MAX_BATCH_BYTES = 8 << 20  # enough requests to keep every worker busy

type LocatedRequest = tuple[str, OtlpRequest]  # the location (file and request number), for messages


class IngestTotals(Struct):
    """The result of `ingest`. The field names are its JSON keys."""

    files: int = 0
    requests: int = 0
    spans: int = 0
    logs: int = 0
    metrics_not_stored: int = 0
    audit_events: int = 0
    audit_duplicates: int = 0
    refused_records: int = 0
    unreadable: int = 0  # requests that cannot be decoded, and files that cannot be read to the end


@define_command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=EXISTING_FILE)
def ingest_files(session: Session, files: tuple[Path, ...]) -> None:
    """Each FILE is OTLP as protobuf, JSON or JSON Lines: uncompressed, gzip or zstd.

    Ingesting a file twice adds nothing. If some input cannot be read, it is reported, the rest is stored,
    and the exit code is 2.
    """
    max_request_bytes = session.call_one(operations.get_ingest_limits).max_request_bytes
    totals = IngestTotals()
    with ProgressReporter("Ingesting") as progress:
        for batch in _batch_requests(
            _read_files(files, max_request_bytes, totals), min(max_request_bytes, MAX_BATCH_BYTES)
        ):
            results = session.call_keeping_lock(
                operations.ingest_requests, requests=[request for _, request in batch]
            )
            for (location, request), result in zip(batch, results, strict=True):
                _record_result(totals, location, request.signal, result)
            progress.show_status(
                f"file {totals.files} of {len(files)}, {format_count(totals.spans + totals.logs, 'record')}"
            )
    if session.as_json:
        print_json(totals)
    else:
        _print_totals(totals)
    if totals.unreadable or totals.refused_records:
        raise click.exceptions.Exit(InvalidInputError.exit_code)


def _read_files(
    files: tuple[Path, ...], max_request_bytes: int, totals: IngestTotals
) -> Iterator[LocatedRequest]:
    """Yield the requests in `files`. A file that cannot be read is reported and counted in `totals`."""
    for path in files:
        totals.files += 1
        request_number = 0
        try:
            for request_number, request in enumerate(read_requests(path, max_request_bytes), start=1):
                yield f"{path}, request {request_number}", request
            if not request_number:
                print_notice(f"warning: {path}: the file is empty")
        except InvalidInputError as error:
            totals.unreadable += 1
            print_notice(f"error: {path}: {error}")


def _batch_requests(requests: Iterator[LocatedRequest], max_bytes: int) -> Iterator[list[LocatedRequest]]:
    """Group `requests` into batches of at most `max_bytes`. A larger request gets a batch of its own."""
    batch: list[LocatedRequest] = []
    batch_bytes = 0
    for location, request in requests:
        if batch and (
            batch_bytes + len(request.payload) > max_bytes or len(batch) == operations.MAX_BATCH_REQUESTS
        ):
            yield batch
            batch, batch_bytes = [], 0
        batch.append((location, request))
        batch_bytes += len(request.payload)
    if batch:
        yield batch


def _record_result(
    totals: IngestTotals, location: str, signal: Signal, result: operations.IngestResultRow
) -> None:
    """Add `result` to `totals`, and print its error or warning with `location`."""
    outcome = result.outcome
    if message := result.unreadable or outcome.message:
        print_notice(
            f"{'error' if result.unreadable or outcome.rejected else 'warning'}: {location}: {message}"
        )
    totals.requests += 1
    totals.unreadable += bool(result.unreadable)
    totals.refused_records += outcome.rejected
    totals.audit_events += outcome.audit_events
    totals.audit_duplicates += outcome.audit_duplicates
    if signal is Signal.TRACES:
        totals.spans += outcome.accepted
    elif signal is Signal.LOGS:
        totals.logs += outcome.accepted
    else:
        totals.metrics_not_stored += outcome.accepted


def _print_totals(totals: IngestTotals) -> None:
    records = f"{format_count(totals.spans, 'span')} and {format_count(totals.logs, 'log record')}"
    print_line(f"Ingested {records} from {format_count(totals.files, 'file')}.")
    duplicates = f"; {totals.audit_duplicates:,} were duplicates" if totals.audit_duplicates else ""
    print_line(f"Added {format_count(totals.audit_events, 'event')} to the audit log{duplicates}.")
    if totals.metrics_not_stored:
        print_line(f"Metrics are accepted but not stored: {totals.metrics_not_stored:,} discarded.")
    if totals.refused_records:
        print_line(f"Rejected {format_count(totals.refused_records, 'record')}.")
