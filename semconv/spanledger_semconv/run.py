"""The recording API of one run: a method for each kind of audit event."""

import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Self

from opentelemetry import trace

from spanledger_semconv import attributes as keys
from spanledger_semconv._outbox.event import SCOPE, Attributes, AttributeValue
from spanledger_semconv._outbox.sequencer import EventSequencer
from spanledger_semconv.attributes import DecidedBy, DecisionOutcome, EventStatus, EventType, RunOutcome
from spanledger_semconv.digest import compute_arguments_digest

TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
ERROR_TYPE = "error.type"
EXIT_CODE = "process.exit.code"

Strings = str | Iterable[str]


@dataclass(frozen=True)
class Decision:
    """A recorded policy decision or approval, and the call that it is bound to.

    To pass one to another process, serialize `dataclasses.asdict(decision)` as JSON.
    """

    id: str
    event_id: str
    outcome: str
    tool: str
    call_id: str | None
    actor: str | None
    arguments_digest: str | None
    resource_version: str | None
    policy_version: str | None

    @property
    def allowed(self) -> bool:
        return self.outcome == DecisionOutcome.ALLOW

    def __bool__(self) -> bool:
        """Return `allowed`, so that `if run.approval(...)` is false for a denial."""
        return self.allowed


class _RecordingContext:
    """A context manager for both `with` and `async with`. Neither entry nor exit blocks on the network."""

    def __enter__(self) -> Self:
        self._record_start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._record_end(None if isinstance(error, SystemExit) and not error.code else error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(error_type, error, traceback)

    def _record_start(self) -> None:
        raise NotImplementedError

    def _record_end(self, error: BaseException | None) -> None:
        raise NotImplementedError


class Effect(_RecordingContext):
    """A context manager that records one tool execution.

    Inside the block, set `exit_code`, `state_after` and `attributes` to describe the result.
    """

    def __init__(self, sequencer: EventSequencer, initial_attributes: Attributes) -> None:
        self._sequencer = sequencer
        self._initial_attributes = initial_attributes
        self.event_id = ""
        self.exit_code: int | None = None  # a non-zero value gives the effect the status "error"
        self.state_after: str | None = None
        self.attributes: dict[str, AttributeValue | None] = {}

    def _record_start(self) -> None:
        self._start_nanoseconds = time.monotonic_ns()
        self._event = self._sequencer.create_event(
            EventType.EFFECT, {**self._initial_attributes, keys.EVENT_STATUS: EventStatus.UNKNOWN}
        )
        self._sequencer.stage_event(self._event)
        self.event_id = str(self._event.attributes[keys.EVENT_ID])

    def _record_end(self, error: BaseException | None) -> None:
        result_attributes = {
            **_build_status_attributes(error, failed=bool(self.exit_code)),
            keys.EVENT_DURATION: time.monotonic_ns() - self._start_nanoseconds,
            EXIT_CODE: self.exit_code,
            keys.STATE_AFTER: self.state_after,
        }
        self._sequencer.record_event(self._event, result_attributes | self.attributes)


class Run(_RecordingContext):
    """Records the events of one run. It is safe to share between threads and asyncio tasks.

    `verification`, `commit`, `checkpoint`, `delegation` and `event` return the id of the recorded event.
    """

    def __init__(self, id: str, sequencer: EventSequencer) -> None:
        self.id = id
        self.attributes: dict[str, AttributeValue | None] = {}  # added to the run.end event
        self._outcome: RunOutcome | None = None
        self._sequencer = sequencer

    @property
    def outcome(self) -> str | None:
        """The RunOutcome to record on exit. If it is not set, a block that exits normally records none."""
        return self._outcome

    @outcome.setter
    def outcome(self, outcome: str) -> None:
        self._outcome = RunOutcome(outcome)

    def decision(
        self,
        tool: str,
        arguments: object,
        outcome: str,
        *,
        policy: str | None = None,
        call_id: str | None = None,
        resource_version: str | None = None,
        attributes: Attributes | None = None,
    ) -> Decision:
        """Record the `outcome`, a DecisionOutcome, that `policy` gave for a call of `tool`.

        Only a digest of `arguments` is recorded. If `arguments` is None, the decision applies to any
        arguments.
        """
        shared_attributes = {**self._sequencer.shared_attributes, **(attributes or {})}
        actor, version = (shared_attributes.get(key) for key in (keys.ACTOR_ID, keys.POLICY_VERSION))
        decision = Decision(
            id=uuid.uuid4().hex,
            event_id="",
            outcome=DecisionOutcome(outcome).value,
            tool=tool,
            call_id=call_id,
            actor=None if actor is None else str(actor),
            arguments_digest=_compute_optional_digest(arguments),
            resource_version=resource_version,
            policy_version=None if version is None else str(version),
        )
        extra_attributes = {
            keys.DECISION_DECIDED_BY: DecidedBy.POLICY,
            keys.POLICY_NAME: policy,
            **(attributes or {}),
        }
        return self._record_decision(EventType.POLICY, decision, extra_attributes)

    def approval(
        self,
        decision: Decision,
        *,
        approver: str,
        allow: bool,
        standing: bool = False,
        expires: datetime | timedelta | None = None,
        attributes: Attributes | None = None,
    ) -> Decision:
        """Record that the person `approver` allowed or denied `decision`, and return the updated Decision.

        A `standing` approval covers more than one call. `expires` is a timezone-aware datetime, or a
        timedelta from now.
        """
        if not isinstance(allow, bool):  # a string such as "no" is truthy
            raise TypeError(f"allow must be True or False, not a {type(allow).__name__}")
        if not approver:
            raise ValueError("approver must not be empty")
        extra_attributes = {
            keys.DECISION_DECIDED_BY: DecidedBy.PERSON,
            keys.APPROVER_ID: approver,
            keys.APPROVAL_STANDING: standing or None,
            keys.APPROVAL_EXPIRES: None if expires is None else _to_expiry_nanoseconds(expires),
            keys.EVENT_DEPENDS_ON: [decision.event_id],
            **(attributes or {}),
        }
        outcome = DecisionOutcome.ALLOW if allow else DecisionOutcome.DENY
        return self._record_decision(
            EventType.APPROVAL, replace(decision, outcome=outcome.value), extra_attributes
        )

    def effect(
        self,
        tool: str,
        arguments: object = None,
        *,
        decision: Decision | None = None,
        call_id: str | None = None,
        action: str | None = None,
        targets: Strings = (),
        resource_version: str | None = None,
        state_before: str | None = None,
        attributes: Attributes | None = None,
    ) -> Effect:
        """Return a context manager that records one execution of `tool`. It does not enforce `decision`."""
        # Only ids are copied from `decision`, so that the audit checks can detect a mismatch in the other
        # fields.
        event_attributes = {
            TOOL_NAME: tool,
            TOOL_CALL_ID: call_id,
            keys.ARGUMENTS_DIGEST: _compute_optional_digest(arguments),
            keys.DECISION_ID: None if decision is None else decision.id,
            keys.EVENT_DEPENDS_ON: None if decision is None else [decision.event_id],
            keys.EFFECT_ACTION: action,
            keys.EFFECT_TARGETS: _to_string_list(targets),
            keys.RESOURCE_VERSION: resource_version,
            keys.STATE_BEFORE: state_before,
            **(attributes or {}),
        }
        return Effect(self._sequencer, event_attributes)

    def verification(
        self, name: str, version: str, *, passed: bool, attributes: Attributes | None = None
    ) -> str:
        """Record whether the check `name` passed on `version` of the work."""
        status = EventStatus.OK if passed else EventStatus.ERROR
        event_attributes = {
            keys.VERIFIER_NAME: name,
            keys.RESOURCE_VERSION: version,
            keys.EVENT_STATUS: status,
        }
        return self.event(EventType.VERIFICATION, {**event_attributes, **(attributes or {})})

    def commit(self, version: str, *, targets: Strings = (), attributes: Attributes | None = None) -> str:
        """Record that `version` was published to `targets`, outside the agent's workspace."""
        event_attributes: Attributes = {
            keys.RESOURCE_VERSION: version,
            keys.EFFECT_TARGETS: _to_string_list(targets),
        }
        return self.event(
            EventType.COMMIT, {**event_attributes, keys.EVENT_STATUS: EventStatus.OK, **(attributes or {})}
        )

    def checkpoint(self, state: str, *, restored: bool = False, attributes: Attributes | None = None) -> str:
        """Record that the run saved the workspace version `state` or, if `restored`, rolled back to it."""
        event_attributes = {keys.STATE_AFTER: state, keys.CHECKPOINT_RESTORED: restored or None}
        return self.event(EventType.CHECKPOINT, {**event_attributes, **(attributes or {})})

    def delegation(
        self, agent: str, *, run_id: str | None = None, attributes: Attributes | None = None
    ) -> str:
        """Record that work was delegated to `agent`, which may record it as a separate run, `run_id`."""
        event_attributes = {keys.DELEGATION_TARGET: agent, keys.DELEGATION_RUN_ID: run_id}
        return self.event(EventType.DELEGATION, {**event_attributes, **(attributes or {})})

    def event(self, type: str, attributes: Attributes) -> str:
        """Record an event of any EventType, such as "artifact", with `attributes`."""
        return self._sequencer.record_event(self._sequencer.create_event(EventType(type), attributes))

    def _record_decision(
        self, event_type: EventType, decision: Decision, extra_attributes: Attributes
    ) -> Decision:
        binding_attributes = {
            keys.DECISION_ID: decision.id,
            keys.DECISION_OUTCOME: decision.outcome,
            TOOL_NAME: decision.tool,
            TOOL_CALL_ID: decision.call_id,
            keys.ACTOR_ID: decision.actor,
            keys.ARGUMENTS_DIGEST: decision.arguments_digest,
            keys.RESOURCE_VERSION: decision.resource_version,
            keys.POLICY_VERSION: decision.policy_version,
        }
        return replace(decision, event_id=self.event(event_type, {**binding_attributes, **extra_attributes}))

    def _record_start(self) -> None:
        # This span makes a framework's spans part of the run's trace. It carries no identity attributes.
        shared_attributes = self._sequencer.shared_attributes.items()
        span_attributes = {
            key: value
            for key, value in shared_attributes
            if value is not None and key not in keys.IDENTITY_KEYS
        }
        with ExitStack() as stack:
            self._span = stack.enter_context(
                trace.get_tracer(SCOPE.name).start_as_current_span("run", attributes=span_attributes)
            )
            self.event(EventType.RUN_START, {})
            self._span_exit_stack = stack.pop_all()

    def _record_end(self, error: BaseException | None) -> None:
        outcome = self.outcome
        if error is not None:
            failed = isinstance(error, Exception | SystemExit)
            if outcome in (None, RunOutcome.SUCCESS):
                outcome = RunOutcome.FAILURE if failed else RunOutcome.CANCELLED
            if failed:
                self._span.set_status(trace.StatusCode.ERROR)
        with self._span_exit_stack:
            self.event(
                EventType.RUN_END,
                {**_build_status_attributes(error), keys.RUN_OUTCOME: outcome, **self.attributes},
            )


def _build_status_attributes(
    error: BaseException | None, failed: bool = False
) -> dict[str, AttributeValue | None]:
    """Return the status and error type for `error`. Its message is content, so only its class is recorded."""
    if error is None:
        return {keys.EVENT_STATUS: EventStatus.ERROR if failed else EventStatus.OK}
    # After a cancellation or a timeout, the operation may still have taken effect.
    is_definite_failure = isinstance(error, Exception | SystemExit) and not isinstance(error, TimeoutError)
    status = EventStatus.ERROR if is_definite_failure else EventStatus.UNKNOWN
    return {keys.EVENT_STATUS: status, ERROR_TYPE: type(error).__qualname__}


def _compute_optional_digest(arguments: object) -> str | None:
    return None if arguments is None else compute_arguments_digest(arguments)


def _to_string_list(values: Strings) -> list[str] | None:
    return [values] if isinstance(values, str) else [str(value) for value in values] or None


def _to_expiry_nanoseconds(expires: datetime | timedelta) -> int:
    if isinstance(expires, timedelta):
        expires = datetime.now(UTC) + expires
    if expires.tzinfo is None:
        raise ValueError("expires must be a timedelta or a datetime with a time zone")
    nanoseconds = (expires - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
    if not 0 < nanoseconds < 2**63:
        raise ValueError(f"expires must be between 1970 and 2262, not {expires}; omit it for no expiry")
    return nanoseconds
