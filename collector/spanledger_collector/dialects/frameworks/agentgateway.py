"""agentgateway, an MCP proxy. Based on its source, and not tested against a capture.

It reports every `tools/call` request as a server span, including those that it never forwards.
"""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai, mcp
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import SpanKind, TelemetryRecord

# The values of `reason` for a request that a policy rejected before forwarding it.
_DENIAL_REASONS = ("Authorization", "ExtAuth", "JwtAuth", "Oidc", "BasicAuth", "APIKeyAuth", "RateLimit")
# Older versions report a denial as an unknown tool in their own telemetry, as they do to the client.
_DENIAL_MESSAGES = ("Unknown tool", "authorization denied")
_GUARDRAIL_MESSAGE = "mcpGuardrails rejected"


def _read_call_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    def get_text(key: str) -> str:
        """The gateway's OpenTelemetry attribute format prefixes its own keys."""
        return values.parse_text(record.attributes.get(key, record.attributes.get(f"agw.{key}"))) or ""

    effect = mcp.build_effect(builder, record)
    facts = effect.facts
    gateway_error = (get_text("error") or record.status_message).removeprefix("mcp: ")
    if (get_text("reason") or facts.error_type) in _DENIAL_REASONS or gateway_error.startswith(
        _DENIAL_MESSAGES
    ):
        return builder.build_denied_call(record, effect, "policy")
    if get_text("mcp.error.message").strip('"').startswith("Unknown tool"):  # the upstream server's response
        return genai.build_unknown_tool_call(builder, record, effect)

    if gateway_error.startswith(_GUARDRAIL_MESSAGE):  # rejects either the request or the tool's response
        facts.status = "unknown"
    elif gateway_error or get_text("mcp.error.code"):
        facts.status = "error"
    elif record.span_kind == SpanKind.CLIENT and facts.status == "ok":
        # The span of the forwarded request does not report an error in the response.
        facts.disposition, facts.status = "tentative", "unknown"
    return builder.build_executed_call(effect)


DIALECT = Dialect(
    name="agentgateway",
    scope="agentgateway",
    service="agentgateway",
    safe_keys=dict.fromkeys(
        ("mcp.target", "mcp.error.code", "agw.mcp.target", "agw.mcp.error.code", "agw.reason")
    ),
    spans={
        mcp.METHOD_KEY: {"tools/call": _read_call_span},
        keys.OPERATION: {"execute_tool": _read_call_span},
    },
)
