"""The calls that one collector can make to another. A method's annotations are its MessagePack schema."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, NamedTuple, get_type_hints

from msgspec import Struct, field, msgpack

from spanledger_audit.crypto.vault import DecryptedContent
from spanledger_audit.model.entries import IndexedLeaf
from spanledger_audit.model.leaves import EntryRow
from spanledger_audit.verify import Verdict
from spanledger_collector.spool.tail_sampling import KeepDecisionBatch
from spanledger_server.auth.registry import ReplicatedToken
from spanledger_server.erasure_journal import ErasureRequest, ErasureTargets
from spanledger_server.results.lifecycle import ErasureReceipt

RPC_PATH = "/siblings/v1/"
SHORT_TIMEOUT_SECONDS = 5
REPLICATION_TIMEOUT_SECONDS = 20
READ_TIMEOUT_SECONDS = 120

type HoldId = tuple[int, int]  # identifies a legal hold in every collector's log


class RpcMethod(NamedTuple):
    wire_name: str  # the last segment of the URL; collectors of different releases must agree on it
    arguments_type: Any  # a tuple type
    result_type: Any
    timeout_seconds: float | None


RPC_METHODS: dict[str, RpcMethod] = {}  # by the name of the PeerApi method


def _declare_rpc[F: Callable[..., Any]](wire_name: str, timeout_seconds: float | None) -> Callable[[F], F]:
    def register_method(method: F) -> F:
        *argument_types, result_type = get_type_hints(method).values()
        arguments_type = tuple[*argument_types]  # type: ignore[valid-type]
        RPC_METHODS[method.__name__] = RpcMethod(wire_name, arguments_type, result_type, timeout_seconds)
        return method

    return register_method


class ReplicatedState(Struct):
    urls: tuple[str, str]  # the collector's own URL and the primary's
    revisions: dict[str, int | None] = field(name="tenants")  # by tenant; None for an unreadable log
    tokens: list[ReplicatedToken]

    def compute_digest(self) -> bytes:
        return blake2b(msgpack.encode(self), digest_size=16).digest()


class PeerApi(ABC):
    """`PeerClient.call_rpc` calls these methods on a peer, and `api/peer_service.py` implements them."""

    @_declare_rpc("shared", SHORT_TIMEOUT_SECONDS)
    @abstractmethod
    def get_replicated_state(self, previous_digest: bytes) -> ReplicatedState | None:
        """Return the state that collectors share, or None if its digest is still `previous_digest`."""

    @_declare_rpc("seed", SHORT_TIMEOUT_SECONDS)
    @abstractmethod
    def get_seed(self, tenant: str) -> bytes:
        """Return the seed from which the tenant's secrets are derived."""

    @_declare_rpc("name_log", SHORT_TIMEOUT_SECONDS)
    @abstractmethod
    def add_peer_key(self, tenant: str, key: str) -> None:
        """Record the verifier `key` of the caller's log in this collector's log."""

    @_declare_rpc("copy_from", REPLICATION_TIMEOUT_SECONDS)
    @abstractmethod
    def replicate_from_peer(self, url: str) -> None:
        """Copy the shared state from the collector at `url` now."""

    @_declare_rpc("news", SHORT_TIMEOUT_SECONDS)
    @abstractmethod
    def read_keep_decisions(self, since: tuple[str, int]) -> KeepDecisionBatch:
        """Return the sampler's keep decisions after the cursor `since`."""

    @_declare_rpc("checkpoint", SHORT_TIMEOUT_SECONDS)
    @abstractmethod
    def get_checkpoint(self, tenant: str) -> bytes:
        """Return the log's latest signed checkpoint."""

    @_declare_rpc("rows", READ_TIMEOUT_SECONDS)
    @abstractmethod
    def read_rows(self, tenant: str, indexes: list[int]) -> list[EntryRow]:
        """Return the log entries at `indexes`."""

    @_declare_rpc("tagged", READ_TIMEOUT_SECONDS)
    @abstractmethod
    def find_leaves_by_tag(self, tenant: str, tags: set[bytes], start: int) -> list[IndexedLeaf]:
        """Return the leaves from index `start` on that have one of `tags`."""

    @_declare_rpc("of_classes", READ_TIMEOUT_SECONDS)
    @abstractmethod
    def find_leaves_by_class(self, tenant: str, classes: list[int], start: int) -> list[IndexedLeaf]:
        """Return the leaves from index `start` on that have one of `classes`."""

    @_declare_rpc("in_vault", READ_TIMEOUT_SECONDS)
    @abstractmethod
    def find_in_vault(self, tenant: str, indexes: list[int]) -> set[int]:
        """Return those of `indexes` that have vault content."""

    @_declare_rpc("reveal", READ_TIMEOUT_SECONDS)
    @abstractmethod
    def reveal_content(
        self, tenant: str, indexes: list[int], by: str, purpose: str
    ) -> list[DecryptedContent]:
        """Record the access, and return the vault content at `indexes`."""

    @_declare_rpc("verify", None)
    @abstractmethod
    def verify_log(self, tenant: str) -> Verdict:
        """Verify the whole log where it is stored."""

    @_declare_rpc("shipped_sizes", READ_TIMEOUT_SECONDS)
    @abstractmethod
    def get_exported_log_sizes(self) -> dict[str, int | None]:
        """Wait for the spool to drain, and return each tenant's log size, or None if it is unreadable."""

    @_declare_rpc("summarise", None)
    @abstractmethod
    def update_summaries(self, tenant: str | None, restart: bool) -> list[str]:
        """See `SummaryProjector.update_group_summaries`."""

    @_declare_rpc("prepare_erasure", None)
    @abstractmethod
    def prepare_erasure(self, request: ErasureRequest) -> ErasureTargets:
        """See `GroupErasureService.prepare_erasure`."""

    @_declare_rpc("erase", None)
    @abstractmethod
    def erase_locally(self, request: ErasureRequest, dry_run: bool) -> tuple[ErasureReceipt, list[HoldId]]:
        """See `GroupErasureService.erase_locally`."""
