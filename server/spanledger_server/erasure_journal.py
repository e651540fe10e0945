"""The journal of erasures that have not reached every store yet."""

import os
import time
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from spanledger_common.files import fsync_path, translate_os_errors
from spanledger_server.data_directory import DataDir
from spanledger_server.state_envelope import load_state, save_state


class ErasureRequest(Struct, kw_only=True):
    """An erasure of a run or a person. A sweep reapplies every erasure that the log records.

    The encoded field names are stored in the journal and sent to peers.
    """

    tenant: str
    kind: Literal["run", "person", "sweep"]
    name: str = ""  # the run id or the person's name
    by: str = ""
    reason: str = ""
    # The run's trace ids or the person's identifiers, which the log no longer has once erased.
    identifiers: set[str] = field(default_factory=set, name="known")
    run_ids: set[str] = set()  # of the person's runs, which the log no longer attributes once erased
    holds: list[int] = []  # indexes of the legal holds that already applied when the request was made
    id: str = field(default_factory=lambda: f"{time.time_ns()}-{os.urandom(4).hex()}")


class ErasureTargets(Struct):
    """What one collector associates with a request, for the fields of the same names in ErasureRequest."""

    identifiers: set[str]
    run_ids: set[str]
    has_records: bool


class ErasureJournal:
    """Stores each pending request in its own file, and overwrites that file with zeros on removal."""

    def __init__(self, data_dir: DataDir) -> None:
        self._directory = data_dir.state_directory / "erasures"

    def add_request(self, request: ErasureRequest) -> None:
        save_state(self._get_path(request), request)

    def add_sweep(self, tenant: str) -> None:
        self.add_request(ErasureRequest(tenant=tenant, kind="sweep"))

    def count_pending(self, tenant: str) -> int:
        return len(list(self._directory.glob(f"{tenant}.*.json")))

    def list_pending(self) -> list[ErasureRequest]:
        """Return the pending requests of all tenants, oldest first."""
        requests = (load_state(path, ErasureRequest) for path in self._directory.glob("*.json"))
        return sorted(filter(None, requests), key=lambda request: request.id)

    def remove_request(self, request: ErasureRequest) -> None:
        with translate_os_errors(self._directory):
            path = self._get_path(request)
            _shred_file(path.rename(path.with_suffix(".done")))

    def remove_incomplete_files(self) -> None:
        """Remove the files that a crash left partly written or removed. Call this before `add_request`."""
        for path in self._directory.glob("*"):
            if path.suffix != ".json":
                _shred_file(path)

    def _get_path(self, request: ErasureRequest) -> Path:
        return self._directory / f"{request.tenant}.{request.id}.json"


def _shred_file(path: Path) -> None:
    """Overwrite `path` with zeros and delete it, durably."""
    fsync_path(path.parent)  # so that a crash cannot leave zeros under the old name
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    fsync_path(path)
    path.unlink()
    fsync_path(path.parent)
