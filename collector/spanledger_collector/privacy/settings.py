"""A tenant's privacy settings."""

from typing import Literal

from msgspec import Struct


class PrivacySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[privacy]` table. In `allow_keys` and `identity_keys`, `*` matches any text."""

    allow_keys: tuple[str, ...] = ()  # kept after scrubbing, in addition to allowed_keys.txt
    identity_keys: tuple[str, ...] = ()  # identify a person, in addition to identity_keys.txt
    vault: Literal["off", "all"] | tuple[str, ...] = "off"  # or the task risks whose content is kept
    vault_classification: str = "confidential"  # of content whose event declares none
