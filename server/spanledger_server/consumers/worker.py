"""Runs a server's steps in one low-priority child process, so that they do not delay acknowledgements.

The child runs each step in a thread, and the parent polls for the result. A summary step that is blocked on
ClickHouse therefore does not block a check step.
"""

import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path
from typing import cast

from spanledger_common.errors import SpanledgerError, UnavailableError
from spanledger_common.workers import WorkerProcess, collect_garbage_rarely
from spanledger_server.consumers.steps import CheckResult, CheckStep, StepRunner, SummaryResult, SummaryStep
from spanledger_server.peers.group import create_peer_clients
from spanledger_server.settings import Settings
from spanledger_storage import ClickHouse
from spanledger_storage.settings import ClickHouseSettings

WORKER_NICENESS = 5  # a report waits for this process, so a busy machine must not starve it
POLL_TIMEOUT_SECONDS = 0.1

type _Step = SummaryStep | CheckStep
type _Result = SummaryResult | CheckResult


class ConsumerWorker:
    """The parent's side. The process starts with the first step."""

    def __init__(self, clickhouse: ClickHouse, settings: Settings) -> None:
        arguments = (clickhouse.settings, clickhouse.engine is not None, settings)
        self.process: WorkerProcess[_Result | None] = WorkerProcess(
            "log-consumer", _create_handler, *arguments, niceness=WORKER_NICENESS
        )
        self._step_ids = count()
        self._poll_lock = threading.Lock()
        self._turnstile = threading.Lock()  # makes two polling threads alternate

    def close(self) -> None:
        """Kill the process. A step in progress, and any later one, raises UnavailableError."""
        self.process.close()

    def run_summary_step(self, step: SummaryStep) -> SummaryResult:
        return cast("SummaryResult", self._run_step(step))

    def run_check_step(self, step: CheckStep) -> CheckResult:
        return cast("CheckResult", self._run_step(step))

    def _run_step(self, step: _Step) -> _Result:
        step_id, result = next(self._step_ids), None
        while result is None:
            with self._turnstile:
                self._poll_lock.acquire()
            try:
                result = self.process.send_request((step_id, step))
            finally:
                self._poll_lock.release()
        return result


def _create_handler(
    clickhouse_settings: ClickHouseSettings, is_embedded: bool, settings: Settings
) -> Callable[[tuple[int, _Step]], _Result | None]:
    """Return the child's handler. It starts a step with a new id, and returns None until the step ends."""
    collect_garbage_rarely()
    if is_embedded:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"  # no proxy may see the engine's password
    clickhouse = ClickHouse(Path(), clickhouse_settings)  # connects on first use
    runner = StepRunner(lambda: clickhouse, settings, create_peer_clients(settings), is_embedded=is_embedded)
    threads = ThreadPoolExecutor(max_workers=2)  # one for each kind of step
    futures: dict[int, Future[_Result]] = {}  # by step id

    def run_step(step: _Step) -> _Result:
        try:
            if isinstance(step, CheckStep):
                return runner.run_check_step(step)
            return runner.run_summary_step(step)
        except SpanledgerError:
            raise
        except Exception as error:
            # Any other exception would end the process, and with it the step of the other kind.
            traceback.print_exc()
            raise UnavailableError(
                f"a {type(step).__name__} of the tenant {step.tenant} failed with an internal error "
                f"({type(error).__name__}); see the server's log"
            ) from None

    def poll_step(request: tuple[int, _Step]) -> _Result | None:
        step_id, step = request
        if step_id not in futures:
            futures[step_id] = threads.submit(run_step, step)
        is_done = bool(wait([futures[step_id]], POLL_TIMEOUT_SECONDS).done)
        return futures.pop(step_id).result() if is_done else None

    return poll_step
