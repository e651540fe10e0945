"""Encrypts the content that a tenant chose to keep: AES-256-GCM, with a separate key for each entry."""

import os
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_common.errors import CorruptDataError, TooLargeError

MAX_CLASSIFICATION_BYTES = 255
_SALT_BYTES = 32
_NONCE = bytes(12)  # a constant nonce is safe because no key is used twice


class DecryptedContent(Struct, frozen=True):
    index: int
    classification: str
    content: bytes


def _create_cipher(secrets: TenantSecrets, salt: bytes) -> AESGCM:
    return AESGCM(blake2b(salt, key=secrets.vault_key, digest_size=32).digest())


def encrypt_content(
    secrets: TenantSecrets, content: bytes, classification: str, facts_commitment: bytes
) -> bytes:
    """Return the vault part: salt, label length, `classification` and ciphertext.

    `facts_commitment` is authenticated too, which binds the content to its entry.
    """
    label = classification.encode()
    if len(label) > MAX_CLASSIFICATION_BYTES:
        raise TooLargeError(f"classification has {len(label)} bytes; the limit is {MAX_CLASSIFICATION_BYTES}")
    salt = os.urandom(_SALT_BYTES)
    ciphertext = _create_cipher(secrets, salt).encrypt(_NONCE, content, facts_commitment + label)
    return b"".join((salt, bytes([len(label)]), label, ciphertext))


def decrypt_content(
    secrets: TenantSecrets, index: int, part: bytes, facts_commitment: bytes
) -> DecryptedContent:
    """Decrypt the vault `part` of entry `index`. Raises CorruptDataError if authentication fails."""
    try:
        salt, remainder = part[:_SALT_BYTES], part[_SALT_BYTES + 1 :]
        label, ciphertext = remainder[: part[_SALT_BYTES]], remainder[part[_SALT_BYTES] :]
        content = _create_cipher(secrets, salt).decrypt(_NONCE, ciphertext, facts_commitment + label)
    except (InvalidTag, IndexError) as error:
        raise CorruptDataError(f"the vault content of entry {index} has been altered") from error
    return DecryptedContent(index, label.decode(), content)
