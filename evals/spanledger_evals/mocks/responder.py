"""Choosing the reply to each model request and tool call of one trial."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import json

from spanledger_common.errors import RefusedError, SpanledgerError
from spanledger_evals.cases.model import Case, Mocks, ScriptedReply, to_text
from spanledger_evals.cases.similarity import compute_jaccard_similarity, extract_word_pairs
from spanledger_evals.chat import ChatClient
from spanledger_evals.json_values import compute_digest, find_first_difference, format_preview
from spanledger_evals.mocks.recordings import Exchange, ExchangeKind, Recording

type JsonObject = dict[str, Any]


class MockResponder:
    """Replies from the first source that applies: the case's mocks, `functions`, then `replay`.

    Otherwise a model request goes to `upstream`, and a tool runs in the agent if `recording` is set. With
    `nearest`, a request that is not in `replay` gets the reply to the most similar one.
    """

    def __init__(
        self,
        case: Case,
        functions: Mapping[str, Callable[..., Any]],
        *,
        upstream: ChatClient | None = None,
        recording: bool = False,
        replay: Recording | None = None,
        nearest: bool = False,
    ) -> None:
        self.first_error: str | None = None  # fails the trial even if the agent catches the error
        self.substitutions: list[str] = []  # the calls that were served by the nearest recording
        self.exchanges: list[Exchange] = []
        self._mocks = case.mocks or Mocks()
        self._script = deque(self._mocks.model)
        self._functions = functions
        self._upstream, self._is_recording = upstream, recording
        self._recorded_exchanges = replay.exchanges if replay else None
        self._unused_exchanges = list(self._recorded_exchanges or ())
        self._nearest = nearest
        if replay and not nearest and replay.manifest.input != compute_digest(case.build_request()):
            self.first_error = "the case's input has changed since it was recorded"

    def record_error(self, error: Exception) -> None:
        self.first_error = self.first_error or str(error)

    async def handle_model_request(self, request: JsonObject, authorization: str) -> JsonObject:
        """Return the chat completion for `request`. Raises RefusedError if there is no source for one."""
        try:
            if self._mocks.model:
                reply = self._pop_scripted_reply(request)
            elif self._recorded_exchanges is not None:
                reply = self._replay_exchange("model", request)
            elif self._upstream:
                headers = {"authorization": authorization} if authorization else {}
                reply = json.decode(await self._upstream.create_completion(request, headers), type=JsonObject)
            else:
                raise RefusedError("the agent called the model, and the case has no `mocks.model`")
        except (SpanledgerError, ValueError) as error:
            self.record_error(error)
            raise RefusedError(str(error)) from None
        self.exchanges.append(Exchange("model", request, reply))
        return reply

    async def handle_tool_call(
        self, name: str, arguments: JsonObject, outcome: JsonObject | None
    ) -> JsonObject:
        """Return `{"value"}`, `{"error"}`, or `{"record": true}` to have the agent run the real tool.

        The agent then calls again with the real tool's result as `outcome`.
        """
        request = {"tool": name, "arguments": arguments}
        try:
            reply = outcome or await self._get_tool_reply(name, request)
        except RefusedError as error:
            self.record_error(error)
            return {"error": str(error)}
        if "record" not in reply:
            self.exchanges.append(Exchange("tool", request, reply))
        return reply

    async def _get_tool_reply(self, name: str, request: JsonObject) -> JsonObject:
        if mock := self._mocks.tools.get(name):
            return {"error": mock.error} if mock.error else {"value": mock.value}
        if function := self._functions.get(name):
            try:
                value = await asyncio.to_thread(function, **request["arguments"])
                return {"value": json.decode(json.encode(value))}
            except Exception as error:
                return {"error": str(error) or type(error).__name__}
        if self._recorded_exchanges is not None:
            return self._replay_exchange("tool", request)
        if self._is_recording:
            return {"record": True}
        raise RefusedError(f"the agent called the tool {name}, which has no mock")

    def _pop_scripted_reply(self, request: JsonObject) -> JsonObject:
        step = len(self._mocks.model) - len(self._script) + 1
        if not self._script:
            raise RefusedError(f"the agent made model call {step}, and the script has {step - 1} replies")
        reply = self._script.popleft()
        last_message = to_text(request["messages"][-1].get("content") or "")
        if not re.search(reply.match, last_message):
            raise RefusedError(
                f"model call {step}: the last message {format_preview(last_message)} "
                f"does not match {reply.match}"
            )
        return _build_completion(reply, step, str(request.get("model", "")))

    def _replay_exchange(self, kind: ExchangeKind, request: JsonObject) -> JsonObject:
        def filter_same_target(exchanges: list[Exchange]) -> list[Exchange]:
            return [
                exchange
                for exchange in exchanges
                if exchange.kind == kind and exchange.request.get("tool") == request.get("tool")
            ]

        unused = filter_same_target(self._unused_exchanges)
        match = next(
            (exchange for exchange in unused if not find_first_difference(exchange.request, request)), None
        )
        if match is None:
            step = f"{request.get('tool', 'model')} call {len(filter_same_target(self.exchanges)) + 1}"
            difference = (
                find_first_difference(unused[0].request, request) if unused else "it was not recorded"
            )
            candidates = unused or filter_same_target(self._recorded_exchanges or [])
            if not (self._nearest and candidates):
                raise RefusedError(f"replay differs first at {step}: {difference}")
            request_word_pairs = extract_word_pairs(to_text(request))
            match = max(
                candidates,
                key=lambda exchange: compute_jaccard_similarity(
                    extract_word_pairs(to_text(exchange.request)), request_word_pairs
                ),
            )
            self.substitutions.append(f"{step}: {difference}")
        if unused:
            self._unused_exchanges.remove(match)
        return match.reply


def _build_completion(reply: ScriptedReply, step: int, model: str) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": reply.content}
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": f"call_{step}_{index}",
                "type": "function",
                "function": {"name": call.tool_name, "arguments": to_text(call.params)},
            }
            for index, call in enumerate(reply.tool_calls)
        ]
    return {
        "id": f"scripted-{step}",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [
            {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.tool_calls else "stop"}
        ],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }
