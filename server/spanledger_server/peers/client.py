"""The client of one peer, and readers of that peer's logs."""

import ssl
from collections.abc import Callable, Collection, Iterable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Concatenate, override

import httpx
from msgspec import DecodeError, msgpack

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.model.entries import EntryStore, IndexedLeaf, split_range
from spanledger_audit.model.leaves import EntryRow
from spanledger_audit.store.reader import EntryDecoder, LogReaderBase
from spanledger_audit.tlog import peek_checkpoint
from spanledger_audit.verify import ReadChunks
from spanledger_audit.verify.log_verifier import CHUNK_ENTRIES
from spanledger_common.errors import CorruptDataError, InconclusiveError, InvalidInputError, UnavailableError
from spanledger_server.peers.protocol import RPC_METHODS, RPC_PATH, PeerApi
from spanledger_server.settings import TlsSettings
from spanledger_server.settings.collectors import CollectorSettings
from spanledger_server.wire import ERROR_PREFIX, decode_error

CONNECT_TIMEOUT_SECONDS = 3
MAX_ROWS_PER_CALL = 2048


class PeerClient:
    """An HTTP client of the PeerApi of the collector at `url`."""

    def __init__(self, url: str, settings: CollectorSettings, tls: TlsSettings) -> None:
        self.url = url
        try:
            context = ssl.create_default_context(cafile=settings.ca_file or None)
            if tls.client_ca:
                context.load_cert_chain(tls.certificate, tls.key)
        except OSError as error:
            raise InvalidInputError(f"cannot use collectors.ca_file or tls.certificate: {error}") from error
        headers = {"authorization": settings.build_authorization_header()}
        self._client = httpx.Client(base_url=url, headers=headers, verify=context, trust_env=False)

    def close(self) -> None:
        self._client.close()

    def call_rpc[**P, R](
        self, method: Callable[Concatenate[PeerApi, P], R], *arguments: P.args, **_: P.kwargs
    ) -> R:
        """Call a PeerApi `method` on the peer. Any failure raises UnavailableError."""
        rpc = RPC_METHODS[method.__name__]
        try:
            response = self._client.post(
                RPC_PATH + rpc.wire_name,
                content=msgpack.encode(arguments),
                timeout=httpx.Timeout(rpc.timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS),
            )
            if response.is_success:
                result: R = msgpack.decode(response.content, type=rpc.result_type)
                return result
            cause = f"HTTP status {response.status_code}; check that the URL is a collector's console port"
            if response.content.startswith(ERROR_PREFIX):
                cause = str(decode_error(response.content))
        except (httpx.HTTPError, DecodeError) as error:
            cause = f"no valid response ({str(error) or type(error).__name__})"
        raise UnavailableError(f"the collector {self.url}: {cause}")

    def create_log_reader(self, tenant: str, secrets: TenantSecrets | None = None) -> LogReaderBase:
        return _PeerLogReader(self, tenant, secrets)

    @contextmanager
    def open_verified_rows(self, tenant: str) -> Iterator[tuple[EntryDecoder, ReadChunks]]:
        """Have the peer verify its log of `tenant`, then yield a decoder and a reader of the log's rows."""
        log = PeerLog(self, tenant)
        verdict = self.call_rpc(PeerApi.verify_log, tenant)
        if verdict.status != "ok":
            error_type = CorruptDataError if verdict.status == "failed" else InconclusiveError
            raise error_type(f"the log of the collector {self.url}: {verdict.problem}")
        chunks = (
            iter([log.read_rows(*chunk_range)]) for chunk_range in split_range(0, log.size, CHUNK_ENTRIES)
        )
        yield EntryDecoder(log), lambda consume, _=None: map(consume, chunks)


class PeerLog(EntryStore):
    """A peer's log as an EntryStore. Its size is fixed, but entry parts can be deleted during a read."""

    def __init__(self, client: PeerClient, tenant: str) -> None:
        self._client, self._tenant = client, tenant
        self.checkpoint = client.call_rpc(PeerApi.get_checkpoint, tenant)
        self.size = peek_checkpoint(self.checkpoint).size

    @override
    def read_rows(self, start: int, stop: int) -> list[EntryRow]:
        return list(self.iter_rows_at(range(start, stop)))

    @override
    def iter_leaves(self, start: int, stop: int) -> Iterator[IndexedLeaf]:
        return (row[:2] for row in self.iter_rows_at(range(start, stop)))

    @override
    def iter_rows_at(self, indexes: Iterable[int]) -> Iterator[EntryRow]:
        indexes = iter(indexes)
        while batch := list(islice(indexes, MAX_ROWS_PER_CALL)):
            yield from self._client.call_rpc(PeerApi.read_rows, self._tenant, batch)

    @override
    def find_leaves_by_class(self, classes: Collection[int], start: int = 0) -> Iterator[IndexedLeaf]:
        return self._filter_by_size(
            self._client.call_rpc(PeerApi.find_leaves_by_class, self._tenant, list(classes), start)
        )

    @override
    def find_leaves_by_tag(self, tags: Set[bytes], start: int = 0) -> Iterator[IndexedLeaf]:
        return self._filter_by_size(
            self._client.call_rpc(PeerApi.find_leaves_by_tag, self._tenant, set(tags), start) if tags else []
        )

    def _filter_by_size(self, leaves: list[IndexedLeaf]) -> Iterator[IndexedLeaf]:
        """Omit the `leaves` that the peer appended after `checkpoint`."""
        return (leaf for leaf in leaves if leaf[0] < self.size)


class _PeerLogReader(LogReaderBase):
    def __init__(self, client: PeerClient, tenant: str, secrets: TenantSecrets | None) -> None:
        super().__init__(secrets)
        self._client, self._tenant = client, tenant

    @override
    def open_entries(self) -> AbstractContextManager[EntryStore]:
        return nullcontext(PeerLog(self._client, self._tenant))

    @override
    def find_in_vault(self, indexes: Iterable[int]) -> set[int]:
        return self._client.call_rpc(PeerApi.find_in_vault, self._tenant, list(indexes))
