"""The interface between the harness and each kind of agent."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct

from spanledger_evals.cases.model import Case
from spanledger_evals.mocks.responder import MockResponder
from spanledger_evals.traces.telemetry import TraceBuilder
from spanledger_evals.traces.trial import TrialFailure


class MockOptions(Struct, frozen=True):
    """Whether the harness mocks the model and the tools. The same for every trial of a run."""

    model: bool = False
    tools: bool = False


class TrialContext(Struct):
    """The state of a running trial. A TrialRunner sets the fields from `output` on."""

    case: Case
    timeout_seconds: float
    telemetry: TraceBuilder
    mock_responder: MockResponder
    output: str = ""
    latency_ms: float | None = None
    failure: TrialFailure | None = None
    telemetry_gap: str = ""  # why the telemetry may be incomplete

    def record_timeout(self) -> None:
        self.failure = "timeout", f"stopped after {self.timeout_seconds:g} s"


class TrialRunner(Protocol):
    async def __call__(self, context: TrialContext) -> None:
        """Run the trial in `context`. Nothing that it started keeps running, even after cancellation."""


class Agent(Protocol):
    """An agent under test. `start_runner` acquires the resources that the trials of one run share."""

    @property
    def name(self) -> str: ...

    def start_runner(self, mock_options: MockOptions) -> AbstractAsyncContextManager[TrialRunner]: ...
