"""Evaluates one tenant's alert rules, verifies its log, and delivers its notifications."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

from spanledger_analysis.alerts.coverage import evaluate_coverage_rule
from spanledger_analysis.alerts.findings import FindingsEvaluator
from spanledger_analysis.alerts.model import AlertStatus, Breach, Notification, RuleResult, RuleState
from spanledger_analysis.alerts.rises import evaluate_rise_rule
from spanledger_analysis.alerts.rules import (
    AlertSettings,
    CoverageRule,
    FindingsRule,
    RiseRule,
    Rule,
    ThresholdRule,
    VerificationRule,
)
from spanledger_analysis.alerts.state import AlertStateStore, VerificationResult
from spanledger_analysis.alerts.thresholds import evaluate_threshold_rule
from spanledger_analysis.alerts.webhook import build_webhook_payload, post_webhook
from spanledger_collector.services import ServiceProblem
from spanledger_common.errors import SpanledgerError, UnavailableError
from spanledger_common.retry import Backoff
from spanledger_server.alerting.verifier import BackgroundVerifier, CachedVerdict
from spanledger_server.console_urls import build_run_url
from spanledger_server.consumers.summaries import SummaryProjector
from spanledger_server.data_directory import DataDir
from spanledger_server.telemetry_store import BacklogTimeoutError, TelemetryStore
from spanledger_server.tenants import TenantManager

DELIVERY_BACKOFF = Backoff(initial_seconds=1, max_seconds=300)
FIRST_VERIFICATION_DELAY_SECONDS = 300  # after start-up, and after an inconclusive verification
# Upper limit of a cached result's TTL. Rows can expire, which changes `ok` to `no_data`.
MAX_RESULT_TTL_SECONDS = 3600
# Idle time as a multiple of the last verification's duration. It limits a log to 10% of a core.
VERIFICATION_IDLE_FACTOR = 9

logger = logging.getLogger(__name__)

_NON_PRIMARY_RESULT = RuleResult((), "no_data", "The first collector evaluates this rule.")
_BACKLOG_DETAIL = "The summaries have a backlog, so the latest runs have not been evaluated."


class AlertMonitor:
    """The alerts of one tenant.

    Evaluation, verification and delivery run in separate threads, which share only `_state_lock`.
    """

    def __init__(
        self,
        tenant: str,
        settings: AlertSettings,
        data_dir: DataDir,
        tenants: TenantManager,
        telemetry: TelemetryStore,
        summaries: SummaryProjector,
        list_service_problems: Callable[[], list[ServiceProblem]],
        *,
        console_url: str,
        is_primary: bool,
    ) -> None:
        self._tenant = tenant
        self._settings = settings
        self._log_directory = data_dir.logs_directory / tenant
        self._tenants = tenants
        self._telemetry = telemetry
        self._summaries = summaries
        self._list_service_problems = list_service_problems
        self._console_url = console_url
        self._is_primary = is_primary
        self._rules = self._settings.get_enabled_rules()
        self._verification_rules = {
            name: rule for name, rule in self._rules.items() if isinstance(rule, VerificationRule)
        }
        self._query_rules = {
            name: rule
            for name, rule in self._rules.items()
            if not isinstance(rule, VerificationRule | CoverageRule)
        }
        self._findings_evaluators = {
            name: FindingsEvaluator(rule)
            for name, rule in self._rules.items()
            if isinstance(rule, FindingsRule)
        }
        self._state_store = AlertStateStore(data_dir.state_directory / "alerts" / f"{tenant}.json")
        self._state_lock = threading.Lock()
        self._evaluation_lock = threading.Lock()
        self._verification_lock = threading.Lock()
        self._delivery_lock = threading.Lock()
        self._results: dict[str, RuleResult] = {}
        self._last_step_count = -1  # the tenant's summary step count at the last evaluation
        # By rule name: the monotonic time until which its result is valid if no telemetry arrives.
        self._result_expiry_times: dict[str, float] = {}
        self._cached_verdict: CachedVerdict | None = None
        self._retry_times: dict[str, float] = {}  # by notification id
        self._start_time = self._last_evaluation_time = time.monotonic()
        self._has_evaluated = False

    def evaluate_rules_if_due(self) -> None:
        if time.monotonic() - self._last_evaluation_time >= self._settings.every_seconds:
            self.evaluate_rules(all_rules=False)

    def evaluate_rules(self, *, all_rules: bool = True) -> None:
        """Evaluate every rule except those of the kind `verification`, and update the alert state.

        If `all_rules` is false, skip each rule whose result neither new runs nor elapsed time can have
        changed.
        """
        with self._evaluation_lock:
            now = datetime.now(UTC)
            try:
                results = self._compute_results(all_rules, now)
            except SpanledgerError as error:
                results = dict.fromkeys(self._query_rules, RuleResult((), "error", str(error)))
                self._result_expiry_times.clear()
            finally:
                self._last_evaluation_time = time.monotonic()
            results |= self._evaluate_coverage_rules(now)
            if results or not self._has_evaluated:
                self._apply_results(results, now)
            self._has_evaluated = True

    def _evaluate_coverage_rules(self, now: datetime) -> dict[str, RuleResult]:
        """Return the results that have changed. These rules read the ingest counters, not ClickHouse."""
        results = {
            name: evaluate_coverage_rule(rule, self._list_service_problems(), now)
            if self._is_primary
            else _NON_PRIMARY_RESULT
            for name, rule in self._rules.items()
            if isinstance(rule, CoverageRule)
        }
        return {name: result for name, result in results.items() if result != self._results.get(name)}

    def _compute_results(self, all_rules: bool, now: datetime) -> dict[str, RuleResult]:
        # Only the primary evaluates rules. Otherwise every collector would send each alert.
        if not (self._query_rules and self._is_primary):
            return {} if self._has_evaluated else dict.fromkeys(self._query_rules, _NON_PRIMARY_RESULT)
        projector, start_time = self._summaries, time.monotonic()
        if (
            all_rules
            or projector.step_counts[self._tenant] != self._last_step_count
            or not projector.is_idle(self._tenant)
        ):
            try:
                self._summaries.wait_for_summaries(self._tenant)
            except BacklogTimeoutError:
                self._result_expiry_times.clear()
                return {name: self._evaluate_rule_during_backlog(name, now) for name in self._query_rules}
        if (step_count := projector.step_counts[self._tenant]) != self._last_step_count or all_rules:
            self._last_step_count = step_count
            self._result_expiry_times.clear()
        due_rule_names = [
            name
            for name in self._query_rules
            if self._result_expiry_times.get(name, start_time) <= start_time
        ]
        results = {name: self._evaluate_rule(name, now) for name in due_rule_names}
        for name, result in results.items():
            self._result_expiry_times[name] = start_time + min(result.ttl_seconds, MAX_RESULT_TTL_SECONDS)
        return results

    def _evaluate_rule(self, name: str, now: datetime) -> RuleResult:
        clickhouse, rule = self._telemetry.start_clickhouse(), self._query_rules[name]
        firing_groups = self._state_store.get_firing_groups(name)
        try:
            if isinstance(rule, RiseRule):
                return evaluate_rise_rule(clickhouse, self._tenant, rule, firing_groups, now)
            if isinstance(rule, ThresholdRule):
                return evaluate_threshold_rule(clickhouse, self._tenant, rule, firing_groups, now)
            last_check_time = self._state_store.state.checked.get(name, now)
            return self._findings_evaluators[name].evaluate_rule(
                clickhouse, self._tenant, firing_groups, last_check_time, now
            )
        except SpanledgerError as error:
            return RuleResult((), "error", str(error))

    def _evaluate_rule_during_backlog(self, name: str, now: datetime) -> RuleResult:
        """Evaluate rule `name` on incomplete summaries. They can show a breach, except of a `below` limit."""
        rule = self._query_rules[name]
        if isinstance(rule, ThresholdRule) and rule.below is not None:
            return RuleResult((), "behind", _BACKLOG_DETAIL)
        result = self._evaluate_rule(name, now)
        return result if result.status == "error" else RuleResult(result.breaches, "behind", _BACKLOG_DETAIL)

    def verify_log_if_due(self, verifier: BackgroundVerifier) -> None:
        """Verify the log with `verifier` if the shortest interval of the verification rules has elapsed."""
        if not self._verification_rules:
            return
        interval_seconds = min(rule.every_seconds for rule in self._verification_rules.values())
        initial_delay_seconds, last_verification = (
            min(interval_seconds, FIRST_VERIFICATION_DELAY_SECONDS),
            self._state_store.state.verified,
        )
        if time.monotonic() - self._start_time < initial_delay_seconds:
            return
        if last_verification:
            delay_seconds = max(
                initial_delay_seconds if last_verification.result.status == "error" else interval_seconds,
                VERIFICATION_IDLE_FACTOR * last_verification.seconds,
            )
            if timedelta() <= datetime.now(UTC) - last_verification.time < timedelta(seconds=delay_seconds):
                return
        self._run_verification(verifier, self._cached_verdict)

    def verify_log(self) -> None:
        """Verify the whole log now, ignoring any cached verdict."""
        with closing(BackgroundVerifier()) as verifier:
            self._run_verification(verifier, None)

    def _run_verification(self, verifier: BackgroundVerifier, previous_verdict: CachedVerdict | None) -> None:
        with self._verification_lock:
            start_time = time.monotonic()
            self._cached_verdict = verifier.verify_log(self._log_directory, previous_verdict)
            verdict, now = self._cached_verdict.verdict, datetime.now(UTC)
            if verdict.status == "failed":
                result = RuleResult((Breach("", verdict.problem),))
            elif verdict.status == "ok":
                detail = f"{verdict.size:,} entries verified at {now:%Y-%m-%d %H:%M} UTC."
                result = RuleResult(detail=detail, cleared={"": detail})
            else:
                result = RuleResult((), "error", verdict.problem)
            with self._state_lock:
                self._state_store.state.verified = VerificationResult(
                    now, time.monotonic() - start_time, result
                )
            self._apply_results({}, now)

    def _apply_results(self, results: dict[str, RuleResult], now: datetime) -> None:
        """Apply `results` and the last verification result to the alert state, and save it."""
        with self._state_lock:
            if verification := self._state_store.state.verified:
                results |= dict.fromkeys(self._verification_rules, verification.result)
            for name, result in results.items():
                if result.status == "error" and result != self._results.get(name):
                    logger.warning(
                        "the alert %s cannot be evaluated for %s: %s", name, self._tenant, result.detail
                    )
                self._state_store.apply_result(
                    name, self._rules[name], result, now, announce=bool(self._get_webhook_url(name))
                )
            self._results |= results
            self._state_store.retain_rules(self._rules, now)
            self._state_store.save_state()

    def deliver_notifications(self) -> None:
        with self._delivery_lock:
            if self._state_store.state.outbox:
                self._send_due_notifications()

    def _send_due_notifications(self) -> None:
        """Send each notification whose retry time has passed. After a failure, skip the rest for that URL."""
        with self._state_lock:
            self._state_store.remove_erased_runs(self._is_erased)
            notifications = self._state_store.get_next_notifications(datetime.now(UTC))
            self._state_store.save_state()
        failed_urls = set()
        for notification in sorted(notifications, key=lambda notification: notification.attempts):
            url = self._get_webhook_url(notification.rule)
            if (
                url not in failed_urls
                and time.monotonic() >= self._retry_times.get(notification.id, 0)
                and not self._send_notification(url, notification)
            ):
                failed_urls.add(url)

    def _send_notification(self, url: str, notification: Notification) -> bool:
        """Post `notification` to `url`, and return whether it succeeded. A failure schedules a retry."""
        try:
            if not url:
                raise UnavailableError("the rule no longer has a webhook")
            post_webhook(url, build_webhook_payload(notification, self._tenant, self._build_run_link))
        except UnavailableError as error:
            if str(error) != notification.error:
                logger.warning(
                    "the alert %s was not delivered, and will be retried: %s", notification.rule, error
                )
            notification.attempts, notification.error = notification.attempts + 1, str(error)
            self._retry_times[notification.id] = time.monotonic() + DELIVERY_BACKOFF.get_delay(
                notification.attempts
            )
            return False
        self._retry_times.pop(notification.id, None)
        with self._state_lock:
            self._state_store.state.outbox.remove(notification)
            self._state_store.save_state()
        return True

    def list_statuses(self, *, wait: bool = True) -> list[AlertStatus]:
        """Return each rule's status. With `wait`, first evaluate the rules if they never have been."""
        if wait and not self._has_evaluated:
            self.evaluate_rules()
        with self._state_lock:
            return [
                status
                for name, rule in self._rules.items()
                for status in self._iter_rule_statuses(name, rule)
            ]

    def _iter_rule_statuses(self, name: str, rule: Rule) -> Iterator[AlertStatus]:
        is_verification = name in self._verification_rules
        detail = "The log has not been verified" if is_verification else "The rule has not been evaluated"
        result = self._results.get(name) or RuleResult((), "no_data", f"{detail} yet.")
        undelivered = [
            notification for notification in self._state_store.state.outbox if notification.rule == name
        ]
        build_status = partial(
            AlertStatus,
            name,
            rule.summary or name,
            rule.owner,
            rule.runbook,
            has_webhook=bool(self._get_webhook_url(name)),
            undelivered=len(undelivered),
            delivery_error=next(
                (notification.error for notification in undelivered if notification.error), ""
            ),
        )
        firing_groups = self._state_store.get_firing_groups(name)
        breaches = {group: Breach(group, result.detail) for group in firing_groups}
        breaches |= {breach.group: breach for breach in result.breaches}
        for group, breach in sorted(breaches.items()):
            examples = tuple(run_id for run_id in breach.examples if not self._is_erased(run_id))
            state: RuleState = "firing" if group in firing_groups else "pending"
            yield build_status(
                state, group, firing_groups.get(group), breach.detail, breach.version, examples
            )
        if not breaches:
            yield build_status(result.status, detail=result.detail)

    def _get_webhook_url(self, name: str) -> str:
        return (self._rules[name].webhook if name in self._rules else "") or self._settings.webhook

    def _build_run_link(self, run_id: str) -> str:
        return self._console_url + build_run_url(self._tenant, run_id)

    def _is_erased(self, run_id: str) -> bool:
        try:
            return self._tenants.get_log(self._tenant).is_erased(run_id)
        except SpanledgerError:
            return True  # the log cannot be opened, so assume that the run may be erased
