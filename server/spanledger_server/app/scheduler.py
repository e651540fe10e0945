"""Runs the server's periodic jobs. `root.list_periodic_jobs` lists them."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from spanledger_common.errors import SpanledgerError

SHUTDOWN_TIMEOUT_SECONDS = 2.0

logger = logging.getLogger(__name__)


class PeriodicJob(NamedTuple):
    name: str
    function: Callable[[], None]
    interval_seconds: float  # from the end of one run to the start of the next
    initial_delay_seconds: float


@contextmanager
def run_periodic_jobs(jobs: Iterable[PeriodicJob]) -> Iterator[None]:
    """Run each of `jobs` in its own thread, so that a slow job delays no other, until the block exits.

    A job that raises runs again after its interval. Consecutive identical errors are logged once.
    """
    stop = threading.Event()
    threads = [
        threading.Thread(target=_run_job, args=(job, stop), name=job.name, daemon=True) for job in jobs
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())


def _run_job(job: PeriodicJob, stop: threading.Event) -> None:
    delay, last_error = job.initial_delay_seconds, None
    while not stop.wait(delay):
        delay = job.interval_seconds
        try:
            job.function()
            last_error = None
        except Exception as error:
            if stop.is_set():  # its components were closed during the run; it resumes at the next start
                return
            if repr(error) != last_error:
                is_expected = isinstance(error, SpanledgerError | OSError)
                logger.warning("%s failed: %s", job.name, error, exc_info=not is_expected)
            last_error = repr(error)
