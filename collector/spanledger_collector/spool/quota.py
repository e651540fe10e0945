"""The spool's usage by tenant. Detail and summary rows have separate capacities, which tenants share."""

from collections.abc import Iterable

from msgspec import Struct

from spanledger_collector.limits.fairness import CapacityPool
from spanledger_collector.spool.frames import Frame

DETAIL_BLOCKS = frozenset({"spans", "logs", "held", "held_traces"})  # the blocks that may be shed
_FRAMING_BYTES = 64  # the most overhead that a block has in a frame, apart from the tenant's name


class TenantUsage(Struct, array_like=True, gc=False):
    """Compressed bytes of one tenant's rows."""

    tenant: str
    detail_bytes: int
    summary_bytes: int


def compute_frame_usage(frame: Frame) -> TenantUsage:
    usage = TenantUsage(frame.tenant, 0, 0)
    for name, block in frame.blocks.items():
        size = len(block.data) + len(frame.tenant) + _FRAMING_BYTES
        if name in DETAIL_BLOCKS:
            usage.detail_bytes += size
        else:
            usage.summary_bytes += size
    return usage


def sum_usage_by_tenant(usages: Iterable[TenantUsage]) -> list[TenantUsage]:
    totals: dict[str, TenantUsage] = {}
    for usage in usages:
        total = totals.setdefault(usage.tenant, TenantUsage(usage.tenant, 0, 0))
        total.detail_bytes += usage.detail_bytes
        total.summary_bytes += usage.summary_bytes
    return list(totals.values())


class SpoolQuota:
    def __init__(self, detail_bytes: int, summary_bytes: int) -> None:
        self._detail_pool, self._summary_pool = CapacityPool(detail_bytes), CapacityPool(summary_bytes)

    def has_detail_capacity(self, usage: TenantUsage, quota: int | None) -> bool:
        """Return whether `usage` fits in the shared capacity, and in the tenant's `quota` if it has one."""
        within_quota = (
            quota is None or self._detail_pool.usage_by_tenant[usage.tenant] + usage.detail_bytes <= quota
        )
        return within_quota and self._detail_pool.has_capacity(usage.tenant, usage.detail_bytes)

    def has_summary_capacity(self, usage: TenantUsage) -> bool:
        return not usage.summary_bytes or self._summary_pool.has_capacity(usage.tenant, usage.summary_bytes)

    def has_capacity_for_new_tenant(self, usage: TenantUsage) -> bool:
        """Return whether the summary bytes of `usage` would fit for a tenant with nothing in the spool."""
        return self._summary_pool.has_capacity("/", usage.summary_bytes)  # "/" is not a valid tenant name

    def reserve_capacity(self, usages: Iterable[TenantUsage], sign: int = 1) -> None:
        for usage in usages:
            self._detail_pool.add_usage(usage.tenant, sign * usage.detail_bytes)
            self._summary_pool.add_usage(usage.tenant, sign * usage.summary_bytes)

    def release_capacity(self, usages: Iterable[TenantUsage]) -> None:
        self.reserve_capacity(usages, -1)
