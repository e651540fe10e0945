"""Groups the reports that describe the same tool call.

A framework, an MCP client, an MCP server and the application can each report one call, as a span, a span
event or a log record. Each report starts as a call of its own, and three passes merge them: by span
nesting, by call id, and by the span that a log record is attached to.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from spanledger_audit.commands import TRUNCATION_MARKER
from spanledger_audit.events import Facts
from spanledger_audit.evidence.model import BASIS_RANK, RunEvent

# The reports of one call. The first represents the call while merging. A call merged into another is empty.
type CallReports = list[RunEvent]
type _SpanKey = tuple[str, str, str]  # trace id, span id and tool


def group_reports(reports: list[RunEvent]) -> list[CallReports]:
    """Group `reports`, which must be in time order, into calls in time order.

    Each call's reports are sorted by BASIS_RANK, then by time.
    """
    calls = [[report] for report in reports]
    if len(calls) < 2 or _have_distinct_call_ids(reports):  # the common case: nothing to merge
        return calls
    _merge_nested_spans(calls)
    _merge_by_call_id(calls)
    _merge_logs_into_spans(calls)
    calls = [call for call in calls if call]
    if len(calls) < len(reports):
        report_indexes = {id(report): index for index, report in enumerate(reports)}
        calls.sort(key=lambda call: min(report_indexes[id(report)] for report in call))
        for call in calls:
            call.sort(key=lambda report: (BASIS_RANK[report.facts.basis], report_indexes[id(report)]))
    return calls


def _have_distinct_call_ids(reports: list[RunEvent]) -> bool:
    call_ids = {report.facts.call_id for report in reports}
    return len(call_ids) == len(reports) and "" not in call_ids


def is_same_tool(left: str, right: str) -> bool:
    """Return whether the names `left` and `right` can refer to the same tool.

    An empty name matches any. A client may prefix its server's name, so `fs_rm` matches `rm`.
    """
    if left == right or not left or not right:
        return True
    shorter, longer = sorted((left, right), key=len)
    return longer.endswith(shorter) and longer[-len(shorter) - 1] in "_.:/-"


def _may_be_same_call(left: Facts, right: Facts) -> bool:
    """Return whether neither the tools nor the call ids conflict. An empty value conflicts with nothing."""
    return is_same_tool(left.tool, right.tool) and (
        left.call_id == right.call_id or not left.call_id or not right.call_id
    )


def _move_reports(source: CallReports, target: CallReports) -> None:
    target += source
    source.clear()


def _merge_nested_spans(calls: list[CallReports]) -> None:
    """Merge each chain of parent and child spans for one call, such as framework, MCP client and MCP server.

    Only a span's first matching child is merged into it. A later one is a retry.
    """
    span_indexes = {
        (facts.trace_id, facts.span_id): index
        for index, call in enumerate(calls)
        if (facts := call[0].facts).source == "span"
    }
    child_by_parent: dict[int, int] = {}  # indexes into `calls`
    for index, call in enumerate(calls):
        facts = call[0].facts
        parent_index = span_indexes.get((facts.trace_id, facts.parent_span_id), index)
        if (
            parent_index != index
            and facts.source == "span"
            and _is_wrapper(calls[parent_index][0].facts, facts)
        ):
            child_by_parent.setdefault(parent_index, index)
    # A cycle of parent links has no outermost span, so its spans are not merged.
    for outermost_index in child_by_parent.keys() - child_by_parent.values():
        index = outermost_index
        while index in child_by_parent:
            index = child_by_parent[index]
            _move_reports(calls[index], calls[outermost_index])


def _is_wrapper(parent: Facts, child: Facts) -> bool:
    """Return whether `parent` and `child` agree on the tool or the call id, and conflict on neither.

    Without a shared call id, two different commands are two calls.
    """
    if not (parent.call_id and child.call_id) and _have_different_commands(parent, child):
        return False
    return _may_be_same_call(parent, child) and bool(
        (parent.tool and child.tool) or (parent.call_id and child.call_id)
    )


def _have_different_commands(left: Facts, right: Facts) -> bool:
    return left.action != right.action and all(
        facts.is_shell
        and facts.action
        and facts.basis != "declared"
        and TRUNCATION_MARKER not in facts.action
        and TRUNCATION_MARKER not in facts.scripts
        for facts in (left, right)
    )


def _merge_by_call_id(calls: list[CallReports]) -> None:
    """Merge calls with the same call id from different channels.

    A channel reports each execution once, so two calls in one channel are two executions, unless one's span
    encloses the other's.
    """
    calls_by_id: defaultdict[str, list[CallReports]] = defaultdict(list)
    for call in calls:
        for report in call:
            if report.facts.call_id:
                calls_by_id[report.facts.call_id].append(call)
                break
    for same_id_calls in calls_by_id.values():
        if len(same_id_calls) > 1:
            _merge_enclosed_spans(same_id_calls)
            calls_by_channel: defaultdict[tuple[str, ...], list[CallReports]] = defaultdict(list)
            for call in filter(None, same_id_calls):
                calls_by_channel[_get_channel(call[0].facts)].append(call)
            distinct_calls: list[CallReports] = []
            for channel_calls in calls_by_channel.values():
                distinct_calls += _merge_pairwise(distinct_calls, channel_calls)


def _get_channel(facts: Facts) -> tuple[str, ...]:
    """Return a key for the instrumentation that emitted `facts`.

    Declared keys are shorter, so an application never shares a channel with its framework. Each name of a
    framework's log records and span events is a separate channel.
    """
    if facts.basis == "declared":
        return facts.source, facts.dialect, facts.service
    return facts.source, facts.dialect, facts.service, "" if facts.source == "span" else facts.name


def _merge_enclosed_spans(calls: list[CallReports]) -> None:
    """Among `calls` with one call id, merge each span into a span that encloses it in time.

    This finds the nesting that parent links miss because a span in between is not an audit event.
    """
    outer_call: CallReports = []
    span_calls = (call for call in calls if call[0].facts.source == "span")
    for call in sorted(
        span_calls, key=lambda call: (call[0].facts.trace_id, call[0].facts.time, -call[0].end)
    ):
        if outer_call and _encloses_span(outer_call[0], call[0]):
            _move_reports(call, outer_call)
        else:
            outer_call = call


def _encloses_span(outer: RunEvent, inner: RunEvent) -> bool:
    """Return whether `outer`, which starts no later than `inner`, can be its ancestor for the same call."""
    outer_facts, inner_facts = outer.facts, inner.facts
    has_same_parent = (
        outer_facts.parent_span_id == inner_facts.parent_span_id
        and outer_facts.span_id != inner_facts.span_id
    )
    return (
        outer_facts.trace_id == inner_facts.trace_id
        and inner.end <= outer.end
        and not has_same_parent
        and _may_be_same_call(outer_facts, inner_facts)
    )


def _merge_logs_into_spans(calls: list[CallReports]) -> None:
    """Merge each log record or span event that has no call id into a span of the same tool.

    It is attached to that span itself or, for some frameworks, to the span's parent.
    """
    log_calls_by_key: defaultdict[_SpanKey, list[CallReports]] = defaultdict(list)
    for call in filter(None, calls):
        facts = call[0].facts
        if facts.source != "span" and facts.span_id and not facts.call_id:
            log_calls_by_key[facts.trace_id, facts.span_id, facts.tool].append(call)
    if not log_calls_by_key:
        return
    span_calls_by_key: defaultdict[_SpanKey, list[CallReports]] = defaultdict(list)
    for call in calls:
        keys = set()
        for facts in (report.facts for report in call if report.facts.source == "span"):
            keys.add((facts.trace_id, facts.span_id, facts.tool))
            if facts.basis != "declared":
                keys.add((facts.trace_id, facts.parent_span_id, facts.tool))
        for key in keys & log_calls_by_key.keys():
            span_calls_by_key[key].append(call)
    for key, log_calls in log_calls_by_key.items():
        # A denied call may have no span, so it is paired only with a span that no other log record matched.
        denied_calls = [call for call in log_calls if call[0].facts.disposition == "denied"]
        span_calls = span_calls_by_key[key]
        report_counts = [len(call) for call in span_calls]
        _merge_pairwise(span_calls, [call for call in log_calls if call[0].facts.disposition != "denied"])
        unmatched_calls = [
            call for call, count in zip(span_calls, report_counts, strict=True) if len(call) == count
        ]
        _merge_pairwise(unmatched_calls, denied_calls)


def _merge_pairwise(targets: Iterable[CallReports], sources: list[CallReports]) -> list[CallReports]:
    """Merge each of `sources` into a different one of `targets`, and return the sources left unmerged.

    With equal counts, calls are paired in order, so the two emitters' clocks need not agree. Otherwise a
    source takes the nearer of the two targets that end just before and just after it.
    """
    free_targets = sorted(targets, key=_get_end_time)
    pair_in_order = len(free_targets) == len(sources)
    unmerged_sources = []
    for source in sorted(sources, key=_get_end_time):
        end = _get_end_time(source)
        next_index = 0 if pair_in_order else bisect_left(free_targets, end, key=_get_end_time)
        candidates = [
            (abs(_get_end_time(free_targets[index]) - end), index)
            for index in range(max(next_index - 1, 0), min(next_index + 1, len(free_targets)))
            if _may_be_same_call(free_targets[index][0].facts, source[0].facts)
        ]
        if candidates:
            _, nearest_index = min(candidates)
            _move_reports(source, free_targets.pop(nearest_index))
        else:
            unmerged_sources.append(source)
    return unmerged_sources


def _get_end_time(call: CallReports) -> int:
    return call[0].end
