"""Stratified sampling of production runs, as candidates for eval cases."""

from collections.abc import Container
from itertools import chain, islice, zip_longest

from msgspec import Struct, convert

lazy from spanledger_analysis.reports import Selection
lazy from spanledger_analysis.reports.views import PASSED_SQL, RUNS
lazy from spanledger_storage import ClickHouse

_IS_INCIDENT_SQL = "(Attributed OR notEmpty(Findings))"
_FINDING_KINDS_SQL = "arrayStringConcat(arraySort(arrayDistinct(Findings)), ', ')"
_CLUSTER_SQL = f"if(Attributed, FailureCluster, {_FINDING_KINDS_SQL})"
_TITLE_SQL = f"if(Attributed, FailureTitle, {_FINDING_KINDS_SQL})"
_NEWEST_FIRST_SQL = "-toUnixTimestamp64Nano(Timestamp)"


class SampledRun(Struct, array_like=True):
    run: str
    failed: bool
    outcome: str
    confidence: float
    cluster: str  # the failure cluster, else the finding kinds; empty for a success
    title: str


class Incident(Struct):
    """Runs in the same failure cluster, or with the same kinds of finding."""

    cluster: str
    title: str
    runs: int


def query_incidents(clickhouse: ClickHouse, selection: Selection) -> list[Incident]:
    """Return the incidents among the runs in `selection`, largest first."""
    condition, parameters = RUNS.build_condition(selection)
    rows = clickhouse.select_rows(
        f"SELECT {_CLUSTER_SQL} AS cluster, any({_TITLE_SQL}) AS title, count() AS runs FROM runs "
        f"WHERE {condition} AND {_IS_INCIDENT_SQL} GROUP BY cluster ORDER BY runs DESC, cluster",
        parameters,
    )
    return convert(rows, list[Incident])


def sample_runs(
    clickhouse: ClickHouse,
    selection: Selection,
    failure_count: int,
    success_count: int,
    existing_run_ids: set[str],
) -> list[SampledRun]:
    """Return up to `failure_count` incident runs and `success_count` passing runs from `selection`.

    Incident runs are taken round-robin from the clusters, newest first. Passing runs are taken round-robin
    from the task families, fewest errors first. Runs in `existing_run_ids` are excluded.
    """
    condition, parameters = RUNS.build_condition(selection)
    run_sql = (
        f"(Run, toBool(Attributed), Outcome, toFloat64(FailureConfidence), {_CLUSTER_SQL}, {_TITLE_SQL})"
    )

    def sample_groups(sample_size: int, filter_sql: str, group_sql: str, rank_sql: str) -> list[SampledRun]:
        limit = sample_size + len(existing_run_ids) + 1
        rows = clickhouse.select_rows(
            f"SELECT groupArraySorted({limit:d})((({rank_sql}), {run_sql})).2 AS top_runs FROM runs "
            f"WHERE {condition} AND {filter_sql} GROUP BY {group_sql} "
            f"ORDER BY count() DESC, {group_sql} LIMIT {limit:d}",
            parameters,
        )
        return _select_round_robin(
            [convert(row["top_runs"], list[SampledRun]) for row in rows], existing_run_ids, sample_size
        )

    passed_sql = f"NOT {_IS_INCIDENT_SQL} AND {PASSED_SQL}"
    fewest_errors_sql = (
        f"Outcome != 'success', ToolErrors + Retries + length(DeniedTools), {_NEWEST_FIRST_SQL}"
    )
    return [
        *sample_groups(failure_count, _IS_INCIDENT_SQL, _CLUSTER_SQL, _NEWEST_FIRST_SQL),
        *sample_groups(success_count, passed_sql, "(ServiceName, TaskFamily)", fewest_errors_sql),
    ]


def _select_round_robin(
    groups: list[list[SampledRun]], existing_run_ids: Container[str], sample_size: int
) -> list[SampledRun]:
    """Take up to `sample_size` new runs round-robin from `groups`.

    Each run in `existing_run_ids` uses one of its group's rounds, so groups with no candidate come first.
    """
    sorted_groups = (sorted(group, key=lambda sample: sample.run not in existing_run_ids) for group in groups)
    interleaved = chain.from_iterable(zip_longest(*sorted_groups))
    return list(
        islice(
            (sample for sample in interleaved if sample and sample.run not in existing_run_ids), sample_size
        )
    )
