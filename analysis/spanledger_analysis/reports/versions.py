"""The reports `regressions` and `compare`, which test for differences between versions."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, override

from msgspec import structs

from spanledger_analysis.reports import measures
from spanledger_analysis.reports.columns import ROUNDING_DIGITS, Column, build_rate_cells
from spanledger_analysis.reports.report import Report, Row, paginate_rows
from spanledger_analysis.reports.selection import Selection
from spanledger_analysis.reports.views import HAS_FILTERS, PASSED_SQL
from spanledger_analysis.statistics import (
    PairedCounts,
    PassCount,
    apply_holm_correction,
    compute_regression_p_value,
)
from spanledger_common.errors import InvalidInputError
from spanledger_storage import ClickHouse

ALPHA = 0.05  # the family-wise error rate of a report, in each direction
NO_CHANGE_VERDICT = "no clear change"

HAS_VERDICT_SQL = HAS_FILTERS["verdict"]


def _assign_verdicts(
    tests: Sequence[tuple[Row, Sequence[PairedCounts]]], worse_verdict: str, better_verdict: str
) -> None:
    """Set `p_value` and `verdict` in each row of `tests`, with Holm's correction for multiple tests."""
    drop_p_values = [compute_regression_p_value(pairs) for _, pairs in tests]
    rise_p_values = [
        compute_regression_p_value([PairedCounts(candidate, baseline) for baseline, candidate in pairs])
        for _, pairs in tests
    ]
    verdicts = dict.fromkeys(apply_holm_correction(drop_p_values, ALPHA), worse_verdict) | dict.fromkeys(
        apply_holm_correction(rise_p_values, ALPHA), better_verdict
    )
    for index, (row, _) in enumerate(tests):
        row |= {
            "p_value": round(drop_p_values[index], ROUNDING_DIGITS),
            "verdict": verdicts.get(index, NO_CHANGE_VERDICT),
        }


class _RegressionsReport(Report):
    @override
    def get_grouping(self, selection: Selection) -> tuple[str, ...]:
        return (*(name for name in super().get_grouping(selection) if name != "version"), "version")

    @override
    def get_columns(self, selection: Selection) -> list[Column]:
        return [
            *self._build_group_columns(selection),
            Column("baseline", "Baseline", "text"),
            Column("runs", "Runs", "count", has="verdict"),
            Column("baseline_rate", "Baseline pass rate", "rate"),
            Column("rate", "Pass rate", "rate"),
            Column("change", "Change, adjusted for task mix", "points"),
            Column("p_value", "p-value", "number", brief=False),
            Column("verdict", "Verdict", "text"),
        ]

    @override
    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        """Compare each version with the previous one, in order of first appearance.

        The comparison is stratified by task family, because the task mix can differ between versions.
        """
        groups = self.get_grouping(selection)
        select_items = [
            f"countIf({PASSED_SQL}) AS passes",
            f"countIf({HAS_VERDICT_SQL}) AS trials",
            "min(Timestamp) AS first_seen",
        ]
        query, parameters = self._build_query(
            selection, list(dict.fromkeys((*groups, "family"))), select_items
        )
        series: defaultdict[tuple[Any, ...], dict[str, dict[str, PassCount]]] = defaultdict(dict)
        for query_row in clickhouse.select_rows(
            f"{query} HAVING version != '' AND trials > 0 ORDER BY first_seen, version", parameters
        ):
            versions = series[tuple(query_row[name] for name in groups[:-1])]
            versions.setdefault(query_row["version"], {})[query_row["family"]] = PassCount(
                query_row["passes"], query_row["trials"]
            )

        rows, tests = [], []
        for group, versions in series.items():
            for (baseline, baseline_counts), (version, candidate_counts) in pairwise(versions.items()):
                pairs = [
                    PairedCounts(baseline_counts[family], candidate_counts[family])
                    for family in sorted(baseline_counts.keys() & candidate_counts.keys())
                ]
                row: Row = dict(zip(groups, (*group, version), strict=True))
                row |= {"baseline": baseline, "runs": _sum_counts(candidate_counts).trials}
                row |= build_rate_cells("baseline_rate", _sum_counts(baseline_counts)) | build_rate_cells(
                    "rate", _sum_counts(candidate_counts)
                )
                row |= {
                    "change": _compute_weighted_difference(pairs),
                    "p_value": None,
                    "verdict": "no task family in common",
                }
                rows.append(row)
                if pairs:
                    tests.append((row, pairs))
        _assign_verdicts(tests, "regressed", "improved")
        rows.sort(key=lambda row: (row["verdict"] != "regressed", row["change"] or 0))
        return paginate_rows(rows, selection)

    @override
    def build_drilldown_selection(self, selection: Selection, row: Row, column: Column | None) -> Selection:
        is_baseline_column = column is not None and column.name.startswith("baseline")
        return super().build_drilldown_selection(
            selection, row | {"version": row["baseline"]} if is_baseline_column else row, column
        )


def _sum_counts(counts_by_family: dict[str, PassCount]) -> PassCount:
    return PassCount(*map(sum, zip(*counts_by_family.values(), strict=True)))


