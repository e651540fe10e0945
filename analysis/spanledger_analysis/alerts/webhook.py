"""Webhook payloads and their delivery."""

from collections.abc import Callable
from typing import Any

import httpx
from msgspec import json

from spanledger_analysis.alerts.model import Notification
from spanledger_common.errors import UnavailableError

FORMAT_VERSION = 1
TIMEOUT_SECONDS = 10
MAX_QUOTED_CHARACTERS = 200

_ZERO_WIDTH_SPACE = "\N{ZERO WIDTH SPACE}"
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Chat services detect mentions and links even inside code spans. A zero-width space prevents that.
_MARKUP_ESCAPES = str.maketrans({"`": "'", "@": f"@{_ZERO_WIDTH_SPACE}", ":": f":{_ZERO_WIDTH_SPACE}"})


def build_webhook_payload(
    notification: Notification, tenant: str, build_run_url: Callable[[str], str]
) -> dict[str, Any]:
    """Return the JSON body for `notification`. Its `text` is for Slack and compatible chat services."""
    breach = notification.breach
    links = [build_run_url(run) for run in breach.examples]
    group_text = f" in {_quote_untrusted_text(breach.group)}" * bool(breach.group)
    version_text = f", mostly in version {_quote_untrusted_text(breach.version)}" * bool(breach.version)
    heading = f"{notification.status.upper()} {notification.rule} ({tenant})"
    lines = [
        f"{heading}: {notification.summary.translate(_HTML_ESCAPES)}{group_text}{version_text}",
        breach.detail.translate(_HTML_ESCAPES),
        f"Owner: {notification.owner.translate(_HTML_ESCAPES)}",
    ]
    if notification.status == "firing":
        lines += [f"Runbook: {notification.runbook.translate(_HTML_ESCAPES)}", *links]
    return {
        "format": FORMAT_VERSION,
        "id": notification.id,
        "status": notification.status,
        "tenant": tenant,
        "rule": notification.rule,
        "summary": notification.summary,
        "group": breach.group,
        "version": breach.version,
        "detail": breach.detail,
        "owner": notification.owner,
        "runbook": notification.runbook,
        "started": notification.started,
        "time": notification.time,
        "examples": [{"run_id": run, "url": link} for run, link in zip(breach.examples, links, strict=True)],
        "text": "\n".join(lines),
        "unfurl_links": False,
    }


def post_webhook(url: str, payload: dict[str, Any]) -> None:
    """POST `payload` to `url`, without following redirects or reading the response body.

    Raises UnavailableError on failure. The message omits `url`, which is often a secret.
    """
    headers = {"content-type": "application/json", "idempotency-key": payload["id"]}
    try:
        with httpx.stream(
            "POST", url, content=json.encode(payload), headers=headers, timeout=TIMEOUT_SECONDS
        ) as response:
            if not response.is_success:
                raise UnavailableError(f"the webhook returned HTTP {response.status_code}")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(f"the webhook request failed ({type(error).__name__})") from None


def _quote_untrusted_text(text: str) -> str:
    """Truncate and escape `text` so that it renders as a single-line code span."""
    printable_text = "".join(
        character if character.isprintable() else "\N{REPLACEMENT CHARACTER}"
        for character in text[:MAX_QUOTED_CHARACTERS]
    )
    return f"`{printable_text.translate(_MARKUP_ESCAPES).translate(_HTML_ESCAPES)}`"
