"""The operation that migrates from the embedded engine to a ClickHouse server."""

from collections.abc import Iterator

from msgspec import Struct

from spanledger_server.auth.roles import Role
from spanledger_server.contexts import WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
lazy from spanledger_storage import move


class MovedTable(Struct):
    table: str
    rows: int


@operation("clickhouse.move", Role.OPERATOR, is_mutating=True)
def move_tables(call: OperationCall[WriterContext], arguments: OperationArguments) -> Iterator[MovedTable]:
    """Move the embedded engine's rows to the configured ClickHouse server."""
    row_counts = move.move_embedded_rows(call.context.telemetry.start_clickhouse(), call.progress)
    for table, row_count in row_counts.items():
        yield MovedTable(table, row_count)
