"""Carries the result of a run's check from the summary step that joined it to the later check step."""

import threading
from collections import defaultdict
from collections.abc import Iterable

_PAGE_SIZE = 4096


class PassedEntries:
    """The indexes in one log of the events whose runs had no finding when they were last joined.

    This is a thread-safe cache of one byte per entry. An entry that it lacks is joined again.
    """

    def __init__(self) -> None:
        self._pages: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE_SIZE))
        self._start_index = 0
        self._lock = threading.Lock()

    def record_results(self, passed_indexes: Iterable[int], other_indexes: Iterable[int]) -> None:
        """Add `passed_indexes`, and remove `other_indexes`."""
        with self._lock:
            for indexes, has_passed in ((passed_indexes, True), (other_indexes, False)):
                for index in indexes:
                    if index >= self._start_index:
                        self._pages[index // _PAGE_SIZE][index % _PAGE_SIZE] = has_passed

    def exclude_passed(self, indexes: Iterable[int]) -> list[int]:
        with self._lock:
            return [index for index in indexes if not self._pages[index // _PAGE_SIZE][index % _PAGE_SIZE]]

    def discard_before(self, start_index: int) -> None:
        """Free the pages below `start_index`, and ignore later results for those entries."""
        with self._lock:
            self._start_index = start_index
            for page_number in [number for number in self._pages if number < start_index // _PAGE_SIZE]:
                del self._pages[page_number]
