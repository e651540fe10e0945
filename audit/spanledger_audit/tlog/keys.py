"""Ed25519 keys for signed notes: a log's (C2SP signed-note) and a witness's (C2SP tlog-cosignature)."""

import re
from hashlib import sha256
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from spanledger_audit.tlog.errors import InvalidSignatureError
from spanledger_audit.tlog.text import from_base64, to_base64
from spanledger_common.errors import InvalidInputError

ALGORITHM_ED25519 = 0x01
ALGORITHM_COSIGNATURE = 0x04
KEY_ID_BYTES = 4
KEY_BYTES = 32
TIMESTAMP_BYTES = 8
KEY_NAME_PATTERN = re.compile(r"[^\s+\x00-\x1f\ud800-\udfff]+")

_PRIVATE_PREFIX = "PRIVATE+KEY+"
_IGNORED_PADDING = "\ufeff \t\r\n"  # characters that an editor or a shell leaves around a key


class Verifier(Struct, frozen=True):
    """A named public key. Its text form, `str(verifier)`, is the vkey."""

    name: str
    algorithm: int
    public_key: bytes

    def __post_init__(self) -> None:
        if not KEY_NAME_PATTERN.fullmatch(self.name):
            raise InvalidInputError(
                f"{self.name!r} is not a valid key name: it is empty, or has a space or a plus sign"
            )

    @classmethod
    def from_text(cls, vkey: str) -> Self:
        if _PRIVATE_PREFIX in vkey:
            raise InvalidInputError("this is a private key, where a verifier key is needed")
        name, key_id, algorithm, key = _split_key(vkey.strip(_IGNORED_PADDING), "verifier key")
        if algorithm not in (ALGORITHM_ED25519, ALGORITHM_COSIGNATURE):
            raise InvalidInputError(
                f"the verifier key has type {algorithm}; only Ed25519 (1 and 4) is supported"
            )
        verifier = cls(name, algorithm, key)
        _check_key_id(key_id, verifier, "verifier key")
        return verifier

    def __str__(self) -> str:
        return f"{self.label}+{to_base64(bytes([self.algorithm]) + self.public_key)}"

    @property
    def key_id(self) -> bytes:
        named_key = f"{self.name}\n".encode() + bytes([self.algorithm]) + self.public_key
        return sha256(named_key).digest()[:KEY_ID_BYTES]

    @property
    def label(self) -> str:
        return f"{self.name}+{self.key_id.hex()}"

    @property
    def is_witness(self) -> bool:
        return self.algorithm == ALGORITHM_COSIGNATURE

    def verify_signature(self, text: str, signature: bytes) -> int | None:
        """Raise InvalidSignatureError unless this key signed `text`.

        Returns a cosignature's timestamp in seconds, and None for a log's signature.
        """
        time = None
        if self.is_witness:
            time, signature = int.from_bytes(signature[:TIMESTAMP_BYTES]), signature[TIMESTAMP_BYTES:]
            text = f"cosignature/v1\ntime {time}\n{text}"
        try:
            Ed25519PublicKey.from_public_bytes(self.public_key).verify(signature, text.encode())
        except InvalidSignature:
            raise InvalidSignatureError(f"the signature by {self.label} is not valid") from None
        return time


class Signer:
    """A log's private key."""

    def __init__(self, name: str, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.name = name
        self.verifier = Verifier(name, ALGORITHM_ED25519, key.public_key().public_bytes_raw())

    @classmethod
    def generate_key(cls, name: str) -> Self:
        return cls(name, Ed25519PrivateKey.generate())

    @classmethod
    def from_text(cls, text: str) -> Self:
        text = text.strip(_IGNORED_PADDING)
        if not text.startswith(_PRIVATE_PREFIX):
            raise InvalidInputError(f"the private key does not start with {_PRIVATE_PREFIX}")
        name, key_id, algorithm, seed = _split_key(text.removeprefix(_PRIVATE_PREFIX), "private key")
        if algorithm != ALGORITHM_ED25519:
            raise InvalidInputError(f"the private key has type {algorithm}; only Ed25519 (1) is supported")
        signer = cls(name, Ed25519PrivateKey.from_private_bytes(seed))
        _check_key_id(key_id, signer.verifier, "private key")
        return signer

    def to_private_text(self) -> str:
        """Return the private key in the format of Go's note package."""
        seed = to_base64(bytes([ALGORITHM_ED25519]) + self._key.private_bytes_raw())
        return f"{_PRIVATE_PREFIX}{self.verifier.label}+{seed}"

    def sign_text(self, text: str) -> bytes:
        return self._key.sign(text.encode())


def _split_key(text: str, description: str) -> tuple[str, str, int, bytes]:
    try:
        name, key_id, encoded = text.split("+", 2)  # the base64 part can contain plus signs
        algorithm, *key = from_base64(encoded)
    except ValueError:
        raise InvalidInputError(f"the {description} is not of the form NAME+ID+BASE64") from None
    if algorithm in (ALGORITHM_ED25519, ALGORITHM_COSIGNATURE) and len(key) != KEY_BYTES:
        raise InvalidInputError(f"the {description} has {len(key)} bytes, but an Ed25519 key has {KEY_BYTES}")
    return name, key_id, algorithm, bytes(key)


def _check_key_id(key_id: str, verifier: Verifier, description: str) -> None:
    if key_id.lower() != verifier.key_id.hex():
        raise InvalidInputError(f"the id in the {description} does not match its name and key")
