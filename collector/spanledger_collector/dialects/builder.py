"""Builds observations from the standard attributes, so that a rule handles only what is specific to it.

A rule starts with one of these methods, then sets the fields that the standard keys do not cover:

- `build_event`: an audit event of any `EventType`.
- `build_finished_event`: the same, with a status derived from the span status, error type and exit code.
- `build_decision`: a policy decision or an approval.
- `build_model_call`: a model call with its token counts and cost.

A rule for a tool call builds an "effect" event (for a span, with `conventions.genai.build_effect`) and
returns the result of one of these, which also derive the action and targets from the arguments:

- `build_executed_call`: the tool ran, or may have run.
- `build_denied_call`: the call was denied.
- `build_paused_call`: the call is waiting for approval.

`basis` records where an event came from: "declared" in Spanledger's conventions, "mapped" from a dialect's
structured attributes, or "inferred" from content. fields.py lists which standard key fills which field.
"""

from typing import Any

from msgspec.structs import replace

from spanledger_audit.events import Basis, Disposition, Facts
from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.actions import ActionExtractor
from spanledger_collector.dialects.fields import RUN_FIELDS, KeyResolver, ValueConverter
from spanledger_collector.dialects.handoffs import read_handoff
from spanledger_collector.dialects.run_ids import RunIdReader
from spanledger_collector.dialects.tool_results import TOOL_ERROR_TYPE, read_result_status
from spanledger_collector.observations import ModelCall, Observation, ObservedEvent
from spanledger_collector.records import Emitter, StatusCode, TelemetryRecord
from spanledger_semconv import attributes as semconv

ERROR_STATUS_CODE = int(StatusCode.ERROR)
NANOSECONDS_PER_MILLISECOND = 1_000_000


