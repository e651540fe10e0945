"""Storage, in memory or on disk, for events that the collector has not yet acknowledged."""

import itertools
import os
from pathlib import Path
from typing import Protocol

MAX_MEMORY_BYTES = 128 << 20


class OutboxFull(OSError):
    """The in-memory outbox has reached MAX_MEMORY_BYTES. As with a full disk, the event is not recorded."""


class EventStorage(Protocol):
    """Encoded events by `OutboxEvent.name`. Writing an existing name replaces its event."""

    def list_names(self) -> list[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, data: bytes) -> None: ...

    def remove_event(self, name: str) -> None: ...

    def close(self) -> None: ...


class MemoryStorage:
    """Stores up to MAX_MEMORY_BYTES of events, which are lost when the process exits."""

    def __init__(self) -> None:
        self._events: dict[str, bytes] = {}
        self._used_bytes = 0

    def list_names(self) -> list[str]:
        return list(self._events)

    def read(self, name: str) -> bytes:
        return self._events[name]

    def write(self, name: str, data: bytes) -> None:
        # Replacing a staged event is exempt from the limit, so an effect that has started can always finish.
        if name not in self._events and self._used_bytes + len(data) > MAX_MEMORY_BYTES:
            raise OutboxFull(
                f"in-memory outbox is full: {len(self._events)} unacknowledged audit events use "
                f"{self._used_bytes} of {MAX_MEMORY_BYTES} bytes; check the OTLP endpoint and token, "
                "or pass a directory as Recorder(outbox=...)"
            )
        self._used_bytes += len(data) - len(self._events.get(name, b""))
        self._events[name] = data

    def remove_event(self, name: str) -> None:
        self._used_bytes -= len(self._events.pop(name))

    def close(self) -> None:
        pass


class DiskStorage:
    """Stores one file per event under `root`, which several processes can share.

    Each instance locks its own subdirectory, `process-N`, and on start adopts the events in every unlocked
    one.
    """

    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for index in itertools.count():
            self._directory = root / f"process-{index}"
            self._directory.mkdir(mode=0o700, exist_ok=True)
            if (descriptor := _try_lock_directory(self._directory)) is not None:
                self._lock_descriptor = descriptor
                break
        for directory in root.glob("process-*"):
            self._adopt_orphaned_events(directory)
        for partial_path in self._directory.glob("*.partial"):
            partial_path.unlink()
        for directory in (self._directory, root, root.parent):
            _fsync_directory(directory)

    def list_names(self) -> list[str]:
        return sorted(path.stem for path in self._directory.glob("*.event"))

    def read(self, name: str) -> bytes:
        return self._get_event_path(name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        """Write `data` atomically and fsync it.

        A crash before this returns leaves any earlier version intact.
        """
        partial_path = self._directory / f"{name}.partial"
        with partial_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(self._get_event_path(name))
        os.fsync(self._lock_descriptor)

    def remove_event(self, name: str) -> None:
        self._get_event_path(name).unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self._lock_descriptor)

    def _get_event_path(self, name: str) -> Path:
        return self._directory / f"{name}.event"

    def _adopt_orphaned_events(self, directory: Path) -> None:
        """Move the events in `directory` to this instance's directory, unless `directory` is locked."""
        if (descriptor := _try_lock_directory(directory)) is not None:
            try:
                for path in directory.glob("*.event"):
                    path.replace(self._get_event_path(path.stem))
            finally:
                os.close(descriptor)


def _try_lock_directory(directory: Path) -> int | None:
    """Return a descriptor that holds an exclusive lock on `directory`, or None if it is already locked."""
    import fcntl  # imported here because Windows lacks it, and only the disk outbox needs it

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _fsync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
