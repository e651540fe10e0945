"""A tenant's `[dialects]` settings, which control how its telemetry is read."""

from msgspec import Struct

from spanledger_semconv.attributes import DecisionOutcome, EventType


class ToolTargets(Struct, frozen=True, forbid_unknown_fields=True):
    """The `arguments` of `tool` that identify its targets. A dotted name selects a nested field."""

    tool: str
    arguments: tuple[str, ...]


class EventMapping(Struct, frozen=True, forbid_unknown_fields=True):
    """Maps each span, span event or log record named `name` to an audit event of `type`."""

    name: str
    type: EventType
    service: str = ""  # if not empty, only records from this service are mapped
    tool: str = ""
    decision: DecisionOutcome | None = None

    # The keys of the attributes from which each field is read.
    tool_key: str = ""
    call_id_key: str = ""
    decision_key: str = ""
    status_key: str = ""
    run_key: str = ""
    actor_key: str = ""
    approver_key: str = ""
    arguments_key: str = ""


class DialectSettings(Struct, frozen=True, forbid_unknown_fields=True):
    actions: bool = True  # whether to read an effect's action and targets from its arguments
    shell_tools: tuple[str, ...] = ()  # additional tools whose arguments contain a shell command
    targets: tuple[ToolTargets, ...] = ()
    events: tuple[EventMapping, ...] = ()

    def __post_init__(self) -> None:
        mapped_names = set()
        for mapping in self.events:
            if not mapping.name:
                raise ValueError("dialects.events: name must be the name of a span, span event or log record")
            if (mapping.name, mapping.service) in mapped_names:
                raise ValueError(f"dialects.events: name {mapping.name!r} is mapped twice")
            mapped_names.add((mapping.name, mapping.service))
