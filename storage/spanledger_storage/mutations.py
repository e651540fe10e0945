"""Mutations and SQL conditions, shared by erasure and retention."""

import hashlib
import time
from collections.abc import Collection, Iterable

from spanledger_common.errors import UnavailableError
from spanledger_storage.client import MAINTENANCE_TIMEOUT_SECONDS, ClickHouse
from spanledger_storage.schema.tables import Table

POLL_SECONDS = 0.02
FAILING_MUTATION_TIMEOUT_SECONDS = 20
DIGEST_BYTES = 16
EMPTY_PARTITION = "19700102"  # a partition id that no row has


def encode_sql_literal(text: str) -> str:
    """Return a SQL expression for `text`. It is hex-encoded, so nothing needs escaping."""
    return f"unhex('{text.encode().hex()}')"


def build_digest_condition(expression: str, values: Iterable[str]) -> str:
    """Return a SQL condition that is true if `expression` is one of the non-empty `values`.

    It contains only digests of the values, since ClickHouse writes a mutation's text to disk and to its logs.
    """
    digests = {
        hashlib.sha256(value.encode()).digest()[:DIGEST_BYTES].hex().upper() for value in values if value
    }
    return f"hex(left(SHA256({expression}), {DIGEST_BYTES})) IN {sorted(digests)}" if digests else "false"


def build_membership_condition(table: Table, traces: Collection[str], runs: Iterable[str]) -> str:
    """Return a SQL condition for rows of `table` that are in one of `traces`, or whose Run is in `runs`."""
    terms = [
        build_digest_condition("TraceId", traces),
        build_digest_condition("Run", runs if "Run" in table.columns else ()),
    ]
    if "TraceIds" in table.columns:
        terms.append(f"arrayExists(trace -> {build_digest_condition('trace', traces)}, TraceIds)")
    return f"({' OR '.join(terms)})"


def run_mutation(clickhouse: ClickHouse, table: str, command: str) -> None:
    """Run the ALTER `command` on `table`, and wait until the affected parts have been rewritten.

    A lightweight DELETE would leave the bytes on disk.
    """
    layout = clickhouse.layout
    table_condition = f"database = '{layout.storage_database}' AND table = '{table}'"
    if layout.cluster:  # a replica lists a mutation only after fetching it, so polling alone could miss it
        clickhouse.execute_maintenance(
            f"{layout.build_alter_clause(table)} {command} SETTINGS mutations_sync = 2"
        )
    else:
        clickhouse.execute_statement(
            f"{layout.build_alter_clause(table)} {command} SETTINGS mutations_sync = 0"
        )
    wait_for_empty_result(
        clickhouse,
        "SELECT latest_fail_error_code_name AS failure FROM system.mutations "
        f"WHERE {table_condition} AND NOT is_done",
        f"rewriting {table}",
    )
    # A digest can confirm a guessed value, so the mutation's record is removed too.
    if layout.cluster:
        # KILL ON CLUSTER needs privileges on every database. These tables keep only the latest mutation's
        # record, so a no-op mutation replaces it.
        clickhouse.execute_maintenance(
            f"{layout.build_alter_clause(table)} DELETE IN PARTITION ID '{EMPTY_PARTITION}' WHERE false"
        )
    else:
        clickhouse.execute_statement(f"KILL MUTATION WHERE {table_condition} AND is_done")


def wait_for_empty_result(clickhouse: ClickHouse, query: str, description: str) -> None:
    """Poll `query` on every replica until it returns no rows. One blocking request would time out.

    Each row has a `failure` column, which is empty unless that work is failing. `description` names the work
    in the UnavailableError that is raised at the timeout.
    """
    start_time = time.monotonic()
    while pending_rows := clickhouse.execute_statement(clickhouse.layout.build_all_replicas_query(query)):
        elapsed_seconds, failure = time.monotonic() - start_time, max(row["failure"] for row in pending_rows)
        if elapsed_seconds > (FAILING_MUTATION_TIMEOUT_SECONDS if failure else MAINTENANCE_TIMEOUT_SECONDS):
            raise UnavailableError(
                f"ClickHouse has not finished {description} after {elapsed_seconds:.0f} s. {failure}".strip()
            )
        time.sleep(min(POLL_SECONDS + elapsed_seconds / 10, 2))
