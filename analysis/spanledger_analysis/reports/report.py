"""The base class of reports, which builds and runs the SQL query for a selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from spanledger_analysis.reports.columns import Column, Measure
from spanledger_analysis.reports.selection import MAX_LIMIT, Selection
from spanledger_analysis.reports.views import INTERVALS, RUNS, VIA_VIEWS, View, get_interval_end
from spanledger_common.errors import InvalidInputError
from spanledger_storage import ClickHouse

Row = dict[str, Any]


@dataclass(frozen=True)
class Report:
    """Aggregates `measures` over `view`, with one row per group, or one row of totals.

    A report that needs further computation overrides `query_rows` and `get_columns`.
    """

    name: str
    title: str
    summary: str
    measures: Sequence[Measure] = ()
    view: View = RUNS
    default_by: tuple[str, ...] = ()
    order: tuple[str, ...] = ()  # measures to sort by, descending; by default the first measure
    has: str = ""  # a value of the filter `has` that every run in the report matches

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(self.view.groups)

    @property
    def filters(self) -> tuple[str, ...]:
        return self.view.filters

    def get_grouping(self, selection: Selection) -> tuple[str, ...]:
        """Return the names to group by: `selection.by` without duplicates, or else `default_by`."""
        return tuple(dict.fromkeys(selection.by or self.default_by))

    def get_columns(self, selection: Selection) -> list[Column]:
        return [*self._build_group_columns(selection), *(measure.column for measure in self.measures)]

    def validate_grouping(self, selection: Selection) -> None:
        self._validate_names("grouped by", selection.by, self.groups)

    def validate_selection(self, selection: Selection) -> None:
        """Raise InvalidInputError unless the report supports `selection`.

        Call this before `query_rows`, which interpolates the names in `selection` into SQL.
        """
        self.validate_grouping(selection)
        via_names = [selection.via] if selection.via else []
        self._validate_names("queried via", via_names, list(VIA_VIEWS) if self.view is RUNS else [])
        filters = dict.fromkeys(
            (*self.filters, *(name for via_name in via_names for name in VIA_VIEWS[via_name].dimensions))
        )
        self._validate_names("filtered by", list(selection.where), list(filters))
        if selection.order:
            self._validate_names(
                "ordered by", [selection.order.removeprefix("+")], self._list_sortable_columns(selection)
            )
        if not 0 < selection.limit <= MAX_LIMIT:
            raise InvalidInputError(f"limit must be from 1 to {MAX_LIMIT:,}, got {selection.limit}")
        if not 0 <= selection.offset < 2**63:
            raise InvalidInputError(f"offset must be from 0 to 2^63 - 1, got {selection.offset}")

    def query_rows(self, clickhouse: ClickHouse, selection: Selection) -> list[Row]:
        """Return the rows for the validated `selection`. Time series are oldest first by default."""
        suffix_sql = self._build_order_clause(
            selection, {measure.name: measure.value_sql for measure in self.measures}
        )
        rows = self._query_measures(
            clickhouse, selection, self.get_grouping(selection), self.measures, suffix_sql
        )
        time_groups = self._get_time_groups(selection)
        return sorted(rows, key=lambda row: [row[name] for name in time_groups])

    def build_drilldown_selection(self, selection: Selection, row: Row, column: Column | None) -> Selection:
        """Return the selection for the report `runs` that lists the runs counted in `row` or its `column`."""
        where, start, end = dict(selection.where), selection.start, selection.end
        for name in self.get_grouping(selection):
            if name in INTERVALS:
                interval_start = datetime.fromisoformat(row[name])
                interval_end = get_interval_end(name, interval_start)
                start = max(interval_start, start or interval_start)
                end = min(interval_end, end or interval_end)
            else:
                where[name] = row[name]
        if has_filters := dict.fromkeys(
            filter(None, (where.get("has"), self.has, column.has if column else ""))
        ):
            where["has"] = ",".join(has_filters)
        via = self.name if self.name in VIA_VIEWS else selection.via
        return Selection(selection.tenant, start, end, where, overlapping=selection.overlapping, via=via)

    def _query_measures(
        self,
        clickhouse: ClickHouse,
        selection: Selection,
        groups: Sequence[str],
        measures: Sequence[Measure],
        suffix_sql: str = "",
    ) -> list[Row]:
        query, parameters = self._build_query(selection, groups, [measure.select_sql for measure in measures])
        return [
            build_row(query_row, groups, measures)
            for query_row in clickhouse.select_rows(f"{query} {suffix_sql}", parameters)
        ]

    def _build_order_clause(self, selection: Selection, sql_by_column: Mapping[str, str]) -> str:
        """Return the ORDER BY and LIMIT clauses. For a time series, the limit keeps the newest rows."""
        terms = []
        for key in (
            *self._get_time_groups(selection),
            selection.order,
            *(self.order or [self.measures[0].name]),
        ):
            if name := key.removeprefix("+"):
                terms.append(f"{sql_by_column.get(name, name)} {'DESC' if name == key else 'ASC'}")
        terms += self.get_grouping(selection)
        return f"ORDER BY {', '.join(terms)} LIMIT {selection.offset}, {selection.limit}"

    def _get_time_groups(self, selection: Selection) -> list[str]:
        """Return the time intervals to sort by, which is none if `selection.order` is set."""
        return [] if selection.order else [name for name in self.get_grouping(selection) if name in INTERVALS]

    def _build_query(
        self, selection: Selection, groups: Sequence[str], select_items: Sequence[str]
    ) -> tuple[str, dict[str, str | int]]:
        """Return a query of `groups` and `select_items`, without ORDER BY, and its parameters."""
        condition, parameters = self.view.build_condition(
            selection, self.has if self.view.is_run_view else ""
        )
        # A run with several tools is in several groups. A filter on the group must also drop the others.
        condition += "".join(f" AND {name} = {{{name}:String}}" for name in groups if name in selection.where)
        columns = [*(f"{self.view.groups[name].sql} AS {name}" for name in groups), *select_items]
        query = f"SELECT {', '.join(columns)} FROM {self.view.from_clause} WHERE {condition}"
        return query + (f" GROUP BY {', '.join(groups)}" if groups else ""), parameters

    def _build_group_columns(self, selection: Selection) -> list[Column]:
        dimensions = ((name, self.view.groups[name]) for name in self.get_grouping(selection))
        return [Column(name, dimension.label, dimension.kind, group=True) for name, dimension in dimensions]

    def _list_sortable_columns(self, selection: Selection) -> list[str]:
        return [column.name for column in self.get_columns(selection)]

    def _validate_names(self, operation: str, names: Sequence[str], allowed_names: Sequence[str]) -> None:
        for name in names:
            if name not in allowed_names:
                hint = f"; use {', '.join(allowed_names)}" if allowed_names else ""
                raise InvalidInputError(f"{self.name} cannot be {operation} {name!r}{hint}")


def build_row(query_row: Row, groups: Sequence[str], measures: Sequence[Measure]) -> Row:
    """Convert `query_row`, as ClickHouse returned it, to a report row."""
    row = {name: query_row[name] for name in groups}
    for measure in measures:
        row |= measure.build_cells(query_row[measure.name])
    return row


def paginate_rows(rows: list[Row], selection: Selection) -> list[Row]:
    """Apply the order, offset and limit of `selection` to `rows` computed in Python. Nulls sort last."""
    if name := selection.order.removeprefix("+"):
        non_null_rows = [row for row in rows if row[name] is not None]
        non_null_rows.sort(key=lambda row: row[name], reverse=name == selection.order)
        rows = non_null_rows + [row for row in rows if row[name] is None]
    return rows[selection.offset : selection.offset + selection.limit]
