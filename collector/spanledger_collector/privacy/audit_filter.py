"""Privacy for audit events: scrubs facts, separates identities, and replaces content with digests."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from msgspec import json, structs
from msgspec.structs import astuple

from spanledger_audit.crypto.keyed_hash import make_keyed_hasher
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.events import Facts, Identities
from spanledger_audit.model.encoding import EncodedEntry, EntryEncoder
from spanledger_collector.limits.settings import MAX_ITEMS, MAX_KEY_LENGTH
from spanledger_collector.observations import ObservedEvent
from spanledger_collector.privacy.attribute_filter import AttributeFilter, FilterPlan
from spanledger_collector.privacy.keys import LOG_BODY_KEY, STATUS_MESSAGE_KEY
from spanledger_collector.privacy.scrub import TRUNCATION_PREFIX
from spanledger_collector.privacy.settings import PrivacySettings
from spanledger_collector.privacy.text import format_attribute_value
from spanledger_collector.records import Emitter, TelemetryRecord
from spanledger_semconv import attributes as semconv_attributes

TRUNCATED_VALUE = "a long value was shortened"  # stored in the signed record, as one of its repairs

_UNSCRUBBED_FIELDS = {
    "trace_id",
    "span_id",
    "parent_span_id",
    "dialect",
    "source",
}  # never text from the sender
# Selected by type, so that a new field of Facts is scrubbed automatically.
_TEXT_FIELDS = tuple(
    field.name
    for field in structs.fields(Facts)
    if field.type is str and field.name not in _UNSCRUBBED_FIELDS
)
_LIST_FIELDS = tuple(field.name for field in structs.fields(Facts) if field.type == tuple[str, ...])
_get_texts, _get_lists = (
    itemgetter(*map(Facts.__struct_fields__.index, names)) for names in (_TEXT_FIELDS, _LIST_FIELDS)
)
_KEYS_WITH_OWN_FIELD = {semconv_attributes.ACTOR_ID, semconv_attributes.APPROVER_ID}


class AuditEventFilter:
    """Filters and encodes one emitter's audit events. `subject` and `team` are the authenticated sender's."""

    def __init__(
        self,
        secrets: TenantSecrets,
        settings: PrivacySettings,
        encoder: EntryEncoder,
        attribute_filter: AttributeFilter,
        emitter: Emitter,
        subject: str,
        team: str,
        received: int,
    ) -> None:
        self._settings = settings
        self._digest = make_keyed_hasher(secrets.digest_key)
        self._encoder, self._attribute_filter = encoder, attribute_filter
        self._subject, self._team = subject, team
        self._resource, self._received = emitter.resource, received
        self._resource_claims = self._extract_claims(
            emitter.resource, attribute_filter.plans[tuple(emitter.resource)].identity_keys
        )

    def encode_event(self, event: ObservedEvent, record: TelemetryRecord, default_id: str) -> EncodedEntry:
        """Scrub the facts of `event` in place, and encode it as a log entry.

        `record` is the span or log record that it was read from. `default_id` is used if it has no event id.
        """
        attribute_filter, facts = self._attribute_filter, event.facts
        origin = event.origin or record
        attributes = origin.attributes
        plan = attribute_filter.plans[tuple(attributes)]

        if record.repairs:
            facts.repairs += record.repairs
        fields = astuple(facts)
        if not attribute_filter.scrubbed_texts.unchanged.issuperset(_get_texts(fields)) or any(
            _get_lists(fields)
        ):
            self._scrub_facts(facts, fields)
        facts.event_id, facts.time = facts.event_id or default_id, facts.time or self._received
        for key in plan.unpromoted_keys:
            value = attributes[key]
            if type(value) is not str or value not in attribute_filter.scrubbed_texts.unchanged:
                value = attribute_filter.scrub_value(value)
                if type(value) is str and TRUNCATION_PREFIX in value:
                    _add_repair(facts, TRUNCATED_VALUE)
            facts.attributes[key] = value
        self._filter_names(facts, plan)

        content = self._digest_content(facts, origin, plan)

        identities = Identities(
            self._subject,
            self._team,
            event.actor and attribute_filter.scrubbed_identities[event.actor],
            event.approver and attribute_filter.scrubbed_identities[event.approver],
            self._resource_claims,
        )
        if origin is not record:
            identities.claimed = identities.claimed | self._extract_claims(
                record.attributes, attribute_filter.plans[tuple(record.attributes)].identity_keys
            )
        if plan.identity_keys:
            identities.claimed = identities.claimed | self._extract_claims(attributes, plan.identity_keys)

        vault = self._settings.vault
        if vault != "off" and content and (vault == "all" or facts.task_risk in vault):
            declared_classification = attributes.get(
                semconv_attributes.DATA_CLASSIFICATION
            ) or self._resource.get(semconv_attributes.DATA_CLASSIFICATION)
            classification = (
                attribute_filter.scrub_to_text(declared_classification) or self._settings.vault_classification
            )
            return self._encoder.encode_event(facts, identities, json.encode(content), classification)
        return self._encoder.encode_event(facts, identities)

    def _filter_names(self, facts: Facts, plan: FilterPlan) -> None:
        """Digest the content in the names and URLs of `facts`, which must already be scrubbed."""
        attribute_filter = self._attribute_filter
        if facts.source != "span":
            facts.name = attribute_filter.event_names[facts.name]
        else:
            facts.name = (attribute_filter.tool_span_names if facts.tool else plan.span_names)[facts.name]
        facts.tool = attribute_filter.tool_names[facts.tool]
        if facts.error_type:
            facts.error_type = attribute_filter.error_types[facts.error_type]
        for key, names in plan.name_filters:
            if key in facts.attributes:
                text = format_attribute_value(facts.attributes[key])
                if names[text] != text:
                    facts.attributes[key] = names[text]

    def _digest_content(self, facts: Facts, record: TelemetryRecord, plan: FilterPlan) -> dict[str, Any]:
        """Add a digest of each withheld value of `record` to `facts`, and return the values by key."""
        content = {}
        for key, scrubbed_key in plan.withheld_keys.items():
            content[scrubbed_key] = record.attributes[key]
        if record.events or record.status_message or record.body is not None:
            content.update(self._iter_other_content(record))
        for key, value in content.items():
            if len(facts.content) == MAX_ITEMS:
                _add_repair(facts, TRUNCATED_VALUE)
                break
            data = (value if type(value) is str else format_attribute_value(value)).encode()
            facts.content[key] = self._digest(data).hex(), len(data)
        return content

    def _scrub_facts(self, facts: Facts, fields: tuple[Any, ...]) -> None:
        scrub_text = self._attribute_filter.scrubbed_texts.__getitem__
        texts = list(filter(None, _get_texts(fields)))
        if list(map(scrub_text, texts)) != texts:
            for name, text in zip(_TEXT_FIELDS, map(scrub_text, _get_texts(fields)), strict=True):
                setattr(facts, name, text)
                if TRUNCATION_PREFIX in text:
                    _add_repair(facts, TRUNCATED_VALUE)
        if any(lists := _get_lists(fields)):
            scrubbed_lists = [tuple(map(scrub_text, items[:MAX_ITEMS])) for items in lists]
            for name, items in zip(_LIST_FIELDS, scrubbed_lists, strict=True):
                setattr(facts, name, items)
            if max(map(len, lists)) > MAX_ITEMS or any(
                TRUNCATION_PREFIX in item for items in scrubbed_lists for item in items
            ):
                _add_repair(facts, TRUNCATED_VALUE)

    def _iter_other_content(self, record: TelemetryRecord) -> Iterator[tuple[str, Any]]:
        """Yield the key and value of the content in the status message, body and events of `record`."""
        attribute_filter = self._attribute_filter
        if record.status_message:
            yield STATUS_MESSAGE_KEY, record.status_message
        if record.body is not None:
            yield LOG_BODY_KEY, record.body
        for index, event in enumerate(record.events):
            name = attribute_filter.event_names[attribute_filter.scrubbed_texts[event.name]][:MAX_KEY_LENGTH]
            for key, scrubbed_key in attribute_filter.plans[tuple(event.attributes)].withheld_keys.items():
                yield f"events/{index}/{name}/{scrubbed_key}", event.attributes[key]

    def _extract_claims(self, attributes: dict[str, Any], keys: tuple[str, ...]) -> dict[str, str]:
        claims = ((key, attributes[key]) for key in keys[:MAX_ITEMS] if key not in _KEYS_WITH_OWN_FIELD)
        return {
            key: self._attribute_filter.scrub_identity(value)
            for key, value in claims
            if value not in (None, "")
        }


def _add_repair(facts: Facts, repair: str) -> None:
    if repair not in facts.repairs:
        facts.repairs += (repair,)
