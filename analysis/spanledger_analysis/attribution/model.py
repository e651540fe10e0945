"""The failure classes, and the result types of attribution."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct


class FailureClass(StrEnum):
    TASK_SPECIFICATION = "task_specification"
    CONTEXT_SELECTION = "context_selection"
    REASONING_PLANNING = "reasoning_planning"
    TOOL_SELECTION = "tool_selection"
    TOOL_EXECUTION = "tool_execution"
    ENVIRONMENT = "environment"
    PERMISSION = "permission"
    VERIFIER = "verifier"
    COORDINATION = "coordination"
    EXTERNAL_DEPENDENCY = "external_dependency"
    MODEL_CAPABILITY = "model_capability"


FAILURE_CLASS_DESCRIPTIONS = {
    FailureClass.TASK_SPECIFICATION: "The task was unclear, incomplete or impossible.",
    FailureClass.CONTEXT_SELECTION: "The agent's context was irrelevant, insufficient or too large.",
    FailureClass.REASONING_PLANNING: "The plan or a conclusion was wrong.",
    FailureClass.TOOL_SELECTION: "The agent chose the wrong tool.",
    FailureClass.TOOL_EXECUTION: "The agent chose the correct tool, and the call failed.",
    FailureClass.ENVIRONMENT: "The host or sandbox lacked a file, program or resource.",
    FailureClass.PERMISSION: "A policy, a person or a system denied the action.",
    FailureClass.VERIFIER: "A check was incorrect, flaky, missing or ignored.",
    FailureClass.COORDINATION: "A handoff between agents failed.",
    FailureClass.EXTERNAL_DEPENDENCY: "An external service was unavailable, slow or rate-limited.",
    FailureClass.MODEL_CAPABILITY: "The task exceeded the model's capability.",
}


class FailureLabel(Struct, frozen=True, forbid_unknown_fields=True):
    failure_class: FailureClass
    confidence: Annotated[float, Meta(gt=0, le=1)] = 1.0


class Candidate(Struct, frozen=True):
    """An event that may have caused the failure, and at which the run could have been corrected."""

    event_id: str
    index: int  # in the audit log
    span_id: str
    time: datetime
    type: str
    tool: str  # the name of the tool, the verifier or the delegate agent
    failure_class: FailureClass
    confidence: float
    summary: str
    evidence: tuple[str, ...]


class Correction(Struct, frozen=True):
    """Failure labels that a person assigned to a run, as stored in the audit log."""

    index: int
    time: datetime
    by: str | None  # None if the author's identity was erased
    labels: tuple[FailureLabel, ...]
    event_id: str = ""  # the earliest correctable event, if the author specified one
    note: str = ""


class FailureSummary(Struct, frozen=True):
    """The most likely failure class of a run, and the run's cluster."""

    failure_class: str  # empty if the evidence supports no class
    confidence: float
    cluster: str
    title: str


class Attribution(Struct, frozen=True):
    """The complete result of attribution for one run."""

    run_id: str
    failed: bool
    cluster: str
    title: str
    labels: tuple[FailureLabel, ...]  # from the latest correction if there is one, else inferred
    candidates: tuple[Candidate, ...]  # in descending order of confidence
    compared_with: tuple[str, ...]  # ids of passing runs of the same task
    corrections: tuple[Correction, ...]  # oldest first


class FailureCluster(Struct, frozen=True):
    """Failed runs with the same class and the same leading signal.

    `services`, `versions` and `task_families` have only the most frequent values.
    """

    cluster: str
    title: str
    failure_class: str
    runs: int
    confidence: float  # the mean over the runs
    first_seen: datetime
    last_seen: datetime
    services: tuple[str, ...]
    versions: tuple[str, ...]
    task_families: tuple[str, ...]
    examples: tuple[str, ...]  # ids of the latest runs


class FailedRun(Struct, frozen=True):
    """A row in the list of failed runs."""

    run_id: str
    ended: datetime
    service: str
    version: str
    task_id: str
    task_family: str
    outcome: str
    failure_class: str
    confidence: float
    cluster: str
    title: str
