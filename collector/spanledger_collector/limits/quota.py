"""A tenant's hard limits. Its sampling budget is separate, in `sampling.budget`."""

import threading
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_common.errors import UnavailableError

BURST_SECONDS = 10


class QuotaSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A tenant's `[quota]` table."""

    records_per_second: Annotated[float, Meta(gt=0)] = 500_000
    # For spans and logs. The tenant's share of the spool also applies.
    spool_bytes: Annotated[int, Meta(gt=0)] | None = None


class RateLimiter:
    """A token bucket that is charged after a request is decoded, once its record count is known."""

    def __init__(self, records_per_second: float, now: float) -> None:
        self._records_per_second = records_per_second
        self._zero_balance_time = now - BURST_SECONDS  # when the balance is zero; in the future, a deficit
        self._lock = threading.Lock()

    def check_limit(self, now: float) -> None:
        """Raise UnavailableError if the balance is negative at the monotonic time `now`."""
        if self._zero_balance_time > now:
            raise UnavailableError(
                f"the tenant is over its limit of {self._records_per_second:,.0f} records a second "
                "(quota.records_per_second); send again shortly"
            )

    def charge_records(self, record_count: int, now: float) -> None:
        with self._lock:
            self._zero_balance_time = (
                max(self._zero_balance_time, now - BURST_SECONDS) + record_count / self._records_per_second
            )
