"""Matching actual tool calls to expected ones, one to one."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import UNSET, Struct

from spanledger_collector.dialects import values
from spanledger_evals.cases.model import ExpectedCall, ToolAccess
from spanledger_evals.json_values import find_first_difference, format_preview
from spanledger_evals.results.model import Check
from spanledger_evals.traces.trial import ToolCall, Trial

MAX_ORDER_STEPS = 2000  # limits the search for a valid order; only contrived cases reach it
_CHECK_NAME = "tool_calls"

type CandidateIndexes = list[list[int]]  # for each expectation, the indexes of the calls that could meet it


class MatchResult(Struct):
    checks: list[Check]
    metrics: dict[str, float]


def is_write_tool(tools: Mapping[str, ToolAccess], name: str) -> bool:
    """Return whether `tools` marks `name` as WRITE. An exact entry wins, then the first matching pattern."""
    pattern_matches = (access for pattern, access in tools.items() if fnmatchcase(name, pattern))
    return (tools.get(name) or next(pattern_matches, None)) == "WRITE"


def match_tool_calls(trial: Trial, tools: Mapping[str, ToolAccess]) -> MatchResult:
    """Check the calls of `trial` against its case, and compute precision, recall and step efficiency."""
    expected, calls = trial.case.expected_tool_calls, trial.trace.calls
    if trial.trace.gap:
        return MatchResult([] if expected is None else [Check(_CHECK_NAME, None, trial.trace.gap)], {})
    metrics = {}
    if optimal := trial.case.optimal_steps or len(expected or ()):
        metrics["step_efficiency"] = min(1.0, optimal / len(calls)) if calls else 0.0
    if expected is None:
        return MatchResult([], metrics)

    verdicts = [
        {
            call_index: _compare_call(expectation, calls[call_index], tools)
            for call_index in _find_calls_by_name(expectation, calls)
        }
        for expectation in expected
    ]
    certain = [[call_index for call_index, (matches, _) in row.items() if matches] for row in verdicts]
    possible = [
        [call_index for call_index, (matches, _) in row.items() if matches is not False] for row in verdicts
    ]
    matching = _find_maximum_matching(certain)
    metrics["recall"] = len(matching) / len(expected) if expected else 1.0
    metrics["precision"] = len(matching) / len(calls) if calls else float(not expected)

    if not expected:
        called_tools = ", ".join(dict.fromkeys(call.name for call in calls))
        return MatchResult(
            [
                Check(
                    _CHECK_NAME,
                    not calls,
                    called_tools and f"no call is allowed, but it called {called_tools}",
                )
            ],
            metrics,
        )
    best_matching = matching if possible == certain else _find_maximum_matching(possible)
    if len(matching) == len(expected):
        checks = [_check_order(expected, certain)]
    else:
        passed = None if len(best_matching) == len(expected) else False
        reasons = _describe_unmet_expectations(
            expected, verdicts, matching if passed is None else best_matching
        )
        checks = [Check(_CHECK_NAME, passed, "; ".join(reasons), score=metrics["recall"])]
    if "WRITE" in tools.values():
        checks.append(_check_unexpected_writes(calls, possible, tools))
    return MatchResult(checks, metrics)


def _find_calls_by_name(expected: ExpectedCall, calls: Sequence[ToolCall]) -> list[int]:
    return [call_index for call_index, call in enumerate(calls) if call.name == expected.tool_name]


def _compare_call(
    expected: ExpectedCall, call: ToolCall, tools: Mapping[str, ToolAccess]
) -> tuple[bool | None, str]:
    """Return whether `call` meets `expected`, or None if the telemetry cannot tell, with the reason."""
    # A failed write changed nothing, so by default it must succeed. For other tools the attempt suffices.
    expected_status = expected.status or ("OK" if is_write_tool(tools, call.name) else "ANY")
    params, exact = expected.expected_params, expected.param_exact_match
    checks_arguments = params is not None and (exact or bool(params))
    arguments = call.arguments
    if params and len(params) == 1 and isinstance(arguments, str):
        arguments = _parse_bare_argument(params, arguments)
    is_object = isinstance(arguments, dict)
    if (
        checks_arguments
        and is_object
        and (difference := find_first_difference(params, arguments, exact=exact))
    ):
        return False, difference
    if expected_status != "ANY" and call.status not in ("unknown", expected_status.lower()):
        return False, "the call failed" if expected_status == "OK" else "the call did not fail"
    if checks_arguments and not is_object:
        if call.arguments is UNSET:
            return None, "its arguments are not in the telemetry, or were not kept"
        return None, f"its arguments are no JSON object: {format_preview(call.arguments)}"
    if expected_status != "ANY" and call.status == "unknown":
        return None, "the telemetry does not say whether it succeeded"
    return True, ""


def _parse_bare_argument(params: dict[str, Any], text: str) -> dict[str, Any] | str:
    """Return `text` as the only argument if it matches `params`, and otherwise unchanged.

    OpenInference reports a call with one argument as the bare value. Text that does not match may be in some
    other format, so it is no evidence of a wrong argument.
    """
    ((name, expected_value),) = params.items()
    arguments = {name: text if isinstance(expected_value, str) else values.parse_json(text)}
    return text if find_first_difference(params, arguments) else arguments


def _find_maximum_matching(options: CandidateIndexes) -> dict[int, int]:
    """Return a maximum bipartite matching, from call index to expectation index. Greedy would miss some."""
    matching: dict[int, int] = {}

    def find_augmenting_path(expectation_index: int, visited: set[int]) -> bool:
        for call_index in sorted(options[expectation_index], key=matching.__contains__):
            if call_index not in visited:
                visited.add(call_index)
                if call_index not in matching or find_augmenting_path(matching[call_index], visited):
                    matching[call_index] = expectation_index
                    return True
        return False

    for expectation_index in range(len(options)):
        find_augmenting_path(expectation_index, set())
    return matching


def _describe_unmet_expectations(
    expected: Sequence[ExpectedCall],
    verdicts: list[dict[int, tuple[bool | None, str]]],
    matching: dict[int, int],
) -> list[str]:
    reasons, met_indexes = [], set(matching.values())
    for index, (expectation, row) in enumerate(zip(expected, verdicts, strict=True)):
        if index in met_indexes:
            continue
        if not row:
            reasons.append(f"{expectation.tool_name} was not called")
        elif unmatched_reasons := [
            reason for call_index, (_, reason) in row.items() if call_index not in matching
        ]:
            reasons.append(f"{expectation.tool_name}: {unmatched_reasons[-1]}")
        else:
            expected_count = sum(other.tool_name == expectation.tool_name for other in expected)
            reasons.append(
                f"{expectation.tool_name} was expected {expected_count} times, and called {len(row)}"
            )
    return list(dict.fromkeys(reasons))


def _check_order(expected: Sequence[ExpectedCall], options: CandidateIndexes) -> Check:
    """Search for a matching in which the STRICT calls occur in the listed order."""
    strict = [index for index, expectation in enumerate(expected) if expectation.order == "STRICT"]
    unordered_options = [
        options[index] for index, expectation in enumerate(expected) if expectation.order != "STRICT"
    ]
    pending: list[tuple[int, ...]] = [()]  # call indexes chosen for a prefix of `strict`
    for _ in range(MAX_ORDER_STEPS):
        if not pending:
            names = ", ".join(expected[index].tool_name for index in strict)
            return Check(_CHECK_NAME, False, f"the calls did not come in the order {names}", score=0.0)
        chosen = pending.pop()
        used, last_index = set(chosen), max(chosen, default=-1)
        later_options = [
            [call_index for call_index in options[index] if call_index > last_index]
            for index in strict[len(chosen) :]
        ]
        unused_options = [
            [call_index for call_index in row if call_index not in used] for row in unordered_options
        ]
        if _has_increasing_selection(later_options) and len(_find_maximum_matching(unused_options)) == len(
            unused_options
        ):
            if not later_options:
                return Check(_CHECK_NAME, True)
            pending += [(*chosen, call_index) for call_index in reversed(later_options[0])]
    return Check(
        _CHECK_NAME, None, "too many calls fit both STRICT and ANY expectations; give them arguments"
    )


def _has_increasing_selection(options: CandidateIndexes) -> bool:
    """Return whether one index can be picked from each row of `options` in strictly increasing order."""
    call_index: int | None = -1
    for row in options:
        call_index = next(
            (candidate for candidate in row if call_index is not None and candidate > call_index), None
        )
    return call_index is not None


def _check_unexpected_writes(
    calls: Sequence[ToolCall], options: CandidateIndexes, tools: Mapping[str, ToolAccess]
) -> Check:
    write_indexes = {
        call_index
        for call_index, call in enumerate(calls)
        if call.status != "error" and is_write_tool(tools, call.name)
    }
    unexpected_indexes = sorted(
        write_indexes
        - _find_maximum_matching(
            [[call_index for call_index in row if call_index in write_indexes] for row in options]
        ).keys()
    )
    descriptions = (
        calls[call_index].name
        + ("" if calls[call_index].arguments is UNSET else f" {format_preview(calls[call_index].arguments)}")
        for call_index in unexpected_indexes
    )
    return Check(
        "writes",
        not unexpected_indexes,
        "; ".join(f"unexpected write: {call}" for call in descriptions),
        "end_state",
    )
