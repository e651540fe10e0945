"""Runs one erasure on every collector of a group."""

from collections.abc import Callable

from spanledger_audit.retention.peer_sync import get_original_entry_id
from spanledger_audit.retention.person_search import find_runs
from spanledger_common.errors import RefusedError, SpanledgerError
from spanledger_server.erasure_journal import ErasureRequest, ErasureTargets
from spanledger_server.lifecycle.erasure import ErasureService
from spanledger_server.peers.group import PeerGroup
from spanledger_server.peers.replication import ReplicationService
from spanledger_server.results.lifecycle import ErasureReceipt
from spanledger_server.tenants import TenantManager
lazy from spanledger_server.peers.client import PeerClient
lazy from spanledger_server.peers.protocol import HoldId, PeerApi


class GroupErasureService:
    """Coordinates the ErasureService of this collector with those of its peers."""

    def __init__(
        self,
        erasure: ErasureService,
        peers: PeerGroup,
        replication: ReplicationService,
        tenants: TenantManager,
    ) -> None:
        self._erasure = erasure
        self._peers = peers
        self._replication = replication
        self._tenants = tenants

    def erase_on_all_collectors(
        self, request: ErasureRequest, dry_run: bool, force: bool = False
    ) -> ErasureReceipt:
        """Run `request` on every collector, and return the combined receipt.

        In a group, a hold on any collector refuses the whole erasure, since the other collectors would
        delete the held rows from ClickHouse. Raises RefusedError for a run with no records, unless `force`.
        """
        if not self._peers.clients:
            if not (force or self._erasure.has_records(request)):
                raise _build_unknown_run_error(request)
            return self.erase_locally(request, dry_run)[0]
        # One log may tie a trace to the run while another has that trace's events.
        targets = self._map_collectors(
            lambda: self.prepare_erasure(request),
            lambda client: client.call_rpc(PeerApi.prepare_erasure, request),
        )
        if not (force or any(target.has_records for target in targets)):
            raise _build_unknown_run_error(request)
        request.identifiers = set().union(*(target.identifiers for target in targets))
        request.run_ids = set().union(*(target.run_ids for target in targets))
        reader = self._peers.create_union_reader(request.tenant, by_run=True)
        request.run_ids.update(*(run.ids for run in find_runs(reader, request.run_ids)))
        results = self._erase_on_each_collector(request, dry_run=True)
        if hold_ids := {hold_id for _, hold_ids in results for hold_id in hold_ids}:
            holds = self._tenants.get_log(request.tenant).log_state.get_active_holds()
            return ErasureReceipt(
                refused=True,
                held=sum(receipt.held for receipt, _ in results),
                holds=[hold.index for hold in holds if get_original_entry_id(hold) in hold_ids],
            )
        if not dry_run:
            try:
                results = self._erase_on_each_collector(request, dry_run=False)
            except SpanledgerError as error:
                message = f"the erasure has not reached every collector, so run it again: {error}"
                raise type(error)(message) from error
        receipts = [receipt for receipt, _ in results]
        return _merge_receipts(receipts, receipts[self._peers.urls[::-1].index(self._peers.own_url)])

    def prepare_erasure(self, request: ErasureRequest) -> ErasureTargets:
        """Sync with all peers, and return what this collector ties to the request's run or person."""
        self._replication.sync_before_deletion(request.tenant)
        return self._erasure.find_targets(request)

    def erase_locally(self, request: ErasureRequest, dry_run: bool) -> tuple[ErasureReceipt, list[HoldId]]:
        """Run `request` on this collector. Return the receipt and the ids of the holds that block it."""
        log = self._tenants.get_log(request.tenant)
        receipt = self._erasure.plan_erasure(request) if dry_run else self._erasure.execute_erasure(request)
        return receipt, [get_original_entry_id(log.log_state.holds[index]) for index in receipt.holds]

    def _erase_on_each_collector(
        self, request: ErasureRequest, dry_run: bool
    ) -> list[tuple[ErasureReceipt, list[HoldId]]]:
        return self._map_collectors(
            lambda: self.erase_locally(request, dry_run),
            lambda client: client.call_rpc(PeerApi.erase_locally, request, dry_run),
        )

    def _map_collectors[R](
        self, call_local: Callable[[], R], call_peer: Callable[[PeerClient], R]
    ) -> list[R]:
        """The primary is last: while any log has the run, the primary could write its summary again."""
        clients = self._peers.clients
        return [
            call_peer(clients[url]) if url in clients else call_local() for url in reversed(self._peers.urls)
        ]


def _build_unknown_run_error(request: ErasureRequest) -> RefusedError:
    return RefusedError(
        f"the run {request.name!r} has no records, and erasing it would drop all its future events;"
        " check the id and the tenant, or pass --force"
    )


def _merge_receipts(receipts: list[ErasureReceipt], local_receipt: ErasureReceipt) -> ErasureReceipt:
    """Sum `receipts`. Log indexes are valid in one log only, so they come from `local_receipt`."""
    return ErasureReceipt(
        records=sum(receipt.records for receipt in receipts),
        vault=sum(receipt.vault for receipt in receipts),
        notes=sum(receipt.notes for receipt in receipts),
        rows=max((receipt.rows for receipt in receipts if receipt.rows is not None), default=None),
        tokens=sorted({token for receipt in receipts for token in receipt.tokens}),
        candidates=sum(receipt.candidates for receipt in receipts),
        cases=[case for receipt in receipts for case in receipt.cases],
        identifiers=max(receipt.identifiers for receipt in receipts),
        remaining=list(dict.fromkeys(item for receipt in receipts for item in receipt.remaining)),
        held=sum(receipt.held for receipt in receipts),
        holds=local_receipt.holds,
        entries=local_receipt.entries,
        copies=[copy for receipt in receipts for copy in receipt.copies],
    )
