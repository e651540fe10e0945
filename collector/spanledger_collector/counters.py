"""Counts accepted, rejected and withheld telemetry. Exporters hide rejections, so `status` shows them."""

import logging
import threading
import time
from collections.abc import Collection, Mapping
from copy import deepcopy
from pathlib import Path

import msgspec
from msgspec import Struct

from spanledger_collector.privacy.names import is_key_name
from spanledger_collector.records import Signal
from spanledger_collector.services import ServiceCounters, ServiceStats
from spanledger_common.errors import CorruptDataError, UnavailableError
from spanledger_common.state_files import read_state_file, write_state_file

FORMAT_VERSION = 2  # version 1 has no services, and can have prose among its withheld keys
MAX_COUNTER_KEYS = 500  # for each of a tenant's maps; further keys are counted under OVERFLOW_KEY
OVERFLOW_KEY = "(others)"

logger = logging.getLogger(__name__)


class RequestStats(Struct):
    """The counts of one request. The maps are keyed by reason, attribute key, dialect or service."""

    accepted: int = 0
    rejected: dict[str, int] = {}
    repaired: dict[str, int] = {}
    withheld: dict[str, int] = {}
    dialect_failures: dict[str, int] = {}
    services: dict[str, ServiceStats] = {}

    @property
    def rejected_records(self) -> int:
        return sum(self.rejected.values())


class RejectionCount(Struct):
    token_id: str
    reason: str
    unit: str  # "records", or "requests" if requests were rejected as a whole
    count: int = 0
    last: float = 0  # seconds since the epoch


class TenantCounters(Struct):
    requests: int = 0
    spans: int = 0
    logs: int = 0
    metrics_not_stored: int = 0
    audit_events: int = 0
    audit_duplicates: int = 0
    last_received: float | None = None  # seconds since the epoch
    refusals: list[RejectionCount] = []
    repaired: dict[str, int] = {}
    withheld: dict[str, int] = {}
    dialect_failures: dict[str, int] = {}
    unknown_records: int = 0  # look like an agent's, and have a shape that no dialect reads
    services: dict[str, ServiceCounters] = {}  # those that have sent audit events or an agent's records


class CountersSnapshot(Struct):
    """The format of the counters file."""

    version: int = FORMAT_VERSION
    tenants: dict[str, TenantCounters] = {}


