"""Failure signals from the differences between a failed run and passing runs of the same task."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from spanledger_analysis.attribution.model import FailureClass
from spanledger_analysis.attribution.signals import MEDIUM_WEIGHT, MINIMAL_WEIGHT, STRONG_WEIGHT, WEAK_WEIGHT
from spanledger_analysis.attribution.steps import FailureSignal, Step, build_steps, format_count
from spanledger_audit.evidence import Run

MIN_COMMON_STEP_RATIO = 0.75  # a step is expected if at least this fraction of passing runs has it

# Telemetry does not record whether a tool is read-only, so that is inferred from the tool's name.
_READ_ONLY_TOOL_PATTERN = re.compile(
    r"(?:^|[^a-z])(?:get|read|list|search|find|fetch|look|query|view|show|describe|retrieve|grep|glob|cat|ls)",
    re.IGNORECASE,
)
type StepKey = tuple[str, str]


class PassingRunBaseline:
    """The steps, arguments, errors and models of `passing_runs`, for comparison with a failed run."""

    def __init__(self, passing_runs: Sequence[Run]) -> None:
        self._run_count = len(passing_runs)
        self._run_count_text = format_count(self._run_count, "passing run")
        self._weight_factor = self._run_count / (self._run_count + 0.5)  # discounts small samples
        self._models = {run.get_label("model") for run in passing_runs}
        # These three count runs, not steps.
        self._step_counts: Counter[StepKey] = Counter()
        self._error_counts: Counter[tuple[StepKey, str]] = Counter()
        self._argument_counts: defaultdict[StepKey, Counter[object]] = defaultdict(Counter)
        # For each run, the rank of each step's first successful occurrence.
        self._step_ranks: list[dict[StepKey, int]] = []
        for run in passing_runs:
            self._add_run([step for step in build_steps(run) if step.kind != "end"])

    def _add_run(self, steps: list[Step]) -> None:
        successful_steps = [step for step in steps if not step.failed and step.kind != "decision"]
        ordered_keys = list(dict.fromkeys(step.key for step in successful_steps))
        self._step_counts.update(ordered_keys)
        self._error_counts.update({(step.key, step.error_description) for step in steps if step.failed})
        for key, arguments in {
            (step.key, step.arguments_key) for step in successful_steps if step.kind == "call"
        }:
            self._argument_counts[key][arguments] += 1
        self._step_ranks.append({key: rank for rank, key in enumerate(ordered_keys)})

    def _is_always_after(self, later_key: StepKey, earlier_key: StepKey) -> bool:
        rank_differences = [
            ranks[later_key] - ranks[earlier_key]
            for ranks in self._step_ranks
            if later_key in ranks and earlier_key in ranks
        ]
        return bool(rank_differences) and min(rank_differences) > 0

    def adjust_weight(self, signal: FailureSignal) -> FailureSignal:
        """Return `signal`, with its weight reduced by the fraction of passing runs with the same error."""
        step = signal.step
        if step.kind not in ("call", "decision") or not step.failed:
            return signal
        if count := self._error_counts[step.key, step.error_description]:
            weight = signal.weight * (1 - self._weight_factor * count / self._run_count)
            return signal._replace(
                weight=weight,
                evidence=f"{signal.evidence}; {count} of {self._run_count_text} also had this error",
            )
        return signal._replace(evidence=f"{signal.evidence}; none of {self._run_count_text} had this error")

    def find_signals(self, run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
        """Yield a signal for each way in which `run` differs from the passing runs."""
        for signal in (
            *self._find_unusual_calls(steps),
            *self._find_skipped_steps(steps),
            *self._find_model_difference(run, steps),
        ):
            yield signal._replace(weight=signal.weight * self._weight_factor)

    def _find_unusual_calls(self, steps: Sequence[Step]) -> Iterator[FailureSignal]:
        """Yield a signal on the first call of each tool that is new, or that lacks its usual arguments."""
        successful_calls = {(step.key, step.arguments_key) for step in steps if not step.failed}
        missing_argument_keys = {
            key
            for key, counts in self._argument_counts.items()
            if any(
                arguments
                and (key, arguments) not in successful_calls
                and run_count >= MIN_COMMON_STEP_RATIO * self._run_count
                for arguments, run_count in counts.items()
            )
        }
        failed_keys = {key for key, _ in self._error_counts}
        reported_keys: set[StepKey] = set()
        for step in steps:
            if step.kind != "call" or step.key in reported_keys:
                continue
            name, is_read_only = step.name, bool(_READ_ONLY_TOOL_PATTERN.search(step.name))
            if step.key not in self._step_counts and step.key not in failed_keys:
                reported_keys.add(step.key)
                summary = f"{name} is foreign to the task"
                evidence = f"none of {self._run_count_text} called {name}"
                yield FailureSignal(
                    step,
                    FailureClass.TOOL_SELECTION,
                    MINIMAL_WEIGHT if is_read_only else MEDIUM_WEIGHT,
                    summary,
                    evidence,
                )
            elif (
                step.key in missing_argument_keys
                and step.arguments_key
                and step.arguments_key not in self._argument_counts[step.key]
            ):
                reported_keys.add(step.key)
                failure_class = (
                    FailureClass.CONTEXT_SELECTION if is_read_only else FailureClass.REASONING_PLANNING
                )
                evidence = f"{name} was never called with its usual arguments from {self._run_count_text}"
                yield FailureSignal(
                    step,
                    failure_class,
                    WEAK_WEIGHT if is_read_only else STRONG_WEIGHT,
                    f"{name} got other arguments",
                    evidence,
                )

    def _find_skipped_steps(self, steps: Sequence[Step]) -> Iterator[FailureSignal]:
        """Yield a signal for each expected step that is missing, on the step that would have followed it."""
        attempted_keys = {step.key for step in steps} | {
            ("call", step.name) for step in steps if step.kind == "decision"
        }
        ended_without_error = not any(step.failed for step in steps[-2:])
        first_steps = {step.key: step for step in reversed(steps) if step.key in self._step_counts}
        common_steps = sorted(first_steps.values(), key=lambda step: step.index)
        for key, count in self._step_counts.items():
            if key in attempted_keys or count < MIN_COMMON_STEP_RATIO * self._run_count:
                continue
            kind, name = key
            later_steps = (step for step in common_steps if self._is_always_after(step.key, key))
            if (next_step := next(later_steps, None)) is None and not ended_without_error:
                continue  # the run failed before it reached this step
            if kind == "call":
                is_read_only = _READ_ONLY_TOOL_PATTERN.search(name)
                failure_class = (
                    FailureClass.CONTEXT_SELECTION if is_read_only else FailureClass.REASONING_PLANNING
                )
            else:
                failure_class = FailureClass.VERIFIER if kind == "verification" else FailureClass.COORDINATION
            continuation = f"continued to {next_step.name}" if next_step else "ended"
            evidence = f"{count} of {self._run_count_text} used {name}; this run {continuation} without it"
            yield FailureSignal(
                next_step or steps[-1],
                failure_class,
                MEDIUM_WEIGHT if next_step else WEAK_WEIGHT,
                f"{name} was skipped",
                evidence,
            )

    def _find_model_difference(self, run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
        model = run.get_label("model")
        if model and "" not in self._models and model not in self._models:
            evidence = (
                f"this run used {model}, and {self._run_count_text} used {', '.join(sorted(self._models))}"
            )
            yield FailureSignal(
                steps[-1], FailureClass.MODEL_CAPABILITY, WEAK_WEIGHT, "no run of this model passed", evidence
            )
