"""An agent that is an HTTP service. The request's trace id correlates its telemetry with the trial."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from spanledger_collector.dialects import values
from spanledger_collector.otlp import decode
from spanledger_collector.records import RecordGroup
from spanledger_common.errors import InvalidInputError, UnavailableError
from spanledger_evals.agents.interface import MockOptions, TrialContext, TrialRunner
from spanledger_evals.agents.receiver import open_trial_receiver
from spanledger_evals.cases.model import to_text
from spanledger_evals.http_client import JsonHttpClient, redact_url
from spanledger_evals.json_values import format_preview
from spanledger_evals.mocks.server import MODEL_PATH, TOOLS_PATH

ROOT_SPAN_TIMEOUT_SECONDS = 10.0  # SDKs export spans every five seconds by default
LOG_EXPORT_WAIT_SECONDS = 1.2  # SDKs export logs every second by default


@dataclass(frozen=True)
class Endpoint:
    """A URL that accepts `{"case_id", "messages"}` by POST.

    The response body is either the answer itself or `{"output": answer}`.
    """

    url: str
    listen: str = ""  # the HOST:PORT that the service exports its telemetry to
    grpc: bool = False
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return redact_url(self.url)

    @asynccontextmanager
    async def start_runner(self, mock_options: MockOptions) -> AsyncIterator[TrialRunner]:
        async with AsyncExitStack() as stack:
            runner = _EndpointRunner(self, mock_options)
            stack.push_async_callback(runner.client.close)
            if self.listen:
                host, _, port = self.listen.rpartition(":")
                if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
                    raise InvalidInputError(f"invalid listen address {self.listen!r}: expected HOST:PORT")
                receiver = await stack.enter_async_context(
                    open_trial_receiver(grpc=self.grpc, host=host.strip("[]"), port=int(port))
                )
                receiver.on_request, receiver.on_loss = runner.route_request, runner.record_loss
            yield runner.run_trial


@dataclass
class _ActiveTrial:
    context: TrialContext
    span_id: str
    root_arrived: asyncio.Event = field(default_factory=asyncio.Event)


class _EndpointRunner:
    """Runs concurrent trials against `endpoint`, and routes its telemetry to them by trace id."""

    def __init__(self, endpoint: Endpoint, mock_options: MockOptions) -> None:
        self.client = JsonHttpClient(endpoint.url)
        self._endpoint, self._mock_options = endpoint, mock_options
        self._active_trials: dict[str, _ActiveTrial] = {}  # by trace id

    def route_request(self, request: decode.OtlpRequest) -> None:
        rejection_counts: Counter[str] = Counter()
        for group in decode.iter_record_groups(request, rejection_counts):
            for record in group.records:
                if trial := self._active_trials.get(record.trace_id):
                    trial.context.telemetry.add_group(RecordGroup(group.emitter, [record]))
                    if record.kind == "span" and record.parent_span_id == trial.span_id:
                        trial.root_arrived.set()
        for reason in rejection_counts:
            self.record_loss(reason)

    def record_loss(self, reason: str) -> None:
        """Count unreadable telemetry against every active trial, since it could belong to any of them."""
        for trial in self._active_trials.values():
            trial.context.telemetry.loss_counts[reason] += 1

    async def run_trial(self, context: TrialContext) -> None:
        trace_id = secrets.token_hex(16)
        trial = self._active_trials[trace_id] = _ActiveTrial(context, secrets.token_hex(8))
        try:
            async with AsyncExitStack() as stack:
                body = context.case.build_request()
                if self._mock_options.model or self._mock_options.tools:
                    receiver = await stack.enter_async_context(open_trial_receiver())
                    receiver.mock_responder = context.mock_responder
                    body["mocks"] = {
                        "model_url": receiver.url + MODEL_PATH,
                        "tools_url": receiver.url + TOOLS_PATH,
                    }
                await self._send_request(context, body, f"00-{trace_id}-{trial.span_id}-01")
            if self._endpoint.listen and not context.failure:
                await _wait_for_telemetry(trial)
        finally:
            del self._active_trials[trace_id]

    async def _send_request(self, context: TrialContext, body: object, traceparent: str) -> None:
        start_time = time.perf_counter()
        try:
            async with asyncio.timeout(context.timeout_seconds):
                status, response_body = await self.client.post_json(
                    body, {**self._endpoint.headers, "traceparent": traceparent}
                )
        except TimeoutError:
            context.record_timeout()
        except UnavailableError as error:
            context.failure = "crash", str(error)
        else:
            text = response_body.decode(errors="replace").strip()
            context.output = to_text(values.parse_object(text).get("output", text))
            if status // 100 != 2:
                context.failure = "crash", f"HTTP {status}: {format_preview(text)}"
        context.latency_ms = (time.perf_counter() - start_time) * 1000


async def _wait_for_telemetry(trial: _ActiveTrial) -> None:
    """Wait for the span of the request and then for logs, or record a gap if the span does not arrive."""
    with suppress(TimeoutError):
        await asyncio.wait_for(trial.root_arrived.wait(), ROOT_SPAN_TIMEOUT_SECONDS)
        await asyncio.sleep(LOG_EXPORT_WAIT_SECONDS)
        return
    trial.context.telemetry_gap = (
        f"the span of the request did not arrive within {ROOT_SPAN_TIMEOUT_SECONDS:g} s"
    )
