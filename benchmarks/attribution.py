"""Measure how often attribution finds the root cause that people labelled in AgentRx's tau-bench failures.

The retail data set has one run of each task, so each run is scored twice: alone, and compared with a passing
run that is built from the task's reference actions. Production has no such reference run.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spanledger_analysis.attribution import attribute_failure
from spanledger_audit.events import Facts
from spanledger_audit.evidence import Run, join, unlogged
from spanledger_semconv.digest import compute_arguments_digest


class ToolCall(NamedTuple):
    message_number: int  # of the message that requested the call, counted from 1
    tool: str
    arguments: object
    failed: bool


def iter_tool_calls(messages: list[dict[str, Any]]) -> Iterator[ToolCall]:
    for message_number, message in enumerate(messages, 1):
        for offset, call in enumerate(message.get("tool_calls") or ()):
            function = call["function"]
            failed = messages[message_number + offset]["content"].startswith("Error")
            yield ToolCall(message_number, function["name"], json.loads(function["arguments"]), failed)


def build_run(calls: Iterable[ToolCall], outcome: str) -> Run:
    """Build a run from what the log stores by default: tool names, argument digests and statuses."""
    events = [
        Facts(
            "effect",
            "declared",
            f"{call.message_number}/{call_number}",
            time=call_number,
            status="error" if call.failed else "ok",
            run_id="run",
            tool=call.tool,
            arguments_digest=compute_arguments_digest(call.arguments),
        )
        for call_number, call in enumerate(calls, 1)
    ]
    events.append(Facts("run.end", "declared", "0/end", len(events) + 1, run_id="run", outcome=outcome))
    (run,) = join(map(unlogged, events))
    return run


def predict_causes(calls: list[ToolCall], reference_run: Run) -> dict[str, list[int]]:
    """Return each method's ranking of the message numbers that may have caused the failure."""
    rankings = {
        "the first error": [call.message_number for call in calls if call.failed][:1],
        "the last call": [call.message_number for call in calls][-1:],
    }
    for method, passing_runs in (("the run alone", []), ("with the reference run", [reference_run])):
        candidates = attribute_failure(build_run(calls, "failure"), passing_runs).candidates
        rankings[method] = [int(candidate.event_id.partition("/")[0]) for candidate in candidates]
    return rankings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path, help="a clone of microsoft/AgentRx")
    data_directory = parser.parse_args().clone / "data"
    trials = json.loads((data_directory / "tau_retail/tau_dataset_failed.json").read_text())
    trials_by_task = {trial["task_id"]: trial for trial in trials}
    labels = json.loads((data_directory / "ground_truth/tau_ground_truth.json").read_text())
    hit_counts: Counter[str] = Counter()
    for label in labels:
        trial = trials_by_task[label["trajectory_id"]]
        cause_number = next(
            failure["step_number"]
            for failure in label["failures"]
            if failure["failure_id"] == label["root_cause"]["failure_id"]
        )
        calls = list(iter_tool_calls(trial["traj"]))
        reference_calls = (
            ToolCall(0, action["name"], action["kwargs"], failed=False)
            for action in trial["info"]["task"]["actions"]
        )
        hit_counts["causes that are a tool call"] += any(
            call.message_number == cause_number for call in calls
        )
        for method, ranking in predict_causes(calls, build_run(reference_calls, "success")).items():
            hit_counts[f"{method}: top 1"] += cause_number in ranking[:1]
            hit_counts[f"{method}: top 3"] += cause_number in ranking[:3]
    for name, hit_count in hit_counts.items():
        print(f"{name:40}{hit_count:3} of {len(labels)}")


if __name__ == "__main__":
    main()
