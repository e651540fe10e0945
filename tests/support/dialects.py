"""Factories for decoded records, and helpers that run them through the dialects and the join."""

import itertools
import json

from spanledger_audit.events import Identities
from spanledger_audit.evidence import join, unlogged
from spanledger_collector.dialects import DialectSettings, TelemetryReader
from spanledger_collector.observations import ModelCall, ObservedEvent
from spanledger_collector.records import Emitter, StatusCode, TelemetryRecord

START = 1_790_000_000 * 10**9
NS_PER_SECOND = 10**9
ERROR_STATUS = int(StatusCode.ERROR)
SECRET = "S3CRET-7f3a9c51d2e8"
_record_numbers = itertools.count(1)


def make_span(name="work", attributes=None, **fields):
    """Return a span that starts one second after the previously created record."""
    record_number = next(_record_numbers)
    defaults = {
        "trace_id": "a" * 32,
        "span_id": f"{record_number:016x}",
        "parent_span_id": "f" * 16,
        "duration": 1000,
    }
    return TelemetryRecord(
        "span",
        name,
        attributes=attributes or {},
        **(defaults | {"time": START + record_number * NS_PER_SECOND} | fields),
    )


def make_log(name, attributes=None, **fields):
    return TelemetryRecord(
        "log", name, START + next(_record_numbers) * NS_PER_SECOND, attributes or {}, **fields
    )


def attach_events(record, *events):
    """Set the span events of `record` from (name, attributes) pairs, and return it."""
    ids = (record.trace_id, record.span_id, record.parent_span_id)
    record.events = tuple(
        TelemetryRecord("event", name, record.time, attributes, *ids) for name, attributes in events
    )
    return record


def make_tool_span(tool="search", attributes=None, arguments=None, result=None, **fields):
    standard_attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    for key, content in (("arguments", arguments), ("result", result)):
        if content is not None:
            standard_attributes[f"gen_ai.tool.call.{key}"] = (
                content if isinstance(content, str) else json.dumps(content)
            )
    return make_span(f"execute_tool {tool}", standard_attributes | (attributes or {}), **fields)


def read_observations(*records, scope="", service="agent", resource=None, **settings):
    """Return every observation in `records`, and assert that no rule raised.

    `settings` go to DialectSettings.
    """
    reader = TelemetryReader(DialectSettings(**settings))
    emitter_reader = reader.get_emitter_reader(Emitter(service, resource or {}, scope=scope))
    observations = [
        observation for record in records for observation in emitter_reader.read_observations(record)
    ]
    assert not reader.failure_counts
    return observations


def read_facts(*records, **options):
    return [
        observation.facts
        for observation in read_observations(*records, **options)
        if isinstance(observation, ObservedEvent)
    ]


def read_model_calls(*records, **options):
    return [
        observation
        for observation in read_observations(*records, **options)
        if isinstance(observation, ModelCall)
    ]


def join_observations(observations):
    events = [observation for observation in observations if isinstance(observation, ObservedEvent)]
    return join(
        [
            unlogged(observation.facts, Identities(actor=observation.actor, approver=observation.approver))
            for observation in events
        ]
    )


def read_single_run(*records, **options):
    [run] = join_observations(read_observations(*records, **options))
    return run


def read_outcomes(*records, **options):
    """Return the (tool, status) of each effect, after the join."""
    runs = join_observations(read_observations(*records, **options))
    return [(effect.facts.tool, effect.status) for run in runs for effect in run.effects]
