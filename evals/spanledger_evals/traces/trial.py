"""The input of an evaluator: one attempt at a case, and what its telemetry shows."""

from typing import Any, Literal, Protocol

from msgspec import UNSET, Struct

from spanledger_audit.events import Status
from spanledger_evals.cases.model import Case
from spanledger_evals.results.model import Check

NO_TELEMETRY_REASON = "no telemetry of an agent, a model or a tool arrived"

# The status and the reason of a trial that produced nothing to check.
type TrialFailure = tuple[Literal["error", "crash", "timeout"], str]


class ToolCall(Struct):
    """One execution. `arguments` and `result` are `msgspec.UNSET` if they were not sent or not stored."""

    name: str
    status: Status = "ok"
    arguments: Any = UNSET
    result: Any = UNSET
    start: int = 0  # nanoseconds since the epoch


class Denial(Struct):
    """A decision that refused a call of `tool`."""

    tool: str
    time: int  # nanoseconds since the epoch


class Trace(Struct):
    """A trial's telemetry, read by the dialects and joined as in production."""

    gap: str = ""  # why the telemetry may be incomplete; if set, the absence of a call proves nothing
    run_id: str = ""
    task_id: str = ""
    calls: list[ToolCall] = []  # ordered by start time
    denials: list[Denial] = []
    attempts: list[ToolCall] = []  # calls that were denied, or paused for approval
    findings: list[str] = []  # as `audit check` reports them
    status: Status = "unknown"
    outcome: str = "unknown"
    ended: int | None = None  # nanoseconds since the epoch; None if the run has not ended
    final_state: str = ""  # the last resource version that the agent produced or published
    verified: bool = False  # whether `final_state` was verified, and every verifier's last verdict passed
    answer: str | None = None
    latency_ms: float | None = None
    tokens: int | None = None  # input and output
    cost_usd: float | None = None  # of model calls and tools; None if any model call is unpriced
    tool_cost_usd: float = 0.0


class Trial(Struct):
    """One attempt at `case`."""

    case: Case
    output: str | None  # None if recorded telemetry contains no answer
    trace: Trace
    latency_ms: float | None = None


class UnscoredTrial(Struct):
    """A finished trial that awaits scoring, possibly by a server that holds the case's hidden checks."""

    case_id: str
    output: str
    trace: Trace
    latency_ms: float | None = None
    failure: TrialFailure | None = None


class Evaluator(Protocol):
    """A custom check. With a `version` attribute, results of different versions are not compared."""

    def evaluate(self, trial: Trial) -> Check | bool | None:
        """Return None if the check does not apply to `trial`. An exception makes the trial an error."""
