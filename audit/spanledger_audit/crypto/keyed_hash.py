"""Digests under a tenant's keys. An unkeyed digest of a short value, such as a name, could be guessed."""

from collections.abc import Callable
from hashlib import blake2b

from spanledger_audit.crypto.secrets import TenantSecrets

PSEUDONYM_PATTERN = "p_[0-9a-f]{20}"  # matches the result of `compute_pseudonym`


def make_keyed_hasher(key: bytes, size: int = 16) -> Callable[[bytes], bytes]:
    """Return a function that computes the BLAKE2b digest of `size` bytes under `key`."""
    copy_initial_state = blake2b(key=key, digest_size=size).copy

    def compute_digest(data: bytes) -> bytes:
        state = copy_initial_state()
        state.update(data)
        return state.digest()

    return compute_digest


def compute_pseudonym(secrets: TenantSecrets, identity: str) -> str:
    """Return the pseudonym for `identity` outside the audit log. Email addresses are case-insensitive."""
    if "@" in identity:
        identity = identity.lower()
    return "p_" + make_keyed_hasher(secrets.pseudonym_key, 10)(identity.encode(errors="replace")).hex()
