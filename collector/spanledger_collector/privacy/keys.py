"""Classifies attribute keys: allowed keys are kept, identities pseudonymized, and the rest withheld."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from importlib.resources import files

from spanledger_collector.limits.settings import MAX_KEY_LENGTH
from spanledger_collector.privacy.settings import PrivacySettings
from spanledger_semconv import attributes as semconv_attributes

# The keys for content that is not an attribute, as shown by `spanledger status` and given in `allow_keys`.
STATUS_MESSAGE_KEY = "otel.status_description"
LOG_BODY_KEY = "log.body"


class KeyTreatment(Enum):
    KEEP = "keep"
    PSEUDONYMIZE = "pseudonymise"
    WITHHOLD = "withhold"


def _read_key_list(file_name: str) -> list[str]:
    text = files(__package__).joinpath(file_name).read_text(encoding="utf-8")
    return [key for line in text.splitlines() for key in line.partition("#")[0].split()]


class _KeySet:
    """A set of keys, in which `*` matches any text."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._exact = frozenset(keys)
        patterns = [".*".join(map(re.escape, key.split("*"))) for key in self._exact if "*" in key]
        self._pattern = re.compile("|".join(patterns) or "(?!)", re.DOTALL)

    def __contains__(self, key: str) -> bool:
        return key in self._exact or self._pattern.fullmatch(key) is not None


_BUILTIN_ALLOWED_KEYS = _KeySet([*_read_key_list("allowed_keys.txt"), *semconv_attributes.ALL_KEYS])
_BUILTIN_IDENTITY_KEYS = _KeySet([*_read_key_list("identity_keys.txt"), *semconv_attributes.IDENTITY_KEYS])


class KeyPolicy:
    def __init__(self, settings: PrivacySettings, dialect_keys: Mapping[str, str | None]) -> None:
        self._allowed = _KeySet([*settings.allow_keys, *dialect_keys])
        self._identities = _KeySet(settings.identity_keys)

    def classify_key(self, key: str) -> KeyTreatment:
        if len(key) > MAX_KEY_LENGTH:
            return KeyTreatment.WITHHOLD
        # Checked before the allowlist, since erasure finds a person only by pseudonym.
        if key in _BUILTIN_IDENTITY_KEYS or key in self._identities:
            return KeyTreatment.PSEUDONYMIZE
        if key in _BUILTIN_ALLOWED_KEYS or key in self._allowed:
            return KeyTreatment.KEEP
        return KeyTreatment.WITHHOLD
