"""A tenant's firing alerts and undelivered notifications, which are saved in one atomic write."""

import logging
import uuid
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, json, structs

from spanledger_analysis.alerts.model import Breach, Notification, RuleResult
from spanledger_analysis.alerts.rules import Rule
from spanledger_common.errors import CorruptDataError, UnavailableError
from spanledger_common.state_files import read_state_file, write_state_file

FORMAT_VERSION = 1
MAX_FIRING_GROUPS = 100  # per rule: agents choose their service names, and could flood a webhook
MAX_PENDING_NOTIFICATIONS = 10_000
DELIVERY_TIMEOUT = timedelta(days=3)

logger = logging.getLogger(__name__)


class FiringAlert(Struct):
    """An alert that is firing. It copies the rule's text, so it can resolve after the rule is removed."""

    since: datetime
    summary: str
    owner: str
    runbook: str
    announced: bool = False  # whether a notification was queued, which needs a webhook


class VerificationResult(Struct):
    """The latest verification of the audit log."""

    time: datetime
    seconds: float  # the duration of the verification
    result: RuleResult = field(name="reading")


class AlertState(Struct):
    """The content of the state file."""

    format: int = FORMAT_VERSION
    firing: dict[str, dict[str, FiringAlert]] = {}  # by rule and group
    checked: dict[str, datetime] = {}  # by rule: the last evaluation without a backlog
    verified: VerificationResult | None = None
    outbox: list[Notification] = []


class AlertStateStore:
    """The `AlertState` in the file `path`. Not thread-safe.

    Call `save_state` before sending a notification, so that a restart does not create it again.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.state = (
                read_state_file(path, AlertState, FORMAT_VERSION, version_key="format") or AlertState()
            )
        except CorruptDataError as error:
            raise CorruptDataError(f"{error}. Delete the file to reset the alert state") from error
        self._saved_json = json.encode(self.state)

    def save_state(self) -> None:
        """Write the state if it has changed.

        A write error is only logged, because a full disk must not suppress alerts. The next call retries.
        Until a write succeeds, a restart can repeat notifications.
        """
        if (state_json := json.encode(self.state)) == self._saved_json:
            return
        try:
            write_state_file(self._path, self.state)
        except UnavailableError as error:
            logger.warning("cannot save the alert state: %s", error)
        else:
            self._saved_json = state_json

    def get_firing_groups(self, rule_name: str) -> dict[str, datetime]:
        """Return the start time of each firing alert of `rule_name`, by group."""
        return {group: alert.since for group, alert in self.state.firing.get(rule_name, {}).items()}

    def apply_result(
        self, rule_name: str, rule: Rule, result: RuleResult, now: datetime, *, announce: bool
    ) -> None:
        """Fire and resolve the alerts of `rule` according to `result`.

        A firing notification is queued once for each alert, and only if `announce` is true.
        """
        if result.status == "error":
            return
        self.state.checked.setdefault(rule_name, now)
        alerts = self.state.firing.setdefault(rule_name, {})
        breaches = {breach.group: breach for breach in result.breaches if breach.settled}
        if result.status != "behind":
            self.state.checked[rule_name] = now
            for group in sorted(alerts.keys() - breaches.keys()):
                self._resolve_alert(
                    rule_name, group, result.cleared.get(group, "The rule's condition is no longer met."), now
                )
        for group, breach in breaches.items():
            if group not in alerts and len(alerts) < MAX_FIRING_GROUPS:
                alerts[group] = FiringAlert(now, rule.summary or rule_name, rule.owner, rule.runbook)
                logger.warning("the alert %s is firing for %r: %s", rule_name, group, breach.detail)
            if announce and group in alerts and not alerts[group].announced:
                alerts[group].announced = True
                self._enqueue_notification("firing", rule_name, alerts[group], breach, now)

    def retain_rules(self, rule_names: Collection[str], now: datetime) -> None:
        """Resolve the alerts and delete the state of every rule that is not in `rule_names`."""
        for rule_name in self.state.firing.keys() - set(rule_names):
            for group in list(self.state.firing[rule_name]):
                self._resolve_alert(rule_name, group, "The rule was removed or disabled.", now)
            del self.state.firing[rule_name], self.state.checked[rule_name]

    def get_next_notifications(self, now: datetime) -> list[Notification]:
        """Return the oldest queued notification of each alert, so that they are delivered in order.

        First drops notifications that exceed DELIVERY_TIMEOUT or MAX_PENDING_NOTIFICATIONS.
        """
        outbox = self.state.outbox
        while outbox and (len(outbox) > MAX_PENDING_NOTIFICATIONS or now - outbox[0].time > DELIVERY_TIMEOUT):
            dropped = outbox.pop(0)
            logger.error(
                "dropped the undelivered %s notification of the alert %s: %s",
                dropped.status,
                dropped.rule,
                dropped.error,
            )
        oldest_by_alert: dict[tuple[str, str], Notification] = {}
        for notification in outbox:
            oldest_by_alert.setdefault((notification.rule, notification.breach.group), notification)
        return list(oldest_by_alert.values())

    def remove_erased_runs(self, is_erased: Callable[[str], bool]) -> None:
        """Remove the run ids for which `is_erased` is true from the queued notifications."""
        for notification in self.state.outbox:
            examples = tuple(run for run in notification.breach.examples if not is_erased(run))
            notification.breach = structs.replace(notification.breach, examples=examples)

    def _resolve_alert(self, rule_name: str, group: str, detail: str, now: datetime) -> None:
        alert = self.state.firing[rule_name].pop(group)
        logger.info("the alert %s is resolved for %r", rule_name, group)
        if alert.announced:
            self._enqueue_notification("resolved", rule_name, alert, Breach(group, detail), now)

    def _enqueue_notification(
        self,
        status: Literal["firing", "resolved"],
        rule_name: str,
        alert: FiringAlert,
        breach: Breach,
        now: datetime,
    ) -> None:
        notification = Notification(
            id=uuid.uuid4().hex,
            status=status,
            rule=rule_name,
            summary=alert.summary,
            owner=alert.owner,
            runbook=alert.runbook,
            breach=breach,
            started=alert.since,
            time=now,
        )
        self.state.outbox.append(notification)
