"""The report of an eval run, down to its cases, trials and checks. These types define the JSON report."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, structs

from spanledger_analysis.statistics import Interval, PassCount
from spanledger_common.errors import InvalidInputError
from spanledger_evals.cases.model import Gate
from spanledger_evals.output_files import FORMAT_PREFIX, read_versioned_file

RESULT_FORMAT = f"{FORMAT_PREFIX}.result"
FORMAT_VERSION = 1

Level = Literal["contract", "behaviour", "end_state"]
Component = Literal["deterministic", "semantic", "safety", "performance"]
# `error` means that the harness could not score the trial. `crash` and `timeout` are failures of the agent.
TrialStatus = Literal["pass", "fail", "error", "crash", "timeout"]
Verdict = Literal["PASS", "FAIL", "INCONCLUSIVE"]

EXIT_CODES: dict[Verdict, int] = {"PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}


class Check(Struct, omit_defaults=True):
    """The result of one check on one trial. `passed` is None if the evidence is insufficient."""

    name: str
    passed: bool | None
    reason: str = ""
    level: Level = "behaviour"
    component: Component = "deterministic"
    score: float | None = None  # from 0 to 1, for a check that gives partial credit


class TrialResult(Struct, omit_defaults=True):
    """The status, score and measurements of one trial."""

    status: TrialStatus
    score: float
    scores: dict[Component, float] = {}  # only for the components that the case uses
    checks: list[Check] = []
    reason: str = ""  # set if the trial ended without an answer to check
    metrics: dict[str, float] = {}  # precision, recall, step_efficiency, and the judge's dimensions
    latency_ms: float | None = None
    cost_usd: float | None = None
    tokens: int | None = None
    run_id: str = ""
    output: str | None = None

    def get_failure_reasons(self) -> list[str]:
        check_reasons = [f"{check.name}: {check.reason}" for check in self.checks if not check.passed]
        return [f"{self.status}: {self.reason}", *check_reasons] if self.reason else check_reasons


class CaseResult(Struct):
    """The trials of one case, with the case's labels."""

    case_id: str
    digest: str  # covers everything that determines the case's verdict
    trials: Annotated[list[TrialResult], Meta(min_length=1)]
    name: str = ""
    category: str = "INTEGRATION"
    priority: str = "P1"
    tags: tuple[str, ...] = ()
    confirmation: list[TrialResult] = []  # extra trials of a suspect case, excluded from every rate

    @property
    def pass_count(self) -> PassCount:
        return count_passes(self.trials)

    def get_slice_names(self) -> list[str]:
        return [
            f"category:{self.category}",
            f"priority:{self.priority}",
            *(f"tag:{tag}" for tag in self.tags),
        ]


class Slice(Struct):
    """The pass counts of a subset of the cases. `rate` is the mean of their pass rates."""

    cases: int
    trials: int
    passes: int
    rate: float


class Summary(Struct):
    """Aggregate statistics of a run."""

    cases: int
    trials: int
    statuses: dict[TrialStatus, int]
    pass_rate: Interval
    pass_at_k: list[float]  # for k = 1, 2, ...
    pass_hat_k: list[float]
    score: dict[str, float]  # mean, min and max
    latency_ms: dict[str, float]  # p50, p95 and p99
    cost_usd: float | None  # the total over the trials whose cost is known
    priced_trials: int
    metrics: dict[str, float]
    slices: dict[str, Slice]  # by category, priority, tag and level


class Change(Struct):
    baseline: float
    candidate: float


class Comparison(Struct, kw_only=True):
    """The candidate compared with a baseline, over the cases whose digest is the same in both."""

    baseline_id: str
    baseline_agent: str
    paired: int
    added: list[str]
    changed: list[str]
    missing: list[str]
    pass_rate: Change | None = None
    difference: Interval | None = None
    p_value: float | None = None
    alpha: float | None = None  # the share of the gate's alpha used for the whole-suite test
    detectable_drop: float | None = None
    regressed: list[str] = []  # single cases that are significantly worse
    suspects: list[str] = []  # fell from all passes to none, in too few trials to be significant
    slices: dict[str, Change] = {}
    metrics: dict[str, Change] = {}  # per-trial means of cost, latency and the other metrics


class Report(Struct, kw_only=True):
    """The result of an eval run. A saved report can serve as the baseline of another run."""

    format: str = RESULT_FORMAT
    version: int = FORMAT_VERSION
    id: str
    suite: str
    agent: str
    started: datetime
    duration_ms: float
    verdict: Verdict
    reasons: list[str]  # every violated rule, or why the verdict is INCONCLUSIVE
    notes: list[str] = []
    config: dict[str, Any] = {}
    gate: Gate = Gate()
    summary: Summary
    comparison: Comparison | None = None
    cases: Annotated[list[CaseResult], Meta(min_length=1)]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.gate.on_inconclusive if self.verdict == "INCONCLUSIVE" else self.verdict]

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the JSON report at `path`."""
        report = read_versioned_file(Path(path), RESULT_FORMAT, FORMAT_VERSION, cls)
        if len({case.case_id for case in report.cases}) < len(report.cases):
            raise InvalidInputError(f"{path}: the report has duplicate case ids")
        return report

    def strip_content(self) -> Self:
        """Return a copy without answers, and without the reasons of trials, which may quote an argument."""

        def strip_trial(trial: TrialResult) -> TrialResult:
            checks = [structs.replace(check, reason="") for check in trial.checks]
            return structs.replace(trial, output=None, reason="", checks=checks)

        cases = [
            structs.replace(
                case,
                trials=list(map(strip_trial, case.trials)),
                confirmation=list(map(strip_trial, case.confirmation)),
            )
            for case in self.cases
        ]
        return structs.replace(self, cases=cases)


def count_passes(trials: list[TrialResult]) -> PassCount:
    return PassCount(sum(trial.status == "pass" for trial in trials), len(trials))
