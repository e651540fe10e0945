"""Applies a key policy to attributes. The plan for each set of keys is computed once and cached."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from spanledger_audit.crypto.keyed_hash import compute_pseudonym
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_collector.dialects import PROMOTED_KEYS
from spanledger_collector.limits.settings import MAX_ITEMS, MAX_KEY_LENGTH, MAX_TEXT_LENGTH
from spanledger_collector.privacy.keys import LOG_BODY_KEY, STATUS_MESSAGE_KEY, KeyPolicy, KeyTreatment
from spanledger_collector.privacy.names import NameFilter, NameKind, get_name_kind
from spanledger_collector.privacy.scrub import Scrubber, is_plain
from spanledger_collector.privacy.settings import PrivacySettings
from spanledger_collector.privacy.text import format_attribute_value
from spanledger_collector.records import Attributes
from spanledger_common.memo import BoundedCache, estimate_keys_bytes, estimate_text_bytes
from spanledger_storage.schema.rows import TextMap

_CACHE_BYTES = 1 << 20
_NAME_CACHE_BYTES = 1 << 18
_MAX_CACHED_TEXT_LENGTH = 256
_MAX_CACHED_TEXTS = 4096


class FilterPlan(Struct, eq=False, gc=False):
    """The treatment of each key in one set of attribute keys."""

    kept_keys: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...]  # a kept key of a dialect, and its name in the GenAI conventions
    unpromoted_keys: tuple[str, ...]  # kept, and with no field of its own in an audit record
    identity_keys: tuple[str, ...]
    withheld_keys: dict[str, str]  # each key and its scrubbed form, since a key can contain a secret too
    # The kept keys whose values are names or URLs, each with the filter for its scrubbed value.
    name_filters: tuple[tuple[str, Mapping[str, str]], ...]
    span_names: Mapping[str, str]  # the filter for the scrubbed name of a span with these keys


class _ScrubbedTextCache(dict[str, str]):
    """Maps text to scrubbed text. Every new id is a miss, so BoundedCache's extra call would be costly."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrub_text = scrubber.scrub_text
        self.unchanged = {""}  # the cached texts that scrubbing does not change

    def __missing__(self, text: str) -> str:
        if len(text) > _MAX_CACHED_TEXT_LENGTH:
            return self._scrub_text(text)
        if len(self) >= _MAX_CACHED_TEXTS:
            self.clear()
            self.unchanged.intersection_update([""])
        scrubbed = self[text] = text if is_plain(text) else self._scrub_text(text)
        if scrubbed == text:
            self.unchanged.add(text)
        return scrubbed


