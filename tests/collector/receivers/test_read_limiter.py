import asyncio

from spanledger_collector.receivers import read_limiter
from spanledger_common.errors import UnavailableError


def test_read_limiter_times_out_stalled_read_and_keeps_slot_for_other_tenant(monkeypatch):
    monkeypatch.setattr(read_limiter, "CONTENDED_READ_TIMEOUT_SECONDS", 0.05)
    limiter, completion_order = read_limiter.ReadLimiter(3), []

    async def read(tenant, name, seconds):
        try:
            async with limiter.acquire_slot(tenant):
                await asyncio.sleep(seconds)
            completion_order.append(name)
        except UnavailableError:
            completion_order.append(f"{name} rejected")

    async def run_reads():
        slow_reads = read("a", "first", 0.3), read("a", "stalled", 60)
        await asyncio.gather(*slow_reads, read("a", "waiting", 0), read("b", "other", 0))

    asyncio.run(run_reads())
    assert completion_order == ["other", "stalled rejected", "waiting", "first"]
