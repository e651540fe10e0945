"""A client for any OpenAI-compatible chat endpoint."""

import asyncio
from typing import Any

import msgspec
from msgspec import Struct

from spanledger_common.errors import UnavailableError
from spanledger_common.retry import Backoff, call_with_retries_async
from spanledger_evals.http_client import JsonHttpClient
from spanledger_evals.json_values import format_preview

TIMEOUT_SECONDS = 120
RETRY_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=8, factor=4)
MAX_ATTEMPTS = 4
_RETRYABLE_STATUSES = (429, 502, 503, 504)


class _RetryableStatusError(UnavailableError):
    """The endpoint returned one of _RETRYABLE_STATUSES."""


class _Message(Struct):
    content: str


class _Choice(Struct):
    message: _Message


class _Completion(Struct):
    choices: list[_Choice]


class ChatClient:
    """Calls the chat completions API under the base URL `url`."""

    def __init__(self, url: str, api_key: str = "") -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        self._client = JsonHttpClient(f"{url}/chat/completions")
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}

    async def close(self) -> None:
        await self._client.close()

    async def create_completion(
        self, request: dict[str, Any], headers: dict[str, str] | None = None
    ) -> bytes:
        """Post `request` and return the response body, or raise UnavailableError.

        Only an overloaded endpoint is retried. A timeout or a malformed reply is not.
        """
        return await call_with_retries_async(
            lambda: self._post_request(request, self._headers | (headers or {})),
            RETRY_BACKOFF,
            MAX_ATTEMPTS,
            retry_on=_RetryableStatusError,
        )

    async def _post_request(self, request: dict[str, Any], headers: dict[str, str]) -> bytes:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status, body = await self._client.post_json(request, headers)
        except TimeoutError:
            raise UnavailableError(f"the model request timed out after {TIMEOUT_SECONDS} seconds") from None
        if status != 200:
            error_type = _RetryableStatusError if status in _RETRYABLE_STATUSES else UnavailableError
            preview = format_preview(body.decode(errors="replace"))
            raise error_type(f"the model endpoint returned HTTP {status}: {preview}")
        return body

    async def request_structured_reply[T](
        self, model: str, instructions: str, data: Any, reply_type: type[T]
    ) -> T:
        """Ask `model` for a reply that decodes as `reply_type`, or raise UnavailableError.

        `data` is sent as JSON in its own message, so that text in it cannot pass for `instructions`.
        """
        schema = msgspec.json.schema(reply_type)
        definitions = schema["$defs"]
        schema = definitions.pop(reply_type.__name__) | ({"$defs": definitions} if definitions else {})
        body = await self.create_completion(
            {
                "model": model,
                "messages": [
                    {"role": "system", "content": instructions},
                    {"role": "user", "content": msgspec.json.encode(data).decode()},
                ],
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "reply", "schema": schema},
                },
            }
        )
        try:
            content = msgspec.json.decode(body, type=_Completion).choices[0].message.content.strip()
            # Some endpoints treat the schema as a hint, and their models wrap the reply in a code fence.
            return msgspec.json.decode(content.removeprefix("```json").strip("`"), type=reply_type)
        except (ValueError, IndexError, RecursionError) as error:
            raise UnavailableError(f"cannot decode the model's reply: {error}") from None
