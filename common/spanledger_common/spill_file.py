"""An append-only byte buffer that moves from memory to an unnamed temporary file as it grows."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from spanledger_common.errors import UnavailableError

MAX_MEMORY_BYTES = 16 << 20


class SpillFile:
    """Keeps up to MAX_MEMORY_BYTES in memory, and everything in a temporary file beyond that.

    A process and its workers can all append to it and read it. It is pickled as its file descriptor, so
    start each worker that receives it with `pass_fds=[spill_file.spill_to_disk()]`. Only the process that
    created it closes it. It is not thread-safe.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self._memory = bytearray()
        self._descriptor = descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def append_bytes(self, data: bytes) -> int:
        """Append `data` and return its offset."""
        if self._descriptor is None and len(self._memory) + len(data) <= MAX_MEMORY_BYTES:
            self._memory += data
            return len(self._memory) - len(data)
        with _translate_write_errors(), open(self.spill_to_disk(), "wb", closefd=False) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # the processes share one file offset
            try:
                offset = file.seek(0, os.SEEK_END)
                file.write(data)
                file.flush()
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN)
        return offset

    def read(self, offset: int, length: int) -> bytes:
        if self._descriptor is None:
            return bytes(self._memory[offset : offset + length])
        return os.pread(self._descriptor, length, offset)

    def spill_to_disk(self) -> int:
        """Move the content to the temporary file if it is still in memory, and return the file descriptor."""
        if self._descriptor is None:
            with _translate_write_errors(), tempfile.TemporaryFile() as file:
                file.write(self._memory)
                file.flush()
                self._descriptor = os.dup(file.fileno())
            self._memory.clear()
        return self._descriptor

    def __reduce__(self) -> tuple[type[SpillFile], tuple[int]]:
        if self._descriptor is None:
            raise TypeError("cannot pickle a SpillFile that is closed or still in memory")
        return SpillFile, (self._descriptor,)


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"cannot write a temporary file ({error.strerror}): set TMPDIR to a directory with free space"
        ) from error
