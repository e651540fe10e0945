"""The definition of a dialect: which emitters it applies to, their attribute keys, and its rules.

A rule is a function of an `ObservationBuilder` and one record. It returns the audit events and model calls
that the record reports, which may be none. At most one rule runs for a record, and it must follow these
constraints:

- It keeps no state and does not modify the record. Where only other records can show whether a tool ran, it
  sets `Facts.disposition` and leaves the conclusion to the join.
- It accepts attribute values of any type, by reading them through the parsers in `values`. If it raises, the
  failure is counted and the general conventions read the record instead, without its content.
- It copies no content into `Facts`, which are stored. Names taken from content go through `values.parse_name`
  or `values.parse_label`.
- It reports only what the record shows. Without evidence, `status` is "unknown" and `decided_by` is empty.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct

from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

type DialectRule = Callable[[ObservationBuilder, TelemetryRecord], list[Observation]]
ANY_VALUE = "*"  # in `Dialect.spans`, matches any value that has no rule of its own


class Dialect(Struct, frozen=True, kw_only=True):
    """The attribute keys and rules of one framework or convention.

    A framework's tables are merged over those of `conventions.CONVENTIONS`, so it lists only what differs.
    """

    # Unique among dialects. It is stored in every event as `Facts.dialect`, so it must not change.
    name: str

    # Regular expressions that must match the emitter's whole instrumentation scope name or `service.name`.
    # A match of either selects this dialect. An empty pattern matches nothing.
    scope: str = ""
    service: str = ""
    # The agent name to use when neither the record nor its resource has one.
    agent: str = ""

    # The dialect's attribute keys that never contain content, each mapped to its equivalent in `keys`, or to
    # None if it has none. The privacy filter stores these attributes, so never list a key that can contain a
    # prompt, an argument, a result, an error message or a person's identity, which would not be
    # pseudonymized. The builder reads each as its standard key.
    safe_keys: Mapping[str, str | None] = {}
    # Keys that the builder reads as a standard key, but that are not stored under it: they contain content
    # or an identity, or the standard name would be misleading.
    aliases: Mapping[str, str] = {}
    # Keys of either table that take precedence over their standard key, which this emitter misuses.
    preferred_keys: tuple[str, ...] = ()
    # Keys of a convention that are not read as their standard key for this emitter.
    ignored_keys: tuple[str, ...] = ()

    # The key of the emitter's own counter of log records. A numbered record with no other event becomes an
    # `activity` event, so that a missing number shows a lost record. The join's `counters` must list it.
    sequence_key: str = ""
    # Keys of `safe_keys` that the join reads from `Facts.attributes`. They are copied there even where the
    # privacy filter does not run, as in the eval harness. Their values must be names or enum members.
    join_keys: tuple[str, ...] = ()

    # Rules for spans, by attribute key and then by attribute value or ANY_VALUE.
    spans: Mapping[str, Mapping[str, DialectRule]] = {}
    # Rules for spans, span events and log records, by record name. These take precedence over `spans`.
    names: Mapping[str, DialectRule] = {}

    # The framework's built-in tools, each with the names of its arguments that contain a path or a URL.
    targets: Mapping[str, tuple[str, ...]] = {}


def ignore_record(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """A rule that reports nothing, for a record that a general convention would misread."""
    return []