class AttributeFilter:
    """Applies one tenant's privacy settings to the records of one dialect.

    `dialect_keys` maps each extra key that the dialect allows to its standard name, or to None.
    """

    def __init__(
        self, secrets: TenantSecrets, settings: PrivacySettings, dialect_keys: Mapping[str, str | None]
    ) -> None:
        self._secrets = secrets
        self._policy = KeyPolicy(settings, dialect_keys)
        self._standard_names = dialect_keys
        self._scrubber = Scrubber(secrets)
        self._configured_keys = {*settings.allow_keys, *settings.identity_keys}
        self._name_filter = NameFilter(secrets)
        # Each maps scrubbed text to the text to store.
        self._names_by_kind = names = {
            kind: BoundedCache(filter_name, _NAME_CACHE_BYTES, estimate_text_bytes)
            for kind, filter_name in self._name_filter.filters_by_kind.items()
        }
        self.error_types, self.event_names = names[NameKind.ERROR_TYPE], names[NameKind.EVENT_NAME]
        self.tool_names, self.tool_span_names = names[NameKind.TOOL_NAME], names[NameKind.TOOL_SPAN_NAME]
        self.plans = BoundedCache(self._build_plan, _CACHE_BYTES, estimate_keys_bytes)
        self.scrubbed_texts = _ScrubbedTextCache(self._scrubber)
        self.scrubbed_identities = BoundedCache(
            self._scrubber.scrub_identity, _CACHE_BYTES, estimate_text_bytes
        )
        self.pseudonyms = BoundedCache(self._compute_pseudonym, _CACHE_BYTES, estimate_text_bytes)
        self.status_message_plan = self.plans[(STATUS_MESSAGE_KEY,)]
        self.log_body_plan = self.plans[(LOG_BODY_KEY,)]

    def filter_attributes(self, attributes: Attributes, plan: FilterPlan) -> TextMap:
        """Return the attributes to store in ClickHouse: kept values scrubbed, identities as pseudonyms."""
        scrubbed = self.scrubbed_texts
        kept = {}
        for key in plan.kept_keys:
            value = attributes[key]
            value_type = type(value)
            kept[key] = (
                scrubbed[value]
                if value_type is str
                else str(value)
                if value_type is int
                else self.scrub_to_text(value)
            )
        for key, names in plan.name_filters:
            kept[key] = names[kept[key]]
        for key, standard_name in plan.aliases:
            kept[standard_name] = kept[key]
        for key in plan.identity_keys:
            kept[key] = self.pseudonyms[format_attribute_value(attributes[key])]
        return kept

    def scrub_to_text(self, value: Any) -> str:
        return format_attribute_value(self.scrub_value(value))

    def scrub_value(self, value: Any) -> Any:
        """Return `value` scrubbed, as a value that JSON can represent."""
        if isinstance(value, str):
            return self.scrubbed_texts[value]
        if isinstance(value, bytes):
            return format_attribute_value(
                self.scrubbed_texts[value.decode("latin-1")].encode("latin-1", "replace")
            )
        if isinstance(value, float) and not math.isfinite(value):
            return format_attribute_value(value)
        if isinstance(value, dict):
            # Scrubbed again as JSON text, so that a credential is recognized by the key before it.
            return self.scrubbed_texts[
                format_attribute_value({key: self.scrub_value(item) for key, item in value.items()})
            ]
        if isinstance(value, list):
            items = [self.scrub_value(item) for item in value[:MAX_TEXT_LENGTH]]
            text = format_attribute_value(items)
            return items if len(text) <= MAX_TEXT_LENGTH else self.scrubbed_texts[text]
        return value

    def scrub_identity(self, value: Any) -> str:
        """Return the identity `value` as an audit record stores it: scrubbed, but not pseudonymized."""
        return self.scrubbed_identities[format_attribute_value(value)]

    def _compute_pseudonym(self, identity: str) -> str:
        return identity and compute_pseudonym(self._secrets, self.scrub_identity(identity))

    def _scrub_key(self, key: str) -> str:
        """Return `key` scrubbed, or its digest if it is neither a name nor listed in the settings."""
        scrubbed = self._scrubber.scrub_text(key)
        if key not in self._configured_keys:
            scrubbed = self._name_filter.filter_key(scrubbed)
        return scrubbed[:MAX_KEY_LENGTH]

    def _build_plan(self, keys: tuple[str, ...]) -> FilterPlan:
        keys_by_treatment: dict[KeyTreatment, list[str]] = {treatment: [] for treatment in KeyTreatment}
        scrubbed_keys = {key: self._scrub_key(key) for key in keys}
        for key in keys:
            treatment = self._policy.classify_key(key) if scrubbed_keys[key] == key else KeyTreatment.WITHHOLD
            keys_by_treatment[treatment].append(key)
        kept, withheld = keys_by_treatment[KeyTreatment.KEEP], keys_by_treatment[KeyTreatment.WITHHOLD]
        withheld += kept[MAX_ITEMS:]
        del kept[MAX_ITEMS:]
        standard_names = ((key, self._standard_names.get(key)) for key in kept)
        kinds = {key: kind for key in kept if (kind := get_name_kind(self._standard_names.get(key) or key))}
        has_tool_name = NameKind.TOOL_NAME in kinds.values()
        return FilterPlan(
            kept_keys=tuple(kept),
            aliases=tuple((key, name) for key, name in standard_names if name and name not in scrubbed_keys),
            unpromoted_keys=tuple(key for key in kept if key not in PROMOTED_KEYS),
            identity_keys=tuple(keys_by_treatment[KeyTreatment.PSEUDONYMIZE]),
            withheld_keys={key: scrubbed_keys[key] for key in withheld},
            name_filters=tuple((key, self._names_by_kind[kind]) for key, kind in kinds.items()),
            span_names=self.tool_span_names if has_tool_name else self._names_by_kind[NameKind.SPAN_NAME],
        )
