"""Tunes glibc's allocator. By default, a process would stay at the size of its largest request."""

import ctypes

from spanledger_collector.limits.settings import MIB

TRIM_THRESHOLD_BYTES = 8 * MIB  # the smallest peak after which the heap is trimmed

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def trim_heap() -> None:
    """Return freed memory to the operating system."""
    if _IS_GLIBC:
        _libc.malloc_trim(0)


def configure_allocator() -> None:
    """Retain enough freed memory for a typical request, which would otherwise page-fault all of it again."""
    if _IS_GLIBC:
        _libc.mallopt(_M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
        _libc.mallopt(_M_MMAP_THRESHOLD, TRIM_THRESHOLD_BYTES // 2)
