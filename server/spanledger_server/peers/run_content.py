"""The vault content of a run's records, on whichever collectors store them."""

from collections.abc import Iterable, Iterator

from spanledger_audit.evidence import Citation
from spanledger_audit.store.reader import EntryDecoder
lazy from spanledger_audit.log import AuditLog
lazy from spanledger_server.peers.client import PeerClient
lazy from spanledger_server.peers.group import PeerGroup
lazy from spanledger_server.peers.protocol import PeerApi


def find_vault_citations(peers: PeerGroup, tenant: str, citations: Iterable[Citation]) -> set[Citation]:
    """Return those of `citations` that have vault content."""
    groups = _group_by_collector(peers, tenant, citations)
    return {citation for _, by_index in groups for citation in by_index.values()}


def reveal_content(
    peers: PeerGroup,
    local_log: AuditLog,
    tenant: str,
    citations: Iterable[Citation],
    *,
    by: str,
    purpose: str,
) -> dict[Citation, bytes]:
    """Return the vault content of `citations`. Each collector records the access in its own log."""
    content: dict[Citation, bytes] = {}
    for client, by_index in _group_by_collector(peers, tenant, citations):
        if client:
            items = client.call_rpc(PeerApi.reveal_content, tenant, list(by_index), by, purpose)
        else:
            items = local_log.reveal_content(by_index, by=by, purpose=purpose)
        content |= {by_index[item.index]: item.content for item in items}
    return content


def _group_by_collector(
    peers: PeerGroup, tenant: str, citations: Iterable[Citation]
) -> Iterator[tuple[PeerClient | None, dict[int, Citation]]]:
    """Yield each collector's client (None for this one) and the citations with content there, by index."""
    unique_citations = set(citations)
    readers = peers.create_union_reader(tenant).logs
    for client, reader in zip((None, *peers.clients.values()), readers, strict=True):
        with reader.open_entries() as entries:
            origins = EntryDecoder(entries).origins
        by_index = {
            citation.position: citation for citation in unique_citations if citation.origin in origins
        }
        if indexes := reader.find_in_vault(by_index):
            yield client, {index: by_index[index] for index in indexes}
