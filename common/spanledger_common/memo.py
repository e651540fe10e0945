"""A bounded cache whose hit costs one dict lookup, for loops that run once per attribute."""

from collections.abc import Callable

_ENTRY_BYTES = 100


class BoundedCache[K, V](dict[K, V]):
    """`cache[key]` is `compute(key)`. A full cache is cleared, so keys that occur once cannot accumulate.

    `capacity` limits the number of entries or, if `weigh` is given, the sum of `weigh(key)`.
    """

    __slots__ = ("_capacity", "_compute", "_total_weight", "_weigh")

    def __init__(
        self, compute: Callable[[K], V], capacity: int, weigh: Callable[[K], int] | None = None
    ) -> None:
        self._compute = compute
        self._capacity = capacity
        self._weigh = weigh
        self._total_weight = 0

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        weight = self._weigh(key) if self._weigh else 1
        self._total_weight += weight
        if self._total_weight > self._capacity:
            self.clear()
            self._total_weight = weight
        if weight <= self._capacity:
            self[key] = value
        return value


def estimate_text_bytes(text: str) -> int:
    """Estimate the memory of a cache entry whose key is `text`."""
    return len(text) + _ENTRY_BYTES


def estimate_keys_bytes(keys: tuple[str, ...]) -> int:
    return sum(map(len, keys)) + _ENTRY_BYTES * (1 + len(keys))
