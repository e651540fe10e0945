"""Running a suite against an agent, or scoring runs that have already happened."""

import asyncio
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from spanledger_analysis.prices import PriceOverrides
from spanledger_audit.evidence import Rules
from spanledger_collector.dialects import DialectSettings
from spanledger_common.errors import InvalidInputError
from spanledger_evals.agents.interface import Agent, MockOptions, TrialContext, TrialRunner
from spanledger_evals.cases.model import Case
from spanledger_evals.cases.suite import Suite
from spanledger_evals.chat import ChatClient
from spanledger_evals.checks.judge import Judge, JudgeSession
from spanledger_evals.checks.scoring import Scorer
from spanledger_evals.mocks import recordings
from spanledger_evals.mocks.responder import MockResponder
from spanledger_evals.results import gate
from spanledger_evals.results.model import CaseResult, Report, TrialResult
from spanledger_evals.results.summary import summarize_cases
from spanledger_evals.traces.telemetry import TraceBuilder
from spanledger_evals.traces.trial import Evaluator, Trace, Trial, UnscoredTrial
lazy from spanledger_evals.agents.function import Function

DEFAULT_PARALLEL = 4
DEFAULT_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Harness:
    """Runs or scores the cases of `suite`, and gates the result against `baseline`.

    Each case has `repeats` trials, and up to `parallel` trials run at once. `progress` is called with the
    completed and total counts.
    """

    suite: Suite
    baseline: Report | None = None
    repeats: int = 1
    parallel: int = DEFAULT_PARALLEL
    timeout: float | None = None  # seconds per trial; the lower of this and the case's timeoutMs applies
    total_timeout: float | None = None  # seconds; trials unfinished by then count as timeouts
    include_pending: bool = False  # also run generated cases that await review
    judge: Judge | None = None
    evaluators: Sequence[Evaluator] = ()
    tool_mocks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    record: Path | None = None  # the directory to write recordings to
    upstream: str = ""  # the real model's URL, while recording
    pins: Mapping[str, str] = field(default_factory=dict)
    replay: Path | None = None  # the directory to read recordings from
    nearest: bool = False  # on replay, serve the most similar recording if none matches
    dialects: DialectSettings = field(default_factory=DialectSettings)
    rules: Rules = field(default_factory=Rules)
    progress: Callable[[int, int], None] = lambda completed, total: None
    prices: PriceOverrides = field(default_factory=dict)  # as in the `[prices]` settings

    def __post_init__(self) -> None:
        if min(self.repeats, self.parallel) < 1:
            raise InvalidInputError(
                f"repeats and parallel must be at least 1, got {self.repeats} and {self.parallel}"
            )
        if self.record and self.replay:
            raise InvalidInputError("record and replay cannot be used together")
        if (self.record or self.replay) and (self.repeats > 1 or self.suite.gate.confirm_trials):
            raise InvalidInputError(
                "record and replay allow neither repeats nor confirmTrials: "
                "repeats of one recording are not independent"
            )
        if self.upstream and not self.record:
            raise InvalidInputError("upstream requires record")
        if self.nearest and not self.replay:
            raise InvalidInputError("nearest requires replay")
        if not self.cases:
            raise InvalidInputError(
                f"{self.suite.name} has no case to run, apart from any that await review or are retired"
            )

    @property
    def cases(self) -> list[Case]:
        """The cases to run: not retired, and reviewed unless `include_pending` is set."""
        active_cases = (case for case in self.suite.cases if not case.retired_reason)
        return [case for case in active_cases if self.include_pending or case.review != "PENDING"]

    def run(self, agent: Agent | Callable[..., Any], *, name: str = "", comparisons: int = 1) -> Report:
        """Run every case against `agent`, and return the gated report.

        `name` overrides the agent's name in the report. `comparisons` is the number of agents that are being
        compared with the same baseline.
        """
        if callable(agent):
            agent = Function(agent)
        return asyncio.run(_EvalRun(self, name or agent.name, comparisons).run_suite(agent))

    def run_unscored(self, agent: Agent) -> list[UnscoredTrial]:
        """Run every case without scoring it. Pass the trials to `score_trials`."""
        return asyncio.run(_EvalRun(self, agent.name, 1).run_unscored(agent))

    def score_trials(self, unscored_trials: Iterable[UnscoredTrial], *, name: str) -> Report:
        """Score trials that ran elsewhere. A missing trial counts as a timeout."""
        return asyncio.run(_EvalRun(self, name, 1).score_trials(unscored_trials))

    def read_traces(self, paths: Sequence[Path]) -> list[Trace]:
        """Return a trace for each run in the OTLP files at `paths`."""
        builder = TraceBuilder(self.dialects, self.rules, self.prices)
        for file_count, path in enumerate(paths, 1):
            builder.add_file(path)
            self.progress(file_count, len(paths))
        return builder.build_run_traces()

    def score_traces(self, traces: Iterable[Trace], *, name: str = "recorded runs") -> Report:
        """Score each trace as a trial of the case named by its task id, or else by its run id.

        If there is only one case, traces without a task id are also its trials.
        """
        return asyncio.run(_EvalRun(self, name, 1).score_traces(traces))


