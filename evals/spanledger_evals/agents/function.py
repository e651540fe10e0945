"""An agent that is a Python function. It runs in worker processes, because a thread cannot be killed.

These workers do not use `spanledger_common.workers.WorkerProcess`, which is built for our own code. The
user's code needs what that class does not offer: its own environment variables, captured standard error, a
kill that reaches all its descendants, default signal handling (ignored signals would be inherited by its
tools), cancellation from asyncio, and telemetry streamed during a call so that a timeout keeps the spans that
had ended. Replies are MessagePack, so the harness never unpickles data from the agent.
"""

import asyncio
import inspect
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from msgspec import msgpack

from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.records import Encoding, Signal
from spanledger_common.errors import InvalidInputError, SpanledgerError
from spanledger_evals.agents import worker
from spanledger_evals.agents.interface import MockOptions, TrialContext, TrialRunner
from spanledger_evals.agents.process import AgentProcess, spawn_process
from spanledger_evals.agents.receiver import TrialReceiver, open_trial_receiver

IMPORT_TIMEOUT_SECONDS = 300


class Function:
    """A Python function as the agent: `module:name`, `file.py:name`, or a module-level function.

    The function may be async. It receives `{"case_id", "messages"}` and returns the answer. Each worker
    process runs one trial at a time.
    """

    def __init__(self, target: str | Callable[..., Any]) -> None:
        if worker.WORKER_PATH_VARIABLE in os.environ:
            raise InvalidInputError(
                'importing the agent starts an eval run: move that call under `if __name__ == "__main__":`'
            )
        if isinstance(target, str):
            self.name = self._target = target
        elif inspect.isfunction(target) and "<" not in target.__qualname__:
            in_package = getattr(sys.modules.get(target.__module__), "__package__", None)
            importable = in_package and target.__module__ != "__main__"
            module = target.__module__ if importable else inspect.getfile(inspect.unwrap(target))
            self.name, self._target = target.__qualname__, f"{module}:{target.__qualname__}"
        else:
            raise InvalidInputError(
                "the agent must be a module-level function, so that a worker can import it"
            )
        if ":" not in self._target:
            raise InvalidInputError(f"invalid target {target!r}: expected module:name or file.py:name")

    @asynccontextmanager
    async def start_runner(self, mock_options: MockOptions) -> AsyncIterator[TrialRunner]:
        idle_workers: list[_Worker] = []

        async def run_trial(context: TrialContext) -> None:
            trial_worker = idle_workers.pop() if idle_workers else _Worker()
            reusable = False
            try:
                reusable = await trial_worker.run_trial(self._target, mock_options, context)
            finally:
                if reusable:
                    idle_workers.append(trial_worker)
                else:
                    await trial_worker.close()

        try:
            yield run_trial
        finally:
            await asyncio.gather(*(trial_worker.close() for trial_worker in idle_workers))


class _Worker:
    """A worker process and its receiver. Both start with the first trial."""

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._resources: tuple[TrialReceiver, AgentProcess] | None = None

    async def close(self) -> None:
        await self._stack.aclose()

    async def run_trial(self, target: str, mock_options: MockOptions, context: TrialContext) -> bool:
        """Run the trial in `context`, and return whether this worker can run another."""
        receiver, process = self._resources = self._resources or await self._start_process(
            target, mock_options
        )
        receiver.bind_trial(context)
        start_time = time.perf_counter()
        process.write(worker.encode_frame(context.case.build_request()))
        try:
            async with asyncio.timeout(context.timeout_seconds):
                reply = await _receive_reply(process, receiver)
        except TimeoutError:
            reply = None
            context.record_timeout()
        context.latency_ms = reply.latency_ms if reply else (time.perf_counter() - start_time) * 1000
        if reply is None:
            await self.close()
            context.failure = context.failure or ("crash", process.describe_exit())
            return False
        context.output = reply.output
        if reply.error:
            context.failure = "crash", reply.error
        receiver.on_request = lambda request: None
        return reply.reusable

    async def _start_process(
        self, target: str, mock_options: MockOptions
    ) -> tuple[TrialReceiver, AgentProcess]:
        receiver = await self._stack.enter_async_context(open_trial_receiver())
        environment = receiver.build_environment(mock_options) | {
            worker.WORKER_PATH_VARIABLE: os.pathsep.join(sys.path)
        }
        process = await self._stack.enter_async_context(
            spawn_process([sys.executable, "-P", "-m", worker.__name__, target], environment)
        )
        try:
            startup_reply = await asyncio.wait_for(_receive_reply(process, receiver), IMPORT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InvalidInputError(
                f"cannot load {target}: timed out after {IMPORT_TIMEOUT_SECONDS} seconds"
            ) from None
        if startup_reply is None or startup_reply.error:
            await self.close()
            raise InvalidInputError(
                f"cannot load {target}: {startup_reply.error if startup_reply else process.describe_exit()}"
            )
        return receiver, process


async def _receive_reply(process: AgentProcess, receiver: TrialReceiver) -> worker.Reply | None:
    """Forward the worker's telemetry to `receiver` until it replies. Return None if it exits first."""
    while True:
        process.changed.clear()
        while (frame := worker.pop_frame(process.stdout)) is not None:
            message = msgpack.decode(frame, type=worker.Reply | worker.Export)
            if isinstance(message, worker.Reply):
                return message
            request = OtlpRequest(Signal(message.signal), Encoding.PROTOBUF, message.payload)
            with suppress(SpanledgerError):  # the receiver has recorded the loss
                await receiver.submit_request(receiver.authenticate_sender(None), request)
        if process.exited.is_set():
            return None
        await process.changed.wait()
