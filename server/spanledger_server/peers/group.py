"""The other collectors of a group, and reads that span their logs. A single collector has no peers."""

from collections.abc import Callable
lazy from concurrent.futures import ThreadPoolExecutor

from spanledger_common.errors import SpanledgerError
from spanledger_server.log_readers import LogReaders
from spanledger_server.settings import Settings
lazy from spanledger_audit.store.reader import LogReaderBase, UnionLogReader
lazy from spanledger_audit.verify import VerifiedRows
lazy from spanledger_server.peers.client import PeerClient


def create_peer_clients(settings: Settings) -> dict[str, PeerClient]:
    """Return a client for each other collector, by URL."""
    collectors = settings.collectors
    return {
        url: PeerClient(url, collectors, settings.tls) for url in collectors.urls if url != collectors.own
    }


class PeerGroup:
    """The primary is the first collector in `collectors.urls`. It writes summaries and evaluates alerts."""

    def __init__(self, settings: Settings, logs: LogReaders) -> None:
        self._logs = logs
        self.urls = settings.collectors.urls
        self.own_url = settings.collectors.own
        self.is_primary = self.urls[:1] in ((), (self.own_url,))
        self.clients = create_peer_clients(settings)

    def close(self) -> None:
        for client in self.clients.values():
            client.close()

    def call_all_peers[R](self, function: Callable[[PeerClient], R]) -> tuple[dict[str, R], dict[str, str]]:
        """Call `function` for all peers concurrently. Return the results and the error messages, by URL."""
        if not self.clients:
            return {}, {}
        results, errors = {}, {}
        with ThreadPoolExecutor(len(self.clients)) as pool:
            futures = {url: pool.submit(function, client) for url, client in self.clients.items()}
            for url, future in futures.items():
                try:
                    results[url] = future.result()
                except SpanledgerError as error:
                    errors[url] = str(error)
        return results, errors

    def create_union_reader(self, tenant: str, *, by_run: bool = False) -> LogReaderBase:
        """Return a reader of the tenant's logs on all collectors. Reads fail while a peer is unreachable.

        Whatever joins records into runs needs this reader, since a run can be split among collectors.
        """
        local_reader = self._logs.create_reader(tenant, by_run=by_run)
        if not self.clients:
            return local_reader
        secrets = self._logs.load_secrets(tenant)
        return UnionLogReader(
            local_reader, (client.create_log_reader(tenant, secrets) for client in self.clients.values())
        )

    def open_verified_rows(self, tenant: str) -> list[VerifiedRows]:
        return [client.open_verified_rows(tenant) for client in self.clients.values()]
