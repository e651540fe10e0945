"""Moves the embedded engine's rows to a server. The move is idempotent, and deletes the source last."""

import hashlib
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

from spanledger_common.errors import RefusedError, UnavailableError
from spanledger_storage.client import ClickHouse
from spanledger_storage.schema.migrate import load_table_definitions

CHUNK_BYTES = 16 << 20
# Not copied, since they are rebuilt on the server. Without cursors, summaries are recomputed from the logs.
_DERIVED_TABLES = ("schema_versions", "otel_traces_trace_id_ts", "summary_cursors")
_move_lock = threading.Lock()


def move_embedded_rows(server: ClickHouse, progress: Callable[[int, int], None]) -> dict[str, int]:
    """Move all rows to `server`, and return the row count by table. Calls `progress(moved, total)`."""
    if server.engine:
        raise RefusedError("there is no server to move to: set clickhouse.url")
    with _move_lock:
        return _move_tables(server, progress) if server.has_unmoved_rows else {}


def _move_tables(server: ClickHouse, progress: Callable[[int, int], None]) -> dict[str, int]:
    server.execute_statement("SELECT 1")  # fail early if the server is down
    moved_row_counts = {
        table.name: 0
        for table in load_table_definitions()
        if table.stores_rows and table.name not in _DERIVED_TABLES
    }
    with ClickHouse(server.directory) as embedded:
        embedded.execute_statement("SYSTEM STOP MERGES")
        partitions = embedded.execute_statement(
            "SELECT table, partition_id AS id, sum(rows) AS total FROM system.parts WHERE active "
            f"AND database = currentDatabase() AND table IN {list(moved_row_counts)} GROUP BY ALL"
        )
        total_rows = sum(partition["total"] for partition in partitions)
        for partition in partitions:
            for row_count in _move_partition(embedded, server, partition):
                moved_row_counts[partition["table"]] += row_count
                progress(min(sum(moved_row_counts.values()), total_rows), total_rows)
    # `has_unmoved_rows` tests for engine.log. It is deleted last, so erasure is refused while a part remains.
    shutil.rmtree(server.directory / "data")
    shutil.rmtree(server.directory)
    return moved_row_counts


def _move_partition(embedded: ClickHouse, server: ClickHouse, partition: dict[str, Any]) -> Iterator[int]:
    """Copy one partition and verify its row count. Yields the number of rows in each copied chunk."""
    table = partition["table"]
    count_query = f"SELECT count() AS rows FROM {table} FINAL WHERE _partition_id = '{partition['id']}'"
    # After a crash a server can have a token without its rows, so the second attempt uses new tokens.
    for salt in (b"", secrets.token_bytes(16)):
        for columns, row_count, chunk in _iter_chunks(embedded, table, partition["id"]):
            server.insert_lines(
                table, columns, [chunk], hashlib.sha256(salt + chunk).hexdigest(), "RowBinary"
            )
            yield 0 if salt else row_count
        if (
            server.execute_maintenance(count_query)[0]["rows"]
            >= embedded.execute_maintenance(count_query)[0]["rows"]
        ):
            return
    raise UnavailableError(
        f"the server lacks rows of {table} after the copy. Nothing was deleted: repeat the move"
    )


def _iter_chunks(embedded: ClickHouse, table: str, partition: str) -> Iterator[tuple[list[str], int, bytes]]:
    """Yield the column names, row count and RowBinary data of each chunk of about CHUNK_BYTES."""
    table_condition = f"database = currentDatabase() AND table = '{table}'"
    columns_query = (
        f"SELECT name FROM system.columns WHERE {table_condition} "
        "AND default_kind IN ('', 'DEFAULT') ORDER BY position"
    )
    columns = [row["name"] for row in embedded.execute_statement(columns_query)]
    for part in embedded.execute_statement(
        "SELECT name, rows, data_uncompressed_bytes AS bytes FROM system.parts "
        f"WHERE {table_condition} AND active AND partition_id = '{partition}' AND rows > 0"
    ):
        rows_per_chunk = max(part["rows"] * CHUNK_BYTES // max(part["bytes"], 1), 1)
        for start in range(0, part["rows"], rows_per_chunk):
            end = min(start + rows_per_chunk, part["rows"])
            chunk = embedded.dump_row_binary(
                f"SELECT {', '.join(f'`{name}`' for name in columns)} FROM {table} "
                f"WHERE _part = '{part['name']}' AND _part_offset >= {start} AND _part_offset < {end}"
            )
            if not chunk:
                raise UnavailableError(
                    f"a part of {table} changed during the copy. Nothing was deleted: repeat the move"
                )
            yield columns, end - start, chunk
