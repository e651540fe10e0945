"""Computes the layout of a span waterfall: a tree of spans on a time axis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from spanledger_server.console.charts import Tick, round_axis_step
from spanledger_server.console.formatting import format_nanoseconds
from spanledger_server.operations.spans import SpanRow

MAX_INDENT_DEPTH = 10


class SpanBar(Struct):
    """One row of a waterfall. `left` and `width` are percentages of the time axis."""

    span: SpanRow
    depth: int
    offset_ns: int  # from the start of the first span
    left: float
    width: float
    color: str


class Waterfall(Struct):
    bars: list[SpanBar]
    ticks: list[Tick]


def build_waterfall(spans: Sequence[SpanRow]) -> Waterfall:
    """Lay out `spans`, which must be sorted by start time."""
    if not spans:
        return Waterfall([], [])
    start_ns = spans[0].time
    total_ns = max(max(span.time + span.duration for span in spans) - start_ns, 1)
    bars = []
    for span, depth in _traverse_depth_first(spans):
        offset_ns = span.time - start_ns
        left, width = offset_ns / total_ns * 100, span.duration / total_ns * 100
        bars.append(SpanBar(span, min(depth, MAX_INDENT_DEPTH), offset_ns, left, width, _select_color(span)))
    step_ns = max(round(round_axis_step(total_ns / 4e9, "seconds") * 1e9), 1)
    ticks = [
        Tick(tick_ns / total_ns * 100, format_nanoseconds(tick_ns))
        for tick_ns in range(0, total_ns + 1, step_ns)
    ]
    return Waterfall(bars, ticks)


def _traverse_depth_first(spans: Sequence[SpanRow]) -> Iterator[tuple[SpanRow, int]]:
    """Yield each span once with its depth, even if its parent is missing or the parents form a cycle."""
    span_keys = {(span.trace_id, span.span_id) for span in spans}
    children_by_parent: defaultdict[tuple[str, str], list[SpanRow]] = defaultdict(list)
    for span in spans:
        children_by_parent[span.trace_id, span.parent_span_id].append(span)
    roots = [span for span in spans if (span.trace_id, span.parent_span_id) not in span_keys]
    stack = [(span, 0) for span in reversed((*roots, *spans))]  # no root reaches the spans in a cycle
    visited_object_ids: set[int] = set()
    while stack:
        span, depth = stack.pop()
        if id(span) not in visited_object_ids:
            visited_object_ids.add(id(span))
            yield span, depth
            children = children_by_parent.pop((span.trace_id, span.span_id), [])
            stack += [(child, depth + 1) for child in reversed(children)]


def _select_color(span: SpanRow) -> str:
    attributes = span.attributes
    if span.failed:
        return "bad"
    if attributes.get("spanledger.event.type") in ("policy", "approval"):
        return "warn"
    if "gen_ai.tool.name" in attributes:
        return "good"
    is_agent = attributes.get("gen_ai.operation.name") == "invoke_agent"
    return "accent" if "gen_ai.request.model" in attributes and not is_agent else "neutral"
