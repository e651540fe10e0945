"""The operation that runs a SQL query."""

import re
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
lazy from spanledger_storage.gateway import run_sql

CHUNK_BYTES = 256 << 10
_SUMMARY_TABLE_PATTERN = re.compile(r"\b(runs|tool_calls|model_calls)\b")


class SqlArguments(OperationArguments, kw_only=True):
    query: str
    format: Annotated[str, Meta(description="A ClickHouse output format.")] = "JSONEachRow"


class ResultChunk(Struct):
    data: Annotated[bytes, Meta(description="The next bytes of the result.")]


@operation("sql", Role.SQL)
def execute_sql(call: OperationCall[WriterContext], arguments: SqlArguments) -> Iterator[ResultChunk]:
    """Run a read-only SQL query, and stream its result in chunks."""
    reads_summaries = _SUMMARY_TABLE_PATTERN.search(arguments.query)
    clickhouse = (
        call.context.get_summaries().wait_for_summaries(None, call.progress)
        if reads_summaries
        else call.context.telemetry.wait_for_spool_drain()
    )
    result = run_sql(clickhouse, arguments.query, arguments.format, local=call.caller.is_local)
    for start in range(0, len(result), CHUNK_BYTES):
        yield ResultChunk(result[start : start + CHUNK_BYTES])
