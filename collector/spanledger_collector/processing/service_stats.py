"""Counts a service's audit events, and its records that look like an agent's but yield none."""

import re
from collections.abc import Sequence

from spanledger_audit.events import ACTIVITY_TYPE, Facts
from spanledger_collector.dialects import EmitterReader, keys
from spanledger_collector.dialects.declared import UNKNOWN_TYPE
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.privacy.names import NameKind, get_name_kind
from spanledger_collector.records import RecordGroup, TelemetryRecord
from spanledger_collector.services import ServiceStats
from spanledger_common.memo import BoundedCache, estimate_text_bytes

_CACHE_BYTES = 1 << 18
_UNREADABLE_VALUE = "unreadable value"  # part of an entry in `Facts.repairs`
_FINISH_REASON_KEYS = ("gen_ai.response.finish_reasons", "llm.finish_reason")
# Keys about tools or agents. `user_agent.*` and a monitoring agent's `agent.version` are neither.
_AGENT_KEY = re.compile(
    r"(?i)(?:^|[._])(?:tool[._]?(?:name|calls?|use|id|input|args|arguments|definitions)|function_call)"
    r"(?:[._]|$)|(?:^|\.)tool$|\.tools(?:\.|$)|^(?:gen_ai|ai|llm)\.agent\.|(?:^|\.)agent_(?:name|id|role)$"
)
# Keys about models. A service that only calls a model is no agent, so these count only if no rule reads them.
_MODEL_KEY = re.compile(r"(?:gen_ai|llm|ai|openinference|traceloop|langfuse|langsmith|mlflow)\.")

_is_agent_key = BoundedCache(lambda key: bool(_AGENT_KEY.search(key)), _CACHE_BYTES, estimate_text_bytes)
_is_model_key = BoundedCache(lambda key: bool(_MODEL_KEY.match(key)), _CACHE_BYTES, estimate_text_bytes)


def add_service_stats(
    stats: ServiceStats,
    group: RecordGroup,
    observation_lists: Sequence[Sequence[Observation]],
    reader: EmitterReader,
) -> None:
    """Add the records of `group`, from which `reader` read `observation_lists`, to `stats`."""
    stats.records += len(group.records)
    unread_records, model_records = [], []
    for record, observations in zip(group.records, observation_lists, strict=True):
        if not observations or (len(observations) == 1 and _is_activity(observations[0])):
            unread_records.append(record)
            continue
        for observation in observations:
            if not isinstance(observation, ObservedEvent):
                model_records.append(record)
            elif observation.facts.type == UNKNOWN_TYPE:
                stats.unknown_records += 1
                stats.agent_records += 1
            elif observation.facts.type != ACTIVITY_TYPE:
                stats.audit_events += 1
                if observation.facts.decision == "unknown" or observation.facts.repairs:
                    stats.unknown_records += _has_unreadable_value(observation.facts)
    if not stats.audit_events:  # otherwise the count is not used
        stats.agent_records += sum(map(_shows_tool_use, model_records))
    _count_unread_records(stats, unread_records, reader)


def _has_unreadable_value(facts: Facts) -> bool:
    return facts.decision == "unknown" or any(_UNREADABLE_VALUE in repair for repair in facts.repairs)


def _is_activity(observation: Observation) -> bool:
    return isinstance(observation, ObservedEvent) and observation.facts.type == ACTIVITY_TYPE


def _shows_tool_use(model_call: TelemetryRecord) -> bool:
    """Return whether `model_call` belongs to an agent, offers tools, or ends with a request for one."""
    attributes = model_call.attributes
    return any(map(_is_agent_key.__getitem__, attributes)) or any(
        "tool" in str(attributes.get(key, "")) for key in _FINISH_REASON_KEYS
    )


def _count_unread_records(stats: ServiceStats, records: list[TelemetryRecord], reader: EmitterReader) -> None:
    # Each distinct key is classified once, so a group with no such key costs one set union.
    all_keys: set[str] = set().union(*[record.attributes for record in records])
    agent_keys = set(filter(_is_agent_key.__getitem__, all_keys))
    model_keys = set(filter(_is_model_key.__getitem__, all_keys)) if reader.is_general else set()
    model_keys.discard(keys.SESSION)  # often copied to every span of a trace
    if not (agent_keys or model_keys):
        return
    for record in records:
        is_span, has_agent_key = record.kind == "span", not agent_keys.isdisjoint(record.attributes)
        if reader.is_general:  # the GenAI conventions' log records repeat their spans
            is_relevant = has_agent_key or (is_span and not model_keys.isdisjoint(record.attributes))
            is_relevant = is_relevant and (is_span or not record.name.startswith("gen_ai."))
        else:  # a framework with a dialect has internal spans and log records that need no rule
            is_relevant = has_agent_key and not is_span and any(map(_names_tool, record.attributes))
        is_unknown = is_relevant and not reader.has_rule(record)
        stats.unknown_records += is_unknown
        stats.agent_records += has_agent_key or is_unknown


def _names_tool(key: str) -> bool:
    return get_name_kind(key) is NameKind.TOOL_NAME
