"""Rendering a report for the terminal, and as Markdown, JSON and JUnit XML. Agent output is escaped."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

import msgspec

from spanledger_evals.results.gate import format_case_ids
from spanledger_evals.results.model import CaseResult, Change, Comparison, Report

MAX_LISTED_CASES = 50  # in the terminal and in Markdown; JSON and JUnit list every case
_MAX_REASONS_PER_CASE = 3
_MAX_REASON_LENGTH = 400


def render_terminal(report: Report) -> Iterator[str]:
    return map(_escape_unprintable, _iter_terminal_lines(report))


def _iter_terminal_lines(report: Report) -> Iterator[str]:
    yield f"{report.suite}: {report.agent}"
    failing_cases = _list_failing_cases(report)
    for case in failing_cases[:MAX_LISTED_CASES]:
        pass_count = case.pass_count
        yield f"  {case.case_id} ({case.priority}) passed {pass_count.passes} of {pass_count.trials}"
        yield from (f"    {reason}" for reason in get_failure_reasons(case))
    if len(failing_cases) > MAX_LISTED_CASES:
        yield f"  and {len(failing_cases) - MAX_LISTED_CASES} more cases"
    yield ""
    yield from (f"  {name:<12} {value}" for name, value in _iter_summary_rows(report))
    if report.comparison:
        lower_slices = [
            (name, change)
            for name, change in report.comparison.slices.items()
            if change.candidate < change.baseline
        ]
        for name, change in sorted(lower_slices, key=lambda item: item[1].candidate - item[1].baseline)[:5]:
            yield f"  {'lower in':<12} {name}: {_format_rate_change(change)}"
    yield from (f"  {'note':<12} {note}" for note in report.notes)
    yield ""
    yield report.verdict
    yield from (f"  {reason}" for reason in report.reasons)


def render_markdown(report: Report) -> bytes:
    lines = [f"# {report.verdict}: {_escape_markdown(report.suite)}", ""]
    lines += [f"{_escape_markdown(report.agent)}, {report.started:%Y-%m-%d %H:%M} UTC", ""]
    lines += [f"- {_escape_markdown(line)}" for line in (*report.reasons, *report.notes)]
    lines += ["", "| Figure | Value |", "|---|---|"]
    lines += [f"| {name} | {_escape_markdown(value)} |" for name, value in _iter_summary_rows(report)]
    changes = report.comparison.slices if report.comparison else {}
    lines += ["", "| Slice | Cases | Passed trials | Rate | Against the baseline |", "|---|--:|--:|--:|---|"]
    lines += [
        f"| {_escape_markdown(name)} | {counts.cases} | {counts.passes} of {counts.trials} "
        f"| {counts.rate:.1%} | {_format_rate_change(changes[name]) if name in changes else ''} |"
        for name, counts in report.summary.slices.items()
    ]
    if failing_cases := _list_failing_cases(report):
        lines += ["", f"## Cases that did not always pass: {len(failing_cases)}", ""]
    for case in failing_cases[:MAX_LISTED_CASES]:
        case_id, pass_count = _escape_markdown(case.case_id), case.pass_count
        lines.append(f"- **{case_id}** ({case.priority}): {pass_count.passes} of {pass_count.trials}")
        lines += [f"  - {_escape_markdown(reason)}" for reason in get_failure_reasons(case)]
    return "\n".join([*lines, ""]).encode()


def render_json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"


def render_junit(report: Report) -> bytes:
    """Render one test per case, plus a failed "release gate" test if only the gate failed."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=_escape_unprintable(report.suite))

    def add_test_case(name: str, seconds: float, outcome: str, reasons: list[str]) -> None:
        attributes = {
            "name": _escape_unprintable(name),
            "classname": _escape_unprintable(report.suite),
            "time": f"{seconds:.3f}",
        }
        test_case = ElementTree.SubElement(suite, "testcase", attributes)
        if reasons:
            outcome_element = ElementTree.SubElement(
                test_case, outcome, message=_escape_unprintable(reasons[0])
            )
            outcome_element.text = "\n".join(map(_escape_unprintable, reasons))

    for case in report.cases:
        failed = any(trial.status == "fail" for trial in case.trials)
        seconds = sum(trial.latency_ms or 0 for trial in case.trials) / 1000
        add_test_case(case.case_id, seconds, "failure" if failed else "error", get_failure_reasons(case))
    if report.exit_code and not _list_failing_cases(report):
        add_test_case(
            "release gate", 0, "failure", [f"{report.verdict}: {reason}" for reason in report.reasons]
        )
    for element in (root, suite):
        for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
            element.set(attribute, str(len(suite.findall(path))))
        element.set("time", f"{report.duration_ms / 1000:.3f}")
    suite.set("timestamp", f"{report.started:%Y-%m-%dT%H:%M:%S}")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document


