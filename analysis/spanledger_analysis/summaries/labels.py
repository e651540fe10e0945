"""Resolves the labels that reports group by. Any record of a run can carry them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from spanledger_analysis.summaries.model_calls import StoredModelCall
from spanledger_audit.evidence import Run
from spanledger_audit.evidence.joining.membership import RunResolver
from spanledger_storage import ClickHouse
from spanledger_storage.call_deduplication import Standing
from spanledger_storage.mutations import encode_sql_literal
from spanledger_storage.schema.tables import TABLES_BY_BLOCK
from spanledger_storage.write.summaries import build_sql_set

_LABEL_FIELDS = ("task_id", "task_family", "task_risk", "harness_version")  # of Facts
_CALLS_TABLE = TABLES_BY_BLOCK["model_calls"]


class LabelResolver:
    """Resolves the labels of the runs with `correlation_ids`, and copies them to their stored model calls."""

    def __init__(self, clickhouse: ClickHouse, tenant: str, correlation_ids: Collection[str]) -> None:
        self._clickhouse, self._tenant_condition = clickhouse, f"Tenant = {encode_sql_literal(tenant)}"
        # By trace id, or by run id for a record without a trace: the run that a row names, and its labels.
        self._label_rows: defaultdict[str, list[tuple[str, list[str]]]] = defaultdict(list)
        # The harness version and the actor to store, by a call's trace and run.
        self._missing_labels: dict[str, tuple[str, str]] = {}
        self._run_ids: dict[str, str] = {}  # by a call's trace, run and parent span
        self._backfill_times: list[int] = []
        for row in clickhouse.execute_statement(
            f"WITH names AS {build_sql_set(correlation_ids)} "
            "SELECT TraceId, Run, [TaskId, TaskFamily, TaskRisk, HarnessVersion] AS labels FROM trace_labels "
            f"WHERE {self._tenant_condition} AND (TraceId IN names OR (TraceId = '' AND Run IN names))"
        ):
            self._label_rows[row["TraceId"] or row["Run"]].append((row["Run"], row["labels"]))

    def resolve_labels(
        self, run: Run, calls: Iterable[StoredModelCall], all_run_ids: Collection[str]
    ) -> dict[str, str]:
        """Return the labels of `run`, by field of Facts.

        Audit events take precedence, and among other records the smallest value does. A record that names
        another of `all_run_ids` is ignored.
        """
        labels = {field: run.get_label(field) for field in _LABEL_FIELDS}
        if self._label_rows:
            correlation_ids = {
                run.id,
                *(event.facts.trace_id for event in run.events),
                *(call.trace_id for call in calls),
            }
            rows = (row for key in correlation_ids for row in self._label_rows.get(key, ()))
            candidates = [values for run_id, values in rows if run_id == run.id or run_id not in all_run_ids]
            for index, field in enumerate(_LABEL_FIELDS):
                labels[field] = labels[field] or min(
                    filter(None, (values[index] for values in candidates)), default=""
                )
        return labels

    def queue_backfill(self, calls: Sequence[StoredModelCall], harness_version: str, actor: str) -> None:
        """Queue those of `calls` that may lack their run's `harness_version` or `actor`."""
        for call in calls:
            if (harness_version and call.version != harness_version) or (actor and not call.actor):
                self._missing_labels[f"{call.trace_id}/{call.run}"] = harness_version, actor
                self._backfill_times.append(call.time)

    def queue_run_backfill(
        self, calls: Iterable[StoredModelCall], run_id: str, resolver: RunResolver
    ) -> None:
        """Queue those of `calls` that belong to `run_id` through an ancestor span, which SQL cannot see."""
        for call in calls:
            if (
                call.run != run_id
                and resolver.find_ancestor_run_id(call.trace_id, call.parent_span_id) == run_id
            ):
                self._run_ids[f"{call.trace_id}/{call.run}/{call.parent_span_id}"] = run_id
                self._backfill_times.append(call.time)

    def backfill_calls(self) -> None:
        """Store the queued calls again with their runs' values, which saves every query a large join."""
        if not self._backfill_times:
            return
        keys = _build_sql_array(self._missing_labels)
        versions = _build_sql_array(version for version, _ in self._missing_labels.values())
        actors = _build_sql_array(actor for _, actor in self._missing_labels.values())
        revised_columns = {
            "HarnessVersion": "if(HarnessVersion = '', run_version, HarnessVersion)",
            "Actor": "if(Actor = '', run_actor, Actor)",
            "Run": "if(resolved_run = '', Run, resolved_run)",
        }
        columns = (revised_columns.get(column, column) for column in _CALLS_TABLE.columns)
        self._clickhouse.execute_statement(
            f"INSERT INTO {_CALLS_TABLE.name} ({', '.join(_CALLS_TABLE.columns)}, Standing, Stored) "
            "WITH concat(TraceId, '/', Run) AS call_key, "
            f"transform(concat(call_key, '/', ParentSpanId), {_build_sql_array(self._run_ids)}, "
            f"{_build_sql_array(self._run_ids.values())}, '') AS resolved_run, "
            f"transform(call_key, {keys}, {versions}, '') AS run_version, "
            f"transform(call_key, {keys}, {actors}, '') AS run_actor "
            f"SELECT {', '.join(columns)}, {Standing.MERGED:d}, Stored FROM {_CALLS_TABLE.name} FINAL "
            f"WHERE {self._tenant_condition} AND Standing < {Standing.DUPLICATE:d} "
            f"AND Timestamp >= fromUnixTimestamp64Nano({min(self._backfill_times)}) "
            f"AND Timestamp <= fromUnixTimestamp64Nano({max(self._backfill_times)}) "
            "AND ((HarnessVersion = '' AND run_version != '') OR (Actor = '' AND run_actor != '') "
            "OR resolved_run != '') "
            # Stored is unchanged, so that their runs are not summarized again.
            "SETTINGS deduplicate_insert = 'disable', insert_allow_materialized_columns = 1"
        )


def _build_sql_array(texts: Iterable[str]) -> str:
    """Return an SQL expression for the array of `texts` that has a single literal."""
    hex_texts = ",".join(text.encode().hex() for text in texts)
    return f"arrayMap(text -> unhex(text), splitByChar(',', '{hex_texts}'))"
