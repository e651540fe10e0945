"""A real Codex session through `spanledger serve`, queried with the commands that the README shows."""

import json

from tests.support import otlp
from tests.support.shared import require_shared_path


def test_serve_answers_audit_and_sql_commands_for_codex_capture(ledger):
    capture_directory = require_shared_path("captures", "codex-approvals")
    expected = json.loads((capture_directory / "expected.json").read_text())
    with ledger.start_server("--keep-all") as server:
        for path in sorted(capture_directory.glob("*.pb")):
            response = otlp.post_otlp(server.http, path.read_bytes(), signal=path.name.split(".")[1])
            assert (response.status_code, response.content) == (200, b""), path.name

        effects = server.run_json("audit", "effects")
        assert sorted((row["tool"], row["status"]) for row in effects) == sorted(
            (call["tool"], call["status"]) for call in expected["tool_executions"]
        )
        (verification,) = server.run_json("audit", "verify")
        assert verification["status"] == "ok"
        assert server.query_sql(
            "SELECT toUInt32(count()) AS span_count, toUInt32(uniqExact(TraceId)) AS trace_count"
            " FROM otel_traces"
        ) == [{"span_count": expected["span_count"], "trace_count": expected["trace_count"]}]
