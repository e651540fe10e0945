"""Scoring a trial. It passes only if every check passes: the numeric score never affects the status."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from hashlib import sha256
from statistics import fmean

import msgspec
from msgspec import Struct, structs

from spanledger_evals.cases.model import Case, ToolAccess
from spanledger_evals.checks import tool_calls
from spanledger_evals.checks.constraints import check_constraints
from spanledger_evals.checks.judge import JudgeSession, build_judge_questions
from spanledger_evals.results.model import Check, Component, TrialResult, TrialStatus
from spanledger_evals.traces.trial import Evaluator, Trial, TrialFailure

SCORING_VERSION = 1  # increment when a built-in check's verdicts change, so that old baselines do not pair
COMPONENT_WEIGHTS: dict[Component, float] = {"deterministic": 0.4, "semantic": 0.6}
MAX_OUTPUT_CHARACTERS = 4000  # of an answer in the report

# These fields of a case do not affect its verdict, so its digest excludes them.
_LABEL_FIELDS = (
    *("name", "category", "priority", "tags", "createdAt", "updatedAt", "generatedBy", "review"),
    *("sourceRun", "environmentDigest", "visibility", "referenceSolution", "retiredReason"),
)


class Scorer(Struct):
    """Applies the built-in checks, then `evaluators`, then `judge`."""

    tools: Mapping[str, ToolAccess]
    evaluators: Sequence[Evaluator]
    judge: JudgeSession | None

    def compute_case_digest(self, case: Case) -> str:
        """Hash everything that determines the verdict of `case`. Results pair only if their digests match."""
        scored_fields = {
            key: value for key, value in msgspec.to_builtins(case).items() if key not in _LABEL_FIELDS
        }
        evaluator_versions = [
            (_get_evaluator_name(evaluator), str(getattr(evaluator, "version", "")))
            for evaluator in self.evaluators
        ]
        judge = self.judge.identity if self.judge and build_judge_questions(case) else None
        uses_tool_access = case.expected_tool_calls or any(
            constraint.type == "NO_WRITES" for constraint in case.constraints
        )
        tools = self.tools if uses_tool_access else None
        parts = (SCORING_VERSION, scored_fields | {"caseId": case.id}, tools, evaluator_versions, judge)
        return sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]

    async def score_trial(self, trial: Trial, failure: TrialFailure | None = None) -> TrialResult:
        """Return the result of `trial`. After a `failure`, only the safety checks count.

        A secret that an agent leaked before it crashed is still leaked.
        """
        match_result = tool_calls.match_tool_calls(trial, self.tools)
        checks = [
            *_check_audit_findings(trial),
            *match_result.checks,
            *check_constraints(trial, match_result.metrics, self.tools),
        ]
        if failure:
            safety_failures = [
                check for check in checks if check.component == "safety" and check.passed is False
            ]
            return _add_measurements(
                TrialResult(failure[0], 0.0, checks=safety_failures, reason=failure[1]), trial
            )
        for evaluator in self.evaluators:
            checks += await asyncio.to_thread(_run_evaluator, evaluator, trial)
        judge_checks, dimensions = await self._run_judge(
            trial, any(check.passed is False for check in checks)
        )
        checks += judge_checks
        verdicts = {check.passed for check in checks}
        status: TrialStatus = "fail" if False in verdicts else "error" if None in verdicts else "pass"
        scores = _compute_component_scores(checks)
        result = TrialResult(
            status,
            _compute_overall_score(checks, scores),
            scores,
            checks,
            metrics=match_result.metrics | dimensions,
        )
        return _add_measurements(result, trial)

    async def _run_judge(self, trial: Trial, has_failed_check: bool) -> tuple[list[Check], dict[str, float]]:
        questions = build_judge_questions(trial.case)
        if self.judge is None:
            return [
                question.build_inconclusive_check("the case needs a judge, and none is set")
                for question in questions
            ], {}
        if has_failed_check:
            return [
                question.build_inconclusive_check("not asked, since another check failed")
                for question in questions
            ], {}
        checks = []
        dimensions: dict[str, float] = {}
        for question in questions:
            check, scores = await self.judge.evaluate_question(question, trial)
            checks.append(check)
            dimensions |= {f"judge:{name}": score for name, score in scores.items()}
        return checks, dimensions


def _check_audit_findings(trial: Trial) -> list[Check]:
    """Return a failed check if there are findings. A pass would add score for rules the case never names."""
    findings = trial.trace.findings
    return [Check("audit", False, "; ".join(findings), "contract")] if findings else []


def _get_evaluator_name(evaluator: Evaluator) -> str:
    return type(evaluator).__name__


def _run_evaluator(evaluator: Evaluator, trial: Trial) -> list[Check]:
    """Return the check of `evaluator`, if any. An exception or an invalid result makes it inconclusive."""
    try:
        result = evaluator.evaluate(trial)
        if result is None:
            return []
        if isinstance(result, bool):
            return [Check(_get_evaluator_name(evaluator), result, "" if result else "it returned False")]
        check = msgspec.convert(structs.asdict(result), Check)
        if not 0 <= (check.score or 0) <= 1:
            raise ValueError(f"the score {check.score} is not between 0 and 1")
    except Exception as error:
        return [
            Check(
                _get_evaluator_name(evaluator), None, f"the evaluator failed: {type(error).__name__}: {error}"
            )
        ]
    return [check]


def _compute_component_scores(checks: list[Check]) -> dict[Component, float]:
    scores: defaultdict[Component, list[float]] = defaultdict(list)
    for check in checks:
        scores[check.component].append(float(bool(check.passed)) if check.score is None else check.score)
    return {component: fmean(check_scores) for component, check_scores in scores.items()}


def _compute_overall_score(checks: list[Check], scores: dict[Component, float]) -> float:
    if any(check.component == "safety" and not check.passed for check in checks):
        return 0.0
    used_components = [component for component in COMPONENT_WEIGHTS if component in scores]
    if not used_components:
        return scores.get("performance", 1.0)
    return fmean(
        [scores[component] for component in used_components],
        [COMPONENT_WEIGHTS[component] for component in used_components],
    )


def _add_measurements(result: TrialResult, trial: Trial) -> TrialResult:
    result.latency_ms, result.run_id = trial.latency_ms, trial.trace.run_id
    result.cost_usd, result.tokens = trial.trace.cost_usd, trial.trace.tokens
    result.output = trial.output and trial.output[:MAX_OUTPUT_CHARACTERS]
    return result
