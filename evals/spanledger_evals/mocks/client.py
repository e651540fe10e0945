"""The `mockable` decorator. It runs in the agent's process, so it imports only the standard library."""

import functools
import inspect
import json
import os
from annotationlib import Format
from collections.abc import Callable
from typing import Any, cast
lazy import asyncio
lazy from urllib.request import ProxyHandler, build_opener

MOCK_TOOLS_URL_VARIABLE = "SPANLEDGER_MOCK_TOOLS_URL"


class ToolError(RuntimeError):
    """Raised by a mockable tool when its mock or recording specifies an error."""


def mockable[F: Callable[..., Any]](tool: F) -> F:
    """Let the harness mock or record calls of `tool`. Outside a run with tool mocks, `tool` runs as usual."""
    # FORWARDREF: the annotations may name types that are imported only under TYPE_CHECKING.
    signature = inspect.signature(tool, annotation_format=Format.FORWARDREF)

    def build_request(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = signature.bind(*args, **kwargs).arguments
        return {
            "tool": tool.__name__,
            "arguments": {name: value for name, value in arguments.items() if name not in ("self", "ctx")},
        }

    @functools.wraps(tool)
    def call_tool(*args: Any, **kwargs: Any) -> Any:
        if MOCK_TOOLS_URL_VARIABLE not in os.environ:
            return tool(*args, **kwargs)
        request = build_request(args, kwargs)
        if not (reply := _post_to_harness(request)).get("record"):
            return _unwrap_reply(reply)
        try:
            value = tool(*args, **kwargs)
        except Exception as error:
            _post_to_harness(request | {"outcome": {"error": str(error) or type(error).__name__}})
            raise
        _post_to_harness(request | {"outcome": {"value": value}})
        return value

    @functools.wraps(tool)
    async def call_tool_async(*args: Any, **kwargs: Any) -> Any:
        if MOCK_TOOLS_URL_VARIABLE not in os.environ:
            return await tool(*args, **kwargs)
        request = build_request(args, kwargs)
        if not (reply := await asyncio.to_thread(_post_to_harness, request)).get("record"):
            return _unwrap_reply(reply)
        try:
            value = await tool(*args, **kwargs)
        except Exception as error:
            await asyncio.to_thread(
                _post_to_harness, request | {"outcome": {"error": str(error) or type(error).__name__}}
            )
            raise
        await asyncio.to_thread(_post_to_harness, request | {"outcome": {"value": value}})
        return value

    return cast(F, call_tool_async if inspect.iscoroutinefunction(tool) else call_tool)


def _post_to_harness(body: dict[str, Any]) -> dict[str, Any]:
    opener = build_opener(ProxyHandler({}))  # ignore proxy settings: the harness is on loopback
    with opener.open(os.environ[MOCK_TOOLS_URL_VARIABLE], json.dumps(body, default=str).encode()) as response:
        reply: dict[str, Any] = json.load(response)
    return reply


def _unwrap_reply(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise ToolError(reply["error"])
    return reply.get("value")