def _compute_weighted_difference(pairs: Sequence[PairedCounts]) -> float | None:
    """Return the Mantel-Haenszel difference of pass rates, or None if `pairs` is empty."""
    weighted_sum = sum(pair.weight * (pair.candidate.rate - pair.baseline.rate) for pair in pairs)
    return round(weighted_sum / sum(pair.weight for pair in pairs), ROUNDING_DIGITS) if pairs else None


REGRESSIONS = _RegressionsReport(
    "regressions", "Regressions", "Change in pass rate between consecutive versions", default_by=("service",)
)

_SIDES = ("baseline", "candidate")
_COMPARED_MEASURES = (
    measures.RUNS,
    measures.SUCCESS_RATE,
    measures.FAILURE_RATE,
    measures.PARTIAL_RATE,
    measures.ESCALATION_RATE,
    measures.FALSE_COMPLETION_RATE,
    measures.define_run_rate("tool_error_runs", "Runs with a tool error", "tool_errors"),
    measures.define_run_rate("unknown_error_runs", "Runs with an unknown tool error", "unknown_tool_errors"),
    measures.define_run_rate("denial_runs", "Runs with a denial", "denials"),
    measures.define_run_rate("finding_runs", "Runs with a finding", "findings"),
    measures.define_mean("tool_calls_per_run", "Tool calls per run", "number", "ToolCalls", "tool_calls"),
    measures.define_mean("model_calls_per_run", "Model calls per run", "number", "ModelCalls", "model_calls"),
    measures.define_mean("retries_per_run", "Retries per run", "number", "Retries", "retries"),
    measures.CONTEXT_P95,
    measures.COST_PER_RUN,
    measures.DURATION_P50,
    measures.DURATION_P95,
    measures.CRITICAL_PATH_P95,
    measures.WAITING_PER_RUN,
)


class _ComparisonReport(Report):
    """Has one row per measure. The row's `kind` specifies how to format its values."""

    @property
    @override
    def groups(self) -> tuple[str, ...]:
        return ()

    @property
    @override
    def filters(self) -> tuple[str, ...]:
        return tuple(name for name in self.view.filters if name != "version")

    @override
    def get_columns(self, selection: Selection) -> list[Column]:
        return [
            Column("label", "Measure", "text"),
            Column("measure", "Name", "text", brief=False),
            Column("kind", "Kind", "text", brief=False),
            Column("baseline", selection.baseline or "Baseline", "number"),
            Column("candidate", selection.candidate or "Candidate", "number"),
            Column("change", "Change", "number"),
            Column("p_value", "p-value", "number", brief=False),
            Column("verdict", "Verdict", "text"),
        ]

    @override
    def validate_selection(self, selection: Selection) -> None:
        super().validate_selection(selection)
        if not (selection.baseline and selection.candidate):
            raise InvalidInputError("compare needs two versions: set baseline and candidate")

    @override
    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        baseline_totals, candidate_totals = (
            self._query_totals(clickhouse, selection, version)
            for version in (selection.baseline, selection.candidate)
        )
        rows, tests = [], []
        for measure in _COMPARED_MEASURES:
            name = measure.name
            row: Row = {"label": measure.label, "measure": name, "kind": measure.kind}
            for side, totals in zip(_SIDES, (baseline_totals, candidate_totals), strict=True):
                suffixes = ("", "_low", "_high", "_of") if measure.kind == "rate" else ("",)
                row |= {side + suffix: totals[name + suffix] for suffix in suffixes}
            has_both_values = None not in (baseline_totals[name], candidate_totals[name])
            row |= {
                "change": round(candidate_totals[name] - baseline_totals[name], ROUNDING_DIGITS)
                if has_both_values
                else None
            }
            row |= {"p_value": None, "verdict": ""}
            rows.append(row)
            if has_both_values and measure.kind == "rate":
                counts = [
                    PassCount(round(totals[name] * totals[f"{name}_of"]), totals[f"{name}_of"])
                    for totals in (baseline_totals, candidate_totals)
                ]
                pass_counts = (
                    counts if measure is measures.SUCCESS_RATE else [count.inverse for count in counts]
                )
                tests.append((row, [PairedCounts(*pass_counts)]))
        _assign_verdicts(tests, "worse", "better")
        return paginate_rows(rows, selection)

    @override
    def build_drilldown_selection(self, selection: Selection, row: Row, column: Column | None) -> Selection:
        version = selection.baseline if column and column.name == "baseline" else selection.candidate
        measure = next(measure for measure in _COMPARED_MEASURES if measure.name == row["measure"])
        return super().build_drilldown_selection(_filter_by_version(selection, version), row, measure.column)

    def _query_totals(self, clickhouse: ClickHouse, selection: Selection, version: str) -> Row:
        return self._query_measures(
            clickhouse, _filter_by_version(selection, version), (), _COMPARED_MEASURES
        )[0]


def _filter_by_version(selection: Selection, version: str) -> Selection:
    return structs.replace(selection, where={**selection.where, "version": version})


COMPARE = _ComparisonReport(
    "compare", "Version comparison", "Each measure of a baseline version and a candidate version"
)
