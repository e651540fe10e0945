"""Printing text safely. Agents control much of the output, so terminal control sequences are escaped."""

import codecs
import sys
import time
from collections.abc import Iterable
from typing import Self

REDRAW_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 5.0  # between progress lines when standard error is not a terminal


def escape_unprintable(text: str, keep: str = "") -> str:
    """Backslash-escape control, bidirectional and other unprintable characters, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else char.encode("unicode_escape").decode()
        for char in text
    )


def print_line(line: str = "") -> None:
    print(escape_unprintable(line))


def print_document(chunks: Iterable[bytes], *, force_escape: bool = False) -> None:
    """Write `chunks` to standard output. They are escaped only for a terminal or with `force_escape`."""
    if force_escape or sys.stdout.isatty():
        for text in codecs.iterdecode(chunks, "utf-8", errors="backslashreplace"):
            sys.stdout.write("\n".join(escape_unprintable(line, keep="\t") for line in text.split("\n")))
    else:
        sys.stdout.buffer.writelines(chunks)


def print_notice(line: str) -> None:
    """Print `line` to standard error. Use it for anything that is not the command's result."""
    print(escape_unprintable(line), file=sys.stderr, flush=True)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return text such as "1 run" or "1,200 runs". `plural` defaults to `noun` with an "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_size(byte_count: int) -> str:
    return f"{byte_count / (1 << 20):,.1f} MiB"


def truncate_to_seconds(timestamp: str) -> str:
    """Drop the fractional seconds of `timestamp`, which must be RFC 3339 in UTC with a fraction."""
    return timestamp.partition(".")[0] + "Z"


class ProgressReporter:
    """A rate-limited progress line on standard error. Nothing is printed during the first interval."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._is_terminal = sys.stderr.isatty()
        self._interval = REDRAW_INTERVAL_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS
        self._next_print_time = time.monotonic() + self._interval
        self._needs_clearing = False

    def __call__(self, completed: int, total: int | None = None) -> None:
        self.show_status(
            f"{completed:,} of {total:,} ({completed / total:.0%})" if total else f"{completed:,}"
        )

    def show_status(self, status: str) -> None:
        if time.monotonic() < self._next_print_time:
            return
        self._next_print_time = time.monotonic() + self._interval
        line = escape_unprintable(f"{self._label}: {status}")
        print(f"\r\x1b[K{line}" if self._is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
        self._needs_clearing = self._is_terminal

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._needs_clearing:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
