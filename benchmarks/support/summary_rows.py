"""Generates synthetic summary rows inside ClickHouse: 90 days of runs, with their model and tool calls."""

import sys
import time
from pathlib import Path

from benchmarks.support.server import run_server, wait_until
from spanledger_analysis.summaries.price_table import PriceTable
from spanledger_storage import ClickHouse

MODEL_CALLS_PER_RUN = 10
TOOL_CALLS_PER_RUN = 9
ROWS_PER_RUN = 1 + MODEL_CALLS_PER_RUN + TOOL_CALLS_PER_RUN
DAY_COUNT = 90
RUNS_PER_INSERT = 25_000

# The aliases that the column expressions use. `run_hash` and `row_hash` serve as random numbers.
_WITH_CLAUSE = """
    intDiv(number, {rows_per_run}) AS run_index,
    cityHash64(run_index) AS run_hash,
    cityHash64(number, {rows_per_run}) AS row_hash,
    fromUnixTimestamp64Nano(
        toInt64({start_ns} + run_index * {interval_ns} + number % {rows_per_run} * 3000000000)
    ) AS time,
    run_hash % 100 < 10 + 8 * (intDiv(run_index * 12, {run_count}) = 9) AS failed,
    ['gpt-4o', 'gpt-4o-mini', 'claude-sonnet-4-5', 'gemini-2.5-pro', 'in-house']
        [1 + intDiv(run_hash, 7) % 5] AS model
"""
_ID_COLUMNS = {
    "Tenant": "'default'",
    "Received": "time + INTERVAL 5 SECOND",
    "TraceId": "lower(hex(sipHash128(run_index)))",
    "Run": "concat('run-', lower(hex(sipHash128(run_index, 1))))",
}
_OWNER_COLUMNS = _ID_COLUMNS | {
    "Timestamp": "time",
    "ServiceName": "concat('service-', toString(intDiv(run_hash, 11) % 20))",
    "Team": "concat('team-', toString(intDiv(run_hash, 11) % 5))",
    "Actor": "concat('p_', leftPad(toString(intDiv(run_hash, 13) % 500), 20, '0'))",
    "Agent": "concat('agent-', toString(intDiv(run_hash, 11) % 20))",
    "Model": "model",
}
_VERSION_EXPRESSION = "concat('1.', toString(intDiv(run_index * 12, {run_count})))"
_SUMMARY_COLUMNS = _OWNER_COLUMNS | {
    "Key": "row_hash",
    "Revision": "1",
    "Version": _VERSION_EXPRESSION,
    "TaskFamily": "concat('family-', toString(intDiv(run_hash, 17) % 5000 % 12))",
    "TaskRisk": "['low', 'medium', 'high'][1 + intDiv(run_hash, 19) % 3]",
}
_TABLES = {  # each table's rows per run, and its column expressions
    "trace_runs": (1, _ID_COLUMNS | {"Declared": "true"}),
    "model_call_reports": (
        MODEL_CALLS_PER_RUN,
        _OWNER_COLUMNS
        | {
            "RecordId": "lower(hex(row_hash))",
            "ParentSpanId": "lower(hex(run_hash))",
            "HarnessVersion": _VERSION_EXPRESSION,
            "InputTokens": "500 + row_hash % 60000",
            "OutputTokens": "row_hash % 900",
            "CacheReadTokens": "row_hash % 500",
            "Duration": "row_hash % 2000000000",
        },
    ),
    "tool_call_summaries": (
        TOOL_CALLS_PER_RUN,
        _SUMMARY_COLUMNS
        | {
            "SpanId": "lower(hex(row_hash))",
            "Tool": "concat('tool-', toString(row_hash % 40))",
            "Status": "if(row_hash % 23 = 0, 'error', 'ok')",
            "UnknownError": "row_hash % 115 = 0",
            "Retry": "row_hash % 29 = 0",
            "Duration": "row_hash % 900000000",
        },
    ),
    "run_summaries": (
        1,
        _SUMMARY_COLUMNS
        | {
            "Duration": "27e9 + row_hash % 9000000000",
            "CriticalPath": "row_hash % 27000000000",
            "WaitingTime": "if(row_hash % 9 = 0, row_hash % 3000000000, 0)",
            "Ended": "true",
            "Graded": "true",
            "Status": "if(failed, 'error', 'ok')",
            "Outcome": "if(failed, 'failure', if(row_hash % 20 = 0, 'partial', 'success'))",
            "TaskId": "concat('task-', toString(intDiv(run_hash, 17) % 5000))",
            "TraceIds": "[lower(hex(sipHash128(run_index)))]",
            "RepositorySize": "row_hash % 50000",
            "Models": "[model]",
            "ContextTokens": "row_hash % 60000",
            "ModelCalls": str(MODEL_CALLS_PER_RUN),
            "RetryModelCalls": "row_hash % 3",
            "InputTokens": "200000 + row_hash % 200000",
            "OutputTokens": "row_hash % 9000",
            "CostUsd": "row_hash % 1000 / 1000",
            "Tools": "arrayMap(i -> concat('tool-', toString((row_hash + i * 7) % 40)), range(4))",
            "ToolCalls": str(TOOL_CALLS_PER_RUN),
            "ToolErrors": "row_hash % 3 = 0",
            "Retries": "row_hash % 4 = 0",
            "Decisions": "row_hash % 4",
            "DeniedTools": "if(row_hash % 11 = 0, [concat('tool-', toString(row_hash % 40))], [])",
            "Verifiers": "['unit', 'lint']",
            "VerifierChecks": "[2, 1]",
            "VerifierFailures": "[row_hash % 7 = 0, 0]",
            "VerifierRechecks": "[1, 0]",
            "VerifierFlips": "[row_hash % 21 = 0, 0]",
            "ValueUsd": "row_hash % 50",
            "HumanMinutes": "row_hash % 5",
            "Findings": "if(row_hash % 997 = 0, ['approval_missing'], [])",
            "Attributed": "failed",
            "FailureClass": "if(failed, ['tool_execution', 'permission', 'verifier'][1 + row_hash % 3], '')",
            "FailureConfidence": "failed * 0.6",
            "FailureCluster": "if(failed, leftPad(toString(row_hash % 60), 12, '0'), '')",
            "FailureTitle": "if(failed, concat('cluster ', toString(row_hash % 60)), '')",
        },
    ),
}


