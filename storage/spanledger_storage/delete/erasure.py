"""Erases runs, traces and people from ClickHouse, so that no file still contains them."""

import re

from msgspec import Struct, structs

from spanledger_audit.crypto.keyed_hash import PSEUDONYM_PATTERN
from spanledger_common.errors import InvalidInputError, RefusedError
from spanledger_storage.client import ClickHouse
from spanledger_storage.mutations import (
    build_digest_condition,
    build_membership_condition,
    encode_sql_literal,
    run_mutation,
    wait_for_empty_result,
)
from spanledger_storage.parts import PartChecker
from spanledger_storage.schema.tables import TABLES, TABLES_BY_BLOCK

COPY_BLOCK_BYTES = 32 << 20


class RowErasure(Struct, frozen=True):
    """What to erase from one tenant.

    The rows of `traces` and `runs` are deleted. `pseudonyms` are removed from all text in the other rows.
    """

    tenant: str
    traces: frozenset[str] = frozenset()
    runs: frozenset[str] = frozenset()
    pseudonyms: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(PSEUDONYM_PATTERN, name) for name in self.pseudonyms):
            raise InvalidInputError("a pseudonym is p_ and 20 hexadecimal digits")


def add_run_traces(clickhouse: ClickHouse, erasure: RowErasure) -> RowErasure:
    """Return `erasure` with the traces that belong only to its runs. A run's name may be a trace id too."""
    runs = erasure.runs - {""}
    tenant_condition, is_erased = (
        f"Tenant = {encode_sql_literal(erasure.tenant)}",
        build_digest_condition("Run", runs),
    )
    trace_rows = clickhouse.execute_maintenance(
        f"SELECT TraceId FROM trace_runs WHERE {tenant_condition} "
        f"AND TraceId IN (SELECT TraceId FROM trace_runs WHERE {tenant_condition} AND {is_erased}) "
        f"GROUP BY TraceId HAVING if(max(Declared), minIf({is_erased}, Declared), min({is_erased}))"
    )
    traces = (erasure.traces | runs | {row["TraceId"] for row in trace_rows}) - {""}
    return structs.replace(erasure, traces=traces, runs=runs)


def erase_rows(clickhouse: ClickHouse, erasure: RowErasure) -> None:
    """Return once no part contains what `erasure` names.

    Call `SpoolExporter.apply_erasure` instead, which also covers the spool.
    """
    if clickhouse.has_unmoved_rows:
        raise RefusedError(
            "erasure cannot reach the embedded engine's old rows: run `spanledger clickhouse move`"
        )
    tenant_condition = f"Tenant = {encode_sql_literal(erasure.tenant)}"
    if erasure.traces:  # first, since resuming an interrupted erasure needs the rows of trace_runs
        _remove_links(clickhouse, tenant_condition, erasure.traces)
    for table in TABLES:
        if erasure.traces or erasure.runs:
            membership = build_membership_condition(table, erasure.traces, erasure.runs)
            run_mutation(clickhouse, table.name, f"DELETE WHERE {tenant_condition} AND {membership}")
        if erasure.pseudonyms and table.columns:
            _redact_pseudonyms(clickhouse, table.name, tenant_condition, erasure.pseudonyms)
    _wait_for_old_parts(clickhouse)


def _remove_links(clickhouse: ClickHouse, tenant_condition: str, traces: frozenset[str]) -> None:
    """Remove span links that point to `traces`."""
    spans, is_erased = TABLES_BY_BLOCK["spans"], build_digest_condition("trace", traces)
    link_condition = f"{tenant_condition} AND arrayExists(trace -> {is_erased}, `Links.TraceId`)"
    if clickhouse.execute_maintenance(f"SELECT 1 FROM {spans.name} WHERE {link_condition} LIMIT 1"):
        assignments = ", ".join(
            f"`{column}` = arrayFilter((item, trace) -> NOT ({is_erased}), `{column}`, `Links.TraceId`)"
            for column in spans.columns
            if column.startswith("Links.")
        )
        run_mutation(clickhouse, spans.name, f"UPDATE {assignments} WHERE {link_condition}")


def _redact_pseudonyms(
    clickhouse: ClickHouse, table: str, tenant_condition: str, pseudonyms: frozenset[str]
) -> None:
    """Insert redacted copies and delete the originals. UPDATE cannot change a key column such as SpanName."""
    types = {row["name"]: row["type"] for row in clickhouse.execute_statement(f"DESCRIBE {table}")}
    text_columns = {
        f"`{name}`": column_type
        for name, column_type in types.items()
        if "String" in column_type and name != "Tenant"
    }
    candidates = f"extractAll(toString(({', '.join(text_columns)})), '{PSEUDONYM_PATTERN}')"
    is_erased = build_digest_condition("candidate", pseudonyms)
    condition = f"{tenant_condition} AND arrayExists(candidate -> {is_erased}, {candidates})"
    pattern = encode_sql_literal("|".join(pseudonyms))
    redacted_columns = ", ".join(
        f"{_build_redaction(pattern, column, column_type)} AS {column}"
        for column, column_type in text_columns.items()
    )
    part_checker = PartChecker(clickhouse, [table])
    clickhouse.execute_maintenance(
        f"INSERT INTO {table} SELECT * REPLACE ({redacted_columns}) "
        f"FROM (SELECT * FROM {table} WHERE {condition}) "
        f"SETTINGS deduplicate_insert = 'disable', min_insert_block_size_bytes = {COPY_BLOCK_BYTES}"
    )
    part_checker.check_new_parts()
    run_mutation(clickhouse, table, f"DELETE WHERE {condition}")


def _build_redaction(pattern: str, expression: str, column_type: str) -> str:
    """Return SQL for `expression`, of `column_type`, with every match of `pattern` removed."""
    if column_type.startswith("Array("):
        redacted_item = _build_redaction(pattern, "item", column_type.removeprefix("Array("))
        return f"arrayMap(item -> {redacted_item}, {expression})"
    if column_type.startswith("Map("):
        pair = (
            f"({_build_redaction(pattern, 'key', 'String')}, {_build_redaction(pattern, 'value', 'String')})"
        )
        return f"mapApply((key, value) -> {pair}, {expression})"
    return f"replaceRegexpAll({expression}, {pattern}, '')"


def _wait_for_old_parts(clickhouse: ClickHouse) -> None:
    """Wait until the parts that were replaced so far are deleted. Raises if a detached part exists."""
    build_all_replicas_query = clickhouse.layout.build_all_replicas_query
    table_condition = (
        f"database = '{clickhouse.layout.storage_database}' AND table IN {[table.name for table in TABLES]}"
    )
    clocks = clickhouse.execute_statement(
        build_all_replicas_query("SELECT toUnixTimestamp(now()) AS seconds")
    )
    # Selecting _state also lists the parts that are being deleted.
    wait_for_empty_result(
        clickhouse,
        f"SELECT _state, '' AS failure FROM system.parts WHERE {table_condition} "
        f"AND _state IN ('Outdated', 'Deleting') AND remove_time <= {max(row['seconds'] for row in clocks)}",
        "removing old parts",
    )
    if detached_parts := clickhouse.execute_statement(
        build_all_replicas_query(f"SELECT path FROM system.detached_parts WHERE {table_condition}")
    ):
        raise RefusedError(
            f"erasure cannot reach the detached part {detached_parts[0]['path']}: remove it and erase again"
        )
