"""Builds traces from runs in the audit log. Arguments, results and answers come from the vault, if at all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from msgspec import json, structs

from spanledger_audit.evidence import Citation, Run, RunEvent
from spanledger_collector.dialects import DialectSettings, TelemetryReader, keys
from spanledger_collector.dialects.frameworks import FRAMEWORKS
from spanledger_collector.observations import ObservedEvent
from spanledger_collector.privacy.keys import LOG_BODY_KEY
from spanledger_collector.records import Emitter, TelemetryRecord
from spanledger_evals.traces.messages import extract_answer, extract_conversation
from spanledger_evals.traces.telemetry import EventContent, FindingsByRun, build_trace
from spanledger_evals.traces.trial import Trace

type VaultContent = Mapping[Citation, bytes]  # decrypted content, by the citation of its record

_SPAN_EVENT_KEY_PATTERN = re.compile(r"events/(?P<index>\d+)/(?P<name>[^/]*)/(?P<key>.*)", re.DOTALL)
_CACHED_READERS = 64


def build_traces(
    runs: Iterable[Run], vault: VaultContent, dialects: DialectSettings, findings: FindingsByRun
) -> Iterator[Trace]:
    """Yield a trace for each of `runs`, without tokens or cost. `add_usage` supplies those."""

    def get_content(event: RunEvent) -> EventContent:
        record = _rebuild_record(event, vault)
        if event.facts.type == "run.end":
            return EventContent(answer=extract_answer(record))
        reader = _get_reader(dialects, event.facts.dialect).get_emitter_reader(Emitter(event.facts.service))
        for observation in reader.read_observations(record):
            if isinstance(observation, ObservedEvent) and observation.facts.type == "effect":
                return EventContent(observation.arguments, observation.result)
        return EventContent(record.attributes.get(keys.ARGUMENTS), record.attributes.get(keys.RESULT))

    for run in runs:
        trace = build_trace([run], findings, get_content)
        trace.cost_usd = None  # model calls are not audit events, and the cost of tools alone would mislead
        yield trace


def add_usage(traces: Iterable[Trace], usage: Iterable[Mapping[str, Any]]) -> None:
    """Set the tokens and cost of `traces` from `usage`, the rows of the usage report grouped by run."""
    rows_by_run = {row["run"]: row for row in usage}
    for trace in traces:
        if row := rows_by_run.get(trace.run_id):
            trace.tokens = row["input_tokens"] + row["output_tokens"] or None
            trace.cost_usd = None if row["unpriced_calls"] else row["cost_usd"] + trace.tool_cost_usd


def read_conversation(run: Run, vault: VaultContent) -> list[tuple[str, str]]:
    """Return the role and text of the messages in `run`, up to the last user message."""
    agent_events = (event for event in run.events if event.facts.type in ("run.start", "run.end"))
    for event in sorted(agent_events, key=lambda event: event.end, reverse=True):
        if conversation := extract_conversation(_rebuild_record(event, vault)):
            return conversation
    return []


def _rebuild_record(event: RunEvent, vault: VaultContent) -> TelemetryRecord:
    """Rebuild enough of the original record of `event` for its dialect to locate the content again."""
    facts = event.facts
    stored = facts.attributes | (json.decode(vault[event.citation]) if event.citation in vault else {})
    attributes = {keys.TOOL: facts.tool, keys.CALL_ID: facts.call_id}
    span_events: defaultdict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for key, value in stored.items():
        if match := _SPAN_EVENT_KEY_PATTERN.fullmatch(key):
            span_events[match["index"], match["name"]][match["key"]] = value
        else:
            attributes[key] = value
    return TelemetryRecord(
        "span" if facts.source == "span" else "log",
        facts.name,
        facts.time,
        attributes,
        events=tuple(
            TelemetryRecord("event", name, facts.time, event_attributes)
            for (_, name), event_attributes in span_events.items()
        ),
        body=stored.get(LOG_BODY_KEY),
    )


@lru_cache(_CACHED_READERS)
def _get_reader(settings: DialectSettings, dialect_name: str) -> TelemetryReader:
    """Return a reader that applies `dialect_name` to any scope, since a stored event has no scope."""
    return TelemetryReader(
        settings,
        [structs.replace(dialect, scope=".*") for dialect in FRAMEWORKS if dialect.name == dialect_name],
    )
