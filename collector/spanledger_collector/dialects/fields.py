"""Maps attribute keys to the fields of events and model calls, and caches the mapping per set of keys."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from msgspec import Struct

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.actions.locators import sanitize_reference
from spanledger_collector.records import Attributes
from spanledger_semconv import attributes as semconv

MAX_SHAPES = 1024  # the size of each dialect's cache of shapes
# A record whose keys have more characters in total is cached only by its keys that fill a field.
MAX_SHAPE_LENGTH = 2048

type ValueConverter = Callable[[Any], Any]


def _parse_references(value: Any) -> tuple[str, ...] | None:
    references = values.parse_text_list(value)
    return references and tuple(filter(None, map(sanitize_reference, references)))


# In each table below, if two keys fill the same field, the earlier takes precedence.
RUN_FIELDS = {
    semconv.RUN_ID: "run_id",
    keys.SESSION: "session_id",
    keys.AGENT: "agent",
    semconv.HARNESS_VERSION: "harness_version",
    semconv.TASK_ID: "task_id",
    semconv.TASK_FAMILY: "task_family",
    semconv.TASK_RISK: "task_risk",
    semconv.EVENT_PRODUCER: "producer",
}
_TEXT_FIELDS = RUN_FIELDS | {
    keys.MODEL: "model",
    keys.TOOL: "tool",
    keys.CALL_ID: "call_id",
    keys.ERROR_TYPE: "error_type",
    semconv.EVENT_ID: "event_id",
    semconv.DECISION_ID: "decision_id",
    semconv.POLICY_NAME: "policy",
    semconv.POLICY_VERSION: "policy_version",
    semconv.ARGUMENTS_DIGEST: "arguments_digest",
    semconv.RESOURCE_VERSION: "resource_version",
    semconv.STATE_BEFORE: "state_before",
    semconv.STATE_AFTER: "state_after",
    semconv.EFFECT_ACTION: "action",
    semconv.DELEGATION_TARGET: "delegate",
    semconv.DELEGATION_RUN_ID: "delegate_run",
}
_TYPED_FIELDS: dict[str, tuple[str, ValueConverter]] = {
    keys.EXIT_CODE: ("exit_code", values.parse_integer),
    semconv.EVENT_STATUS: ("status", values.parse_status),
    semconv.EVENT_DURATION: ("duration", values.parse_duration),
    semconv.EVENT_SEQUENCE: ("sequence", values.parse_integer),
    semconv.EVENT_DEPENDS_ON: ("depends_on", values.parse_text_list),
    semconv.RUN_OUTCOME: (
        "outcome",
        values.make_enum_parser({member.value: () for member in semconv.RunOutcome}),
    ),
    semconv.DECISION_OUTCOME: ("decision", values.parse_decision),
    semconv.DECISION_DECIDED_BY: (
        "decided_by",
        values.make_enum_parser({member.value: () for member in semconv.DecidedBy}),
    ),
    semconv.APPROVAL_STANDING: ("standing", values.parse_boolean),
    semconv.APPROVAL_EXPIRES: ("expires", values.parse_integer),
    semconv.EFFECT_TARGETS: ("targets", _parse_references),
    semconv.INPUT_REFS: ("input_refs", _parse_references),
    semconv.OUTPUT_REFS: ("output_refs", _parse_references),
    semconv.COST_USD: ("cost_usd", values.parse_cost),
}
_EVENT_FIELDS = {
    semconv.ACTOR_ID: "actor",
    semconv.APPROVER_ID: "approver",
    keys.ARGUMENTS: "arguments",
    keys.RESULT: "result",
}
_CALL_TEXT_FIELDS = {
    keys.RESPONSE_MODEL: "model",
    keys.MODEL: "model",
    keys.PROVIDER: "provider",
    keys.OPERATION: "operation",
    keys.ERROR_TYPE: "error_type",
    keys.AGENT: "agent",
    **dict.fromkeys((semconv.ACTOR_ID, *keys.USER_KEYS), "actor"),
}
_CALL_TOKEN_FIELDS = {
    keys.INPUT_TOKENS: "input_tokens",
    keys.OUTPUT_TOKENS: "output_tokens",
    keys.CACHE_READ_TOKENS: "cache_read_tokens",
    keys.CACHE_WRITE_TOKENS: "cache_write_tokens",
    keys.REASONING_TOKENS: "reasoning_tokens",
}
_CALL_COST_FIELDS = {semconv.COST_USD: "cost_usd", keys.COST: "cost_usd"}
_FIELD_KEYS = frozenset().union(
    _TEXT_FIELDS, _TYPED_FIELDS, _EVENT_FIELDS, _CALL_TEXT_FIELDS, _CALL_TOKEN_FIELDS, _CALL_COST_FIELDS
)

# The keys whose values are copied into fields of `Facts`.
PROMOTED_KEYS = frozenset({semconv.EVENT_TYPE, *_TEXT_FIELDS, *_TYPED_FIELDS})


class AttributeShape(Struct, frozen=True):
    """The (key, field) pairs for records that have the same attribute keys.

    The pairs are in ascending precedence, so that assigning them in order leaves the preferred value.
    """

    text_fields: tuple[tuple[str, str], ...]
    typed_fields: tuple[tuple[str, tuple[str, ValueConverter]], ...]
    event_fields: tuple[tuple[str, str], ...]
    call_text_fields: tuple[tuple[str, str], ...]
    call_token_fields: tuple[tuple[str, str], ...]
    call_cost_fields: tuple[tuple[str, str], ...]


class KeyResolver:
    """Resolves the standard keys to a dialect's equivalents.

    Each of `alias_tables` maps a dialect's keys to standard keys. A standard key takes precedence over its
    aliases other than `preferred_keys`, and an earlier table over a later one. `ignored_keys` are not
    aliases. The builder reads the cache, `shapes`, directly to save a call per record.
    """

    def __init__(
        self,
        alias_tables: Iterable[Mapping[str, str | None]],
        preferred_keys: Collection[str] = (),
        ignored_keys: Collection[str] = (),
    ) -> None:
        self._keys_by_standard_key = {key: [key] for key in _FIELD_KEYS}
        for table in alias_tables:
            for key, standard_key in table.items():
                if standard_key and key not in ignored_keys:
                    aliases = self._keys_by_standard_key.setdefault(standard_key, [standard_key])
                    aliases.insert(0 if key in preferred_keys else len(aliases), key)
        self._is_field_key = frozenset(self.get_aliases(*_FIELD_KEYS)).__contains__
        self.shapes: dict[tuple[str, ...], AttributeShape] = {}

    def get_aliases(self, *standard_keys: str) -> tuple[str, ...]:
        """Return each of `standard_keys` followed by its aliases, in order of precedence."""
        return tuple(
            key
            for standard_key in standard_keys
            for key in self._keys_by_standard_key.get(standard_key, [standard_key])
        )

    def get_value(self, attributes: Attributes, standard_key: str) -> Any:
        """Return the first value other than None under `standard_key` or one of its aliases."""
        for key in self._keys_by_standard_key.get(standard_key) or (standard_key,):
            if (value := attributes.get(key)) is not None:
                return value
        return None

    def resolve_shape(self, attributes: Attributes) -> AttributeShape:
        """Compute and cache the shape of `attributes`, after a miss in `shapes`."""
        if len(self.shapes) >= MAX_SHAPES:
            self.shapes.clear()
        field_keys = tuple(filter(self._is_field_key, attributes))
        shape = self.shapes[field_keys] = self.shapes.get(field_keys) or self._build_shape(field_keys)
        # Some emitters put a message index in their keys, which gives unboundedly many long key sets.
        if sum(map(len, attributes)) <= MAX_SHAPE_LENGTH:
            self.shapes[tuple(attributes)] = shape
        return shape

    def _build_shape(self, present_keys: tuple[str, ...]) -> AttributeShape:
        def match_fields[T](fields: Mapping[str, T]) -> tuple[tuple[str, T], ...]:
            pairs = [
                (key, fields[standard_key])
                for standard_key in fields
                for key in self._keys_by_standard_key[standard_key]
                if key in present_keys
            ]
            return tuple(reversed(pairs))

        return AttributeShape(
            match_fields(_TEXT_FIELDS),
            match_fields(_TYPED_FIELDS),
            match_fields(_EVENT_FIELDS),
            match_fields(_CALL_TEXT_FIELDS),
            match_fields(_CALL_TOKEN_FIELDS),
            match_fields(_CALL_COST_FIELDS),
        )
