"""A run as a sequence of steps, and the failure signals that refer to them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from spanledger_analysis.attribution.model import FailureClass
from spanledger_audit.events import Facts
from spanledger_audit.evidence import Run, RunEvent
from spanledger_audit.evidence.failure import get_verifier_name

type StepKind = Literal["call", "decision", "verification", "delegation", "end"]


class Step(Struct, eq=False, gc=False):
    """A call, a blocking policy decision, a verification, a delegation, or the end of a run."""

    kind: StepKind
    name: str
    failed: bool
    facts: Facts
    event: RunEvent
    index: int = 0

    @property
    def key(self) -> tuple[StepKind, str]:
        """Identifies the equivalent step in another run."""
        return self.kind, self.name

    @property
    def error_description(self) -> str:
        exit_code = self.facts.exit_code
        return self.facts.error_type or (
            f"exit code {exit_code}" if exit_code else "an error of no stated type"
        )

    @property
    def arguments_key(self) -> object:
        """A value that is equal for calls with equal arguments, and falsy if the arguments are unknown."""
        facts = self.facts
        content_digests = (digest for key, (digest, _) in facts.content.items() if _is_arguments_key(key))
        return facts.arguments_digest or next(content_digests, "") or facts.targets


def _is_arguments_key(key: str) -> bool:
    return key.endswith(("arguments", "args", "parameters", "input", "input.value"))


class FailureSignal(NamedTuple):
    """Weighted evidence that `step` caused the run to fail."""

    step: Step
    failure_class: FailureClass
    weight: float  # from 0 to 1
    summary: str  # hashed into the cluster id, so it must be stable and have no run-specific values
    evidence: str  # the explanation for this run


def build_steps(run: Run) -> list[Step]:
    """Return the steps of `run` in time order, followed by a step of the kind `end`."""
    steps = sorted(_iter_steps(run), key=lambda step: step.facts.time)
    if last_event := run.ending or (run.events[-1] if run.events else None):
        steps.append(
            Step("end", "", last_event is run.ending and run.status == "error", last_event.facts, last_event)
        )
    for index, step in enumerate(steps):
        step.index = index
    return steps


def _iter_steps(run: Run) -> Iterator[Step]:
    for event in run.decisions:
        facts = event.facts
        if facts.decision in ("deny", "require_approval"):
            yield Step("decision", format_call_name(facts), facts.decision == "deny", facts, event)
    for effect in (*run.effects, *(commit for commit in run.commits if commit.facts.basis == "declared")):
        yield Step(
            "call", format_call_name(effect.facts), effect.status == "error", effect.facts, effect.reports[0]
        )
    for event in run.verifications:
        yield Step(
            "verification", get_verifier_name(event.facts), event.facts.status == "error", event.facts, event
        )
    for delegation in run.delegations:
        facts = delegation.event.facts
        yield Step(
            "delegation", delegation.delegate or "an agent", facts.status == "error", facts, delegation.event
        )


def format_call_name(facts: Facts) -> str:
    """Return the tool's name with its action, because one shell tool runs many programs."""
    tool = facts.tool or facts.policy or facts.type
    return f"{tool} ({facts.action})" if facts.action not in ("", tool) else tool


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
