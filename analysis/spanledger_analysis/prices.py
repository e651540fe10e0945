"""The cost of a model call: the emitter's value, else the `[prices]` settings, else genai-prices.

`find_price_tiers` chooses the rates, and `compute_call_cost` applies them to one call. Reports store the
rates (summaries/price_table.py) and multiply in the view `priced_model_calls`, so that a change of prices
applies to past calls. tests/end_to_end/test_rule_equivalence.py checks that view against this module.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs
lazy from genai_prices.data_snapshot import get_snapshot

from spanledger_common.workers import WorkerProcess
lazy from spanledger_collector.observations import ModelCall

HALF_HOUR_SECONDS = 1800
HALF_HOURS_PER_DAY = 48
LOOKUP_TIMEOUT_SECONDS = 120
_CACHED_QUERIES = 1024


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars per million tokens. `cache_read` and `cache_write` default to `input`."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        if not all(rate is None or 0 <= rate < math.inf for rate in structs.astuple(self)):
            raise ValueError("a price must be a finite, non-negative number of dollars")

    @property
    def rates(self) -> tuple[float, float, float, float]:
        """The rates of input, output, cache reads and cache writes, with the defaults applied."""
        cache_read = self.input if self.cache_read is None else self.cache_read
        cache_write = self.input if self.cache_write is None else self.cache_write
        return self.input, self.output, cache_read, cache_write


type PriceOverrides = Mapping[str, Price]  # by a shell-style pattern for MODEL or PROVIDER/MODEL


class PriceQuery(Struct, frozen=True):
    provider: str
    model: str
    day: int  # since the epoch, in UTC


class PriceTier(Struct, frozen=True):
    """The price of calls with at least `from_tokens` input tokens."""

    price: Price | None  # None if unknown
    from_tokens: int = 0
    half_hour: int = 0  # of the day, from 1; 0 for the whole day
    request: float = 0.0  # dollars per call


def compute_call_cost(call: ModelCall, time_ns: int, overrides: PriceOverrides) -> float | None:
    """Return the cost in dollars of `call`, which started at `time_ns`, or None if it is unknown.

    A call that succeeded and reported no tokens has an unknown cost.
    """
    if call.cost_usd is not None or not (call.failed or call.input_tokens or call.output_tokens):
        return call.cost_usd
    day, half_hour_index = divmod(time_ns // 10**9 // HALF_HOUR_SECONDS, HALF_HOURS_PER_DAY)
    *_, tier = (
        tier
        for tier in find_price_tiers(PriceQuery(call.provider, call.model, day), overrides)
        if tier.half_hour in (0, half_hour_index + 1) and tier.from_tokens <= call.input_tokens
    )
    if tier.price is None:
        return None
    uncached_tokens = max(call.input_tokens - call.cache_read_tokens - call.cache_write_tokens, 0)
    token_counts = uncached_tokens, call.output_tokens, call.cache_read_tokens, call.cache_write_tokens
    return tier.request + math.sumprod(token_counts, tier.price.rates) / 1e6


def find_price_tiers(query: PriceQuery, overrides: PriceOverrides) -> list[PriceTier]:
    """Return the tiers for `query`, in ascending order. Loads genai-prices if `overrides` has no match."""
    return _find_configured_tiers(query, overrides) or _find_list_tiers(query)


def look_up_prices(
    queries: Sequence[PriceQuery], overrides: PriceOverrides
) -> dict[PriceQuery, list[PriceTier]]:
    """Like `find_price_tiers` for each of `queries`, but a temporary worker process loads genai-prices.

    The library takes too much memory for a server to keep. Raises UnavailableError if the worker fails.
    """
    with closing(WorkerProcess("price lookup", _get_worker_handler)) as worker:
        return {
            query: _find_configured_tiers(query, overrides)
            or worker.send_request(query, timeout=LOOKUP_TIMEOUT_SECONDS)
            for query in queries
        }


def _get_worker_handler() -> Callable[[PriceQuery], list[PriceTier]]:
    return _find_list_tiers


def _find_configured_tiers(query: PriceQuery, overrides: PriceOverrides) -> list[PriceTier] | None:
    """Return the price of the longest pattern in `overrides` that matches, or None to use the list price."""
    names = (f"{query.provider}/{query.model}", query.model)
    if patterns := [pattern for pattern in overrides if any(fnmatchcase(name, pattern) for name in names)]:
        return [PriceTier(overrides[max(patterns, key=len)])]
    return None if query.model else [PriceTier(None)]


@lru_cache(_CACHED_QUERIES)
def _find_list_tiers(query: PriceQuery) -> list[PriceTier]:
    try:
        _, model = get_snapshot().find_provider_model(query.model, None, query.provider or None, None)
    except LookupError:
        return [PriceTier(None)]
    slots = range(query.day * HALF_HOURS_PER_DAY, (query.day + 1) * HALF_HOURS_PER_DAY)
    prices = [model.get_prices(datetime.fromtimestamp(slot * HALF_HOUR_SECONDS, UTC)) for slot in slots]
    if all(price is prices[0] for price in prices):
        return _build_tiers(prices[0], 0)
    return [tier for half_hour, price in enumerate(prices, 1) for tier in _build_tiers(price, half_hour)]


def _build_tiers(list_price: Any, half_hour: int) -> list[PriceTier]:
    """Convert a `genai_prices.ModelPrice` that applies in `half_hour`."""
    rates = [
        list_price.input_mtok,
        list_price.output_mtok,
        list_price.cache_read_mtok,
        list_price.cache_write_mtok,
    ]
    if all(rate is None for rate in rates) and any(vars(list_price).values()):
        return [PriceTier(None, half_hour=half_hour)]  # priced by the hour or the page, which are not counted
    thresholds = {tier.start + 1 for rate in rates for tier in getattr(rate, "tiers", ())}
    tiers = []
    for from_tokens in sorted({0, *thresholds}):
        input_rate, output_rate, cache_read_rate, cache_write_rate, thousand_requests_rate = (
            _get_rate(rate, from_tokens) for rate in (*rates, list_price.requests_kcount)
        )
        price = Price(input_rate or 0, output_rate or 0, cache_read_rate, cache_write_rate)
        tiers.append(PriceTier(price, from_tokens, half_hour, (thousand_requests_rate or 0) / 1000))
    return tiers


def _get_rate(rate: Any, input_tokens: int) -> float | None:
    """Return the value of a genai-prices `rate`, which may be tiered, for a call with `input_tokens`."""
    if hasattr(rate, "tiers"):
        rate = next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
    return None if rate is None else float(rate)
