"""Turns a request into the entries and rows to store. It does no I/O, so worker processes can run it."""

import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import structs

from spanledger_collector.otlp import decode
from spanledger_collector.processing.pipeline import PreparedRequest, PrepareJob, RequestPipeline
from spanledger_collector.records import RecordGroup, Signal
from spanledger_common.errors import SpanledgerError

_REQUEST_LEVEL_ERRORS = (SpanledgerError, MemoryError, OSError)  # not attributable to one record


def prepare_request(job: PrepareJob) -> PreparedRequest:
    """Decode and process `job.request`. Raises InvalidInputError if it is invalid as a whole.

    If a record triggers a bug, only that record is rejected.
    """
    rejected: Counter[str] = Counter()
    try:
        return _run_pipeline(job, decode.iter_record_groups(job.request, rejected), rejected)
    except _REQUEST_LEVEL_ERRORS:
        raise
    except Exception:  # every retry would fail too, so find the records that cause it
        record_errors = list(_iter_record_errors(job))
        if not any(record_errors):
            raise
    rejected = Counter(filter(None, record_errors))
    return _run_pipeline(
        job, _skip_failing_records(decode.iter_record_groups(job.request, rejected), record_errors), rejected
    )


def _run_pipeline(job: PrepareJob, groups: Iterable[RecordGroup], rejected: Counter[str]) -> PreparedRequest:
    """Process `groups`. Iterating over them adds to `rejected`, so it is read last."""
    pipeline = RequestPipeline(job)
    if job.request.signal is Signal.METRICS:
        pipeline.stats.accepted = decode.count_records(job.request)
    else:
        for group in groups:
            pipeline.process_group(group)
    pipeline.stats.rejected.update(rejected)
    return pipeline.build_prepared_request()


def _iter_record_errors(job: PrepareJob) -> Iterator[str | None]:
    """Process each record separately, and yield the reason that it fails, or None."""
    without_payload = structs.replace(job, request=job.request._replace(payload=b""))
    for group in decode.iter_record_groups(job.request, Counter()):
        for record in group.records:
            try:
                _run_pipeline(without_payload, [RecordGroup(group.emitter, [record])], Counter())
            except _REQUEST_LEVEL_ERRORS:
                raise
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[
                    -1
                ]  # not str(error), which may quote content
                yield f"internal error ({type(error).__name__} at {Path(frame.filename).name}:{frame.lineno})"
            else:
                yield None


def _skip_failing_records(
    groups: Iterable[RecordGroup], record_errors: Iterable[str | None]
) -> Iterator[RecordGroup]:
    remaining_errors = iter(record_errors)
    for group in groups:
        if valid_records := [record for record in group.records if not next(remaining_errors)]:
            yield RecordGroup(group.emitter, valid_records)
