"""Garbage collector tuning for worker processes."""

import gc

_ALLOCATIONS_PER_COLLECTION = 100_000


def collect_garbage_rarely() -> None:
    """Raise the collection threshold, in a worker whose batches allocate many objects and few cycles."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
