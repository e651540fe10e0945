"""A writer in the test's own process that uses the shared engine, and a span builder."""

import asyncio
import os
from contextlib import ExitStack

import pytest

from spanledger_analysis.reports import Selection, run_report
from spanledger_collector.otlp.decode import OtlpRequest
from spanledger_collector.records import Encoding, Signal
from spanledger_collector.tenants import Sender
from spanledger_server.app.root import open_writer
from spanledger_server.data_directory import DataDir
from tests.support import otlp

NS_PER_SECOND = 10**9
# With this override, tests need not load the price library.
PRICE_SETTINGS = '[prices."test-*"]\ninput = 1000\noutput = 2000\n'


class InProcessInstance:
    """An offline writer of the data directory `path` that uses the ClickHouse at `url`."""

    def __init__(self, path, url):
        self.data_dir, self._url, self._exit_stack = DataDir(path), url, ExitStack()
        self.data_dir.ensure_layout()
        self.reopen_writer(PRICE_SETTINGS)

    def reopen_writer(self, settings=PRICE_SETTINGS):
        self.close()
        self.data_dir.settings_file.write_text(settings)
        self.writer = self._exit_stack.enter_context(
            open_writer(self.data_dir, flags={"clickhouse.url": self._url})
        )

    def close(self):
        self._exit_stack.close()

    def send_records(self, *records, resource=None):
        signal, make_message = (
            (Signal.TRACES, otlp.make_traces)
            if hasattr(records[0], "kind")
            else (Signal.LOGS, otlp.make_logs)
        )
        request = OtlpRequest(
            signal, Encoding.PROTOBUF, make_message(*records, resource=resource).SerializeToString()
        )
        assert not asyncio.run(self.writer.start_ingest().submit_request(Sender("default"), request)).rejected

    def query_sql(self, query):
        return self.writer.get_summaries().wait_for_summaries("default").select_rows(query)

    def get_report(self, name, **selection):
        return run_report(
            self.writer.get_summaries().wait_for_summaries("default"), name, Selection("default", **selection)
        )


@pytest.fixture
def instance(tmp_path, clickhouse):
    in_process_instance = InProcessInstance(tmp_path / "data", clickhouse.url)
    yield in_process_instance
    in_process_instance.close()


class OtlpTraceBuilder:
    """Builds the spans of one trace. Times are seconds from otlp.START_NS."""

    def __init__(self, common_attributes=None):
        self.id, self._common_attributes = os.urandom(16), common_attributes or {}

    def _make_span_fields(self, start, end, failed):
        start_ns, end_ns = (
            otlp.START_NS + round(time * NS_PER_SECOND) for time in (start, start if end is None else end)
        )
        times = {"start_time_unix_nano": start_ns, "end_time_unix_nano": end_ns}
        return {"trace_id": self.id, "status": {"code": 2 if failed else 0}, **times}

    def make_tool_span(self, name, start, end=None, attributes=None, failed=False):
        return otlp.make_tool_span(
            name, self._common_attributes | (attributes or {}), **self._make_span_fields(start, end, failed)
        )

    def make_chat_span(self, start, end=None, tokens=(100, 10), attributes=None, failed=False):
        return otlp.make_chat_span(
            *tokens,
            self._common_attributes | (attributes or {}),
            **self._make_span_fields(start, end, failed),
        )

    def make_root_span(self, start, end, attributes=None, failed=False):
        all_attributes = {
            "gen_ai.operation.name": "invoke_agent",
            **self._common_attributes,
            **(attributes or {}),
        }
        return otlp.make_span("invoke_agent", all_attributes, **self._make_span_fields(start, end, failed))

    def make_event_span(self, event_type, start, end=None, **attributes):
        """Each keyword is an attribute key without the prefix `spanledger.`, and with `__` for a dot."""
        prefixed_attributes = {
            f"spanledger.{key.replace('__', '.')}": value for key, value in attributes.items()
        }
        return otlp.make_span(
            event_type,
            {"spanledger.event.type": event_type, **self._common_attributes, **prefixed_attributes},
            **self._make_span_fields(start, end, False),
        )
