"""Rule results, alert statuses and notifications."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from msgspec import Struct, field

MAX_EXAMPLES = 3

type RuleState = Literal["firing", "pending", "ok", "no_data", "behind", "error"]


class Breach(Struct, frozen=True):
    """A group, such as a service, that meets a rule's condition."""

    group: str
    detail: str  # trusted text only: strings from telemetry belong in the other fields
    examples: tuple[str, ...] = ()  # run ids
    version: str = ""  # the most frequent version among the affected runs
    settled: bool = True  # if false, the alert is pending and does not fire yet


class RuleResult(Struct, frozen=True):
    """The result of one evaluation of a rule. The statuses `behind` and `error` resolve no alert."""

    breaches: tuple[Breach, ...] = ()
    status: Literal["ok", "no_data", "behind", "error"] = field(name="otherwise", default="ok")
    detail: str = ""
    cleared: Mapping[str, str] = {}  # by group: replaces the default detail of its resolution
    # Without new runs, no alert of the rule can fire or resolve for this long.
    ttl_seconds: float = field(name="holds_seconds", default=0)


class AlertStatus(Struct, frozen=True):
    """The state of a rule, or of one of its groups, as the API returns it."""

    rule: str
    summary: str
    owner: str
    runbook: str
    state: RuleState
    group: str = ""
    since: datetime | None = None
    detail: str = ""
    version: str = ""
    examples: tuple[str, ...] = ()
    has_webhook: bool = False
    undelivered: int = 0
    delivery_error: str = ""


class Notification(Struct):
    """An alert's state change that is queued for delivery to a webhook."""

    id: str
    status: Literal["firing", "resolved"]
    rule: str
    summary: str
    owner: str
    runbook: str
    breach: Breach
    started: datetime
    time: datetime
    attempts: int = 0
    error: str = ""
