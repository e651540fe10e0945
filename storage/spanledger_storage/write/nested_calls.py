"""Applies call_deduplication.py to stored model calls.

Finding duplicates in every query would take a join of the table with itself. Instead, each insert is followed
by a search among the calls near it in time, and revised rows are stored with a `Standing` that replaces the
old ones. This is idempotent, and whichever report of a pair arrives last finds the other, even if another
collector stored it.
"""

import secrets
from itertools import groupby
from operator import attrgetter

from msgspec import convert, json, structs

from spanledger_storage.call_deduplication import find_revisions
from spanledger_storage.client import ClickHouse, QueryParameters
from spanledger_storage.schema.rows import ModelCallRow
from spanledger_storage.schema.tables import RECEIVED_IN_PERIOD, TABLES_BY_BLOCK

CLOCK_SKEW_SECONDS = 300
MAX_TIMESTAMP_SECONDS = 2**63 // 10**9

_TABLE = TABLES_BY_BLOCK["model_calls"]
_CONDITIONS = f"""
WITH
    ({RECEIVED_IN_PERIOD}) AS is_new,
    (SELECT (min(Timestamp), max(EndSecond)) FROM model_call_reports WHERE is_new) AS period,
    EndSecond >= toUnixTimestamp64Second(period.1) - {CLOCK_SKEW_SECONDS}
        AND Timestamp <= fromUnixTimestamp64Second(
            least(period.2 + {CLOCK_SKEW_SECONDS}, {MAX_TIMESTAMP_SECONDS})
        ) AS is_nearby,
    Key IN (SELECT ParentKey FROM model_call_reports WHERE is_new) AS is_parent_of_new,
    ParentKey IN (SELECT Key FROM model_call_reports WHERE is_new) AS is_child_of_new
"""
_RELATED_ROWS = "model_call_reports WHERE is_nearby AND (is_parent_of_new OR is_child_of_new)"
_ANY_PAIR_QUERY = f"{_CONDITIONS} SELECT 1 FROM {_RELATED_ROWS} LIMIT 1"
_ROW = ", ".join(
    f"toUnixTimestamp64Nano({column})" if column in ("Received", "Timestamp") else column
    for column in _TABLE.columns
)
_CANDIDATES_QUERY = f"""
{_CONDITIONS}
SELECT ({_ROW}) AS row FROM model_call_reports
WHERE is_nearby AND (is_new OR is_parent_of_new OR is_child_of_new)
    AND TraceId IN (SELECT TraceId FROM {_RELATED_ROWS})
ORDER BY Tenant, Received, Standing
SETTINGS enable_named_columns_in_function_tuple = 0
"""


def deduplicate_nested_calls(clickhouse: ClickHouse, period: QueryParameters) -> None:
    """Deduplicate the calls received from `period["first"]` to `period["last"]`, in nanoseconds."""
    if not clickhouse.execute_statement(_ANY_PAIR_QUERY, period):
        return
    results = clickhouse.execute_statement(_CANDIDATES_QUERY, period)
    candidates = convert([result["row"] for result in results], list[ModelCallRow])
    revised_rows = [
        (*structs.astuple(row), standing)
        for _, tenant_rows in groupby(candidates, attrgetter("tenant"))
        for row, standing in find_revisions(list(tenant_rows)).values()
    ]
    if revised_rows:
        lines = json.Encoder().encode_lines(revised_rows)
        clickhouse.insert_lines(_TABLE.name, (*_TABLE.columns, "Standing"), [lines], secrets.token_hex(16))
