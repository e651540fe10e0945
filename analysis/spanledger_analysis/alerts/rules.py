"""The `[alerts]` settings: the kinds of rule, their validation, and the built-in rules."""

import math
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, ValidationError, convert

from spanledger_audit.evidence.checks.findings import FindingKind
from spanledger_common.errors import InvalidInputError
from spanledger_common.validation_hints import format_validation_hint

# Slow to import, and needed only if the settings have a threshold rule.
lazy from spanledger_analysis.reports import REPORTS, Selection
lazy from spanledger_audit.crypto.keyed_hash import PSEUDONYM_PATTERN

RULE_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
MAX_HOURS = 31 * 24

# Limits on threshold rules.
NUMERIC_KINDS = ("count", "number", "rate", "usd", "seconds", "minutes")
# Erasure cannot remove an actor or run from a group name that was stored or sent. A time interval would
# start a new alert in every interval.
UNSUPPORTED_GROUPS = ("actor", "run", "minute", "hour", "day", "week", "month")
UNSUPPORTED_REPORTS = ("runs", "reliability", "compare")  # their rows are not groups of runs

Hours = Annotated[int, Meta(ge=1, le=MAX_HOURS)]
Seconds = Annotated[float, Meta(ge=1, le=MAX_HOURS * 3600)]
RiseMeasure = Literal["unknown_tool_errors", "false_completions", "failures", "denials", "takeovers", "cost"]


class BaseRule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    """The settings that every kind of rule has."""

    owner: str = ""
    runbook: str = ""  # a URL or the instructions
    summary: str = ""
    webhook: str = ""  # overrides alerts.webhook
    enabled: bool = True

    def __post_init__(self) -> None:
        if not (self.owner.strip() and self.runbook.strip()):
            raise ValueError("every rule needs an `owner` and a `runbook`")
        _validate_webhook_url(self.webhook)


class RiseRule(BaseRule, frozen=True, kw_only=True, tag="rise"):
    """Fires when `measure` is higher in a service's recent runs than in its baseline, by task family."""

    measure: RiseMeasure
    factor: Annotated[float, Meta(gt=1, le=1000)] = 2.0
    windows_hours: Annotated[tuple[Hours, ...], Meta(min_length=1, max_length=8)] = (1, 24)
    baseline_hours: Hours = 7 * 24
    min_runs: Annotated[int, Meta(ge=1)] = 5


