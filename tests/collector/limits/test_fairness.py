from spanledger_collector.limits.fairness import CapacityPool, FairQueue


def test_capacity_pool_leaves_capacity_for_next_tenant():
    pool = CapacityPool(6400)
    for tenant in "ab":
        for _ in range(pool.limit):
            if pool.has_capacity(tenant, 1):
                pool.add_usage(tenant, 1)
    assert pool.usage_by_tenant == {"a": 5600, "b": 700}
    assert pool.has_capacity("c", 80)
    assert CapacityPool.create_with_tenant_capacity(10, 1000).has_capacity("a", 1000)


def test_fair_queue_alternates_by_cost_and_gives_idle_tenant_no_credit():
    queue = FairQueue()
    for _ in range(20):
        queue.put_item("large", 30, "L")
    assert [queue.pop_item() for _ in range(10)] == ["L"] * 10
    for _ in range(20):
        queue.put_item("small", 10, "s")
    assert "".join(queue.pop_item() for _ in range(11)) == "sssLsssLsss"
