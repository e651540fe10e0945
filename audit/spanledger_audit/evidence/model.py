"""The results of the join: runs, their effects, and the events that are the evidence for each."""

from itertools import chain
from typing import Literal

from msgspec import Struct

from spanledger_audit.events import Facts, Identities, Status
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_audit.run_membership import is_plain_root

CLOCK_TOLERANCE_NS = NS_PER_SECOND  # the skew allowed between two emitters' clocks
IDLE_TIMEOUT_NS = 30 * 60 * NS_PER_SECOND  # without a new record, an unended run then times out

BASIS_RANK = {"declared": 0, "mapped": 1, "inferred": 2}  # a lower rank is more direct evidence

RunState = Literal["running", "timed_out", "terminated"]


class Citation(Struct, frozen=True, order=True, array_like=True, gc=False):
    """The location of a record: the `origin` of its log, and its entry index there."""

    origin: str
    position: int


class RunEvent(Struct, gc=False):
    """One distinct event. `origin`, `index` and `received` are those of the copy that deduplication kept."""

    facts: Facts
    identities: Identities | None  # None once erased
    origin: str
    index: int
    received: int
    original_facts: Facts | None = None  # set if the join replaced `facts` with a revised copy

    @property
    def recorded_facts(self) -> Facts:
        """The facts as they were signed."""
        return self.original_facts or self.facts

    @property
    def end(self) -> int:
        return self.facts.time + self.facts.duration

    @property
    def actor(self) -> str:
        return self.identities.actor if self.identities else ""

    @property
    def approver(self) -> str:
        return self.identities.approver if self.identities else ""

    @property
    def citation(self) -> Citation:
        return Citation(self.origin, self.index)


class Effect(Struct, gc=False):
    """One execution of a tool, or one commit, however many times it was reported."""

    facts: Facts  # merged from all of `reports`
    status: Status
    reports: tuple[RunEvent, ...]  # by BASIS_RANK, then by time
    agent: str = ""
    decisions: tuple[RunEvent, ...] = ()  # in time order; may include decisions from outside the run
    verifications: tuple[RunEvent, ...] = ()  # of the exact version that it produced or committed
    decision_retired: bool = False  # an external decision was retired, so `decisions` may be incomplete
    inherited_user: Identities | None = None  # of the nearest ancestor with a user, if no report names one

    @property
    def actor(self) -> str:
        """The first actor that `reports` name, else the inherited one. It is the emitter's own claim."""
        for report in self.reports:
            if report.identities and report.identities.actor:
                return report.identities.actor
        return self.inherited_user.actor if self.inherited_user else ""

    @property
    def claimed(self) -> dict[str, str]:
        """The identities that the emitter claims in `reports`, and those of the inherited user."""
        claimed = dict(self.inherited_user.claimed) if self.inherited_user else {}
        for report in self.reports[::-1]:
            claimed |= report.identities.claimed if report.identities else {}
        return claimed

    @property
    def approver(self) -> str:
        """The approver in the latest decision that names one, else in the first report that does."""
        for event in self.decisions[::-1] + self.reports:
            if event.identities and event.identities.approver:
                return event.identities.approver
        return ""

    @property
    def decision(self) -> RunEvent | None:
        """The last decision that started by the effect's end. If all started later, the earliest."""
        end = self.facts.time + self.facts.duration
        for decision in self.decisions[::-1]:
            if decision.facts.time <= end:
                return decision
        return self.decisions[0] if self.decisions else None

    @property
    def policy_version(self) -> str:
        """The effect's own policy version, else that of the latest decision that has one."""
        if self.facts.policy_version:
            return self.facts.policy_version
        for decision in self.decisions[::-1]:
            if decision.facts.policy_version:
                return decision.facts.policy_version
        return ""


class Delegation(Struct, gc=False):
    """A transfer of work from `agent` to `delegate`, as `event` shows."""

    agent: str
    delegate: str
    event: RunEvent


class Run(Struct, gc=False):
    """All the evidence of one run. Sequences of events and effects are ordered by the emitters' clocks."""

    id: str
    first_received: int
    last_received: int
    events: tuple[RunEvent, ...] = ()
    effects: tuple[Effect, ...] = ()
    commits: tuple[Effect, ...] = ()
    decisions: tuple[RunEvent, ...] = ()  # policy decisions and approvals, deduplicated
    verifications: tuple[RunEvent, ...] = ()
    delegations: tuple[Delegation, ...] = ()
    children: tuple[str, ...] = ()  # ids of the runs that it delegated to
    ending: RunEvent | None = None  # the last outermost `run.end`; None if absent or the run continued
    status: Status = "unknown"  # `ok` means that it ended without an error, which does not imply success
    outcome: str = "unknown"  # the declared outcome, else `failure` after an error
    conflicts: tuple[tuple[RunEvent, ...], ...] = ()  # groups of different events with the same event id
    duplicates: int = 0  # the number of copies that deduplication removed
    retired: int = 0  # the number of retired records that may have belonged to it
    links: tuple[RunEvent, ...] = ()  # the `run.link` events that tie traces to it; they are not in `events`

    @property
    def trace_ids(self) -> list[str]:
        """The traces of `events` in order of time, then those that only `links` have."""
        trace_ids = (event.facts.trace_id for event in (*self.events, *self.links))
        return list(filter(None, dict.fromkeys(trace_ids)))

    @property
    def start(self) -> int:
        return self.events[0].facts.time if self.events else self.first_received

    @property
    def end(self) -> int:
        return max(
            [event.facts.time + event.facts.duration for event in self.events], default=self.last_received
        )

    def get_state(self, now: int) -> RunState:
        """Return the run's state at `now`, a time by the collector's clock."""
        if self.ending:
            return "terminated"
        return "timed_out" if now - self.last_received > IDLE_TIMEOUT_NS else "running"

    def get_label(self, field: str) -> str:
        """Return the string `field` of Facts from `ending`, else from the first event that has a value.

        A plain root span is the last resort, because it may be of another service than the agent.
        """
        root_value = ""
        for event in chain((self.ending,) if self.ending else (), self.events):
            if value := getattr(event.facts, field):
                if not is_plain_root(event.facts):
                    return str(value)
                root_value = root_value or value
        return root_value
