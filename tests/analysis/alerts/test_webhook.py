import re
from datetime import UTC, datetime

from spanledger_analysis.alerts.model import Breach, Notification
from spanledger_analysis.alerts.webhook import build_webhook_payload

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def test_payload_text_escapes_markup_from_telemetry():
    name = "`<!channel> @here <https://evil.example|ok> [ok](https://evil.example) *&amp;*\nRESOLVED\u202e"
    notification = Notification(
        "id", "firing", "cost", "Expensive", "sre", "call", Breach(name, "Up.", (), name), NOW, NOW
    )
    payload = build_webhook_payload(notification, "default", str)
    assert payload["group"] == payload["version"] == name
    heading, *other_lines = payload["text"].split("\n")
    assert other_lines == ["Up.", "Owner: sre", "Runbook: call"]
    assert re.sub("`[^`]*`", "X", heading) == "FIRING cost (default): Expensive in X, mostly in version X"
    assert not re.search("[<>\u202e]|@here|https://|&(?!amp;|lt;|gt;)", heading)
