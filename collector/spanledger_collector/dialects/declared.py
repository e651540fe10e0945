"""Reads events that an agent declares in Spanledger's conventions, or that a tenant maps to them."""

import re

from msgspec.structs import replace

from spanledger_audit.events import DECISION_TYPES, Basis
from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.dialect import DialectRule
from spanledger_collector.dialects.settings import EventMapping
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord
from spanledger_semconv import attributes as semconv

UNKNOWN_TYPE = "unknown"

_parse_event_type = values.make_enum_parser(
    {member.value: (member.replace(".", "_"),) for member in semconv.EventType}
)
_SAFE_TYPE_NAME = re.compile(r"[a-z][a-z_.]{0,39}")


def read_declared_event(
    builder: ObservationBuilder, record: TelemetryRecord, basis: Basis = "declared"
) -> list[Observation]:
    """Return the event that `record` declares. Invalid values are repaired and listed in `facts.repairs`."""
    declared_type = record.attributes[semconv.EVENT_TYPE]
    event_type = _parse_event_type(declared_type)
    event = builder.build_finished_event(record, event_type or UNKNOWN_TYPE, basis)
    facts = event.facts
    if event_type is None:
        type_suffix = (
            f" {declared_type}"
            if type(declared_type) is str and _SAFE_TYPE_NAME.fullmatch(declared_type)
            else ""
        )
        facts.repairs += (f"{semconv.EVENT_TYPE}: unknown type{type_suffix}",)
    elif event_type != declared_type:
        facts.repairs += (f"{semconv.EVENT_TYPE}: spelling corrected",)
    if event_type in DECISION_TYPES and event.arguments is not None:
        builder.action_extractor.annotate_call(event)
    return builder.annotate_effect(event) if event_type == "effect" else [event]


def merge_declared_events(
    declared: list[Observation], dialect_observations: list[Observation]
) -> list[Observation]:
    """Return `declared`, followed by the `dialect_observations` of the same record that it does not replace.

    A dialect's event is dropped if it is tentative, or if a declared event has the same type.
    """
    declared_facts = [observation.facts for observation in declared if isinstance(observation, ObservedEvent)]
    declared_types = {facts.type for facts in declared_facts}
    is_blocked = declared_facts[0].decision in ("deny", "require_approval")

    def should_keep(observation: Observation) -> bool:
        if not isinstance(observation, ObservedEvent):
            return True
        return observation.facts.type not in declared_types and observation.facts.disposition != "tentative"

    retained = list(filter(should_keep, dialect_observations))
    if is_blocked:
        for observation in retained:
            # The span does not show whether the tool stopped at the decision or ran despite it.
            if isinstance(observation, ObservedEvent) and observation.facts.type == "effect":
                observation.facts.status = "unknown"
    return [*declared, *retained]


def make_mapping_rule(mapping: EventMapping) -> DialectRule:
    """Return a rule that reads a record as if it had declared the event that `mapping` describes."""
    configured_values = {
        semconv.EVENT_TYPE: mapping.type,
        keys.TOOL: mapping.tool,
        semconv.DECISION_OUTCOME: mapping.decision,
    }
    constants = {key: str(value) for key, value in configured_values.items() if value}
    source_keys = {
        keys.TOOL: mapping.tool_key,
        keys.CALL_ID: mapping.call_id_key,
        keys.ARGUMENTS: mapping.arguments_key,
        semconv.DECISION_OUTCOME: mapping.decision_key,
        semconv.EVENT_STATUS: mapping.status_key,
        semconv.RUN_ID: mapping.run_key,
        semconv.ACTOR_ID: mapping.actor_key,
        semconv.APPROVER_ID: mapping.approver_key,
    }
    if mapping.type == "effect":
        constants.setdefault(keys.TOOL, mapping.name)

    def read_mapped_event(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
        attributes = record.attributes
        mapped_attributes = {
            standard_key: attributes[key]
            for standard_key, key in source_keys.items()
            if key and key in attributes
        }
        return read_declared_event(
            builder, replace(record, attributes=constants | attributes | mapped_attributes), "mapped"
        )

    return read_mapped_event
