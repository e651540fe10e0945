"""Converts the spans and log records that agents export into audit events and model calls.

Start at reader.py. `TelemetryReader` selects a `Dialect` (dialect.py) for each emitter, and `EmitterReader`
selects one of its rules for each record. The rule builds its result with an `ObservationBuilder`
(builder.py). Nothing here does I/O or correlates records: the join, in `spanledger_audit.evidence`, does that
later.

- conventions/: dialects that apply to every emitter, such as OpenTelemetry GenAI and OpenInference.
- frameworks/: one dialect per framework, which overrides the conventions where they would misread it.
- declared.py: events that use Spanledger's own conventions, or that a tenant maps to them in settings.py.
- actions/: derives a tool call's action and targets from its arguments, such as a shell command.
- keys.py, fields.py, values.py: the standard attribute keys, the fields they fill, and parsers for their
  values.
- run_ids.py, tool_arguments.py: read a record's run id, and unwrap a tool call's arguments.
- root_spans.py: root spans that are evidence only together with the rest of their trace.
- tool_results.py, handoffs.py: detect an error in a tool's result, and a tool that passes work to an agent.
- connect.py: the exporter configuration that `spanledger connect` prints, including claude_code_hook.py.

A framework that follows one of the conventions needs no dialect. To add one that does not, create a module in
frameworks/ that defines `DIALECT`; it needs no registration. For example, frameworks/acme.py:

    from spanledger_collector.dialects import keys, values
    from spanledger_collector.dialects.builder import ObservationBuilder
    from spanledger_collector.dialects.dialect import Dialect
    from spanledger_collector.observations import Observation
    from spanledger_collector.records import TelemetryRecord

    def _read_tool_log(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
        effect = builder.build_event(record, "effect")
        result = record.attributes.get("acme.result")
        if result == "blocked":
            return builder.build_denied_call(record, effect, decided_by="policy")
        effect.facts.status = values.parse_status(result) or "unknown"
        return builder.build_executed_call(effect)

    DIALECT = Dialect(
        name="acme",
        scope="acme-agent",
        safe_keys={"acme.tool": keys.TOOL, "acme.session": keys.SESSION, "acme.result": None},
        aliases={"acme.input": keys.ARGUMENTS},
        names={"acme.tool_call": _read_tool_log},
    )

Then add a test to tests/collector/dialects/test_frameworks.py, with the helpers in tests/support/dialects.py:

    def test_acme_blocked_call_is_not_an_effect():
        records = [
            make_log("acme.tool_call", {"acme.session": "s1", "acme.tool": "wire", "acme.result": result})
            for result in ("success", "blocked")
        ]
        assert read_outcomes(*records, scope="acme-agent") == [("wire", "ok")]

test_reader.py also fuzzes every dialect's rules with attribute values of every type. To list the framework in
`spanledger connect`, add it to `connect.AGENTS`.
"""

from spanledger_collector.dialects.fields import PROMOTED_KEYS
from spanledger_collector.dialects.reader import EmitterReader, TelemetryReader
from spanledger_collector.dialects.settings import DialectSettings, EventMapping, ToolTargets

__all__ = [
    "PROMOTED_KEYS",
    "DialectSettings",
    "EmitterReader",
    "EventMapping",
    "TelemetryReader",
    "ToolTargets",
]
