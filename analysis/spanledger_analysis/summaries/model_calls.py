"""Reads model calls from ClickHouse, since they are not in the audit log, and assigns each to a run."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import Struct, convert

from spanledger_audit.evidence.joining.membership import RunResolver
from spanledger_storage import ClickHouse
from spanledger_storage.mutations import encode_sql_literal
from spanledger_storage.schema.tables import SUMMARY_INPUT_TABLE_NAMES
from spanledger_storage.write.summaries import build_sql_set


class StoredModelCall(Struct, array_like=True, gc=False):
    """A deduplicated and priced model call. The order of its fields is that of _CALL_COLUMNS."""

    trace_id: str
    run: str  # the run or session id on the record itself
    time: int
    duration: int
    received: int
    service: str
    version: str
    team: str
    actor: str
    agent: str
    model: str
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost_usd: float | None
    failed: bool
    parent_span_id: str


_CALL_COLUMNS = """TraceId, Run, toUnixTimestamp64Nano(Timestamp), Duration, toUnixTimestamp64Nano(Received),
    ServiceName, if(HarnessVersion != '', HarnessVersion, ServiceVersion), Team, Actor, Agent, Model,
    InputTokens, OutputTokens, CacheReadTokens, CacheWriteTokens, ReasoningTokens, CostUsd, Failed,
    ParentSpanId"""


class ModelCallReader:
    """Queries one tenant's model calls. The column `Stored` is in microseconds, by ClickHouse's clock."""

    def __init__(self, clickhouse: ClickHouse, tenant: str) -> None:
        self._clickhouse = clickhouse
        self._tenant_condition = f"Tenant = {encode_sql_literal(tenant)}"

    def query_changes(self, since: int, until: int, row_limit: int) -> tuple[set[tuple[str, str]], int]:
        """Return the trace and run ids of the first `row_limit` rows stored from `since` and before `until`.

        Rows that tie with the last one are included. The second result is `since` for the next batch.
        """
        stored_rows = " UNION ALL ".join(
            f"SELECT TraceId, Run, Stored FROM {table} "
            f"WHERE {self._tenant_condition} AND Stored >= {since} AND Stored < {until}"
            for table in SUMMARY_INPUT_TABLE_NAMES
        )
        (result,) = self._clickhouse.execute_statement(
            "SELECT groupUniqArray([TraceId, Run]) AS names, count() AS rows, max(Stored) AS last "
            f"FROM (SELECT * FROM ({stored_rows}) ORDER BY Stored LIMIT {row_limit} WITH TIES)"
        )
        id_pairs = {(trace_id, run_id) for trace_id, run_id in result["names"]}
        return id_pairs, until if result["rows"] < row_limit else result["last"] + 1

    def query_trace_runs(self, correlation_ids: Collection[str]) -> Iterable[tuple[str, str, bool]]:
        """Return (trace id, run id, whether it is declared) for each pair with one of `correlation_ids`."""
        rows = self._clickhouse.execute_statement(
            f"WITH names AS {build_sql_set(correlation_ids)} SELECT TraceId, Run, Declared FROM trace_runs "
            f"WHERE {self._tenant_condition} AND (TraceId IN names OR Run IN names)"
        )
        return ((row["TraceId"], row["Run"], row["Declared"]) for row in rows)

    def query_calls(
        self, correlation_ids: Collection[str], earliest_time: int, unsummarized_since: int
    ) -> list[StoredModelCall]:
        """Return the calls of the traces and runs in `correlation_ids`, in order of time.

        Each call is either in a summary, and so not older than `earliest_time` (nanoseconds), or was stored
        since `unsummarized_since`. That avoids a full table scan. A subquery on the ids alone then finds the
        calls' period, because the view would otherwise merge and price the rest of a backlog.
        """
        id_condition = f"{self._tenant_condition} AND (TraceId IN names OR (TraceId = '' AND Run IN names))"
        rows = self._clickhouse.execute_statement(
            f"WITH names AS {build_sql_set(correlation_ids)}, "
            f"(SELECT least(fromUnixTimestamp64Nano({earliest_time}), minOrNull(Timestamp)) "
            f"FROM model_call_reports WHERE {self._tenant_condition} "
            f"AND Stored >= {unsummarized_since}) AS oldest, "
            "(SELECT [min(Timestamp), max(Timestamp)] FROM model_call_reports "
            f"WHERE {id_condition} AND Timestamp >= oldest) AS period "
            f"SELECT ({_CALL_COLUMNS}) AS row FROM priced_model_calls "
            f"WHERE {id_condition} AND Timestamp BETWEEN period[1] AND period[2] "
            "ORDER BY Timestamp, TraceId, RecordId "
            "SETTINGS enable_named_columns_in_function_tuple = 0, max_threads = 1"
        )
        return convert([row["row"] for row in rows], list[StoredModelCall])


def group_calls_by_run(
    calls: Iterable[StoredModelCall], resolver: RunResolver
) -> dict[str, list[StoredModelCall]]:
    calls_by_run = defaultdict(list)
    for call in calls:
        calls_by_run[resolver.resolve_run_id(call.trace_id, call.parent_span_id, call.run)].append(call)
    return calls_by_run
