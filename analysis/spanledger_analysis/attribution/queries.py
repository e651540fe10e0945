"""Queries of failed runs and failure clusters on the view `runs`."""

from datetime import UTC, datetime
from typing import Any

from msgspec import convert

from spanledger_analysis.attribution.model import FailedRun, FailureCluster
from spanledger_analysis.reports import Selection
from spanledger_analysis.reports.views import RUNS, SUCCEEDED_SQL
from spanledger_audit.evidence import Run
from spanledger_storage import ClickHouse

MAX_COMPARED_RUNS = 8
MAX_EXAMPLES = 3
MAX_TOP_VALUES = 5


def query_clusters(clickhouse: ClickHouse, selection: Selection) -> list[FailureCluster]:
    """Return the failure clusters of the runs in `selection`, largest first."""
    condition, parameters = RUNS.build_condition(selection, "attribution")
    rows = clickhouse.select_rows(
        "SELECT FailureCluster AS cluster, any(FailureTitle) AS title, any(FailureClass) AS failure_class, "
        "count() AS runs, round(avg(FailureConfidence), 2) AS confidence, "
        "toUnixTimestamp64Second(min(Timestamp)) AS first_seen, "
        "toUnixTimestamp64Second(max(Timestamp)) AS last_seen, "
        f"{_build_top_values_sql('ServiceName')} AS services, "
        f"{_build_top_values_sql('Version')} AS versions, "
        f"{_build_top_values_sql('TaskFamily')} AS task_families, "
        f"groupArraySorted({MAX_EXAMPLES})((-toUnixTimestamp64Nano(Timestamp), Run)).2 AS examples "
        f"FROM runs WHERE {condition} GROUP BY cluster ORDER BY runs DESC, cluster LIMIT {selection.limit:d}",
        parameters,
    )
    return [convert(_convert_timestamps(row, "first_seen", "last_seen"), FailureCluster) for row in rows]


def query_failed_runs(
    clickhouse: ClickHouse, selection: Selection, below_confidence: float | None
) -> list[FailedRun]:
    """Return the failed runs in `selection`, newest first, optionally only those `below_confidence`."""
    condition, parameters = RUNS.build_condition(selection, "attribution")
    confidence_filter = "" if below_confidence is None else f"AND confidence < {below_confidence:f}"
    rows = clickhouse.select_rows(
        "SELECT Run AS run_id, toUnixTimestamp64Second(Timestamp) + intDiv(Duration, 1000000000) AS ended, "
        "ServiceName AS service, Version AS version, TaskId AS task_id, TaskFamily AS task_family, "
        "Outcome AS outcome, FailureClass AS failure_class, "
        "round(toFloat64(FailureConfidence), 2) AS confidence, FailureCluster AS cluster, "
        f"FailureTitle AS title FROM runs WHERE {condition} {confidence_filter} "
        f"ORDER BY Timestamp DESC, Run LIMIT {selection.limit:d}",
        parameters,
    )
    return [convert(_convert_timestamps(row, "ended"), FailedRun) for row in rows]


def query_passing_runs(clickhouse: ClickHouse, tenant: str, run: Run) -> list[str]:
    """Return the ids of the successful runs with the service and task of `run` that are closest in time."""
    if not (task := run.get_label("task_id")):
        return []
    where = {"task": task, "service": run.get_label("service"), "family": run.get_label("task_family")}
    condition, parameters = RUNS.build_condition(Selection(tenant, where=where))
    rows = clickhouse.select_rows(
        f"SELECT Run FROM runs WHERE {condition} AND {SUCCEEDED_SQL} "
        f"ORDER BY abs(toUnixTimestamp64Nano(Timestamp) - {{run_start:Int128}}), Run "
        f"LIMIT {MAX_COMPARED_RUNS}",
        parameters | {"run_start": run.start},
    )
    return [row["Run"] for row in rows]


def _build_top_values_sql(column: str) -> str:
    return f"topKIf({MAX_TOP_VALUES})({column}, {column} != '')"


def _convert_timestamps(row: dict[str, Any], *column_names: str) -> dict[str, Any]:
    return row | {name: datetime.fromtimestamp(row[name], UTC) for name in column_names}
