"""Divides a tenant's span budget among its task families. It uses only counts, never a trace's randomness."""

import math
import threading

from msgspec import Struct

from spanledger_collector.sampling.settings import SamplingSettings

MAX_FAMILIES = 256  # further families share one rate
OVERFLOW_FAMILY = "\0"  # the name under which they share it
_MAX_DEFICIT_SECONDS = 2  # limits the token deficit, so sampling stops this soon after an overload does
_RECENT_SECONDS = 10  # the time constants of two exponentially decaying counts
_BASELINE_SECONDS = 600
_DECAY_INTERVAL_SECONDS = 0.25  # the shortest interval between two decay steps
_MIN_DEMAND_SECONDS = 0.05
# A family's error rate is elevated if its recent errors exceed the baseline both by this factor and by this
# many standard deviations. It then gets this many shares of the budget in place of one.
_ELEVATED_FACTOR = 2
_ELEVATED_DEVIATIONS = 3
_ELEVATED_SHARES = 4

# By family: one span in this many is kept. A family that is not listed has the rate of OVERFLOW_FAMILY.
type SamplingRates = dict[str, int]


class SpanCounts(Struct, array_like=True, gc=False):
    spans: float = 0
    errors: float = 0

    def apply_decay(self, factor: float) -> None:
        self.spans *= factor
        self.errors *= factor


class _FamilyLoad(Struct, gc=False):
    recent: SpanCounts
    baseline: SpanCounts  # includes `recent`
    demand: float = 0  # the decayed span count since the token bucket was last full

    def compute_share_count(self) -> int:
        recent, baseline = self.recent, self.baseline
        expected = recent.spans * (baseline.errors - recent.errors + 1) / (baseline.spans - recent.spans + 1)
        is_elevated = recent.errors > max(
            _ELEVATED_FACTOR * expected, expected + _ELEVATED_DEVIATIONS * expected**0.5
        )
        return _ELEVATED_SHARES if is_elevated else 1


class SamplingBudget:
    """A token bucket determines whether the tenant is over budget, and recent demand determines the rates.

    Every span is charged, sampled or not, so a constant overload gets a constant rate. Times are seconds.
    """

    def __init__(self, settings: SamplingSettings, now: float) -> None:
        self._spans_per_second = settings.spans_per_second
        self._max_tokens = self._tokens = settings.spans_per_second * settings.burst_seconds
        self._families: dict[str, _FamilyLoad] = {}
        self._demand_seconds = 0.0
        self._refill_time = self._decay_time = now
        self._lock = threading.Lock()

    def compute_rates(self, now: float) -> SamplingRates:
        """Return each family's sampling rate at `now`, or no rates if the tenant is within its budget."""
        with self._lock:
            self._advance_time(now)
            if self._tokens >= 0:
                return {}
            seconds = max(self._demand_seconds + now - self._decay_time, _MIN_DEMAND_SECONDS)
            demands = [
                (name, family.demand / seconds, family.compute_share_count())
                for name, family in self._families.items()
            ]
        # Weighted max-min fairness: in order of demand, a family's unused allocation passes to the rest.
        rates, remaining_budget, remaining_shares = (
            {},
            self._spans_per_second,
            sum(shares for *_, shares in demands),
        )
        for name, demand, shares in sorted(demands, key=lambda entry: entry[1] / entry[2]):
            allocation = remaining_budget * shares / remaining_shares
            rates[name] = max(math.ceil(demand / allocation), 1)
            remaining_budget, remaining_shares = (
                remaining_budget - min(demand, allocation),
                remaining_shares - shares,
            )
        return rates

    def charge_spans(self, span_counts: dict[str, SpanCounts], now: float) -> None:
        """Charge one request's `span_counts`, by family, to the budget."""
        with self._lock:
            self._advance_time(now)
            if self._tokens >= self._max_tokens:
                self._demand_seconds = self._decay_time - now
                for family in self._families.values():
                    family.demand = 0
            for name, counts in span_counts.items():
                family = self._families.get(name) or self._add_family(name)
                family.demand += counts.spans
                for total in (family.recent, family.baseline):
                    total.spans += counts.spans
                    total.errors += counts.errors
            spans = sum(counts.spans for counts in span_counts.values())
            # After a very large request, the deficit must last until the sender's next one.
            min_tokens = min(self._tokens, -_MAX_DEFICIT_SECONDS * self._spans_per_second, -2 * spans)
            self._tokens = max(self._tokens - spans, min_tokens)

    def _add_family(self, name: str) -> _FamilyLoad:
        if len(self._families) >= MAX_FAMILIES:
            name = OVERFLOW_FAMILY
        return self._families.setdefault(name, _FamilyLoad(SpanCounts(), SpanCounts()))

    def _advance_time(self, now: float) -> None:
        """Refill the token bucket and decay the counts up to `now`, and forget idle families."""
        self._tokens = min(
            self._tokens + max(now - self._refill_time, 0) * self._spans_per_second, self._max_tokens
        )
        self._refill_time = max(now, self._refill_time)
        if (elapsed := now - self._decay_time) < _DECAY_INTERVAL_SECONDS:
            return
        self._decay_time = now
        recent_decay = math.exp(-elapsed / _RECENT_SECONDS)
        baseline_decay = math.exp(-elapsed / _BASELINE_SECONDS)
        self._demand_seconds = self._demand_seconds * recent_decay + _RECENT_SECONDS * (1 - recent_decay)
        is_full = len(self._families) >= MAX_FAMILIES
        for name, family in list(self._families.items()):
            family.demand *= recent_decay
            family.recent.apply_decay(recent_decay)
            family.baseline.apply_decay(baseline_decay)
            if (family.recent if is_full else family.baseline).spans < 0.1:
                del self._families[name]
