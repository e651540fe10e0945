"""An eval result as stored in the audit log: verdicts and statistics, without any output of the agent."""

from datetime import datetime
from hashlib import sha256
from typing import Any, Self

from msgspec import Struct

from spanledger_evals.cases.model import Gate
from spanledger_evals.results.model import FORMAT_VERSION, Comparison, Report, Summary, Verdict
from spanledger_evals.results.rendering import render_json

RESULT_RECORD_KIND = "eval.result"


class RecordedCase(Struct, forbid_unknown_fields=True):
    case_id: str
    digest: str
    priority: str
    passes: int
    trials: int
    failed: list[str]  # the checks, or the trial statuses, that kept a trial from passing


class RecordedResult(Struct, forbid_unknown_fields=True):
    """The body of an `eval.result` entry."""

    version: int
    id: str
    suite: str
    agent: str
    started: datetime
    duration_ms: float
    verdict: Verdict
    reasons: list[str]
    gate: Gate
    summary: Summary
    comparison: Comparison | None
    cases: list[RecordedCase]
    report_sha256: str  # binds the full JSON report to the signed log

    @classmethod
    def from_report(cls, report: Report) -> Self:
        cases = []
        for case in report.cases:
            failed = {check.name for trial in case.trials for check in trial.checks if not check.passed}
            failed |= {trial.status for trial in case.trials if trial.reason}
            cases.append(
                RecordedCase(case.case_id, case.digest, case.priority, *case.pass_count, sorted(failed))
            )
        copied_fields: dict[str, Any] = {
            name: getattr(report, name) for name in cls.__struct_fields__ if hasattr(report, name)
        }
        derived_fields: dict[str, Any] = {
            "version": FORMAT_VERSION,
            "cases": cases,
            "report_sha256": sha256(render_json(report)).hexdigest(),
        }
        return cls(**{**copied_fields, **derived_fields})
