"""Keeps this collector's tenants, tokens, holds and policies in sync with its peers.

There is no election and no quorum. This state only grows, so each collector copies what the others have.
Only a deletion needs every peer to respond.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spanledger_common.errors import InvalidInputError, SpanledgerError, UnavailableError
from spanledger_common.retry import Backoff, call_with_retries
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.auth.roles import DEFAULT_TENANT
from spanledger_server.peers.group import PeerGroup
from spanledger_server.tenants import TenantManager
lazy from spanledger_collector.spool import Spool
lazy from spanledger_server.data_directory import DataDir
lazy from spanledger_server.erasure_journal import ErasureJournal
lazy from spanledger_server.peers.client import PeerClient
lazy from spanledger_server.peers.protocol import PeerApi
lazy from spanledger_server.peers.replicator import PeerReplicator

JOIN_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=0.5)

logger = logging.getLogger(__name__)


class ReplicationService:
    """Runs one PeerReplicator for each peer. Without peers, its methods do nothing."""

    def __init__(
        self, peers: PeerGroup, registry: AccessRegistry, tenants: TenantManager, data_dir: DataDir
    ) -> None:
        self._peers = peers
        self._registry = registry
        self._tenants = tenants
        self.errors_by_url: dict[str, str] = {}  # of the last replication round
        write_lock = threading.Lock()
        self._replicators = {
            url: PeerReplicator(
                client, peers.urls[0], registry, tenants, ErasureJournal(data_dir), write_lock
            )
            for url, client in peers.clients.items()
        }

    def join_group(self, max_attempts: int) -> None:
        """Copy the revocations and holds that were added while this collector was down.

        A new collector other than the primary must get the default tenant's secrets from a peer. It raises
        UnavailableError if no peer supplies them within `max_attempts`.
        """

        def try_join() -> None:
            self.replicate_from_peers()
            if not (self._peers.is_primary or self._registry.has_tenant(DEFAULT_TENANT)):
                errors = "; ".join(self.errors_by_url.values())
                raise UnavailableError(f"a new collector needs a reachable peer: {errors}")

        call_with_retries(try_join, JOIN_BACKOFF, max_attempts)

    def replicate_from_peers(self) -> None:
        _, errors = self._peers.call_all_peers(lambda client: self.replicate_from_peer(client.url))
        for url in errors.keys() - self.errors_by_url.keys():
            logger.warning("%s", errors[url])
        self.errors_by_url = errors

    def replicate_from_peer(self, url: str) -> None:
        if url not in self._replicators:
            raise InvalidInputError(f"collectors.urls of {self._peers.own_url} does not list {url}")
        self._replicators[url].replicate_state()

    def fetch_keep_decisions(self, spool: Spool) -> None:
        self._peers.call_all_peers(lambda client: self._replicators[client.url].fetch_keep_decisions(spool))

    def fetch_log_sizes(self) -> tuple[dict[str, dict[str, int | None]], dict[str, str]]:
        """Return each peer's log sizes by tenant, and the error messages of the peers that failed."""

        def fetch_sizes(client: PeerClient) -> dict[str, int | None]:
            if client.url in self.errors_by_url:  # probe with a short timeout, or it would stall every round
                client.call_rpc(PeerApi.get_checkpoint, DEFAULT_TENANT)
            return client.call_rpc(PeerApi.get_exported_log_sizes)

        return self._peers.call_all_peers(fetch_sizes)

    @contextmanager
    def propagate_change(self) -> Iterator[list[str]]:
        """Wrap a change to shared state. On exit, the list has the error of each peer that lacks it."""
        peer_errors: list[str] = []
        self.replicate_from_peers()
        yield peer_errors
        _, errors = self._peers.call_all_peers(
            lambda client: client.call_rpc(PeerApi.replicate_from_peer, self._peers.own_url)
        )
        peer_errors += errors.values()

    def sync_before_deletion(self, tenant: str) -> None:
        """Call this before deleting any data of `tenant`. Raises UnavailableError if any peer fails."""
        try:
            for replicator in self._replicators.values():
                with suppress(UnavailableError):  # the error may concern another tenant
                    replicator.replicate_state()
                replicator.replicate_control_entries(tenant)
            if replicators := self._replicators.values():
                peer_logs = [replicator.open_retention_state(tenant) for replicator in replicators]
                self._tenants.get_log(tenant).peer_sync.copy_protections(peer_logs)
                for replicator, (_, peer_state) in zip(replicators, peer_logs, strict=True):
                    replicator.copy_erasures(tenant, peer_state)
        except SpanledgerError as error:
            raise UnavailableError(f"deletion requires a sync with every collector: {error}") from error
