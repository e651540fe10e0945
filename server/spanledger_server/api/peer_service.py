"""This collector's implementation of the calls in `peers/protocol.py`."""

from collections.abc import Callable
from typing import override

from spanledger_audit.crypto.secrets import load_seed
from spanledger_audit.crypto.vault import DecryptedContent
from spanledger_audit.model.entries import IndexedLeaf
from spanledger_audit.model.leaves import EntryRow
from spanledger_audit.retention.peer_sync import get_revision
from spanledger_audit.store.reader import LogReader
from spanledger_audit.verify import Verdict, verify_store
from spanledger_collector.spool.tail_sampling import KeepDecisionBatch
from spanledger_common.errors import NotFoundError, SpanledgerError
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.consumers.summaries import SummaryProjector
from spanledger_server.erasure_journal import ErasureRequest, ErasureTargets
from spanledger_server.lifecycle.group_erasure import GroupErasureService
from spanledger_server.log_readers import LogReaders
from spanledger_server.peers.protocol import HoldId, PeerApi, ReplicatedState
from spanledger_server.peers.replication import ReplicationService
from spanledger_server.results.lifecycle import ErasureReceipt
from spanledger_server.settings.collectors import CollectorSettings
from spanledger_server.telemetry_store import TelemetryStore
from spanledger_server.tenants import TenantManager


class PeerService(PeerApi):
    def __init__(
        self,
        settings: CollectorSettings,
        registry: AccessRegistry,
        logs: LogReaders,
        tenants: TenantManager,
        telemetry: TelemetryStore,
        replication: ReplicationService,
        summaries: SummaryProjector,
        erasure: GroupErasureService,
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._logs = logs
        self._tenants = tenants
        self._telemetry = telemetry
        self._replication = replication
        self._summaries = summaries
        self._erasure = erasure

    @override
    def get_replicated_state(self, previous_digest: bytes) -> ReplicatedState | None:
        tokens = self._registry.list_replicated_tokens()  # first, so that each token's tenant is listed
        revisions = self._map_tenants(lambda tenant: get_revision(self._tenants.get_log(tenant).log_state))
        state = ReplicatedState((self._settings.own, self._settings.urls[0]), revisions, tokens)
        return None if state.compute_digest() == previous_digest else state

    @override
    def get_seed(self, tenant: str) -> bytes:
        return load_seed(self._logs.get_keys_directory(self._require_tenant(tenant)))

    @override
    def add_peer_key(self, tenant: str, key: str) -> None:
        self._tenants.get_log(self._require_tenant(tenant)).peer_sync.add_peer_keys([key])

    @override
    def replicate_from_peer(self, url: str) -> None:
        self._replication.replicate_from_peer(url)

    @override
    def read_keep_decisions(self, since: tuple[str, int]) -> KeepDecisionBatch:
        return self._telemetry.open_spool().sampling_buffer.read_keep_decisions(since)

    @override
    def get_checkpoint(self, tenant: str) -> bytes:
        return self._create_reader(tenant).get_checkpoint().encode()

    @override
    def read_rows(self, tenant: str, indexes: list[int]) -> list[EntryRow]:
        with self._create_reader(tenant).open_entries() as entries:
            return list(entries.iter_rows_at(indexes))

    @override
    def find_leaves_by_tag(self, tenant: str, tags: set[bytes], start: int) -> list[IndexedLeaf]:
        with self._create_reader(tenant).open_entries() as entries:
            return list(entries.find_leaves_by_tag(tags, start))

    @override
    def find_leaves_by_class(self, tenant: str, classes: list[int], start: int) -> list[IndexedLeaf]:
        with self._create_reader(tenant).open_entries() as entries:
            return list(entries.find_leaves_by_class(classes, start))

    @override
    def find_in_vault(self, tenant: str, indexes: list[int]) -> set[int]:
        return self._create_reader(tenant).find_in_vault(indexes)

    @override
    def reveal_content(
        self, tenant: str, indexes: list[int], by: str, purpose: str
    ) -> list[DecryptedContent]:
        log = self._tenants.get_log(self._require_tenant(tenant))
        return log.reveal_content(indexes, by=by, purpose=purpose)

    @override
    def verify_log(self, tenant: str) -> Verdict:
        return verify_store(self._logs.get_log_directory(self._require_tenant(tenant)))

    @override
    def get_exported_log_sizes(self) -> dict[str, int | None]:
        self._telemetry.wait_for_spool_drain()
        return self._map_tenants(self._tenants.get_log_size)

    @override
    def update_summaries(self, tenant: str | None, restart: bool) -> list[str]:
        return self._summaries.update_group_summaries(tenant, restart=restart)

    @override
    def prepare_erasure(self, request: ErasureRequest) -> ErasureTargets:
        self._require_tenant(request.tenant)
        return self._erasure.prepare_erasure(request)

    @override
    def erase_locally(self, request: ErasureRequest, dry_run: bool) -> tuple[ErasureReceipt, list[HoldId]]:
        self._require_tenant(request.tenant)
        return self._erasure.erase_locally(request, dry_run)

    def _require_tenant(self, tenant: str) -> str:
        """Return `tenant` if it is in the registry, which also makes it safe to use in a path."""
        if not self._registry.has_tenant(tenant):
            raise NotFoundError(f"it has no tenant {tenant!r} yet")
        return tenant

    def _create_reader(self, tenant: str) -> LogReader:
        return self._logs.create_reader(self._require_tenant(tenant))

    def _map_tenants(self, function: Callable[[str], int]) -> dict[str, int | None]:
        """Return the result of `function` for each tenant, or None where it raised a SpanledgerError."""
        results: dict[str, int | None] = {}
        for tenant in self._registry.list_tenants():
            try:
                results[tenant.name] = function(tenant.name)
            except SpanledgerError:
                results[tenant.name] = None
        return results
