"""Measures the CPU time and memory of process trees."""

import platform
import resource
import threading
from contextlib import suppress
from typing import NamedTuple, Self

import psutil

MIB = 1 << 20


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


def get_children_cpu_seconds() -> float:
    """Return the total CPU time of the child processes that have exited."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class ResourceMonitor:
    """Samples the processes `pids` and their descendants for the duration of a `with` block."""

    def __init__(self, *pids: int, interval_seconds: float = 0.25) -> None:
        self.peak_bytes = 0  # the highest sum of their resident sizes
        self._interval_seconds = interval_seconds
        self._roots = [psutil.Process(pid) for pid in pids]
        self._cpu_seconds_by_pid: dict[int, float] = {}
        self._initial_cpu_seconds = 0.0
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped)

    def __enter__(self) -> Self:
        self._take_sample()
        self._initial_cpu_seconds = sum(self._cpu_seconds_by_pid.values())
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._take_sample()

    @property
    def cpu_seconds(self) -> float:
        """The CPU time used within the block. A process that exited counts up to its last sample."""
        return sum(self._cpu_seconds_by_pid.values()) - self._initial_cpu_seconds

    def _sample_until_stopped(self) -> None:
        while not self._stop_event.wait(self._interval_seconds):
            self._take_sample()

    def _take_sample(self) -> None:
        resident_bytes = 0
        for process in (member for root in self._roots for member in (root, *root.children(recursive=True))):
            with suppress(psutil.NoSuchProcess):
                resident_bytes += process.memory_info().rss
                cpu_times = process.cpu_times()
                self._cpu_seconds_by_pid[process.pid] = cpu_times.user + cpu_times.system
        self.peak_bytes = max(self.peak_bytes, resident_bytes)


def describe_machine() -> str:
    return f"{psutil.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
