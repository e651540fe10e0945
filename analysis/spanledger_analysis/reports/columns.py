"""Report columns: their display metadata, and the SQL of measures."""

from typing import Any, Literal

from msgspec import Struct

from spanledger_analysis.statistics import PassCount, estimate_proportion

# `points` is a difference of two rates, and has no confidence interval.
type ColumnKind = Literal[
    "text", "run", "list", "time", "count", "number", "rate", "points", "usd", "seconds", "minutes"
]

ROUNDING_DIGITS = 9  # makes results deterministic: a float sum depends on the order of its terms


class Column(Struct, frozen=True):
    """Display metadata of a column.

    For the kind `rate`, a row also has the 95% confidence interval in NAME_low and NAME_high, and the
    denominator in NAME_of.
    """

    name: str
    label: str
    kind: ColumnKind
    group: bool = False  # whether it is a grouping key
    has: str = ""  # the value of the filter `has` that selects the runs counted in this column
    brief: bool = True  # whether tables show it by default


class Measure(Struct, frozen=True):
    """A column whose value is the SQL expression `sql`. The other fields are as in `Column`."""

    name: str
    label: str
    kind: ColumnKind
    sql: str
    denominator_sql: str = ""  # if set, the value is `sql` divided by this
    has: str = ""
    brief: bool = True

    @property
    def column(self) -> Column:
        return Column(self.name, self.label, self.kind, has=self.has, brief=self.brief)

    @property
    def value_sql(self) -> str:
        """The SQL expression for the displayed value."""
        return f"({self.sql}) / nullIf({self.denominator_sql}, 0)" if self.denominator_sql else self.sql

    @property
    def select_sql(self) -> str:
        """The SELECT item. A rate selects its numerator and denominator, for the confidence interval."""
        return (
            f"[{self.sql}, {self.denominator_sql}] AS {self.name}"
            if self.kind == "rate"
            else f"{self.value_sql} AS {self.name}"
        )

    def build_cells(self, query_value: Any) -> dict[str, Any]:
        """Convert `query_value`, the result of `select_sql`, to the cells of a report row."""
        if self.kind == "rate":
            return build_rate_cells(self.name, PassCount(*query_value))
        return {
            self.name: round(query_value, ROUNDING_DIGITS) if isinstance(query_value, float) else query_value
        }


def build_rate_cells(name: str, count: PassCount) -> dict[str, Any]:
    """Return the cells NAME, NAME_low, NAME_high and NAME_of. Without trials, the first three are None."""
    values: tuple[float | None, ...] = (None, None, None)
    if count.trials:
        interval = estimate_proportion(count)
        values = tuple(
            round(value, ROUNDING_DIGITS) for value in (interval.estimate, interval.low, interval.high)
        )
    return dict(
        zip((name, f"{name}_low", f"{name}_high", f"{name}_of"), (*values, count.trials), strict=True)
    )
