"""An HTTP client that posts JSON to an agent, a judge or a model."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
lazy import httpx  # slow to import, and most runs need no client

from spanledger_common.errors import InvalidInputError, UnavailableError

MAX_REPLY_BYTES = 16 << 20
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class JsonHttpClient:
    """Posts to the one address `url`. It has no timeout of its own: callers use `asyncio.timeout`."""

    def __init__(self, url: str) -> None:
        self.redacted_url = redact_url(url)
        self._url = url
        self._client = httpx.AsyncClient(
            timeout=None,
            limits=httpx.Limits(max_connections=None),
            trust_env=urlsplit(url).hostname not in LOOPBACK_HOSTS,  # a proxy cannot reach loopback
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def post_json(self, body: Any, headers: dict[str, str]) -> tuple[int, bytes]:
        """Post `body` as JSON, and return the response's status and body.

        Raises UnavailableError if the request fails or the response exceeds MAX_REPLY_BYTES.
        """
        headers = {"content-type": "application/json"} | headers
        if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
            raise InvalidInputError(f"a header or API key for {self.redacted_url} is not printable ASCII")
        response_body = bytearray()
        try:
            request = self._client.stream(
                "POST", self._url, content=msgspec.json.encode(body), headers=headers
            )
            async with request as response:
                async for chunk in response.aiter_bytes():
                    response_body += chunk
                    if len(response_body) > MAX_REPLY_BYTES:
                        raise UnavailableError(
                            f"the response from {self.redacted_url} exceeds {MAX_REPLY_BYTES >> 20} MiB"
                        )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(
                f"the request to {self.redacted_url} failed: {str(error) or type(error).__name__}"
            ) from None
        return response.status_code, bytes(response_body)


def redact_url(url: str) -> str:
    """Return `url` without its userinfo and query, which may contain credentials.

    Raises InvalidInputError if it is not a valid HTTP or HTTPS URL. The message has no part of `url`,
    because the credentials in a malformed URL cannot be located reliably.
    """
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    raise InvalidInputError("invalid URL: expected http[s]://HOST[:PORT][/PATH], with a port from 1 to 65535")
