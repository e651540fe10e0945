"""Deletes rows by the time they were received, under each tenant's retention periods and exemptions."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from itertools import starmap

from msgspec import Struct, structs

from spanledger_storage.client import ClickHouse
from spanledger_storage.mutations import (
    build_digest_condition,
    build_membership_condition,
    encode_sql_literal,
    run_mutation,
)
from spanledger_storage.schema.tables import TABLES, RowHeader, Table

DAY_SECONDS = 24 * 3600


class RetentionExemption(Struct, frozen=True):
    """Exempts the rows of `runs` and `traces` (all, if both are empty) received from `start` to `end`."""

    runs: frozenset[str] = frozenset()
    traces: frozenset[str] = frozenset()
    start: datetime | None = None
    end: datetime | None = None
    days: int | None = None  # their retention period; None for a legal hold, which has no limit

    def exempts_row(self, row: RowHeader, now: datetime) -> bool:
        received = row.received / 1e9
        return (
            (not (self.runs or self.traces) or row.trace_id in self.traces or row.run in self.runs)
            and (self.start is None or received >= self.start.timestamp())
            and (self.end is None or received <= self.end.timestamp())
            and (self.days is None or received >= _compute_cutoff(now, self.days))
        )


class RowRetentionPolicy(Struct, frozen=True):
    span_days: int = 30
    summary_days: int = 397  # the longest that 13 calendar months can be
    exemptions: tuple[RetentionExemption, ...] = ()

    def get_retention_days(self, table: Table) -> int:
        return self.summary_days if table.is_summary else self.span_days

    def retains_row(self, table: Table, row: RowHeader, now: datetime) -> bool:
        """Evaluate the policy for a row outside ClickHouse. `_ExpiryConditionBuilder` is the same in SQL."""
        is_recent = row.received / 1e9 >= _compute_cutoff(now, self.get_retention_days(table))
        return is_recent or any(exemption.exempts_row(row, now) for exemption in self.exemptions)


def _compute_cutoff(now: datetime, days: int) -> int:
    """Return the Unix time of the UTC midnight `days` days before `now`."""
    return max(int(now.timestamp()) // DAY_SECONDS - days, 0) * DAY_SECONDS


def delete_expired_rows(
    clickhouse: ClickHouse, policies: Mapping[str, RowRetentionPolicy], now: datetime
) -> dict[str, RowRetentionPolicy]:
    """Delete the rows that have expired at `now`. Return `policies` with the traces of exempt runs added.

    A tenant without a policy has the default one. Rows expire by whole UTC days, so most calls delete
    nothing, and a partition in which every row has expired is dropped without a mutation.
    """
    expanded_policies = {
        tenant: structs.replace(
            policy,
            exemptions=tuple(
                _add_run_traces(clickhouse, tenant, exemption) for exemption in policy.exemptions
            ),
        )
        for tenant, policy in policies.items()
    }
    for table in TABLES:
        _delete_matching_rows(
            clickhouse, table.name, _ExpiryConditionBuilder(table, now).build_condition(expanded_policies)
        )
    return expanded_policies


def _add_run_traces(clickhouse: ClickHouse, tenant: str, exemption: RetentionExemption) -> RetentionExemption:
    if not exemption.runs:
        return exemption
    trace_rows = clickhouse.execute_maintenance(
        f"SELECT TraceId FROM trace_runs WHERE Tenant = {encode_sql_literal(tenant)} "
        f"AND {build_digest_condition('Run', exemption.runs)}"
    )
    # A run's name may be a trace id too.
    traces = exemption.traces | exemption.runs | {row["TraceId"] for row in trace_rows}
    return structs.replace(exemption, traces=traces)


class _ExpiryConditionBuilder(Struct):
    """Builds the SQL condition for the rows of `table` that have expired at `now`."""

    table: Table
    now: datetime

    def build_condition(self, policies: Mapping[str, RowRetentionPolicy]) -> str:
        exemptions = [
            (tenant, exemption) for tenant, policy in policies.items() for exemption in policy.exemptions
        ]
        default_days = RowRetentionPolicy().get_retention_days(self.table)
        tenants_by_days = defaultdict(list)
        for tenant, policy in policies.items():
            tenants_by_days[policy.get_retention_days(self.table)].append(tenant)
        age_terms = [
            f"({self._build_age_term(default_days)} AND NOT ({build_digest_condition('Tenant', policies)}))"
        ]
        for days, tenants in tenants_by_days.items():
            age_terms.append(
                f"({self._build_age_term(days)} AND {build_digest_condition('Tenant', tenants)})"
            )
        exempt_condition = " OR ".join(starmap(self._build_exemption_term, exemptions)) or "false"
        # The first term lets ClickHouse skip every newer partition.
        min_age_condition = self._build_age_term(min([default_days, *tenants_by_days]))
        return f"{min_age_condition} AND ({' OR '.join(age_terms)}) AND NOT ({exempt_condition})"

    def _build_age_term(self, days: int) -> str:
        return f"Received < toDateTime64({_compute_cutoff(self.now, days)}, 9, 'UTC')"

    def _build_exemption_term(self, tenant: str, exemption: RetentionExemption) -> str:
        terms = [f"Tenant = {encode_sql_literal(tenant)}"]
        if exemption.traces:
            terms.append(build_membership_condition(self.table, exemption.traces, exemption.runs))
        for bound, comparison in ((exemption.start, ">="), (exemption.end, "<=")):
            if bound:
                terms.append(
                    f"toUnixTimestamp64Micro(Received) {comparison} {round(bound.timestamp() * 1e6)}"
                )
        if exemption.days is not None:
            terms.append(f"NOT ({self._build_age_term(exemption.days)})")
        return f"({' AND '.join(terms)})"


def _delete_matching_rows(clickhouse: ClickHouse, table: str, condition: str) -> None:
    """Drop each partition in which all rows match `condition`, and mutate those in which some do."""
    partitions_query = f"SELECT DISTINCT _partition_id AS id FROM {table} WHERE {condition}"
    for row in clickhouse.execute_maintenance(partitions_query):
        partition = f"PARTITION ID '{row['id']}'"
        if clickhouse.execute_maintenance(
            f"SELECT 1 FROM {table} WHERE _partition_id = '{row['id']}' AND NOT ({condition}) LIMIT 1"
        ):
            run_mutation(clickhouse, table, f"DELETE IN {partition} WHERE {condition}")
        else:
            clickhouse.execute_maintenance(
                f"{clickhouse.layout.build_alter_clause(table)} DROP {partition} "
                "SETTINGS max_partition_size_to_drop = 0"
            )
