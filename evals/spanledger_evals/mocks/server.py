"""The HTTP interface of a MockResponder: OpenAI's chat completions for the model, and one path for tools."""

from typing import Annotated, Any

from msgspec import Meta, Struct, convert, json
from starlette.requests import Request
from starlette.responses import Response

from spanledger_common.errors import SpanledgerError
from spanledger_evals.mocks.responder import JsonObject, MockResponder

MOCKS_PATH = "/mocks"
MODEL_PATH = f"{MOCKS_PATH}/v1"
TOOLS_PATH = f"{MOCKS_PATH}/tools"


class _ToolRequest(Struct):
    tool: str
    arguments: JsonObject = {}
    outcome: JsonObject | None = None


class _ModelRequest(Struct):
    messages: Annotated[list[JsonObject], Meta(min_length=1)]


async def handle_mock_request(responder: MockResponder, http_request: Request) -> Response:
    """Serve a request under MOCKS_PATH. An error is recorded on `responder` and returned as HTTP 400."""
    try:
        if http_request.url.path == TOOLS_PATH:
            call = json.decode(await http_request.body(), type=_ToolRequest)
            return _build_json_response(
                await responder.handle_tool_call(call.tool, call.arguments, call.outcome)
            )
        if http_request.url.path != f"{MODEL_PATH}/chat/completions":
            raise ValueError(
                f"only chat completions are mocked, not {http_request.url.path.removeprefix(MODEL_PATH)}"
            )
        request = json.decode(await http_request.body(), type=JsonObject)
        convert(request, _ModelRequest)
        streamed = request.pop("stream", False)
        request.pop("stream_options", None)
        reply = await responder.handle_model_request(request, http_request.headers.get("authorization", ""))
    except (SpanledgerError, ValueError) as error:
        responder.record_error(error)
        return _build_json_response({"error": {"message": str(error), "type": "invalid_request_error"}}, 400)
    return _build_stream_response(reply) if streamed else _build_json_response(reply)


def _build_json_response(body: Any, status: int = 200) -> Response:
    return Response(json.encode(body), status, media_type="application/json")


def _build_stream_response(reply: JsonObject) -> Response:
    """Return `reply` as a server-sent event stream with a single chunk."""
    choices = []
    for choice in reply.get("choices", ()):
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        choices.append(
            {"index": choice.get("index", 0), "delta": delta, "finish_reason": choice.get("finish_reason")}
        )
    chunk = json.encode(reply | {"object": "chat.completion.chunk", "choices": choices})
    return Response(b"data: " + chunk + b"\n\ndata: [DONE]\n\n", media_type="text/event-stream")
