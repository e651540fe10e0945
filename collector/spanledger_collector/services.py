"""Tracks what each service sends, and detects the services whose activity the audit log is missing."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

_HOUR_SECONDS = 3600
_DAY_SECONDS = 24 * _HOUR_SECONDS
_WEEK_SECONDS = 7 * _DAY_SECONDS

SERVICE_TTL_SECONDS = 60 * _DAY_SECONDS  # a service that has sent nothing for this long is forgotten
# For a service that has had audit events, how many agent records must follow the last, and for how long.
_AUDIT_GAP_RECORDS = 50
_AUDIT_GAP_SECONDS = _DAY_SECONDS
_MIN_ACTIVE_DAYS = 3  # a service with fewer days of audit events was a trial, and is never silent
_MIN_HISTORY_SECONDS = 2 * _WEEK_SECONDS  # long enough to include a weekend
_DEFAULT_SILENCE_SECONDS = 5 * _DAY_SECONDS  # without that history; longer than a four-day weekend
_MIN_SILENCE_SECONDS = _HOUR_SECONDS
_MAX_SILENCE_SECONDS = 30 * _DAY_SECONDS
_SILENCE_FACTOR = 3  # times the longest recent gap
_GAP_HISTORY_WEEKS = 4


class ServiceStats(Struct):
    """The counts of one service in one request."""

    records: int = 0
    audit_events: int = 0
    agent_records: int = 0  # look like an agent's, and yield no audit event
    unknown_records: int = 0  # look like an agent's, and have a shape that no dialect reads


class ServiceCounters(Struct):
    """The totals of one service. Times are seconds since the epoch, by the collector's clock."""

    first_received: float
    last_received: float
    records: int = 0
    audit_events: int = 0
    unknown_records: int = 0
    active_days: int = 0  # UTC days with an audit event
    last_audit_event: float = 0
    # The agent records since the last audit event, and when the first and the last of them arrived.
    unaudited_records: int = 0
    first_unaudited: float = 0
    last_unaudited: float = 0
    longest_gaps: dict[int, float] = {}  # seconds between two requests, by week since the epoch

    def add_request(self, stats: ServiceStats, now: float) -> None:
        week, gap_seconds = int(now // _WEEK_SECONDS), now - self.last_received
        if week not in self.longest_gaps:
            self.longest_gaps = dict(sorted(self.longest_gaps.items())[-_GAP_HISTORY_WEEKS:])
        self.longest_gaps[week] = max(self.longest_gaps.get(week, 0), gap_seconds)
        self.last_received = now
        self.records += stats.records
        self.audit_events += stats.audit_events
        self.unknown_records += stats.unknown_records
        if stats.audit_events:
            self.active_days += now // _DAY_SECONDS != self.last_audit_event // _DAY_SECONDS
            self.last_audit_event, self.unaudited_records = now, 0
        elif stats.agent_records:
            if not self.unaudited_records:
                self.first_unaudited = now
            self.unaudited_records += stats.agent_records
            self.last_unaudited = now

    def compute_silence_limit(self) -> float:
        """Return the number of seconds without a request after which the service is silent."""
        limit_seconds = _SILENCE_FACTOR * max(self.longest_gaps.values(), default=0)
        has_history = self.last_received - self.first_received >= _MIN_HISTORY_SECONDS
        minimum_seconds = _MIN_SILENCE_SECONDS if has_history else _DEFAULT_SILENCE_SECONDS
        return min(max(limit_seconds, minimum_seconds), _MAX_SILENCE_SECONDS)


class ServiceProblem(Struct, frozen=True):
    """A service whose activity the audit log may be missing."""

    service: str
    problem: Literal["no_audit_events", "silent"]
    since: datetime
    detail: str  # contains no text from telemetry


def iter_service_problems(
    services: Mapping[str, ServiceCounters], now: float, *, has_peers: bool
) -> Iterator[ServiceProblem]:
    """Yield the problems of `services` at `now`, in seconds since the epoch, in order of name.

    If `has_peers` is true, no service is silent, because it may be sending to another collector.
    """
    for name, counters in sorted(services.items()):
        idle_seconds, limit_seconds = now - counters.last_received, counters.compute_silence_limit()
        if idle_seconds > SERVICE_TTL_SECONDS:
            continue
        if not has_peers and counters.active_days >= _MIN_ACTIVE_DAYS and idle_seconds > limit_seconds:
            detail = (
                f"No telemetry for {idle_seconds / _HOUR_SECONDS:,.1f} h. "
                f"The limit for this service is {limit_seconds / _HOUR_SECONDS:,.1f} h."
            )
            yield ServiceProblem(name, "silent", datetime.fromtimestamp(counters.last_received, UTC), detail)
        elif _lacks_audit_events(counters, now):
            detail = (
                f"Records that look like an agent's, with no audit event: {counters.unaudited_records:,}."
            )
            since = datetime.fromtimestamp(counters.first_unaudited, UTC)
            yield ServiceProblem(name, "no_audit_events", since, detail)


def _lacks_audit_events(counters: ServiceCounters, now: float) -> bool:
    if not counters.unaudited_records or now - counters.last_unaudited > _WEEK_SECONDS:
        return False
    unaudited_seconds = counters.last_unaudited - counters.first_unaudited
    return not counters.audit_events or (
        unaudited_seconds >= _AUDIT_GAP_SECONDS and counters.unaudited_records >= _AUDIT_GAP_RECORDS
    )