def insert_summary_rows(data_directory: Path, run_count: int) -> None:
    """Insert `run_count` runs for the tenant `default`. No server may be using `data_directory`."""
    with run_server(data_directory) as server:
        server.run_command("report", "overview")  # saves a summary cursor, which records how rows are built
    interval_ns = DAY_COUNT * 86_400 * 10**9 // run_count
    start_ns = time.time_ns() - run_count * interval_ns
    with ClickHouse(data_directory / "clickhouse") as clickhouse:
        for first_run in range(0, run_count, RUNS_PER_INSERT):
            print(f"\rgenerating runs: {first_run:,} of {run_count:,}", end="", file=sys.stderr)
            batch_size = min(RUNS_PER_INSERT, run_count - first_run)
            for table, (rows_per_run, columns) in _TABLES.items():
                insert = (
                    f"INSERT INTO {table} ({', '.join(columns)}) WITH {_WITH_CLAUSE} "
                    f"SELECT {', '.join(columns.values())} "
                    f"FROM numbers({first_run * rows_per_run}, {batch_size * rows_per_run}) "
                    "SETTINGS min_insert_block_size_bytes = 32000000"
                )
                clickhouse.execute_maintenance(
                    insert.format(
                        rows_per_run=rows_per_run,
                        start_ns=start_ns,
                        interval_ns=interval_ns,
                        run_count=run_count,
                    )
                )
        print(file=sys.stderr)
        PriceTable(clickhouse, {}).insert_missing_prices("default", 0)
        # Advance the cursor so that the server does not summarize these runs again: they are not in the log.
        clickhouse.execute_statement(
            "INSERT INTO summary_cursors "
            "SELECT * REPLACE (toUnixTimestamp64Micro(now64(6)) AS Stored) FROM summary_cursors FINAL"
        )
        wait_until(
            lambda: not clickhouse.execute_statement("SELECT 1 FROM system.merges"),
            "ClickHouse's merges to finish",
            interval_seconds=1,
        )
