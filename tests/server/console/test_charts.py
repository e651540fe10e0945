from hypothesis import given
from hypothesis import strategies as st

from spanledger_server.console.charts import DataPoint, Series, build_chart


@given(
    st.lists(st.none() | st.just(0) | st.floats(1e-9, 1e18), max_size=20),
    st.sampled_from(["count", "usd", "seconds", "rate"]),
)
def test_build_chart_keeps_bars_inside_plot_area(values, kind):
    chart = build_chart([Series("a", "good")], [DataPoint("", "", "/", [value]) for value in values], kind)
    assert all(-1e-6 <= segment.top <= 100 for column in chart.columns for segment in column.segments)
    assert 2 <= len(chart.y_ticks) <= 5
