from hypothesis import given
from hypothesis import strategies as st

from spanledger_server.console.waterfall import build_waterfall
from spanledger_server.operations.spans import SpanRow


def make_span_rows(*rows):
    return [
        SpanRow("t", str(span_id), str(parent_id), "", "", start_ns, duration_ns, False, 1, {}, [])
        for span_id, parent_id, start_ns, duration_ns in rows
    ]


def test_build_waterfall_orders_children_after_their_parents():
    spans = make_span_rows(("a", "", 0, 100), ("b", "a", 10, 20), ("c", "a", 20, 80), ("d", "b", 25, 1))
    assert [(bar.span.span_id, bar.depth, bar.left) for bar in build_waterfall(spans).bars] == [
        ("a", 0, 0),
        ("b", 1, 10),
        ("d", 2, 25),
        ("c", 1, 20),
    ]


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(0, 2**63)] * 2), max_size=12))
def test_build_waterfall_includes_each_span_once_for_any_parent_ids(rows):
    spans = make_span_rows(*sorted(rows, key=lambda row: row[2]))
    waterfall = build_waterfall(spans)
    assert sorted(id(bar.span) for bar in waterfall.bars) == sorted(map(id, spans))
    assert all(bar.left + bar.width <= 100.001 for bar in waterfall.bars) and len(waterfall.ticks) <= 8
