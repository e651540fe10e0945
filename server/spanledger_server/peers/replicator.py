"""Copies the state that collectors share from one peer."""

import threading
import time
from contextlib import suppress

from spanledger_audit.model.log_state import LogState
from spanledger_audit.retention.links import LogWithState
from spanledger_audit.retention.peer_sync import get_original_entry_id, get_revision
from spanledger_collector.privacy.erasure_filter import copy_erased_pseudonyms
from spanledger_collector.spool import Spool
from spanledger_collector.spool.tail_sampling import build_keep_decision_rows
from spanledger_common.errors import RefusedError, SpanledgerError, UnavailableError
from spanledger_server.auth.registry import AccessRegistry
from spanledger_server.erasure_journal import ErasureJournal
from spanledger_server.peers.client import PeerClient, PeerLog
from spanledger_server.peers.protocol import PeerApi
from spanledger_server.tenants import TenantManager

# A more recent erasure may still be on its way to this collector, with the names that it erases.
ERASURE_GRACE_NANOSECONDS = 600 * 10**9


class PeerReplicator:
    """All replicators share `write_lock`, so that an entry that two peers have is copied only once."""

    def __init__(
        self,
        client: PeerClient,
        primary_url: str,
        registry: AccessRegistry,
        tenants: TenantManager,
        journal: ErasureJournal,
        write_lock: threading.Lock,
    ) -> None:
        self._client = client
        self._primary_url = primary_url
        self._registry = registry
        self._tenants = tenants
        self._journal = journal
        self._write_lock = write_lock
        self._state_digest = b""
        self._revisions: dict[str, int] = {}
        self._keep_decision_cursor = ("", 0)

    def replicate_state(self) -> None:
        """Copy tokens, tenants and control entries. One tenant's error is raised after the rest is copied."""
        url = self._client.url
        if not (state := self._client.call_rpc(PeerApi.get_replicated_state, self._state_digest)):
            return
        if state.urls != (url, self._primary_url):
            raise RefusedError(
                f"the collector {url} reports its own URL as {state.urls[0]} and the first as "
                f"{state.urls[1]}: check collectors.own and collectors.urls"
            )
        last_error = None
        self._registry.merge_tokens(state.tokens)  # first, so that nothing delays a revocation
        for tenant, revision in state.revisions.items():
            try:
                if not self._registry.has_tenant(tenant):
                    self._copy_tenant(tenant)
                elif revision != self._revisions.get(tenant):
                    self.replicate_control_entries(tenant)
            except SpanledgerError as error:
                last_error = UnavailableError(f"cannot copy {tenant} from {url}: {error}")
        self._registry.merge_tokens(state.tokens)  # again, for the tokens of new tenants
        if last_error:
            raise last_error
        if all(
            self._revisions.get(tenant, 0) >= (revision or 0) for tenant, revision in state.revisions.items()
        ):
            self._state_digest = state.compute_digest()

    def replicate_control_entries(self, tenant: str) -> LogState:
        """Copy the tenant's control entries, and return the state of the peer's log."""
        log, peer_log = self._tenants.get_log(tenant), PeerLog(self._client, tenant)
        peer_state = LogState.from_entries(peer_log)
        with self._write_lock:
            log.peer_sync.copy_controls(peer_log, peer_state)
        self._revisions[tenant] = get_revision(peer_state)
        return peer_state

    def open_retention_state(self, tenant: str) -> LogWithState:
        """Return the peer's log of `tenant` with its state. Raises RefusedError if the policies differ."""
        log, peer_log = self._tenants.get_log(tenant), PeerLog(self._client, tenant)
        peer_state = LogState.from_entries(peer_log)
        peer_policy, local_policy = (
            [get_original_entry_id(policy) for policy in state.policies[-1:]]
            for state in (peer_state, log.log_state)
        )
        if peer_policy != local_policy:
            raise RefusedError(
                f"{self._client.url} has a different retention policy: if this persists, set the policy again"
            )
        return peer_log, peer_state

    def copy_erasures(self, tenant: str, peer_state: LogState) -> None:
        log = self._tenants.get_log(tenant)
        if log.peer_sync.copy_erasures(peer_state, before=time.time_ns() - ERASURE_GRACE_NANOSECONDS):
            self._journal.add_sweep(tenant)

    def fetch_keep_decisions(self, spool: Spool) -> None:
        """Append the peer's new keep decisions to `spool`, so that the spans buffered there are kept too."""
        batch = self._client.call_rpc(PeerApi.read_keep_decisions, self._keep_decision_cursor)
        if rows := build_keep_decision_rows(batch):
            spool.append_rows(rows)
        self._keep_decision_cursor = batch.until

    def _copy_tenant(self, tenant: str) -> None:
        """The tenant is registered last: no event may arrive before its log has the peer's erasures."""
        self._tenants.create_log(tenant, self._client.call_rpc(PeerApi.get_seed, tenant))
        log = self._tenants.get_log(tenant)
        if self.replicate_control_entries(tenant).erased_people:
            copy_erased_pseudonyms(log, self._client.create_log_reader(tenant))
        self._client.call_rpc(PeerApi.add_peer_key, tenant, log.reader.get_verifier_key())
        with suppress(RefusedError):  # another peer's replicator registered it first
            self._registry.add_tenant(tenant)
