"""Passes keep decisions from one collector's buffer to its peers', as hashed keys and never as ids."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from spanledger_storage.schema.blocks import encode_rows
from spanledger_storage.schema.rows import EMPTY_BLOCK, KeepDecisionRow, RequestRows

_MAX_MARKS = 100_000

type FeedCursor = tuple[str, int]  # a feed's id, and the number of marks that it has published


class KeepDecisionBatch(Struct):
    marks: list[tuple[str, int]]  # pairs of tenant and key
    until: FeedCursor


class DecisionFeed:
    """A buffer's latest marks. Each instance has a new id, which invalidates the cursors of earlier ones."""

    def __init__(self, marks: Iterable[tuple[str, int]]) -> None:
        self._feed_id = os.urandom(8).hex()
        self._marks = deque(marks, _MAX_MARKS)
        self._published_count = len(self._marks)

    def publish_marks(self, tenant: str, marks: set[int]) -> None:
        self._marks += ((tenant, mark) for mark in marks)
        self._published_count += len(marks)

    def read_since(self, cursor: FeedCursor) -> KeepDecisionBatch:
        """Return the marks after `cursor`, newest first, or all marks if `cursor` is from another feed."""
        feed_id, read_count = cursor
        unread_count = self._published_count - read_count if feed_id == self._feed_id else None
        return KeepDecisionBatch(
            list(islice(reversed(self._marks), unread_count)), (self._feed_id, self._published_count)
        )


def build_keep_decision_rows(batch: KeepDecisionBatch) -> list[RequestRows]:
    """Convert a peer's `batch` to spool rows, which the buffer then ingests like local keep decisions."""
    now, rows_by_tenant = time.time_ns(), defaultdict(list)
    for tenant, mark in batch.marks:
        rows_by_tenant[tenant].append(KeepDecisionRow(tenant, now, "", "", mark))
    empty_blocks = (EMPTY_BLOCK, EMPTY_BLOCK, EMPTY_BLOCK, EMPTY_BLOCK)
    return [
        RequestRows(tenant, os.urandom(16), *empty_blocks, alarms=encode_rows(rows))
        for tenant, rows in rows_by_tenant.items()
    ]
