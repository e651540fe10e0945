"""The two bodies of an audit event: its facts and, stored separately for erasure, its identities.

Both are stored as JSON without default values. Fields may be added, but never renamed or redefined.
"""

from typing import Any, Literal

from msgspec import Struct

Basis = Literal["declared", "mapped", "inferred"]
Status = Literal["ok", "error", "unknown"]

# Why a reported tool call may not be an execution:
#   paused       the call stopped to wait for a person, and the tool did not run
#   interrupted  as paused, and on resuming the framework reports a denial just like a success
#   denied       the call was denied, and the tool did not run
#   tentative    the framework sends this whether or not the tool ran, so the run's other events decide
Disposition = Literal["", "paused", "interrupted", "denied", "tentative"]

# How much of a tool call's arguments its action and targets represent. Empty if it has no arguments, if a
# shell call's arguments have no command, or if the record is older than this field.
#   read             the arguments were read
#   targets_partial  as read, but they have a target that is not in `targets`
#   code             a tool that is not a shell received a command or source code
#   missing          they are a placeholder, or `dialects.actions` is false
#   targets_missing  the tool has arguments that are targets, and they could not be read
ArgumentsStatus = Literal["", "read", "targets_partial", "code", "missing", "targets_missing"]

ACTION_SEPARATOR = "; "  # between the commands in the action of one call
DECISION_TYPES = ("policy", "approval")
# The type of an event that is no step of its run. It shows that a numbered record arrived, or has context
# that the join needs for other events. An agent cannot declare it.
ACTIVITY_TYPE = "activity"
# The keys of `Identities.claimed` that name the user that the telemetry acts for, in order of precedence.
USER_KEYS = (
    "user.email",
    "user.id",
    "enduser.id",
    "user.account_id",
    "user.account_uuid",
    "enduser.pseudo.id",
    "traceloop.association.properties.user_id",
    "ai.telemetry.metadata.userId",
    "langfuse.user.id",
    "metadata.user_api_key_end_user_id",
    "metadata.user_api_key_user_email",
    "metadata.user_api_key_user_id",
)


class Facts(Struct, omit_defaults=True, gc=False):
    """One emitter's report of one event. An empty or absent field was not reported."""

    type: str
    basis: Basis
    event_id: str = ""
    time: int = 0  # the start, in nanoseconds since the epoch, by the emitter's clock
    duration: int = 0  # nanoseconds
    status: Status | None = None
    error_type: str = ""
    exit_code: int | None = None

    # Where it was reported
    dialect: str = ""
    source: str = ""  # span, event or log
    name: str = ""
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    producer: str = ""  # identifies the counter that `sequence` comes from
    sequence: int | None = None
    depends_on: tuple[str, ...] = ()

    # The run, and the dimensions that reports group by
    run_id: str = ""  # set only if declared; the join falls back to the session, then the trace
    session_id: str = ""
    outcome: str = ""
    service: str = ""
    service_version: str = ""
    environment: str = ""
    agent: str = ""
    model: str = ""
    harness_version: str = ""
    task_id: str = ""
    task_family: str = ""
    task_risk: str = ""

    # The tool call that an effect executed, or that a decision is about
    tool: str = ""
    call_id: str = ""
    disposition: Disposition = ""
    action: str = ""
    targets: tuple[str, ...] = ()
    unresolved_targets: tuple[str, ...] = ()  # the relative paths that `targets` has resolved, as written
    directory_change: str = ""  # where a shell command's `cd` left it, relative to where it started
    is_shell: bool = False
    arguments_status: ArgumentsStatus = ""
    scripts: tuple[str, ...] = ()  # code that the command ran and that was not read, such as "make deploy"
    arguments_digest: str = ""  # computed by the emitter; binds a decision to the arguments
    resource_version: str = ""
    state_before: str = ""
    state_after: str = ""
    input_refs: tuple[str, ...] = ()
    output_refs: tuple[str, ...] = ()
    cost_usd: float | None = None

    # Decisions and approvals
    decision: str = ""  # allow, deny or require_approval
    decision_id: str = ""
    decided_by: str = ""  # person or policy; empty if the telemetry does not say
    policy: str = ""  # the name of the rule or guardrail
    policy_version: str = ""
    standing: bool = False  # an approval for more than one call
    expires: int | None = None  # nanoseconds since the epoch

    # Delegations
    delegate: str = ""
    delegate_run: str = ""  # the id of the run that receives the work, if that is another run
    delegate_session: str = ""  # the delegate's own session, if that is part of this run

    attributes: dict[str, Any] = {}  # allowed attributes that have no field above
    content: dict[str, tuple[str, int]] = {}  # the keyed digest and size in bytes of each withheld value
    repairs: tuple[str, ...] = ()  # the changes that were needed to store the record


def is_citable(facts: Facts) -> bool:
    """Return whether `facts` is a decision that an effect in another run may cite."""
    return bool(facts.decision_id) and facts.type in DECISION_TYPES and facts.basis == "declared"


class Identities(Struct, omit_defaults=True, gc=False):
    """The people and accounts of an event. Only `subject` and `team` are authenticated."""

    subject: str = ""
    team: str = ""
    actor: str = ""
    approver: str = ""
    claimed: dict[str, str] = {}  # by attribute key, such as user.email


class RecordedEvent(Struct, gc=False):
    """An agent's event as read from a log. `facts` and `identities` are None once retired or erased."""

    origin: str
    index: int
    received: int  # nanoseconds since the epoch, by the collector's clock
    trace_tag: bytes  # empty if the event has no trace id
    run_tag: bytes  # empty if the event has no run or session id
    facts: Facts | None
    identities: Identities | None
    # A citable decision's own tag or, until its facts are retired, the tag of the decision that it cites.
    decision_tag: bytes = b""