RENDERERS_BY_SUFFIX: dict[str, Callable[[Report], bytes]] = {
    ".json": render_json,
    ".md": render_markdown,
    ".xml": render_junit,
}


def _iter_summary_rows(report: Report) -> Iterator[tuple[str, str]]:
    summary, rate = report.summary, report.summary.pass_rate
    statuses = ", ".join(f"{count} {status}" for status, count in sorted(summary.statuses.items()))
    yield "cases", f"{summary.cases}, in {report.duration_ms / 1000:.1f} s"
    yield "trials", f"{summary.trials}: {statuses}"
    yield "pass rate", f"{rate.estimate:.1%} (95% interval {rate.low:.1%} to {rate.high:.1%})"
    if (k := len(summary.pass_at_k)) > 1:
        yield f"pass@{k}", f"{summary.pass_at_k[-1]:.1%}"
        yield f"pass^{k}", f"{summary.pass_hat_k[-1]:.1%}"
    yield "score", ", ".join(f"{name} {value:.2f}" for name, value in summary.score.items())
    if tool_metrics := [
        name for name in ("precision", "recall", "step_efficiency") if name in summary.metrics
    ]:
        yield (
            "tools",
            ", ".join(f"{name.replace('_', ' ')} {summary.metrics[name]:.2f}" for name in tool_metrics),
        )
    yield (
        "latency",
        ", ".join(f"{name.upper()} {value:,.0f} ms" for name, value in summary.latency_ms.items()),
    )
    if summary.cost_usd is not None:
        yield "cost", f"${summary.cost_usd:.4f} for the {summary.priced_trials} trials with a price"
    if report.comparison:
        yield from _iter_comparison_rows(report.comparison)


def _iter_comparison_rows(comparison: Comparison) -> Iterator[tuple[str, str]]:
    yield "baseline", f"{comparison.baseline_agent}, with {comparison.paired} cases in common"
    if comparison.pass_rate and (difference := comparison.difference):
        interval = f"{difference.low * 100:+.1f} to {difference.high * 100:+.1f}"
        points = f"{difference.estimate * 100:+.1f} points ({interval})"
        yield "change", f"{_format_rate_change(comparison.pass_rate)}: {points}, p = {comparison.p_value:.2g}"
        yield "detectable", f"a drop of about {(comparison.detectable_drop or 0) * 100:.1f} points"
    for name, change in comparison.metrics.items():
        if name in ("cost_usd", "tokens", "latency_ms") or name.startswith("judge:"):
            yield "mean", f"{name} {change.baseline:,.4g} to {change.candidate:,.4g}"
    for name in ("suspects", "added", "changed", "missing"):
        if ids := getattr(comparison, name):
            yield name, format_case_ids(ids)


def _format_rate_change(change: Change) -> str:
    return f"{change.baseline:.1%} to {change.candidate:.1%}"


def _list_failing_cases(report: Report) -> list[CaseResult]:
    failing_cases = (case for case in report.cases if case.pass_count.rate < 1)
    return sorted(failing_cases, key=lambda case: (case.priority, case.pass_count.rate))


def get_failure_reasons(case: CaseResult) -> list[str]:
    """Return the most frequent reasons why trials of `case` did not pass, truncated for display."""
    failed = [trial for trial in case.trials if trial.status != "pass"]
    reasons = Counter(reason for trial in failed for reason in trial.get_failure_reasons() or [trial.status])
    return [reason[:_MAX_REASON_LENGTH] for reason, _ in reasons.most_common(_MAX_REASONS_PER_CASE)]


def _escape_unprintable(text: str) -> str:
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def _escape_markdown(text: str) -> str:
    """Escape `text` so that it cannot start markup, a link or a mention."""
    return re.sub(r"[\\`*_\[\]<>|&~#$@!]|:(?=//)|(?<=www)\.", r"\\\g<0>", _escape_unprintable(text))
