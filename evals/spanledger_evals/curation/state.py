"""The state of candidates and sets after their steps, and the transitions that each state allows."""

from typing import Literal

from msgspec import Struct, field

from spanledger_common.errors import RefusedError
from spanledger_evals.curation.steps import CaseReference, Collected, Feedback, Purpose, Reproduced, Terms

PRODUCTION_PREFIX = "PROD-"
HELD_OUT_PURPOSES: tuple[Purpose, ...] = ("validation", "sealed")

Stage = Literal["candidate", "reproduced", "cleaned", "labelled", "approved", "rejected"]

NEXT_STAGE: dict[Stage, Stage] = {
    "candidate": "reproduced",
    "reproduced": "cleaned",
    "cleaned": "labelled",
    "labelled": "approved",
}
_ALLOWED_PREVIOUS_STAGES: dict[Stage, tuple[Stage, ...]] = {
    "reproduced": ("candidate", "reproduced"),
    "cleaned": ("reproduced", "cleaned", "labelled"),  # cleaning again discards the labels
    "labelled": ("cleaned", "labelled"),
    "approved": ("labelled",),
    "rejected": tuple(NEXT_STAGE),
}


class StepRecord(Struct):
    """The log metadata of a step. `by` is None once that subject has been erased."""

    step: str
    index: int
    time: int  # nanoseconds since the epoch
    by: str | None
    reason: str = ""


class Candidate(Struct):
    """A production run that is being reviewed to become a case."""

    id: str
    origin: Collected
    history: list[StepRecord] = []
    stage: Stage = "candidate"
    reproduction: Reproduced | None = None
    case_entry_index: int | None = field(default=None, name="locked")  # its encrypted case, once cleaned
    held_out: bool = False

    @property
    def revision(self) -> int:
        """The log index of the latest step, which lets an approver detect a concurrent change."""
        return self.history[-1].index

    def check_transition(self, stage: Stage) -> None:
        """Raise RefusedError unless the candidate may move to `stage`."""
        if self.stage not in _ALLOWED_PREVIOUS_STAGES[stage]:
            hint = (
                f"it must be {NEXT_STAGE[self.stage]} next"
                if self.stage in NEXT_STAGE
                else "that stage is final"
            )
            raise RefusedError(f"{self.id} cannot be {stage}: its stage is `{self.stage}`, and {hint}")

    def check_approver(self, subject: str) -> None:
        """Raise RefusedError if `subject` labelled this candidate, or if its last labeller is unknown."""
        labellers = [record.by for record in self.history if record.step == "labelled"]
        if labellers[-1] is None:
            raise RefusedError(f"the labeller of {self.id} has been erased: it must be labelled again")
        if subject.casefold() in (name.casefold() for name in labellers if name):
            raise RefusedError(f"{subject} labelled {self.id}, so someone else must approve it")


class SetMember(Struct):
    """A case's membership of a set, from version `added` up to but excluding version `retired`."""

    case: CaseReference
    added: int  # the version of the set that added it
    retired: int | None = None
    reason: str = ""
    erased: bool = False  # erased together with its source run

    def is_in_version(self, version: int) -> bool:
        return not self.erased and self.added <= version < (self.retired or version + 1)


class SetUse(Struct):
    """One hand-out of a set's cases. `feedback` is set once a sealed use has been scored."""

    record: StepRecord = field(name="signed")
    version: int
    agents: list[str]
    feedback: Feedback | None = None


class CaseSet(Struct):
    """A named set of cases. Each addition or retirement increments `version`."""

    name: str
    purpose: Purpose  # becomes `validation` when a sealed set is exposed
    version: int = 0
    members: list[SetMember] = []
    terms: Terms | None = None
    uses: list[SetUse] = []
    exposure: StepRecord | None = None
    history: list[StepRecord] = []  # every step except uses

    @property
    def active_members(self) -> dict[str, SetMember]:
        return {member.case.case_id: member for member in self.members if member.is_in_version(self.version)}

    @property
    def status(self) -> str:
        if self.purpose != "sealed":
            return "exposed" if self.exposure else "open"
        if self.terms is None:
            return "unsealed"
        return "stopped" if self.is_stopped else "spent" if len(self.uses) >= self.terms.uses else "sealed"

    @property
    def is_stopped(self) -> bool:
        """Whether a scored use has met the stopping rule."""
        stopping_verdict = (
            {"first-pass": "PASS", "first-fail": "FAIL"}.get(self.terms.stop) if self.terms else None
        )
        return any(use.feedback and use.feedback.verdict == stopping_verdict for use in self.uses)

    def check_mutable(self) -> None:
        if self.purpose == "sealed" and self.terms:
            raise RefusedError(f"{self.name} is sealed: neither its cases nor its terms can change")

    def get_active_terms(self) -> Terms:
        """Return the terms of a sealed set. Raises RefusedError if it is not sealed, or has stopped."""
        if self.purpose != "sealed":
            raise RefusedError(f"{self.name} is a {self.purpose} set: run it with `eval run --set`")
        if self.terms is None:
            raise RefusedError(f"{self.name} has no terms yet: set them with `eval set seal`")
        if self.is_stopped:
            raise RefusedError(
                f"{self.name} accepts no more uses: its stopping rule, {self.terms.stop}, is met"
            )
        return self.terms


def format_versioned_name(name: str, version: int) -> str:
    """Return the suite name that results use for `version` of the set `name`."""
    return f"{name}@{version}"
