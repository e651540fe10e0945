import pytest

from spanledger_collector.limits.quota import RateLimiter
from spanledger_common.errors import UnavailableError


def test_rate_limiter_allows_burst_then_enforces_rate():
    limiter = RateLimiter(100, now=0)
    limiter.charge_records(1000, now=0)
    limiter.check_limit(0)
    limiter.charge_records(200, now=0)
    with pytest.raises(UnavailableError, match="100 records a second"):
        limiter.check_limit(1.9)
    limiter.check_limit(2)
