"""Gets each tenant's checkpoints cosigned by witnesses. It reads the log without blocking ingest."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from spanledger_audit.store.database import open_store
from spanledger_audit.tlog import Verifier, add_signatures, open_note, peek_checkpoint
from spanledger_common.errors import CorruptDataError, SpanledgerError
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.log_readers import LogReaders
from spanledger_server.results.lifecycle import WitnessStatus
from spanledger_server.settings import Settings
from spanledger_server.settings.witnesses import WitnessServer
lazy from spanledger_audit.tlog.witness import request_cosignature
lazy from spanledger_server.tenants import TenantManager

WITNESS_TIMEOUT_SECONDS = 5.0

logger = logging.getLogger(__name__)


def read_witness_statuses(
    log_directory: Path, servers: Sequence[WitnessServer], last_errors: Mapping[WitnessServer, str]
) -> list[WitnessStatus]:
    """Return how far each of `servers` has cosigned the log in `log_directory`."""
    if not servers:
        return []
    with open_store(log_directory) as store:
        head, notes = peek_checkpoint(store.checkpoint), store.read_cosigned_checkpoints()
    notes = [note for note in notes if peek_checkpoint(note).origin == head.origin]
    notes.sort(key=lambda note: peek_checkpoint(note).size)
    statuses = []
    for server in servers:
        verifier = Verifier.from_text(server.key)
        status = WitnessStatus(verifier.name, last_error=last_errors.get(server, ""))
        for note in notes:
            with suppress(CorruptDataError):  # this witness did not sign the note
                seconds = open_note(note, [verifier]).verified[0].time or 0
                status.cosigned_size = peek_checkpoint(note).size
                status.cosigned_at = datetime.fromtimestamp(seconds, UTC)
        status.behind = head.size - status.cosigned_size
        statuses.append(status)
    return statuses


class CosigningService:
    """Requests cosignatures from each tenant's witnesses, and keeps each witness's last error."""

    def __init__(
        self, settings: Settings, registry: AccessRegistry, logs: LogReaders, tenants: TenantManager
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._logs = logs
        self._tenants = tenants
        self._last_errors: dict[str, dict[WitnessServer, str]] = {}  # by tenant
        self._next_times: dict[str, float] = {}  # by tenant

    def list_witness_statuses(self, tenant: str) -> list[WitnessStatus]:
        servers = self._settings.get_tenant_settings(tenant).witnesses.servers
        return read_witness_statuses(
            self._logs.get_log_directory(tenant), servers, self._last_errors.get(tenant, {})
        )

    def cosign_due_checkpoints(self) -> None:
        for tenant in (entry.name for entry in self._registry.list_tenants()):
            settings = self._settings.get_tenant_settings(tenant).witnesses
            if settings.servers and time.monotonic() >= self._next_times.get(tenant, 0):
                self._next_times[tenant] = time.monotonic() + settings.interval_seconds
                with suppress(SpanledgerError):  # a log error, which `status` reports
                    self.cosign_checkpoint(tenant)

    def cosign_checkpoint(self, tenant: str) -> None:
        """Send the same checkpoint to every witness, since a quorum must be reached on one checkpoint."""
        servers = self._settings.get_tenant_settings(tenant).witnesses.servers
        statuses = self.list_witness_statuses(tenant)
        if not any(status.behind for status in statuses):
            return
        log = self._tenants.get_log(tenant)
        note = log.reader.get_checkpoint().encode()
        with ThreadPoolExecutor(len(servers)) as pool:
            futures = [
                pool.submit(self._request_cosignature, tenant, server, note, status.cosigned_size)
                for server, status in zip(servers, statuses, strict=True)
            ]
        if signature_lines := b"".join(future.result() or b"" for future in futures):
            log.store_cosigned_checkpoint(add_signatures(note, signature_lines))

    def _request_cosignature(
        self, tenant: str, server: WitnessServer, note: bytes, old_size: int
    ) -> bytes | None:
        """Return the witness's signature line, or record the error and return None."""
        last_errors = self._last_errors.setdefault(tenant, {})
        try:
            with open_store(self._logs.get_log_directory(tenant), in_transaction=False) as store:
                verifier = Verifier.from_text(server.key)
                signature_line = request_cosignature(
                    server.url, verifier, note, store.make_tile_reader(), old_size, WITNESS_TIMEOUT_SECONDS
                )
        except SpanledgerError as error:
            if last_errors.get(server) != str(error):
                logger.warning("%s: %s", tenant, error)
            last_errors[server] = str(error)
            return None
        last_errors.pop(server, None)
        return signature_line
