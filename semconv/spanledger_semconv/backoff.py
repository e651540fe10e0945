"""Exponential backoff. It is in this package because the outbox needs it and can import no other."""

import random
from dataclasses import dataclass

_MAX_EXPONENT = 64  # keeps the power finite after any number of failures


@dataclass(frozen=True)
class Backoff:
    """A delay that starts at `initial_seconds` and grows by `factor` with each failure, up to `max_seconds`.

    `jitter` is the largest fraction by which a delay is randomly shortened.
    """

    initial_seconds: float
    max_seconds: float
    factor: float = 2.0
    jitter: float = 0.0

    def get_delay(self, failure_count: int) -> float:
        """Return the seconds to wait after `failure_count` consecutive failures, counted from 1."""
        delay = self.initial_seconds * self.factor ** min(failure_count - 1, _MAX_EXPONENT)
        return min(delay, self.max_seconds) * (1 - self.jitter * random.random())
