import os

import pytest

from tests.support.semconv import run_log_sink


@pytest.fixture
def sink(monkeypatch):
    """A fake collector, set as the endpoint of every Recorder with default settings."""
    for key in [key for key in os.environ if key.startswith("OTEL_")]:
        monkeypatch.delenv(key)
    with run_log_sink() as sink:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", sink.url)
        yield sink
