"""The curation steps, as stored in the audit log.

Auditors can read them, so no step contains a case's text or checks. The lowercased class name is the stored
`step` tag: renaming a class changes the format.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from spanledger_analysis.canary import CanaryResult
from spanledger_analysis.statistics import Interval, PassCount
from spanledger_evals.cases.model import Ratio
from spanledger_evals.results.model import Verdict

STEP_KIND = "eval.step"
ENCRYPTED_CASE_KIND = "eval.locked"  # an encrypted case file; steps refer to it by log index
FORMAT_VERSION = 1

CandidateSource = Literal["failure", "escalation", "low_confidence", "finding", "success"]
Purpose = Literal["development", "validation", "sealed", "regression", "capability"]


class _Step(Struct, tag_field="step", tag=str.lower, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT_VERSION


class CandidateStep(_Step, kw_only=True):
    candidate: str  # the id of both the candidate and its case


class Collected(CandidateStep, kw_only=True):
    run: str
    tags: list[bytes]  # keyed hashes of the run's trace and session ids, for erasure
    source: CandidateSource
    cluster: str
    title: str
    environment: dict[str, str]  # the service, its versions and its model
    skeleton: list[tuple[str, str]]  # tools and their statuses, in order
    has_content: bool  # whether the vault had the run's content at collection


class Reproduced(CandidateStep, kw_only=True):
    agent: str
    matching_trials: int = field(name="alike")  # trials with the same outcome as the production run
    trials: int
    pins: dict[str, str]


class Cleaned(CandidateStep, kw_only=True):
    case_entry_index: int = field(name="locked")  # the log index of the encrypted case


class Labelled(CandidateStep, kw_only=True):
    case_entry_index: int = field(name="locked")  # the log index of the encrypted case


class Approved(CandidateStep, kw_only=True):
    held_out: bool


class Rejected(CandidateStep, kw_only=True):
    reason: str


class SetStep(_Step, kw_only=True):
    set: str


class Created(SetStep, kw_only=True):
    purpose: Purpose


class CaseReference(Struct):
    case_id: str
    fingerprint: bytes  # a keyed hash of the case's input
    case_entry_index: int = field(name="locked")  # the log index of the encrypted case


class Added(SetStep, kw_only=True):
    cases: list[CaseReference]


class Retired(SetStep, kw_only=True):
    cases: list[str]
    reason: str


class Terms(Struct, frozen=True, forbid_unknown_fields=True):
    """The budget, feedback level, stopping rule and pass threshold of a sealed set."""

    uses: Annotated[int, Meta(ge=1, le=1000)] = 1
    feedback: Literal["verdict", "rate", "cases"] = "verdict"
    stop: Literal["first-pass", "first-fail", "budget"] = "first-pass"
    repeats: Annotated[int, Meta(ge=1, le=100)] = 1
    min_pass_rate: Ratio = 1.0


class Sealed(SetStep, kw_only=True):
    terms: Terms


class Used(SetStep, kw_only=True):
    """Recorded before a version's cases are handed out. Its log index identifies the use."""

    version: int
    agents: list[str]  # empty for an export


class Feedback(Struct, omit_defaults=True):
    """Everything that is disclosed about a use of a sealed set."""

    verdict: Verdict
    pass_rate: Interval | None = None
    cases: dict[str, PassCount] | None = None


class Scored(SetStep, kw_only=True):
    use: int
    feedback: Feedback


class Exposed(SetStep, kw_only=True):
    """Turns a sealed set into a validation set."""

    reason: str


class Checked(_Step, kw_only=True):
    """The result of a canary check."""

    canary: CanaryResult


class Dismissed(_Step, kw_only=True):
    """Marks the FAIL result at log index `result` as a false alarm."""

    result: int
    reason: str


Step = (
    (Collected | Reproduced | Cleaned | Labelled | Approved | Rejected)
    | (Created | Added | Retired | Sealed | Used | Scored | Exposed)
    | (Checked | Dismissed)
)
