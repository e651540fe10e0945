"""Replaces the summary rows of runs. Replacement is idempotent, and writes only the rows that changed."""

import secrets
import time
from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b

import msgspec

from spanledger_storage.client import ClickHouse
from spanledger_storage.mutations import encode_sql_literal
from spanledger_storage.schema.summary_rows import RunRow, SummaryRow, ToolCallRow
from spanledger_storage.schema.tables import RUNS_TABLE, TOOL_CALLS_TABLE, Table

MAX_TIMESTAMP_NANOSECONDS = 2**63 - 1
_ROW_TYPES: dict[Table, type[SummaryRow]] = {RUNS_TABLE: RunRow, TOOL_CALLS_TABLE: ToolCallRow}
_ENCODER = msgspec.json.Encoder()


def build_sql_set(names: Iterable[str]) -> str:
    """Return a subquery of the non-empty `names`, for the right side of IN.

    One long literal parses far faster than thousands of short ones. `materialize` keeps the planner from
    folding it into an array, which it would copy many times.
    """
    hex_names = ",".join([name.encode().hex() for name in names if name])
    name_array = f"splitByChar(',', materialize('{hex_names}'))"
    return f"(SELECT unhex(arrayJoin({name_array})) AS name WHERE name != '')"


def compute_short_hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def insert_rows(clickhouse: ClickHouse, table: Table, rows: Sequence[object]) -> None:
    if rows:
        clickhouse.insert_lines(
            table.name, table.columns, [_ENCODER.encode_lines(rows)], secrets.token_hex(16)
        )


def select_stored_rows(
    clickhouse: ClickHouse,
    table: Table,
    tenant: str,
    runs: Collection[str],
    period: tuple[int, int] = (0, MAX_TIMESTAMP_NANOSECONDS),
) -> list[SummaryRow]:
    """Return the latest revision of each row of `runs` whose timestamp is in `period`, deleted or not.

    Only the fields up to `deleted` are read.
    """
    results = clickhouse.execute_statement(
        "SELECT (toUnixTimestamp64Nano(Received), TraceId, Run, toUnixTimestamp64Nano(Timestamp), Key, "
        f"Duration, Revision, Digest, Deleted) AS row FROM {table.name} "
        f"WHERE Tenant = {encode_sql_literal(tenant)} AND Run IN {build_sql_set(runs)} "
        f"AND Timestamp BETWEEN fromUnixTimestamp64Nano({period[0]}) "
        f"AND fromUnixTimestamp64Nano({period[1]}) "
        "ORDER BY Revision SETTINGS enable_named_columns_in_function_tuple = 0"
    )
    rows = (SummaryRow(tenant, *result["row"]) for result in results)
    return list({(row.timestamp, row.key): row for row in rows}.values())


def replace_rows(
    clickhouse: ClickHouse,
    table: Table,
    old_rows: Sequence[SummaryRow],
    new_rows: Sequence[SummaryRow],
    preserved_runs: Collection[str] = (),
) -> None:
    """In one insert, store `new_rows` and mark the other `old_rows` deleted, except in `preserved_runs`."""
    revision = max(time.time_ns(), 1 + max((row.revision for row in old_rows), default=0))
    live_rows = {(row.timestamp, row.key): row for row in old_rows if not row.deleted}
    changes = []
    for row in new_rows:
        row.digest = compute_short_hash(_ENCODER.encode(row))
        row.revision = revision
        old_row = live_rows.pop((row.timestamp, row.key), None)
        if old_row is None or old_row.digest != row.digest:
            changes.append(row)
    # A tombstone keeps the ids and the received time, so that erasure and retention delete it with its row.
    changes += (
        _ROW_TYPES[table](
            row.tenant,
            row.received,
            row.trace_id,
            row.run,
            row.timestamp,
            row.key,
            revision=revision,
            deleted=True,
        )
        for row in live_rows.values()
        if row.run not in preserved_runs
    )
    insert_rows(clickhouse, table, changes)
