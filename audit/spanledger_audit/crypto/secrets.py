"""A tenant's symmetric secrets. All its collectors share them, while each has its own signing key."""

import os
from hashlib import blake2b
from pathlib import Path
from typing import Self

from msgspec import Struct

from spanledger_common.errors import UnavailableError
from spanledger_common.files import write_durably

SECRETS_FILE = "secrets"
TAG_BYTES = 16
_FORMAT_LABEL = "spanledger-secrets-v1"
_SEED_BYTES = 32


class TenantSecrets(Struct, frozen=True, cache_hash=True):
    """One key for each purpose, all derived from one seed. `repr` shows only the fingerprint."""

    dedup_key: bytes
    digest_key: bytes
    pseudonym_key: bytes
    tag_key: bytes
    vault_key: bytes

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        purposes = (b"dedup", b"digest", b"pseudonym", b"tag", b"vault")
        return cls(*(blake2b(purpose, key=seed, digest_size=32).digest() for purpose in purposes))

    @classmethod
    def generate_secrets(cls) -> Self:
        return cls.from_seed(os.urandom(_SEED_BYTES))

    def compute_tag(self, name: str) -> bytes:
        """Return the keyed tag of a run, session or trace id.

        The three share one namespace, since any of them can identify a run.
        """
        return self._compute_keyed_tag(name, b"run")

    def compute_decision_tag(self, decision_id: str) -> bytes:
        return self._compute_keyed_tag(decision_id, b"decision")

    def compute_person_tag(self, name: str) -> bytes:
        return self._compute_keyed_tag(name.casefold(), b"person")

    @property
    def fingerprint(self) -> str:
        """Identifies these secrets, and is safe to publish."""
        return self._compute_keyed_tag("", b"fingerprint").hex()

    def _compute_keyed_tag(self, name: str, purpose: bytes) -> bytes:
        text = name.encode(errors="surrogatepass")
        return blake2b(text, key=self.tag_key, person=purpose, digest_size=TAG_BYTES).digest()

    def __repr__(self) -> str:
        return f"TenantSecrets({self.fingerprint})"


def load_secrets(keys_directory: Path) -> TenantSecrets:
    return TenantSecrets.from_seed(load_seed(keys_directory))


def load_seed(keys_directory: Path) -> bytes:
    path = keys_directory / SECRETS_FILE
    try:
        label, seed = path.read_text("utf-8-sig").split()
        if label == _FORMAT_LABEL and len(seed) == 2 * _SEED_BYTES:
            return bytes.fromhex(seed)
    except OSError as error:
        raise UnavailableError(f"cannot read the tenant's secrets at {path}: {error.strerror}") from error
    except ValueError:
        pass
    raise UnavailableError(f"{path} is not in the format {_FORMAT_LABEL}")


def ensure_secrets(keys_directory: Path, seed: bytes | None = None) -> TenantSecrets:
    """Load the secrets, first creating them from `seed` or at random if the file does not exist.

    Call this only for a log that does not exist yet.
    """
    if not (keys_directory / SECRETS_FILE).exists():
        write_durably(
            keys_directory / SECRETS_FILE,
            f"{_FORMAT_LABEL} {(seed or os.urandom(_SEED_BYTES)).hex()}\n".encode(),
        )
    return load_secrets(keys_directory)