class ObservationBuilder:
    """Builds observations for the records of one emitter. Its resource attributes supply the defaults."""

    def __init__(
        self,
        emitter: Emitter,
        dialect_name: str,
        default_agent: str,
        key_resolver: KeyResolver,
        action_extractor: ActionExtractor,
    ):
        self.key_resolver = key_resolver
        self.action_extractor = action_extractor
        self._shapes = key_resolver.shapes
        resource = emitter.resource

        def read_resource_text(*standard_keys: str) -> str:
            return next(
                filter(
                    None, (values.parse_text(key_resolver.get_value(resource, key)) for key in standard_keys)
                ),
                "",
            )

        self._default_facts = defaults = Facts("", "mapped", dialect=dialect_name, service=emitter.service)
        defaults.service_version = read_resource_text("service.version")
        defaults.environment = read_resource_text("deployment.environment.name", "deployment.environment")
        for key, field in RUN_FIELDS.items():
            setattr(defaults, field, read_resource_text(key))
        defaults.agent = defaults.agent or default_agent
        self.run_id_reader = RunIdReader(resource, key_resolver)
        self._actor = read_resource_text(semconv.ACTOR_ID)
        self._resource_user = read_resource_text(*keys.USER_KEYS)
        self._default_model_call = ModelCall(agent=defaults.agent, actor=self._actor or self._resource_user)

    def build_event(self, record: TelemetryRecord, event_type: str, basis: Basis = "mapped") -> ObservedEvent:
        """Return an event filled from the record's standard keys and the dialect's equivalents of them."""
        facts = replace(
            self._default_facts,
            type=event_type,
            basis=basis,
            time=record.time,
            duration=record.duration,
            source=record.kind,
            name=record.name,
            trace_id=record.trace_id,
            span_id=record.span_id,
            parent_span_id=record.parent_span_id,
            attributes={},
            content={},
        )
        attributes = record.attributes
        shape = self._shapes.get(tuple(attributes)) or self.key_resolver.resolve_shape(attributes)
        for key, field in shape.text_fields:
            value = attributes[key]
            if type(value) is not str:
                _set_converted_field(facts, field, key, value, values.parse_text)
            elif value:
                setattr(facts, field, value)
        for key, (field, convert) in shape.typed_fields:
            _set_converted_field(facts, field, key, attributes[key], convert)

        event = ObservedEvent(facts, self._actor)
        for key, field in shape.event_fields:
            value = attributes[key]
            if type(value) is not str and key in semconv.IDENTITY_KEYS:
                value = values.parse_text(value)
            if value is not None:
                setattr(event, field, value)
        return event

    def build_finished_event(
        self, record: TelemetryRecord, event_type: str, basis: Basis = "mapped"
    ) -> ObservedEvent:
        """Return `build_event`'s result with a status, derived from the record if it declares none.

        An error status, an error type or a non-zero exit code gives "error". Otherwise a span, or an exit
        code of 0, gives "ok". Any other record is left without a status.
        """
        event = self.build_event(record, event_type, basis)
        facts = event.facts
        if facts.status is None:
            if record.status == ERROR_STATUS_CODE or facts.error_type or facts.exit_code:
                facts.status = "error"
                facts.error_type = facts.error_type or get_exception_type(record)
            elif record.kind == "span" or facts.exit_code == 0:
                facts.status = "ok"
        return event

    def build_decision(
        self, record: TelemetryRecord, outcome: str, decided_by: str = "", basis: Basis = "mapped"
    ) -> ObservedEvent:
        """Return a decision whose `outcome` is "allow", "deny", "require_approval", or "" if unknown.

        `decided_by` is "person", "policy", or "" if the record does not show which. The event's type is
        "policy" if a policy decided or approval is only requested, and otherwise "approval". For "person",
        the approver defaults to the user named by the record or its resource.
        """
        is_policy_decision = decided_by == "policy" or outcome == "require_approval"
        event = self.build_event(record, "policy" if is_policy_decision else "approval", basis)
        event.facts.decision = outcome
        event.facts.decided_by = decided_by
        if decided_by == "person" and not event.approver:
            event.approver = self._get_user(record)
        return event

    def build_denied_call(
        self, record: TelemetryRecord, call: ObservedEvent, decided_by: str = "", basis: Basis = "mapped"
    ) -> list[Observation]:
        """Mark `call`, which resembles a failed execution, as denied. Return it and its "deny" decision."""
        call.facts.disposition = "denied"
        call.facts.status = None
        self.action_extractor.annotate_call(call)
        return [call, self.build_call_decision(record, call, "deny", decided_by, basis)]

    def build_paused_call(
        self, call: ObservedEvent, disposition: Disposition = "paused"
    ) -> list[Observation]:
        """Mark `call`, which resembles an execution, as waiting for approval, and return it.

        Pass "interrupted" as `disposition` if, on resume, the framework reports a denial like a success.
        """
        call.facts.disposition = disposition
        call.facts.status = None
        self.action_extractor.annotate_call(call)
        return [call]

    def build_call_decision(
        self,
        record: TelemetryRecord,
        call: ObservedEvent,
        outcome: str,
        decided_by: str,
        basis: Basis = "mapped",
    ) -> ObservedEvent:
        """Return a decision about `call`, for a record that reports both the call and its decision."""
        event = self.build_decision(record, outcome, decided_by, basis)
        facts, call_facts = event.facts, call.facts
        facts.tool, facts.action, facts.targets = call_facts.tool, call_facts.action, call_facts.targets
        facts.error_type = ""
        event.arguments = event.result = None
        return event

    def build_executed_call(self, effect: ObservedEvent) -> list[Observation]:
        """Return the events of a call that a framework reported, and that ran or may have run.

        An error in its result overrides the status "ok". A hand-off gives a delegation, which replaces the
        effect unless the call also ran the other agent.
        """
        facts = effect.facts
        if (
            effect.result is not None
            and facts.status != "error"
            and facts.exit_code != 0  # the output of a command that succeeded is data
            and (status := read_result_status(effect.result, self.action_extractor.is_shell(facts.tool)))
        ):
            facts.status = status
            if status == "error":
                facts.error_type = facts.error_type or TOOL_ERROR_TYPE
        if (handoff := read_handoff(facts.tool, effect.arguments)) is None:
            return self.annotate_effect(effect)
        delegation = self.build_delegation(effect, handoff.delegate)
        delegation.facts.disposition = ""
        return [*self.annotate_effect(effect), delegation] if handoff.is_execution else [delegation]

    def annotate_effect(self, effect: ObservedEvent) -> list[Observation]:
        """Set the action and targets of `effect`. Return it, followed by any Git commit that it made."""
        version = self.action_extractor.annotate_call(effect)
        return [effect] if version is None else [effect, self.build_commit(effect, version)]

    def derive_event(self, event: ObservedEvent, event_type: str) -> ObservedEvent:
        """Return a second event of `event_type`, inferred from the content of the same call as `event`."""
        facts = replace(event.facts, type=event_type, basis="inferred", attributes={}, content={})
        return ObservedEvent(facts, event.actor)

    def build_commit(self, effect: ObservedEvent, version: str, basis: Basis = "inferred") -> ObservedEvent:
        """Return the commit that `effect` made. An empty `version` gives it the status "unknown"."""
        commit = self.derive_event(effect, "commit")
        facts = commit.facts
        facts.basis = basis
        facts.resource_version = version
        facts.status = "ok" if version else "unknown"
        facts.error_type, facts.exit_code = "", None
        return commit

    def build_delegation(self, call: ObservedEvent, delegate: str) -> ObservedEvent:
        """Return the delegation to the agent `delegate` that the tool call `call` made."""
        event = self.derive_event(call, "delegation")
        event.facts.delegate = delegate
        return event

    def build_model_call(self, record: TelemetryRecord) -> ModelCall:
        """Return a model call filled from the record. Its input tokens include cached tokens."""
        call = replace(self._default_model_call, duration=record.duration)
        attributes = record.attributes
        shape = self._shapes.get(tuple(attributes)) or self.key_resolver.resolve_shape(attributes)
        for key, field in shape.call_text_fields:
            value = attributes[key]
            if value := value if type(value) is str else values.parse_text(value):
                setattr(call, field, value)
        for key, field in shape.call_token_fields:
            value = attributes[key]
            if type(value) is not int or not 0 <= value <= values.MAX_TOKENS:
                value = values.parse_token_count(value)
            if value:
                setattr(call, field, value)
        for key, _ in shape.call_cost_fields:
            call.cost_usd = values.parse_cost(attributes[key])
        call.run = self.run_id_reader.read_run_id(attributes)

        cached_tokens = call.cache_read_tokens + call.cache_write_tokens
        # This emitter's input count excludes cached tokens, as Anthropic's API does.
        if cached_tokens > call.input_tokens:
            call.input_tokens += cached_tokens
        if record.status == ERROR_STATUS_CODE or call.error_type:
            call.failed = True
            call.error_type = call.error_type or get_exception_type(record)
        return call

    def _get_user(self, record: TelemetryRecord) -> str:
        user_ids = (values.parse_text(record.attributes.get(key)) for key in keys.USER_KEYS)
        return next(filter(None, user_ids), self._resource_user)


def get_exception_type(record: TelemetryRecord) -> str:
    """Return the `exception.type` of the span's last exception event, or ""."""
    for event in reversed(record.events):
        if event.name == "exception":
            return values.parse_name(event.attributes.get("exception.type"))
    return ""


def apply_logged_duration(log: TelemetryRecord) -> TelemetryRecord:
    """Return a copy of `log` with the start time and duration of the work whose end it reports.

    The duration is read from the attribute `duration_ms`.
    """
    milliseconds = values.parse_non_negative_number(log.attributes.get("duration_ms")) or 0
    duration = int(min(milliseconds * NANOSECONDS_PER_MILLISECOND, values.MAX_DURATION_NANOSECONDS, log.time))
    return replace(log, time=log.time - duration, duration=duration)


def _set_converted_field(facts: Facts, field: str, key: str, value: Any, convert: ValueConverter) -> None:
    """Set `field` to `convert(value)`, or add an entry for `key` to `facts.repairs` if it is invalid."""
    if value is None or value == "":
        return
    converted = convert(value)
    if converted is None:
        facts.repairs += (f"{key}: unreadable value left out",)
        if field in ("status", "decision"):  # a missing value could be read as success
            setattr(facts, field, "unknown")
    else:
        setattr(facts, field, converted)