class ThresholdRule(BaseRule, frozen=True, kw_only=True, tag="threshold"):
    """Fires when the column `measure` of `report` is above or below a limit."""

    report: str
    measure: str
    above: float | None = None
    below: float | None = None
    by: tuple[str, ...] = ()
    where: dict[str, str] = {}
    hours: Hours = 1
    min_runs: Annotated[int, Meta(ge=1)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = [limit for limit in (self.above, self.below) if limit is not None]
        if len(limits) != 1 or not math.isfinite(limits[0]):
            raise ValueError("set exactly one of `above` and `below`, to a finite number")
        self._validate_against_report()

    @property
    def limit(self) -> float:
        """The value of `above` or `below`, whichever is set."""
        return next(limit for limit in (self.above, self.below) if limit is not None)

    def _validate_against_report(self) -> None:
        """Raise InvalidInputError unless the report supports the rule's groups, filters and measure."""
        _validate_choice("report", self.report, [name for name in REPORTS if name not in UNSUPPORTED_REPORTS])
        report = REPORTS[self.report]
        for group in self.by or report.default_by:
            _validate_choice(
                "group", group, [name for name in report.groups if name not in UNSUPPORTED_GROUPS]
            )
        for name in self.where:
            _validate_choice("filter", name, report.filters)
        if (actor := self.where.get("actor")) and not re.fullmatch(PSEUDONYM_PATTERN, actor):
            raise InvalidInputError(
                "where.actor must be a pseudonym, as shown by `spanledger report usage --by actor`"
            )
        selection = Selection("", where=self.where, by=self.by)
        report.view.build_condition(selection)  # raises for an unknown value of `where.has`
        columns = {column.name: column for column in report.get_columns(selection)}
        measures = [
            name for name, column in columns.items() if column.kind in NUMERIC_KINDS and not column.group
        ]
        _validate_choice("measure", self.measure, measures)
        if self.min_runs > 1 and "runs" not in columns:
            raise InvalidInputError(
                f"min_runs is {self.min_runs}, but the report {self.report} has no column `runs`"
            )
        if columns[self.measure].kind == "rate" and not 0 <= self.limit <= 1:
            raise InvalidInputError(
                f"the limit of the rate {self.measure} must be from 0 to 1, got {self.limit:g}: "
                "write 5% as 0.05"
            )


class FindingsRule(BaseRule, frozen=True, kw_only=True, tag="findings"):
    """Fires when a run has an audit finding."""

    findings: tuple[FindingKind, ...] = ()  # empty for all kinds
    hours: Hours = 1
    settle_seconds: Annotated[float, Meta(ge=0, le=1800)] = 30  # grace period for late records


class VerificationRule(BaseRule, frozen=True, kw_only=True, tag="verification"):
    """Fires when verification of the tenant's audit log fails."""

    every_seconds: Seconds = 3600


class CoverageRule(BaseRule, frozen=True, kw_only=True, tag="coverage"):
    """Fires when a service looks like an agent but yields no audit events, or has gone silent."""

    ignore_services: tuple[str, ...] = ()
    settle_seconds: Annotated[float, Meta(ge=0, le=86400)] = 900  # a run's audit events can arrive last


Rule = RiseRule | ThresholdRule | FindingsRule | VerificationRule | CoverageRule

BUILTIN_RULES: dict[str, dict[str, Any]] = {
    "unknown-tool-errors": {
        "kind": "rise",
        "measure": "unknown_tool_errors",
        "summary": "The rate of runs with unknown tool errors has increased",
        "owner": "sre-on-call",
        "runbook": "Restrict the affected configuration. Check the tool's service, its schema and the "
        "version. Then decide on a rollback. See docs/alerts.md#unknown-tool-errors",
    },
    "false-completions": {
        "kind": "rise",
        "measure": "false_completions",
        "summary": "The rate of runs that report success after a failed check has increased",
        "owner": "sre-on-call",
        "runbook": "Check the agent's completion criteria, then whether the verifier changed or is unstable. "
        "See docs/alerts.md#false-completions",
    },
    "cost": {
        "kind": "rise",
        "measure": "cost",
        "factor": 1.5,
        "summary": "The model cost per run has increased",
        "owner": "sre-on-call",
        "runbook": "Check the model, the number of model calls, the context size, tool retries and human "
        "wait time. See docs/alerts.md#cost",
    },
    "policy-violations": {
        "kind": "findings",
        "summary": "An agent violated a policy, or its audit evidence is inconsistent",
        "owner": "security-on-call",
        "runbook": "Put a legal hold on the runs, review their findings, and stop the agent if the violation "
        "is confirmed. See docs/alerts.md#policy-violations",
    },
    "audit-coverage": {
        "kind": "coverage",
        "summary": "A service's activity may be missing from the audit log",
        "owner": "security-on-call",
        "runbook": "Check that the service is running, that it exports traces and logs, and that its "
        "framework is supported. See docs/alerts.md#audit-coverage",
    },
    "log-verification": {
        "kind": "verification",
        "summary": "Audit log verification failed",
        "owner": "security-on-call",
        "runbook": "Copy the data directory and do not repair it. Verify against a key and a checkpoint "
        "that are stored elsewhere. See docs/alerts.md#log-verification",
    },
}


class AlertSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[alerts]` table. Construction validates every rule."""

    webhook: str = ""
    every_seconds: Seconds = 60
    rules: dict[str, dict[str, Any]] = {}  # by name; for a built-in rule, only the keys to override

    def __post_init__(self) -> None:
        _validate_webhook_url(self.webhook)
        self.get_enabled_rules()

    def get_enabled_rules(self) -> dict[str, Rule]:
        rules = {name: self._parse_rule(name) for name in BUILTIN_RULES | self.rules}
        return {name: rule for name, rule in rules.items() if rule.enabled}

    def _parse_rule(self, name: str) -> Rule:
        if not RULE_NAME_PATTERN.fullmatch(name):
            raise InvalidInputError(
                f"invalid alert rule name {name!r}: use up to 63 lower-case letters, digits, - and _"
            )
        try:
            rule: Rule = convert(BUILTIN_RULES.get(name, {}) | self.rules.get(name, {}), Rule)
        except ValidationError as error:
            raise InvalidInputError(
                f"[alerts.rules.{name}]: {error}{format_validation_hint(error, Rule)}"
            ) from error
        except InvalidInputError as error:
            raise InvalidInputError(f"[alerts.rules.{name}]: {error}") from error
        return rule


def _validate_webhook_url(url: str) -> None:
    """Raise ValueError if `url` is set and invalid. The message omits `url`, which is often a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if url and not (is_valid and url.isprintable() and " " not in url):
        raise ValueError("webhook must be a URL that starts with https:// or http://")


def _validate_choice(setting: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidInputError(
            f"unsupported {setting} {value!r} in an alert rule; use one of: {', '.join(choices)}"
        )
