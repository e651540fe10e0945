"""An agent that is a program. It reads the case from standard input and answers on standard output."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from msgspec import json

from spanledger_common.errors import InvalidInputError
from spanledger_evals.agents.interface import MockOptions, TrialContext, TrialRunner
from spanledger_evals.agents.process import spawn_process
from spanledger_evals.agents.receiver import open_trial_receiver


@dataclass(frozen=True)
class Command:
    """A shell command, started once for each trial."""

    command: str
    grpc: bool = False  # export telemetry over gRPC instead of HTTP

    def __post_init__(self) -> None:
        if not self.command.strip():
            raise InvalidInputError("the agent's command is empty")

    @property
    def name(self) -> str:
        return self.command

    @asynccontextmanager
    async def start_runner(self, mock_options: MockOptions) -> AsyncIterator[TrialRunner]:
        yield partial(self._run_trial, mock_options)

    async def _run_trial(self, mock_options: MockOptions, context: TrialContext) -> None:
        async with open_trial_receiver(grpc=self.grpc) as receiver:
            receiver.bind_trial(context)
            start_time = time.perf_counter()
            async with spawn_process(
                ["/bin/sh", "-c", self.command], receiver.build_environment(mock_options)
            ) as process:
                process.write(json.encode(context.case.build_request()) + b"\n", close_stdin=True)
                try:
                    await asyncio.wait_for(process.exited.wait(), context.timeout_seconds)
                except TimeoutError:
                    context.record_timeout()
                context.latency_ms = (time.perf_counter() - start_time) * 1000
        context.output = process.stdout.decode(errors="replace").strip()
        if not context.failure and (process.transport.get_returncode() or process.overflowed):
            context.failure = "crash", process.describe_exit()
