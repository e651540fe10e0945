import asyncio
import threading

import pytest

from spanledger_collector.ingest.group_commit import GroupCommit
from spanledger_common.errors import UnavailableError


def test_items_queued_during_commit_share_next_batch_and_do_not_block_other_queue():
    batches, started, resume = [], threading.Event(), threading.Event()

    def commit_batch(queue_key, items):
        if queue_key == "slow":
            batches.append(items)
            started.set()
            assert resume.wait(20)
        return [item * 10 for item in items]

    async def commit_items():
        futures = [group_commit.commit_item("slow", 1)]
        assert started.wait(20)
        futures += [group_commit.commit_item("slow", item) for item in (2, 3)]
        assert await group_commit.commit_item("other", 4) == 40
        assert not any(future.done() for future in futures)
        resume.set()
        return await asyncio.gather(*futures)

    group_commit = GroupCommit("test", commit_batch, thread_count=2)
    assert asyncio.run(commit_items()) == [10, 20, 30]
    assert batches == [[1], [2, 3]]
    group_commit.close()


def test_busy_queue_yields_its_thread_to_waiting_queue():
    commit_order, started, resume = [], threading.Event(), threading.Event()

    def commit_batch(queue_key, items):
        started.set()
        assert resume.wait(20)
        commit_order.append(queue_key)
        return items

    async def commit_items():
        futures = [group_commit.commit_item("busy", 1)]
        assert started.wait(20)
        futures += [group_commit.commit_item(queue_key, 2) for queue_key in ("busy", "waiting")]
        resume.set()
        await asyncio.gather(*futures)

    group_commit = GroupCommit("test", commit_batch, thread_count=1)
    asyncio.run(commit_items())
    assert commit_order == ["busy", "waiting", "busy"]
    group_commit.close()


def test_commit_item_raises_returned_or_raised_error_and_rejects_after_close():
    def commit_batch(queue_key, items):
        if items == ["raised"]:
            raise OSError("raised")
        return [OSError(item) for item in items]

    async def commit_items():
        for item in ("raised", "returned"):
            with pytest.raises(OSError, match=item):
                await group_commit.commit_item("key", item)
        group_commit.close()
        with pytest.raises(UnavailableError, match="shutting down"):
            await group_commit.commit_item("key", "late")

    group_commit = GroupCommit("test", commit_batch, thread_count=1)
    asyncio.run(commit_items())
