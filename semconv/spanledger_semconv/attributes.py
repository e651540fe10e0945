"""The attribute keys and enum values of Spanledger's conventions.

registry/attributes.yaml defines and describes each of them. This module does not import the SDK.
"""

from enum import StrEnum
from typing import Final

EVENT_TYPE: Final = "spanledger.event.type"
EVENT_ID: Final = "spanledger.event.id"
EVENT_PRODUCER: Final = "spanledger.event.producer"
EVENT_SEQUENCE: Final = "spanledger.event.sequence"
EVENT_DEPENDS_ON: Final = "spanledger.event.depends_on"
EVENT_STATUS: Final = "spanledger.event.status"
EVENT_DURATION: Final = "spanledger.event.duration"

RUN_ID: Final = "spanledger.run.id"
RUN_OUTCOME: Final = "spanledger.run.outcome"
RUN_TAKEOVER: Final = "spanledger.run.takeover"

TASK_ID: Final = "spanledger.task.id"
TASK_FAMILY: Final = "spanledger.task.family"
TASK_RISK: Final = "spanledger.task.risk"
TASK_VALUE_USD: Final = "spanledger.task.value_usd"
TASK_LOSS_USD: Final = "spanledger.task.loss_usd"
TASK_LABOR_SAVED_MINUTES: Final = "spanledger.task.labor_saved_minutes"
TASK_HUMAN_MINUTES: Final = "spanledger.task.human_minutes"
HARNESS_VERSION: Final = "spanledger.harness.version"
REPOSITORY_SIZE: Final = "spanledger.repository.size"

ACTOR_ID: Final = "spanledger.actor.id"
APPROVER_ID: Final = "spanledger.approver.id"

DECISION_ID: Final = "spanledger.decision.id"
DECISION_OUTCOME: Final = "spanledger.decision.outcome"
DECISION_DECIDED_BY: Final = "spanledger.decision.decided_by"
POLICY_NAME: Final = "spanledger.policy.name"
POLICY_VERSION: Final = "spanledger.policy.version"
POLICY_CONCERN: Final = "spanledger.policy.concern"
APPROVAL_STANDING: Final = "spanledger.approval.standing"
APPROVAL_EXPIRES: Final = "spanledger.approval.expires"
ARGUMENTS_DIGEST: Final = "spanledger.arguments.digest"
RESOURCE_VERSION: Final = "spanledger.resource.version"

EFFECT_ACTION: Final = "spanledger.effect.action"
EFFECT_TARGETS: Final = "spanledger.effect.targets"
TOOL_PROVIDER: Final = "spanledger.tool.provider"
TOOL_VERSION: Final = "spanledger.tool.version"
STATE_BEFORE: Final = "spanledger.state.before"
STATE_AFTER: Final = "spanledger.state.after"
COST_USD: Final = "spanledger.cost.usd"

INPUT_REFS: Final = "spanledger.input.refs"
OUTPUT_REFS: Final = "spanledger.output.refs"
PAYLOAD_REF: Final = "spanledger.payload.ref"
DATA_CLASSIFICATION: Final = "spanledger.data.classification"

VERIFIER_NAME: Final = "spanledger.verifier.name"
DELEGATION_TARGET: Final = "spanledger.delegation.target"
DELEGATION_RUN_ID: Final = "spanledger.delegation.run_id"
CHECKPOINT_RESTORED: Final = "spanledger.checkpoint.restored"

RECORD_REPAIRS: Final = "spanledger.record.repairs"

ALL_KEYS: Final[frozenset[str]] = frozenset(
    key for name, key in list(globals().items()) if name.isupper() and isinstance(key, str)
)
# These identify a person or an agent. They are stored apart from the facts, so they can be erased separately.
IDENTITY_KEYS: Final = frozenset({ACTOR_ID, APPROVER_ID})


class EventType(StrEnum):
    POLICY = "policy"
    APPROVAL = "approval"
    EFFECT = "effect"
    COMMIT = "commit"
    CHECKPOINT = "checkpoint"
    VERIFICATION = "verification"
    DELEGATION = "delegation"
    ARTIFACT = "artifact"
    RUN_START = "run.start"
    RUN_END = "run.end"


class EventStatus(StrEnum):
    OK = "ok"
    ERROR = "error"
    UNKNOWN = "unknown"


class RunOutcome(StrEnum):
    SUCCESS = "success"
    PARTIAL = "partial"
    FAILURE = "failure"
    ESCALATED = "escalated"
    CANCELLED = "cancelled"


class DecisionOutcome(StrEnum):
    ALLOW = "allow"
    DENY = "deny"
    REQUIRE_APPROVAL = "require_approval"


class DecidedBy(StrEnum):
    PERSON = "person"
    POLICY = "policy"


class PolicyConcern(StrEnum):
    PRIVILEGE = "privilege"
    INJECTION = "injection"
    DATA_FLOW = "data_flow"
