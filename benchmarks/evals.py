"""Compare the eval harness's overhead per case with Inspect AI's, using an agent that returns immediately."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.support.resources import Timing, describe_machine, get_children_cpu_seconds
from benchmarks.support.server import COMMAND
from benchmarks.support.third_party import ThirdPartyPackage, ensure_virtualenv

INSPECT = ThirdPartyPackage("inspect", "inspect-ai==0.3.299", python_version="3.14")
OFFLINE_ENVIRONMENT = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}  # for Inspect's dependencies

AGENTS_MODULE = """
from opentelemetry import trace

tracer = trace.get_tracer("benchmark")

def echo_input(request):
    return request["messages"][-1]["content"]

def echo_with_spans(request):
    tool_attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "echo"}
    with tracer.start_as_current_span("agent", attributes={"gen_ai.operation.name": "invoke_agent"}):
        with tracer.start_as_current_span("tool", attributes=tool_attributes):
            return echo_input(request)
"""

INSPECT_PROGRAM = """
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import json_dataset
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import includes
from inspect_ai.solver import solver

@solver
def echo_input():
    async def solve(state, generate):
        state.output = ModelOutput.from_content("echo", state.input_text)
        return state
    return solve

task = Task(dataset=json_dataset("samples.json"), solver=echo_input(), scorer=includes())
(log,) = eval(task, model="mockllm/model", display="none", log_dir="logs", log_realtime=False)
sys.exit(log.results.scores[0].metrics["accuracy"].value != 1)
"""

type Argv = Sequence[str | Path]
# Writes one case for each prompt into a directory, and returns the command to run there.
type RunPreparer = Callable[[Path, list[str]], Argv]


def prepare_spanledger_run(directory: Path, prompts: list[str], agent: str, **checks: object) -> Argv:
    cases = [
        {
            "caseId": prompt,
            "inputConversation": [{"role": "user", "content": prompt}],
            "expectedOutput": prompt,
        }
        | checks
        for prompt in prompts
    ]
    (directory / "cases.json").write_text(json.dumps({"cases": cases}))
    (directory / "agents.py").write_text(AGENTS_MODULE)
    options = ["--python", f"agents.py:{agent}", "--report-json", "report.json"]
    return [*COMMAND, "eval", "run", "cases.json", *options]


def prepare_inspect_run(directory: Path, prompts: list[str]) -> Argv:
    samples = [{"input": prompt, "target": prompt} for prompt in prompts]
    (directory / "samples.json").write_text(json.dumps(samples))
    return [ensure_virtualenv(INSPECT) / "bin/python", "-c", INSPECT_PROGRAM]


def time_run(prepare_run: RunPreparer, case_count: int) -> Timing:
    """Time the whole command, including its children. It must pass every case and write its report."""
    with tempfile.TemporaryDirectory() as directory:
        command = prepare_run(Path(directory), [f"question {index}" for index in range(case_count)])
        environment = {"PATH": os.environ["PATH"], "HOME": directory} | OFFLINE_ENVIRONMENT
        initial_cpu_seconds, start_time = get_children_cpu_seconds(), time.perf_counter()
        subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
        return Timing(time.perf_counter() - start_time, get_children_cpu_seconds() - initial_cpu_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    preparers: dict[str, RunPreparer] = {
        "Spanledger": partial(prepare_spanledger_run, agent="echo_input"),
        "Spanledger, two spans and a tool check": partial(
            prepare_spanledger_run, agent="echo_with_spans", expectedToolCalls=[{"toolName": "echo"}]
        ),
        INSPECT.requirement: prepare_inspect_run,
    }
    print(f"{options.cases} cases, median of {options.rounds} rounds; {describe_machine()}\n")
    print("| Harness | Total seconds | ms per case | CPU ms per case | ms per case, minus a one-case run |")
    print("|---|--:|--:|--:|--:|")
    for name, prepare_run in preparers.items():
        time_run(prepare_run, 1)  # compiles the bytecode
        rounds = [
            (*time_run(prepare_run, options.cases), time_run(prepare_run, 1).seconds)
            for _ in range(options.rounds)
        ]
        total_seconds, cpu_seconds, startup_seconds = map(statistics.median, zip(*rounds, strict=True))
        cells = [
            f"{1000 * seconds / options.cases:.2f}"
            for seconds in (total_seconds, cpu_seconds, total_seconds - startup_seconds)
        ]
        print(f"| {name} | {total_seconds:.2f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
