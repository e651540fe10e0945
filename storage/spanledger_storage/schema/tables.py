"""The telemetry tables, with the properties that inserts, erasure and retention need."""

import msgspec
from msgspec import Struct

from spanledger_storage.schema.rows import LogRow, ModelCallRow, SpanRow, TraceLabelRow, TraceRunRow
from spanledger_storage.schema.summary_rows import DecisionLinkRow, RunRow, ToolCallRow

RECEIVED_IN_PERIOD = (
    "Received BETWEEN fromUnixTimestamp64Nano({first:Int64}) AND fromUnixTimestamp64Nano({last:Int64})"
)
_NESTED_COLUMNS = ("events", "links")


class Table(Struct, frozen=True):
    name: str
    is_summary: bool  # never shed by the spool, and kept for the longer retention period
    columns: tuple[str, ...] = ()  # in the order of its row type's fields; empty if a view fills the table
    staging_table: str = ""  # the table that receives its inserts


class RowHeader(Struct, array_like=True, gc=False):
    """The leading fields of every row type."""

    tenant: str
    received: int
    trace_id: str
    run: str


def _get_column_names(row_type: type[Struct]) -> tuple[str, ...]:
    words = (field.split("_") for field in row_type.__struct_encode_fields__)
    return tuple(
        first.title() + ("." if first in _NESTED_COLUMNS else "") + "".join(map(str.title, rest))
        for first, *rest in words
    )


# By field of RequestRows, in insertion order, so that a model call is never visible before its trace's run.
TABLES_BY_BLOCK = {
    "trace_runs": Table("trace_runs", True, _get_column_names(TraceRunRow), "trace_runs"),
    "trace_labels": Table("trace_labels", True, _get_column_names(TraceLabelRow), "trace_labels"),
    "model_calls": Table(
        "model_call_reports", True, _get_column_names(ModelCallRow), "model_call_reports_inlet"
    ),
    "spans": Table("otel_traces", False, _get_column_names(SpanRow), "otel_traces_inlet"),
    "logs": Table("otel_logs", False, _get_column_names(LogRow), "otel_logs_inlet"),
}
_TRACE_TIMES = Table("otel_traces_trace_id_ts", False)
EXPORTED_TABLE_NAMES = tuple(table.name for table in (*TABLES_BY_BLOCK.values(), _TRACE_TIMES))
# The summarizer reads these incrementally, by their column Stored.
SUMMARY_INPUT_TABLE_NAMES = ("model_call_reports", "trace_runs", "trace_labels")
# These are written from the joined audit log, and not exported from the spool.
RUNS_TABLE = Table("run_summaries", True, _get_column_names(RunRow))
TOOL_CALLS_TABLE = Table("tool_call_summaries", True, _get_column_names(ToolCallRow))
DECISION_LINKS_TABLE = Table("decision_links", True, _get_column_names(DecisionLinkRow))
# In the order of deletion. trace_runs is last, since an interrupted deletion needs it to resume.
TABLES = (
    _TRACE_TIMES,
    RUNS_TABLE,
    TOOL_CALLS_TABLE,
    DECISION_LINKS_TABLE,
    *reversed(TABLES_BY_BLOCK.values()),
)

decode_row_header = msgspec.json.Decoder(RowHeader).decode


def read_received_time(lines: bytes) -> int:
    """Return the `received` field of the first row in `lines`."""
    return decode_row_header(lines[: lines.index(b"\n")]).received
