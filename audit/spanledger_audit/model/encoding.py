"""Encodes entries: JSON, salts, commitments and tags. It needs no log, so it can run in worker processes."""

from functools import lru_cache
from hashlib import sha256
from itertools import chain
from os import urandom

import msgspec

from spanledger_audit.crypto import vault
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import Facts, Identities, is_citable
from spanledger_audit.model.leaves import (
    FLAG_CITABLE,
    FLAG_CITES,
    FLAG_DECLARED_RUN,
    LEAF_FIXED_BYTES,
    MAX_LEAF_BYTES,
    NO_TAG,
    SALT_BYTES,
    EncodedEntry,
    EntryClass,
    compute_commitment,
)
from spanledger_audit.run_membership import get_named_run_id
from spanledger_audit.run_outcomes import reports_failed_run
from spanledger_common.errors import InvalidInputError, TooLargeError
from spanledger_semconv.attributes import RUN_TAKEOVER

__all__ = ["EncodedEntry", "EntryEncoder", "encode_entry", "is_key_event"]

_LABEL_CACHE_SIZE = 1024
_SALT_BATCH_SIZE = 256
_SALT_DIGITS = 2 * SALT_BYTES

_encode_json = msgspec.json.Encoder().encode


def is_key_event(facts: Facts) -> bool:
    """Return whether `facts` shows that its run failed, was denied something or was taken over."""
    return (
        facts.decision == "deny"
        or reports_failed_run(facts)
        or facts.disposition == "denied"
        or bool(facts.attributes.get(RUN_TAKEOVER))
    )


def _get_decision_flag(facts: Facts) -> int:
    return FLAG_CITES if facts.type in ("effect", "commit") else FLAG_CITABLE if is_citable(facts) else 0


def _generate_salts() -> list[str]:
    # One system call for each salt would be a fifth of the encoding time.
    digits = urandom(_SALT_BATCH_SIZE * SALT_BYTES).hex()
    return [digits[start : start + _SALT_DIGITS] for start in range(0, len(digits), _SALT_DIGITS)]


class EntryEncoder:
    """Encodes agents' events under a tenant's `secrets`."""

    def __init__(self, secrets: TenantSecrets) -> None:
        self._secrets = secrets
        self._salts = chain.from_iterable(iter(_generate_salts, None))
        self._get_labels = lru_cache(_LABEL_CACHE_SIZE)(self._make_labels)

    def _make_labels(
        self, key_event: bool, decision_flag: int, trace_id: str, run_id: str, is_declared: bool
    ) -> bytes:
        """Return the class, flags and tags of a leaf. The events of one trace mostly share them."""
        entry_class = EntryClass.KEY_EVENT if key_event else EntryClass.EVENT
        compute_tag = self._secrets.compute_tag
        tags = (compute_tag(trace_id) if trace_id else NO_TAG) + (compute_tag(run_id) if run_id else NO_TAG)
        return bytes([entry_class, (FLAG_DECLARED_RUN if is_declared else 0) | decision_flag]) + tags

    def encode_event(
        self, facts: Facts, identities: Identities, content: bytes | None = None, classification: str = ""
    ) -> EncodedEntry:
        """Encode an agent's event. `content`, if given, is encrypted for the vault."""
        facts_part = _encode_json((next(self._salts), facts))
        identities_part = _encode_json((next(self._salts), identities))
        facts_commitment = sha256(facts_part).digest()
        decision_flag = _get_decision_flag(facts) if facts.decision_id else 0
        labels = self._get_labels(
            is_key_event(facts), decision_flag, facts.trace_id, get_named_run_id(facts), facts.run_id != ""
        )
        leaf_suffix = labels + facts_commitment + sha256(identities_part).digest()
        if decision_flag:
            leaf_suffix += self._secrets.compute_decision_tag(facts.decision_id)
        if content is None:
            return EncodedEntry(leaf_suffix, facts_part, identities_part)
        vault_part = vault.encrypt_content(self._secrets, content, classification, facts_commitment)
        return EncodedEntry(
            leaf_suffix + compute_commitment(vault_part), facts_part, identities_part, vault_part
        )


def encode_entry(
    entry_class: EntryClass, extra: bytes, body: object, by: str, run_tag: bytes = NO_TAG
) -> EncodedEntry:
    """Encode an entry that is not an agent's event. `extra` is permanent; `body` and `by` are erasable."""
    if LEAF_FIXED_BYTES + len(extra) > MAX_LEAF_BYTES:
        raise TooLargeError(
            f"the leaf has {LEAF_FIXED_BYTES + len(extra)} bytes; the limit is {MAX_LEAF_BYTES}"
        )
    try:
        parts = [_encode_json((urandom(SALT_BYTES).hex(), part)) for part in (body, Identities(subject=by))]
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"{error.object!a} is not valid Unicode text") from None
    # A body may contain raw JSON with line feeds, but an export has one part on each line.
    facts, identities = (msgspec.json.format(part, indent=-1) for part in parts)
    leaf_suffix = (
        bytes([entry_class, 0])
        + NO_TAG
        + run_tag
        + compute_commitment(facts)
        + compute_commitment(identities)
        + extra
    )
    return EncodedEntry(leaf_suffix, facts, identities)
