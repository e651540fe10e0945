"""Selects the dialect for each emitter, and the rule for each of its records."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from spanledger_audit.events import ACTIVITY_TYPE
from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.actions import ActionExtractor
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import CONVENTIONS
from spanledger_collector.dialects.declared import (
    make_mapping_rule,
    merge_declared_events,
    read_declared_event,
)
from spanledger_collector.dialects.dialect import ANY_VALUE, Dialect, DialectRule
from spanledger_collector.dialects.fields import RUN_FIELDS, KeyResolver
from spanledger_collector.dialects.frameworks import FRAMEWORKS
from spanledger_collector.dialects.root_spans import RootKind, build_root_end
from spanledger_collector.dialects.settings import DialectSettings
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import Emitter, TelemetryRecord
from spanledger_semconv.attributes import ACTOR_ID, EVENT_TYPE, RUN_ID

MAX_CACHED_EMITTERS = 256  # the size of each tenant's cache of emitter readers
GENERAL_DIALECT = Dialect(name="general")  # for an emitter that matches no dialect's patterns
_MATCH_NOTHING = "(?!)"


class _DialectTables:
    """The tables of `dialect` merged over those of the general conventions."""

    def __init__(self, dialect: Dialect, settings: DialectSettings) -> None:
        layers = (dialect, *CONVENTIONS)
        self.dialect = dialect
        self.key_resolver = KeyResolver(
            (table for layer in layers for table in (layer.safe_keys, layer.aliases)),
            dialect.preferred_keys,
            dialect.ignored_keys,
        )
        self.action_extractor = ActionExtractor(settings, dialect.targets)
        self.safe_keys = {
            key: standard_key for layer in reversed(layers) for key, standard_key in layer.safe_keys.items()
        }
        self.names = {name: rule for layer in reversed(layers) for name, rule in layer.names.items()}
        convention_keys = [key for layer in CONVENTIONS for key in layer.spans]
        dialect_keys = [key for key in dialect.spans if key not in convention_keys]
        self.spans: dict[str, dict[str, DialectRule]] = {key: {} for key in dialect_keys + convention_keys}
        for layer in reversed(layers):
            for key, rules in layer.spans.items():
                self.spans[key].update(rules)
        # A record without any of these keys can match a rule only by its name.
        self.marker_keys = frozenset({EVENT_TYPE, *self.spans})
        self.content_keys = self.key_resolver.get_aliases(*keys.CONTENT_KEYS)
        self.inherited_keys = self.key_resolver.get_aliases(*RUN_FIELDS, ACTOR_ID)

    def find_rule(self, record: TelemetryRecord) -> DialectRule | None:
        """Return the rule for the record's name or, for a span, the first rule that matches an attribute.

        Attribute keys that only the dialect has rules for are tried first, then those of CONVENTIONS in
        order.
        """
        rule = self.names.get(record.name)
        if rule is None and record.kind == "span":
            attributes = record.attributes
            for key, rules in self.spans.items():
                if key in attributes:
                    value = attributes[key]
                    if rule := (type(value) is str and rules.get(value)) or rules.get(ANY_VALUE):
                        return rule
        return rule


class TelemetryReader:
    """Reads one tenant's telemetry. Reuse it across requests, because it caches emitter readers and key sets.

    `failure_counts` counts the exceptions that rules have raised, by dialect name.
    """

    def __init__(self, settings: DialectSettings, dialects: Sequence[Dialect] = FRAMEWORKS) -> None:
        self.failure_counts: Counter[str] = Counter()
        self._settings = settings
        self._dialect_patterns = [
            (
                re.compile(dialect.scope or _MATCH_NOTHING),
                re.compile(dialect.service or _MATCH_NOTHING),
                dialect,
            )
            for dialect in (*dialects, *CONVENTIONS)
        ]
        self._tables_by_dialect: dict[str, _DialectTables] = {}
        self._emitter_readers: dict[bytes, EmitterReader] = {}
        # Mappings for a specific service sort last, so they override those for any service.
        self._mapping_rules = [
            (mapping, make_mapping_rule(mapping))
            for mapping in sorted(settings.events, key=lambda mapping: mapping.service)
        ]

    def get_emitter_reader(self, emitter: Emitter) -> EmitterReader:
        """Return the reader for the records of `emitter`, cached by its fingerprint if it has one."""
        reader = self._emitter_readers.get(emitter.fingerprint) or self._create_emitter_reader(emitter)
        if emitter.fingerprint:
            if len(self._emitter_readers) >= MAX_CACHED_EMITTERS:
                self._emitter_readers.clear()
            self._emitter_readers[emitter.fingerprint] = reader
        return reader

    def _count_failure(self, dialect_name: str) -> None:
        self.failure_counts[dialect_name] += 1

    def _create_emitter_reader(self, emitter: Emitter) -> EmitterReader:
        dialect = next(
            (
                dialect
                for scope_pattern, service_pattern, dialect in self._dialect_patterns
                if scope_pattern.fullmatch(emitter.scope) or service_pattern.fullmatch(emitter.service)
            ),
            GENERAL_DIALECT,
        )
        mapping_rules = {
            mapping.name: rule
            for mapping, rule in self._mapping_rules
            if mapping.service in ("", emitter.service)
        }
        return EmitterReader(
            emitter,
            self._get_tables(dialect),
            self._get_tables(GENERAL_DIALECT),
            mapping_rules,
            self._count_failure,
        )

    def _get_tables(self, dialect: Dialect) -> _DialectTables:
        if dialect.name not in self._tables_by_dialect:
            self._tables_by_dialect[dialect.name] = _DialectTables(dialect, self._settings)
        return self._tables_by_dialect[dialect.name]


class EmitterReader:
    """Reads the spans or log records of one resource and scope."""

    def __init__(
        self,
        emitter: Emitter,
        tables: _DialectTables,
        general_tables: _DialectTables,
        mapping_rules: Mapping[str, DialectRule],
        count_failure: Callable[[str], None],
    ) -> None:
        self.dialect_name = tables.dialect.name
        self.safe_keys: Mapping[str, str | None] = tables.safe_keys
        self.is_general = tables is general_tables  # no dialect's patterns match the emitter
        self._tables = tables
        self._general_tables = general_tables
        self._mapping_rules = mapping_rules
        self._count_failure = count_failure
        self._rule_names = {*tables.names, *mapping_rules}
        self._marker_keys = tables.marker_keys
        self._has_join_context = bool(tables.dialect.sequence_key or tables.dialect.join_keys)
        self._builder = ObservationBuilder(
            emitter, self.dialect_name, tables.dialect.agent, tables.key_resolver, tables.action_extractor
        )

    def read_observations(self, record: TelemetryRecord) -> Sequence[Observation]:
        """Return the audit events and model calls in a log record, or in a span and its span events."""
        observations: Sequence[Observation] = ()
        if record.name in self._rule_names or not record.attributes.keys().isdisjoint(self._marker_keys):
            observations = self._read_with_fallback(record)
        if self._has_join_context:
            observations = self._add_join_context(record, observations)
        if record.events:
            observations = list(observations)
            for event in record.events:
                observations += self._read_span_event(record, event)
        if not (observations or record.parent_span_id) and self._is_plain_root(record):
            observations = [self._builder.build_finished_event(record, "run.end")]
        return observations

    def classify_root(self, record: TelemetryRecord, observations: Sequence[Observation]) -> RootKind | None:
        """Return the kind of `record` if it is a root span, and none of `observations` is its own event."""
        if record.parent_span_id or record.kind != "span" or not record.trace_id:
            return None
        if any(isinstance(item, ObservedEvent) and item.origin is None for item in observations):
            return None
        if record.name in self._rule_names or not record.attributes.keys().isdisjoint(self._marker_keys):
            return RootKind.AGENT
        # The plain spans of a dialect that is itself an agent are that agent's internals, not its caller.
        return None if self._tables.dialect.agent else RootKind.PLAIN

    def build_root_end(self, record: TelemetryRecord) -> ObservedEvent:
        """Return the event of a span of the kind `RootKind.PLAIN`."""
        return build_root_end(self._builder, record)

    def has_rule(self, record: TelemetryRecord) -> bool:
        """Return whether a rule reads `record`, even one that reports nothing."""
        return record.name in self._rule_names or self._tables.find_rule(record) is not None

    def get_run_id(self, record: TelemetryRecord) -> str:
        """Return the declared run id, else the session id, from the record or its resource."""
        return self._builder.run_id_reader.read_run_id(record.attributes)

    def _is_plain_root(self, record: TelemetryRecord) -> bool:
        """Return whether the parentless `record` is a span that only identifies its run or conversation.

        Manually instrumented agents emit such root spans.
        """
        attribute_keys = record.attributes.keys()
        has_run_id = RUN_ID in attribute_keys or keys.SESSION in attribute_keys
        return has_run_id and record.kind == "span" and attribute_keys.isdisjoint(self._marker_keys)

    def _add_join_context(
        self, record: TelemetryRecord, observations: Sequence[Observation]
    ) -> Sequence[Observation]:
        """Apply the dialect's `sequence_key` and `join_keys` to the `observations` of `record`."""
        dialect, attributes = self._tables.dialect, record.attributes
        events = [observation for observation in observations if isinstance(observation, ObservedEvent)]
        number = values.parse_integer(attributes.get(dialect.sequence_key)) if record.kind == "log" else None
        if number is not None:
            if not events:
                events = [self._builder.build_event(record, ACTIVITY_TYPE)]
                observations = [*observations, *events]
            if events[0].facts.basis != "declared":
                events[0].facts.sequence = number
        for event in events:
            for key in dialect.join_keys:
                if value := values.parse_name(attributes.get(key)):
                    event.facts.attributes[key] = value
        return observations

    def _read_with_fallback(self, record: TelemetryRecord) -> list[Observation]:
        """Apply the dialect's rules. If one raises, count the failure and use the general conventions."""
        try:
            return self._apply_rules(self._tables, record)
        except Exception:
            self._count_failure(self.dialect_name)
        # Retry without content: it is the likeliest cause of the failure, and a partial event is better than
        # none.
        attributes_without_content = {
            key: value for key, value in record.attributes.items() if key not in self._tables.content_keys
        }
        return self._apply_rules(self._general_tables, replace(record, attributes=attributes_without_content))

    def _apply_rules(self, tables: _DialectTables, record: TelemetryRecord) -> list[Observation]:
        """Apply the matching rule in `tables`, and merge in any declared or tenant-mapped event."""
        rule = tables.find_rule(record)
        observations = [] if rule is None else rule(self._builder, record)
        declaration_rule = (
            read_declared_event if EVENT_TYPE in record.attributes else self._mapping_rules.get(record.name)
        )
        if declaration_rule is not None:
            observations = (
                merge_declared_events(declaration_rule(self._builder, record), observations)
                if observations
                else declaration_rule(self._builder, record)
            )
        if len(observations) > 1:
            # Only the first event keeps the emitter's event id and sequence number. Otherwise the others
            # would look like conflicting copies of it.
            for extra_event in [
                observation for observation in observations if isinstance(observation, ObservedEvent)
            ][1:]:
                extra_event.facts.event_id, extra_event.facts.sequence = "", None
        return observations

    def _read_span_event(self, span: TelemetryRecord, event: TelemetryRecord) -> list[Observation]:
        event_attributes = event.attributes
        name = event_attributes.get(
            "event.name"
        )  # Rust's tracing bridge names an event after its source line
        if type(name) is not str:
            name = event.name
        if name not in self._rule_names and EVENT_TYPE not in event_attributes:
            return []

        # A span event inherits its span's run, and its span's tool call unless it names another.
        tables = self._tables
        inherited = {key: span.attributes[key] for key in tables.inherited_keys if key in span.attributes}
        tool = tables.key_resolver.get_value(span.attributes, keys.TOOL)
        if tool and tables.key_resolver.get_value(event_attributes, keys.TOOL) in (None, tool):
            inherited[keys.TOOL] = tool
            if tables.key_resolver.get_value(event_attributes, keys.CALL_ID) is None:
                inherited[keys.CALL_ID] = tables.key_resolver.get_value(span.attributes, keys.CALL_ID)
        observations = self._read_with_fallback(
            replace(event, name=name, attributes=inherited | event_attributes)
        )
        for observation in observations:
            if isinstance(observation, ObservedEvent):
                observation.origin = event
        return observations