class _EvalRun:
    """The state of one call of a Harness method."""

    def __init__(self, harness: Harness, agent_name: str, comparisons: int) -> None:
        self._harness, self._agent_name, self._comparisons = harness, agent_name, comparisons
        self._cases = harness.cases
        self._started_at, self._start_monotonic = datetime.now(UTC), time.monotonic()
        self._scorer = Scorer(harness.suite.tools, harness.evaluators, None)
        self._upstream: ChatClient | None = None
        self._replays: dict[str, recordings.Recording] = {}
        self._notes: list[str] = []
        if skipped_count := len(harness.suite.cases) - len(self._cases):
            self._notes.append(f"cases that await review or are retired, and were left out: {skipped_count}")

    @asynccontextmanager
    async def _open_model_clients(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self._harness.judge:
                self._scorer.judge = JudgeSession(self._harness.judge)
                stack.push_async_callback(self._scorer.judge.close)
            if self._harness.upstream:
                self._upstream = ChatClient(self._harness.upstream)
                stack.push_async_callback(self._upstream.close)
            yield

    async def run_suite(self, agent: Agent) -> Report:
        harness = self._harness
        if harness.replay:
            self._replays = {
                case.id: recordings.load_recording(harness.replay, case.id) for case in self._cases
            }
        async with self._open_model_clients(), agent.start_runner(self._build_mock_options()) as runner:
            report = self._build_report(await self._run_trials(runner, self._cases, harness.repeats))
            suspect_ids = set(report.comparison.suspects if report.comparison else ())
            if suspect_ids and (confirm_trials := harness.suite.gate.confirm_trials):
                confirmations = await self._run_trials(
                    runner, [case for case in self._cases if case.id in suspect_ids], confirm_trials
                )
                for case in report.cases:
                    case.confirmation = confirmations.get(case.case_id, [])
                report = self._apply_gate(report)
        return report

    async def run_unscored(self, agent: Agent) -> list[UnscoredTrial]:
        async with self._open_model_clients(), agent.start_runner(self._build_mock_options()) as runner:
            scheduled_cases = self._cases * self._harness.repeats
            return list(
                (await self._run_jobs(scheduled_cases, lambda case: self._run_trial(runner, case))).values()
            )

    async def score_trials(self, unscored_trials: Iterable[UnscoredTrial]) -> Report:
        cases, repeats = {case.id: case for case in self._cases}, self._harness.repeats
        results: dict[str, list[TrialResult]] = {case_id: [] for case_id in cases}
        unscored_trials = list(unscored_trials)
        # Validate before scoring, so that a rejection reveals nothing about hidden checks.
        for case_id, trial_count in Counter(trial.case_id for trial in unscored_trials).items():
            if case_id not in cases or trial_count > repeats:
                raise InvalidInputError(f"a trial of {case_id!r} is more than was asked for")
        async with self._open_model_clients():
            for trial in unscored_trials:
                results[trial.case_id].append(await self._score_trial(cases[trial.case_id], trial))
        for trials in results.values():
            trials += [TrialResult("timeout", 0.0, reason="it was not handed in")] * (repeats - len(trials))
        return self._build_report(results)

    async def score_traces(self, traces: Iterable[Trace]) -> Report:
        cases = {case.id: case for case in self._cases}
        only_case = self._cases[0] if len(cases) == 1 else None
        cases_and_traces = [
            (cases.get(trace.task_id or trace.run_id) or (None if trace.task_id else only_case), trace)
            for trace in traces
        ]
        trials = [
            Trial(case, trace.answer, trace, trace.latency_ms) for case, trace in cases_and_traces if case
        ]
        if not trials:
            raise InvalidInputError(
                "no run matches a selected case: set spanledger.task.id to a caseId, or select one case"
            )
        if len(trials) < len(cases_and_traces):
            self._notes.append(
                f"runs that name no chosen case, and were left out: {len(cases_and_traces) - len(trials)}"
            )
        async with self._open_model_clients():
            trial_results = await self._collect_trial_results(trials, self._scorer.score_trial)
        results = _group_by_case([trial.case for trial in trials], trial_results)
        for case_id in cases.keys() - results.keys():
            results[case_id] = [TrialResult("error", 0.0, reason="there is no run of this case")]
        return self._build_report(results)

    def _build_mock_options(self) -> MockOptions:
        harness = self._harness
        case_mocks = [case.mocks for case in self._cases if case.mocks]
        replayed_kinds = {
            exchange.kind for recording in self._replays.values() for exchange in recording.exchanges
        }
        return MockOptions(
            model=bool(
                harness.upstream or "model" in replayed_kinds or any(mocks.model for mocks in case_mocks)
            ),
            tools=bool(
                harness.record
                or harness.replay
                or harness.tool_mocks
                or any(mocks.tools for mocks in case_mocks)
            ),
        )

    async def _run_trials(
        self, runner: TrialRunner, cases: list[Case], repeats: int
    ) -> dict[str, list[TrialResult]]:
        # Interleave the repeats, so that a transient fault is spread over the cases.
        scheduled_cases = cases * repeats
        return _group_by_case(
            scheduled_cases,
            await self._collect_trial_results(
                scheduled_cases, lambda case: self._run_and_score_trial(runner, case)
            ),
        )

    async def _collect_trial_results[T](
        self, jobs: Sequence[T], run_job: Callable[[T], Awaitable[TrialResult]]
    ) -> list[TrialResult]:
        """Return a result for each of `jobs`. One that `total_timeout` cancels is a timeout."""
        results = await self._run_jobs(jobs, run_job)
        unfinished = TrialResult("timeout", 0.0, reason="the whole run's time was up")
        return [results.get(index, unfinished) for index in range(len(jobs))]

    async def _run_jobs[T, R](self, jobs: Sequence[T], run_job: Callable[[T], Awaitable[R]]) -> dict[int, R]:
        """Run `jobs` concurrently, and return by index the results that arrive before `total_timeout`."""
        harness = self._harness
        results: dict[int, R] = {}
        queue = enumerate(jobs)

        async def run_queued_jobs() -> None:
            for index, job in queue:
                results[index] = await run_job(job)
                harness.progress(len(results), len(jobs))

        remaining_seconds = harness.total_timeout and harness.total_timeout - (
            time.monotonic() - self._start_monotonic
        )
        try:
            async with asyncio.timeout(remaining_seconds), asyncio.TaskGroup() as group:
                for _ in range(min(harness.parallel, len(jobs))):
                    group.create_task(run_queued_jobs())
        except TimeoutError:
            self._notes.append(f"the run was stopped after {harness.total_timeout:g} s")
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return results

    async def _run_and_score_trial(self, runner: TrialRunner, case: Case) -> TrialResult:
        return await self._score_trial(case, await self._run_trial(runner, case))

    async def _score_trial(self, case: Case, unscored_trial: UnscoredTrial) -> TrialResult:
        return await self._scorer.score_trial(
            Trial(case, unscored_trial.output, unscored_trial.trace, unscored_trial.latency_ms),
            unscored_trial.failure,
        )

    async def _run_trial(self, runner: TrialRunner, case: Case) -> UnscoredTrial:
        harness = self._harness
        timeouts = (harness.timeout, case.timeout_ms and case.timeout_ms / 1000)
        responder = MockResponder(
            case,
            harness.tool_mocks,
            upstream=self._upstream,
            recording=bool(harness.record),
            replay=self._replays.get(case.id),
            nearest=harness.nearest,
        )
        timeout = min(filter(None, timeouts), default=DEFAULT_TIMEOUT_SECONDS)
        telemetry = TraceBuilder(harness.dialects, harness.rules, harness.prices)
        context = TrialContext(case, timeout, telemetry, responder)
        await runner(context)
        if responder.first_error:
            context.failure = "error", responder.first_error
        if responder.substitutions:
            self._notes.append(f"{case.id} got the nearest recording, first at {responder.substitutions[0]}")
        if harness.record and not context.failure:
            recordings.save_recording(harness.record, case, responder.exchanges, harness.pins)
        trace = context.telemetry.build_merged_trace(context.telemetry_gap)
        return UnscoredTrial(case.id, context.output, trace, context.latency_ms, context.failure)

    def _build_report(self, trials: Mapping[str, list[TrialResult]]) -> Report:
        harness = self._harness
        cases = [
            CaseResult(
                case.id,
                self._scorer.compute_case_digest(case),
                trials[case.id],
                case.name,
                case.category,
                case.priority,
                case.tags,
            )
            for case in self._cases
        ]
        config = {
            "repeats": harness.repeats,
            "parallel": harness.parallel,
            "timeout": harness.timeout,
            "judge": harness.judge and harness.judge.model,
            "evaluators": [type(evaluator).__name__ for evaluator in harness.evaluators],
            "replayed": bool(harness.replay),
        }
        return self._apply_gate(
            Report(
                id=str(uuid.uuid4()),
                suite=harness.suite.name,
                agent=self._agent_name,
                started=self._started_at,
                duration_ms=0.0,
                verdict="INCONCLUSIVE",
                reasons=[],
                notes=self._notes,
                config=config,
                summary=summarize_cases(cases),
                cases=cases,
            )
        )

    def _apply_gate(self, report: Report) -> Report:
        report.duration_ms = (time.monotonic() - self._start_monotonic) * 1000
        return gate.apply_gate(report, self._harness.suite.gate, self._harness.baseline, self._comparisons)


def _group_by_case(cases: Iterable[Case], results: Iterable[TrialResult]) -> dict[str, list[TrialResult]]:
    grouped: defaultdict[str, list[TrialResult]] = defaultdict(list)
    for case, result in zip(cases, results, strict=True):
        grouped[case.id].append(result)
    return dict(grouped)
