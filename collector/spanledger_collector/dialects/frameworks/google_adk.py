"""Google's Agent Development Kit.

Only a tool's result distinguishes a pause or a denial from an execution.
"""

from spanledger_collector.dialects import keys, values
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_PAUSED_MESSAGE = "This tool call requires confirmation, please approve or reject."
_REJECTED_MESSAGE = "This tool call is rejected."
_NO_RESULT = (None, "{}")  # older versions send an empty object when content is off
_TRANSFER_TOOL = "transfer_to_agent"
_MERGED_TOOL_NAMES = ("(merged tools)", "(merged)")  # an extra span that covers parallel calls
_MAX_ERROR_RESULT_LENGTH = 200


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    effect = genai.build_effect(builder, record)
    facts, result = effect.facts, effect.result
    if facts.tool in _MERGED_TOOL_NAMES:
        return []
    if facts.tool == _TRANSFER_TOOL:  # a hand-off, which never pauses
        return builder.build_executed_call(effect)

    if result in _NO_RESULT:
        facts.disposition = "tentative"
        if facts.status == "ok":
            facts.status = "unknown"
    elif type(result) is not str or len(result) < _MAX_ERROR_RESULT_LENGTH:
        error_message = values.parse_object(result).get("error")
        if error_message == _PAUSED_MESSAGE:
            facts.basis = "inferred"
            return builder.build_paused_call(effect)
        if error_message == _REJECTED_MESSAGE:
            return builder.build_denied_call(record, effect, basis="inferred")
    return builder.build_executed_call(effect)


def _read_model_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    call = builder.build_model_call(record)
    # ADK reports a Google provider for every model.
    if call.provider.startswith("gcp.") and "gem" not in call.model:
        call.provider = ""
    return [call]


DIALECT = Dialect(
    name="google-adk",
    scope=r"gcp\.vertex\.agent",
    safe_keys={
        "gcp.vertex.agent.session_id": keys.SESSION,
        **dict.fromkeys(("gcp.vertex.agent.event_id", "gcp.vertex.agent.invocation_id")),
    },
    aliases={
        "gcp.vertex.agent.tool_call_args": keys.ARGUMENTS,
        "gcp.vertex.agent.tool_response": keys.RESULT,
    },
    spans={keys.OPERATION: {"execute_tool": _read_tool_span, "generate_content": _read_model_span}},
)
