"""The worker pool over which a large log is verified and checked."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from typing import Any

from spanledger_common.spill_file import SpillFile
from spanledger_common.workers import WorkerPool, WorkerProcess, collect_garbage_rarely

MAX_WORKERS = 8

type WorkerPoolGetter = Callable[[], WorkerPool[Any]]


@contextmanager
def open_worker_pool(spill_file: SpillFile) -> Iterator[WorkerPoolGetter]:
    """Yield a function that returns the pool. A request is a picklable function without parameters.

    The workers inherit `spill_file`, which must be on disk for that. The pool is therefore created by the
    first call, so that a small log needs no temporary file.
    """
    with ExitStack() as stack:

        @cache
        def get_pool() -> WorkerPool[Any]:
            descriptor = spill_file.spill_to_disk()
            create_worker = partial(WorkerProcess, "audit worker", _create_handler, pass_fds=[descriptor])
            worker_count = min(os.cpu_count() or 1, MAX_WORKERS)
            return stack.enter_context(closing(WorkerPool(worker_count, create_worker)))

        yield get_pool


def _create_handler() -> Callable[..., Any]:
    collect_garbage_rarely()
    return operator.call
