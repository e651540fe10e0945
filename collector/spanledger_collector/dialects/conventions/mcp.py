"""The Model Context Protocol. Client and server both report a call; the join merges them by span ancestry."""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation, ObservedEvent
from spanledger_collector.records import TelemetryRecord

METHOD_KEY = "mcp.method.name"


def build_effect(builder: ObservationBuilder, record: TelemetryRecord) -> ObservedEvent:
    effect = genai.build_effect(builder, record)
    if keys.TOOL not in record.attributes:  # the SDK's client span is "MCP send tools/call {tool}"
        effect.facts.tool = values.parse_name(record.name.partition("tools/call ")[2])
    return effect


def _read_call_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    return genai.build_tool_call(builder, record, build_effect(builder, record))


# `mcp.session.id` does not identify a run: a client may get a new one with each request.
DIALECT = Dialect(
    name="mcp",
    scope="mcp-python-sdk|fastmcp",
    safe_keys=dict.fromkeys(("fastmcp.server.name", "fastmcp.component.type", "fastmcp.provider.type")),
    spans={METHOD_KEY: {"tools/call": _read_call_span}},
)