class IngestCounters:
    """Totals since the data directory was created. A crash loses the counts since `save_counters`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()  # orders the writes, so that `_lock` is not held during I/O
        self._update_count = self._saved_update_count = 0
        self._is_save_failing = False
        try:
            self._state = read_state_file(path, CountersSnapshot, FORMAT_VERSION) or CountersSnapshot()
        except CorruptDataError:
            self._state = CountersSnapshot()  # the file is not fsynced, so a power loss can leave it empty
        if self._state.version < FORMAT_VERSION:
            self._migrate_state()

    def record_stored_request(self, tenant: str, token_id: str, signal: Signal, stats: RequestStats) -> None:
        with self._lock:
            counters = self._get_for_update(tenant)
            counters.requests += 1
            counters.last_received = time.time()
            if signal is Signal.TRACES:
                counters.spans += stats.accepted
            elif signal is Signal.LOGS:
                counters.logs += stats.accepted
            else:
                counters.metrics_not_stored += stats.accepted
            _add_counts(counters.repaired, stats.repaired)
            _add_counts(counters.withheld, stats.withheld)
            _add_counts(counters.dialect_failures, stats.dialect_failures)
            for service, service_stats in stats.services.items():
                counters.unknown_records += service_stats.unknown_records
                _add_service_stats(counters.services, service, service_stats, counters.last_received)
            for reason, record_count in stats.rejected.items():
                _add_rejection(counters.refusals, RejectionCount(token_id, reason, "records", record_count))

    def record_audit_events(self, tenant: str, event_count: int, duplicate_count: int) -> None:
        with self._lock:
            counters = self._get_for_update(tenant)
            counters.audit_events += event_count
            counters.audit_duplicates += duplicate_count

    def record_rejection(self, tenant: str, token_id: str, reason: str) -> None:
        """Count a request that was rejected as a whole."""
        with self._lock:
            _add_rejection(
                self._get_for_update(tenant).refusals, RejectionCount(token_id, reason, "requests", 1)
            )

    def erase_matching_keys(self, tenant: str, texts: Collection[str]) -> None:
        """Remove each key and reason that contains one of `texts`, such as an erased id, and save."""
        folded_texts = [text.casefold() for text in texts]

        def contains_erased_text(key: str) -> bool:
            return any(text in key.casefold() for text in folded_texts)

        with self._lock:
            counters = self._get_for_update(tenant)
            counters.refusals = [
                rejection for rejection in counters.refusals if not contains_erased_text(rejection.reason)
            ]
            for key in list(filter(contains_erased_text, counters.withheld)):
                _add_counts(counters.withheld, {OVERFLOW_KEY: counters.withheld.pop(key)})
            for service in list(filter(contains_erased_text, counters.services)):
                del counters.services[service]
        self._write_if_changed()  # an erasure is not complete unless this succeeds

    def get_snapshot(self) -> CountersSnapshot:
        with self._lock:
            encoded = msgspec.json.encode(self._state)
        return msgspec.json.decode(encoded, type=CountersSnapshot)

    def get_services(self, tenant: str) -> dict[str, ServiceCounters]:
        """Return a copy of the counters of each of the services of `tenant`."""
        with self._lock:
            return deepcopy(self._state.tenants.get(tenant, TenantCounters()).services)

    def save_counters(self) -> None:
        """Save the counters if possible. No acknowledgement depends on them, so an error is only logged."""
        try:
            self._write_if_changed()
            self._is_save_failing = False
        except UnavailableError as error:
            if not self._is_save_failing:
                logger.warning("cannot save the ingest counters: %s", error)
            self._is_save_failing = True

    def _migrate_state(self) -> None:
        self._state.version = FORMAT_VERSION
        for tenant in self._state.tenants:
            withheld = self._get_for_update(tenant).withheld
            for key in [key for key in withheld if not is_key_name(key)]:
                _add_counts(withheld, {OVERFLOW_KEY: withheld.pop(key)})

    def _write_if_changed(self) -> None:
        with self._save_lock:
            if (update_count := self._update_count) != self._saved_update_count:
                write_state_file(self._path, self.get_snapshot(), fsync=False)
                self._saved_update_count = update_count

    def _get_for_update(self, tenant: str) -> TenantCounters:
        """Return the counters of `tenant`, and mark them as unsaved. Hold `_lock`."""
        self._update_count += 1
        tenants = self._state.tenants
        return tenants.get(tenant) or tenants.setdefault(tenant, TenantCounters())


def _add_counts(totals: dict[str, int], counts: Mapping[str, int]) -> None:
    for key, count in counts.items():
        if key not in totals and len(totals) >= MAX_COUNTER_KEYS:
            key = OVERFLOW_KEY
        totals[key] = totals.get(key, 0) + count


def _add_service_stats(
    services: dict[str, ServiceCounters], service: str, stats: ServiceStats, now: float
) -> None:
    """Add `stats` to `service`. A new one displaces the least recently seen if `services` is full."""
    if service not in services:
        if not (stats.audit_events or stats.agent_records or stats.unknown_records):
            return
        if len(services) >= MAX_COUNTER_KEYS:
            del services[min(services, key=lambda name: services[name].last_received)]
        services[service] = ServiceCounters(now, now)
    services[service].add_request(stats, now)


def _add_rejection(rejections: list[RejectionCount], rejection: RejectionCount) -> None:
    """Merge `rejection` into `rejections`, which keeps the MAX_COUNTER_KEYS most recent, newest last."""
    for existing in rejections:
        if (existing.token_id, existing.reason, existing.unit) == (
            rejection.token_id,
            rejection.reason,
            rejection.unit,
        ):
            rejection.count += existing.count
            rejections.remove(existing)
            break
    rejection.last = time.time()
    rejections.append(rejection)
    del rejections[:-MAX_COUNTER_KEYS]
