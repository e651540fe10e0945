"""Microsoft's Agent Governance Toolkit, whose `agt.*` records accompany those of any framework."""

from typing import Any

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord

_DECISION_KEY = "agt.audit.decision"
_POLICY_ACTION_KEY = "agt.policy.action"
_APPROVAL_OUTCOME_KEY = "agt.approval.outcome"
_METADATA_PREFIX = "agt.audit.meta."  # the application chooses the keys below it

_parse_toolkit_decision = values.make_enum_parser(
    {
        "allow": ("audit", "log", "warn", "allow_narrowed"),
        "deny": ("rate_limited",),
        "require_approval": ("escalate",),
    }
)


def _build_decision(
    builder: ObservationBuilder, record: TelemetryRecord, outcome_key: str, decided_by: str
) -> ObservedEvent:
    value = record.attributes.get(outcome_key)
    outcome = values.parse_decision(value) or _parse_toolkit_decision(value)
    event = builder.build_decision(record, outcome or "unknown", decided_by)
    if outcome is None:
        event.facts.repairs += (f"{outcome_key}: unreadable value left out",)
    return event


def _read_audit_entry(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return the entry's decision, if it has one. Its `action` is the tool that the decision is about."""
    if not record.attributes.get(_DECISION_KEY):
        return []

    def get_metadata(*names: str) -> Any:
        return next(filter(None, (record.attributes.get(_METADATA_PREFIX + name) for name in names)), None)

    event = _build_decision(builder, record, _DECISION_KEY, "policy")
    facts = event.facts
    facts.tool = facts.tool or values.parse_name(record.attributes.get("agt.audit.action"))
    facts.call_id = facts.call_id or values.parse_name(get_metadata("call_id", "tool_call_id"))
    facts.policy = facts.policy or values.parse_label(get_metadata("policy", "policy_name"))
    facts.policy_version = facts.policy_version or values.parse_name(get_metadata("policy_version"))
    return [event]


def _read_policy_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    if _POLICY_ACTION_KEY not in record.attributes:  # one of the toolkit's tracers only times the evaluation
        return []
    event = _build_decision(builder, record, _POLICY_ACTION_KEY, "policy")
    event.facts.policy = event.facts.policy or values.parse_label(record.attributes.get("agt.policy.name"))
    return [event]


def _read_approval_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """`agt.approval.approver` may name an automatic handler, so it is kept only as a claimed identity."""
    return [_build_decision(builder, record, _APPROVAL_OUTCOME_KEY, "")]


DIALECT = Dialect(
    name="agt",
    scope=r"(agent_os|agentmesh)\.governance.*",
    safe_keys={
        "agt.agent.id": keys.AGENT,
        "agt.tool.name": keys.TOOL,
        **dict.fromkeys((_DECISION_KEY, _POLICY_ACTION_KEY, _APPROVAL_OUTCOME_KEY, "agt.audit.event_type")),
        **dict.fromkeys(("agt.audit.latency_ms", "agt.policy.name", "agt.policy.rule", "agt.policy.stage")),
    },
    names={
        "audit_entry": _read_audit_entry,
        "agt.policy.evaluate": _read_policy_span,
        "agt.approval.request": _read_approval_span,
    },
)
