"""Admission control for each tenant: bytes in memory, records a second, and the sampling budget."""

import threading
import time

from spanledger_collector.limits.fairness import CapacityPool
from spanledger_collector.limits.memory import TRIM_THRESHOLD_BYTES, trim_heap
from spanledger_collector.limits.quota import RateLimiter
from spanledger_collector.processing.pipeline import PreparedRequest
from spanledger_collector.sampling.budget import SamplingBudget, SamplingRates
from spanledger_collector.tenants import TenantProfile
from spanledger_common.errors import UnavailableError

# After a peak, the heap is trimmed once two consecutive polls find usage below TRIM_THRESHOLD_BYTES.
_TRIM_POLL_SECONDS = 0.5


class InFlightLimiter:
    """Limits the bytes of the requests that are in memory. Thread-safe."""

    def __init__(self, limit_bytes: int, max_request_bytes: int) -> None:
        """`limit_bytes` is raised if one tenant's share of it could not hold `max_request_bytes`."""
        self._pool = CapacityPool.create_with_tenant_capacity(limit_bytes, max_request_bytes)
        self._condition = threading.Condition()
        self._is_closing = False
        self._is_trim_scheduled = False

    def reserve_bytes(self, tenant: str, size: int) -> None:
        """Raise UnavailableError if `size` exceeds what is left of the share of `tenant`, or at shutdown."""
        with self._condition:
            if self._is_closing:
                raise UnavailableError("the collector is shutting down")
            if not self._pool.has_capacity(tenant, size):
                raise UnavailableError("the collector is busy; send again shortly")
            self._pool.add_usage(tenant, size)
            if self._pool.total_usage >= TRIM_THRESHOLD_BYTES and not self._is_trim_scheduled:
                self._schedule_trim(was_below_threshold=False)

    def release_bytes(self, tenant: str, size: int) -> None:
        with self._condition:
            self._pool.add_usage(tenant, -size)
            self._condition.notify_all()

    def close(self, timeout_seconds: float) -> None:
        """Reject new reservations, and wait up to `timeout_seconds` for the release of the current ones."""
        with self._condition:
            self._is_closing = True
            self._condition.wait_for(lambda: not self._pool.total_usage, timeout_seconds)

    def _schedule_trim(self, was_below_threshold: bool) -> None:
        self._is_trim_scheduled = True
        timer = threading.Timer(_TRIM_POLL_SECONDS, self._trim_if_idle, [was_below_threshold])
        timer.daemon = True
        timer.start()

    def _trim_if_idle(self, was_below_threshold: bool) -> None:
        with self._condition:
            is_below_threshold = self._pool.total_usage < TRIM_THRESHOLD_BYTES
            if not (is_below_threshold and was_below_threshold):
                self._schedule_trim(is_below_threshold)
                return
            self._is_trim_scheduled = False
        trim_heap()


class TenantLimiter:
    """One tenant's rates. Above its quota, requests are rejected; above its budget, spans are sampled."""

    def __init__(self, profile: TenantProfile) -> None:
        now = time.monotonic()
        self.profile = profile
        self._rate_limiter = RateLimiter(profile.quota.records_per_second, now)
        self._budget = None if profile.sampling.keep_all else SamplingBudget(profile.sampling, now)

    def check_rate_limit(self) -> None:
        self._rate_limiter.check_limit(time.monotonic())

    def get_sampling_rates(self) -> SamplingRates:
        return self._budget.compute_rates(time.monotonic()) if self._budget else {}

    def charge_request(self, prepared: PreparedRequest, is_sampled: bool) -> None:
        """Charge the records of `prepared` to the quota and, if `is_sampled`, its spans to the budget."""
        now, stats = time.monotonic(), prepared.stats
        self._rate_limiter.charge_records(stats.accepted + stats.rejected_records, now)
        if self._budget and is_sampled and prepared.span_counts:
            self._budget.charge_spans(prepared.span_counts, now)
