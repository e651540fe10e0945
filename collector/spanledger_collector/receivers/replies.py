"""Maps results and errors to OTLP responses and status codes, for both transports."""

from collections.abc import Mapping
from typing import NamedTuple

from google.protobuf.message import Message
from google.rpc import code_pb2, error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanledger_collector.ingest.service import IngestResult
from spanledger_collector.records import Signal
from spanledger_common.errors import (
    ForbiddenError,
    InvalidInputError,
    SpanledgerError,
    TooLargeError,
    UnauthenticatedError,
)

# Exporters time out after 10 seconds, and drop a batch at once if the delay exceeds their remaining time.
RETRY_DELAY_SECONDS = 1
RETRY_INFO = error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_DELAY_SECONDS})


class StatusCodes(NamedTuple):
    http: int
    grpc: int


# Not 429, which some exporters do not retry, and never 500, which none does.
RETRYABLE_CODES = StatusCodes(503, code_pb2.UNAVAILABLE)

_NON_RETRYABLE_CODES: Mapping[type[SpanledgerError], StatusCodes] = {
    TooLargeError: StatusCodes(413, code_pb2.RESOURCE_EXHAUSTED),
    InvalidInputError: StatusCodes(400, code_pb2.INVALID_ARGUMENT),
    UnauthenticatedError: StatusCodes(401, code_pb2.UNAUTHENTICATED),
    ForbiddenError: StatusCodes(403, code_pb2.PERMISSION_DENIED),
}


def get_status_codes(error: SpanledgerError) -> StatusCodes:
    return next(
        (codes for error_type, codes in _NON_RETRYABLE_CODES.items() if isinstance(error, error_type)),
        RETRYABLE_CODES,
    )


def build_status_message(codes: StatusCodes, message: str) -> Message:
    """Return a google.rpc.Status, with a retry delay if `codes` are retryable."""
    status: Message = status_pb2.Status(code=codes.grpc, message=message)
    if codes == RETRYABLE_CODES:
        status.details.add().Pack(RETRY_INFO)  # type: ignore[attr-defined]
    return status


def build_export_response(signal: Signal, result: IngestResult) -> Message:
    """Return the Export response for `signal`. Full success leaves `partial_success` unset."""
    if signal is Signal.METRICS:
        return ExportMetricsServiceResponse()
    if signal is Signal.TRACES:
        trace_response = ExportTraceServiceResponse()
        if result.message:
            trace_response.partial_success.rejected_spans = result.rejected
            trace_response.partial_success.error_message = result.message
        return trace_response
    logs_response = ExportLogsServiceResponse()
    if result.message:
        logs_response.partial_success.rejected_log_records = result.rejected
        logs_response.partial_success.error_message = result.message
    return logs_response
