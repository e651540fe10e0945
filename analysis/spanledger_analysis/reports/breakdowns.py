"""Reports that break down failures, human time, denials and verifier results by one default group."""

from spanledger_analysis.reports import measures, views
from spanledger_analysis.reports.columns import Measure
from spanledger_analysis.reports.report import Report

FAILURES = Report(
    "failures",
    "Failures",
    "Failure counts and rates by task family",
    (
        measures.RUNS,
        measures.define_run_count("failures", "Failures", "failure"),
        measures.FAILURE_RATE,
        measures.define_run_count("false_completions", "False completions", "false_completion"),
        measures.define_run_count("timed_out", "Timed out", "timeout"),
    ),
    default_by=("family",),
    order=("failures", "failure_rate"),
)

FAILURE_ORIGINS = Report(
    "failure-origins",
    "Failure origins",
    "Failed runs by attributed failure class",
    (
        measures.RUNS,
        Measure("share", "Share of failures", "rate", "count()", "sum(count()) OVER ()"),
        measures.define_mean("confidence", "Mean confidence", "number", "FailureConfidence"),
        measures.COST,
    ),
    default_by=("failure_class",),
    has="attribution",
)

HUMAN_COST = Report(
    "human-cost",
    "Human cost",
    "Human time spent and saved, approvals and takeovers",
    (
        measures.RUNS,
        measures.HUMAN_MINUTES,
        measures.define_mean("human_minutes_per_run", "Human time per run", "minutes", "HumanMinutes"),
        measures.LABOR_SAVED,
        measures.define_sum("waiting_minutes", "Human wait time", "minutes", "WaitingTime / 60e9", "waiting"),
        measures.APPROVALS,
        measures.TAKEOVERS,
        measures.ESCALATION_RATE,
    ),
    default_by=("week",),
)

DENIALS = Report(
    "denials",
    "Denials",
    "Policy denials by tool",
    (
        Measure("denials", "Denials", "count", "count()"),
        Measure("runs", "Runs", "count", "uniqExact(Run)"),
        Measure("last", "Latest run start", "time", "toDateTime(max(Timestamp), 'UTC')"),
    ),
    views.DENIALS,
    default_by=("denied",),
    has="denials",
)

VERIFIERS = Report(
    "verifiers",
    "Verifiers",
    "Failure rates and flakiness of verifiers",
    (
        measures.define_sum("checks", "Checks", "count", "Checks"),
        Measure("failure_rate", "Failed", "rate", "sum(Failures)", "sum(Checks)", "failed_checks"),
        measures.define_sum("rechecks", "Rechecks of the same version", "count", "Rechecks"),
        measures.define_sum("flips", "Changed verdicts", "count", "Flips", "flips"),
        Measure("flip_rate", "Verdict change rate", "rate", "sum(Flips)", "sum(Rechecks)", "flips"),
    ),
    views.VERIFIERS,
    default_by=("verifier",),
    order=("flip_rate", "checks"),
)
