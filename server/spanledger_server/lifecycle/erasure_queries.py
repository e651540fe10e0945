"""The ClickHouse queries that erasure uses to find the rows to delete."""

from collections.abc import Iterator, Set

from msgspec import Struct

from spanledger_audit.crypto.keyed_hash import PSEUDONYM_PATTERN
from spanledger_storage import ClickHouse
from spanledger_storage.delete.erasure import RowErasure, add_run_traces
from spanledger_storage.mutations import (
    build_digest_condition,
    build_membership_condition,
    encode_sql_literal,
)
from spanledger_storage.schema.tables import TABLES_BY_BLOCK

MAX_IDS_PER_QUERY = 1_000_000


class RunRowStats(Struct):
    """The count of a run's rows in ClickHouse, and their range of receive times in Unix nanoseconds."""

    # The traces that belong to this run only. In a shared trace, only rows that name the run belong to it.
    trace_ids: frozenset[str]
    row_count: int
    first_received: int
    last_received: int


def query_run_row_stats(
    clickhouse: ClickHouse, tenant: str, run_id: str, logged_trace_ids: Set[str]
) -> RunRowStats:
    """Return the statistics of `run_id`. The audit log associates `logged_trace_ids` with that run."""
    tenant_condition = f"Tenant = {encode_sql_literal(tenant)}"
    run_condition = build_digest_condition("Run", [run_id])
    trace_run_rows = clickhouse.execute_statement(
        f"SELECT TraceId FROM trace_runs WHERE {tenant_condition} AND {run_condition}"
    )
    exclusive_trace_ids = add_run_traces(clickhouse, RowErasure(tenant, runs=frozenset([run_id]))).traces
    trace_ids = exclusive_trace_ids | (logged_trace_ids - {row["TraceId"] for row in trace_run_rows})
    received_query = " UNION ALL ".join(
        f"SELECT toUnixTimestamp64Nano(Received) AS at FROM {table.name} "
        f"WHERE {tenant_condition} AND {build_membership_condition(table, trace_ids, [run_id])}"
        for table in TABLES_BY_BLOCK.values()
    )
    (totals,) = clickhouse.execute_statement(
        f"SELECT count() AS rows, min(at) AS first, max(at) AS last FROM ({received_query})"
    )
    return RunRowStats(trace_ids, int(totals["rows"]), int(totals["first"]), int(totals["last"]))


def iter_stored_ids(clickhouse: ClickHouse, tenant: str) -> Iterator[tuple[str, str]]:
    """Yield the (trace id, run id) pairs of each table, about MAX_IDS_PER_QUERY per query at most."""
    for table in TABLES_BY_BLOCK.values():
        from_clause = f"FROM {table.name} WHERE Tenant = {encode_sql_literal(tenant)}"
        (estimate,) = clickhouse.execute_statement(f"SELECT uniq(TraceId, Run) AS pairs {from_clause}")
        bucket_count = int(estimate["pairs"]) // MAX_IDS_PER_QUERY + 1
        for bucket in range(bucket_count):
            bucket_condition = f"cityHash64(TraceId, Run) % {bucket_count} = {bucket}"
            query = f"SELECT DISTINCT TraceId, Run {from_clause} AND {bucket_condition}"
            yield from ((row["TraceId"], row["Run"]) for row in clickhouse.execute_statement(query))


def iter_stored_pseudonyms(clickhouse: ClickHouse, tenant: str) -> Iterator[tuple[str, int]]:
    """Yield the pseudonyms of each table, with the timestamp of their earliest row in Unix nanoseconds."""
    for table in TABLES_BY_BLOCK.values():
        columns = [f"`{name}`" for name in table.columns if name == "Actor" or name.endswith("Attributes")]
        if columns:
            text_expression = f"toString(tuple({', '.join(columns)}))"
            rows = clickhouse.execute_statement(
                f"SELECT arrayJoin(extractAll({text_expression}, '{PSEUDONYM_PATTERN}')) AS name, "
                f"min(toUnixTimestamp64Nano(Timestamp)) AS first FROM {table.name} "
                f"WHERE Tenant = {encode_sql_literal(tenant)} GROUP BY name"
            )
            yield from ((row["name"], int(row["first"])) for row in rows)
