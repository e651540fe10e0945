"""A pool and a queue in which no tenant can starve another."""

from collections import Counter, deque

# A tenant may use this multiple of the free capacity: 7/8 of a pool alone, and a second one 7/8 of the rest.
_MAX_USED_TO_FREE_RATIO = 7


class CapacityPool:
    """Capacity that tenants share, of which each must leave some free. Not thread-safe."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total_usage = 0
        self.usage_by_tenant: Counter[str] = Counter()

    @classmethod
    def create_with_tenant_capacity(cls, limit: int, tenant_capacity: int) -> CapacityPool:
        """Return a pool of at least `limit`, in which a lone tenant can use `tenant_capacity`."""
        return cls(max(limit, tenant_capacity + tenant_capacity // _MAX_USED_TO_FREE_RATIO + 1))

    def has_capacity(self, tenant: str, size: int) -> bool:
        return self.usage_by_tenant[tenant] + size <= _MAX_USED_TO_FREE_RATIO * (
            self.limit - self.total_usage - size
        )

    def add_usage(self, tenant: str, size: int) -> None:
        """Add `size` to the usage of `tenant`, without a check. A negative `size` releases capacity."""
        self.total_usage += size
        self.usage_by_tenant[tenant] += size


class FairQueue[Item]:
    """A fair queue: pops the oldest item of the tenant with the lowest served cost. Not thread-safe."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[tuple[int, Item]]] = {}
        self._served_costs: Counter[str] = Counter()
        self._virtual_time = 0  # the served cost of the last tenant served, before its item

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put_item(self, tenant: str, cost: int, item: Item) -> None:
        # An idle tenant accumulates no credit.
        self._served_costs[tenant] = max(self._served_costs[tenant], self._virtual_time)
        self._queues.setdefault(tenant, deque()).append((cost, item))

    def pop_item(self) -> Item:
        tenant = min(self._queues, key=self._served_costs.__getitem__)
        cost, item = self._queues[tenant].popleft()
        if not self._queues[tenant]:
            del self._queues[tenant]
        self._virtual_time = self._served_costs[tenant]
        self._served_costs[tenant] += cost
        return item
