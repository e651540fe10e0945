"""GitHub Copilot's CLI and VS Code agent. Based on their documentation, and not tested against a capture."""

from spanledger_collector.dialects import keys
from spanledger_collector.dialects.builder import ObservationBuilder
from spanledger_collector.dialects.conventions import genai
from spanledger_collector.dialects.dialect import ANY_VALUE, Dialect
from spanledger_collector.observations import Observation
from spanledger_collector.records import TelemetryRecord

_PERMISSION_PREFIX = "github.copilot.permission."
_COMMAND_KEY = "github.copilot.tool.parameters.command"


def _read_tool_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return a tentative effect: the span also covers the wait for permission, which a child span reports."""
    effect = genai.build_effect(builder, record)
    effect.facts.disposition = "tentative"
    if effect.arguments is None and _COMMAND_KEY in record.attributes:
        effect.arguments = {"command": record.attributes[_COMMAND_KEY]}
    if effect.facts.error_type == "denied":
        # Omit the decision: the child span reports it, and who made it.
        return builder.build_denied_call(record, effect)[:1]
    return builder.build_executed_call(effect)


def _read_permission_span(builder: ObservationBuilder, record: TelemetryRecord) -> list[Observation]:
    """Return the decision.

    An approval has no `decided_by`, because an automatic one looks like a person's.
    """
    result = str(record.attributes[_PERMISSION_PREFIX + "result"])
    if result.startswith("denied"):
        return [builder.build_decision(record, "deny", "person" if "interactively" in result else "policy")]
    approval = builder.build_decision(record, "allow" if result.startswith("approved") else "")
    approval.facts.standing = result.startswith("approved-for")
    return [approval]


DIALECT = Dialect(
    name="github-copilot",
    scope=r"github\.copilot.*",
    service="github-copilot|copilot-chat",
    agent="github-copilot",
    safe_keys={
        _PERMISSION_PREFIX + "tool_name": keys.TOOL,
        **dict.fromkeys(
            (_PERMISSION_PREFIX + "kind", _PERMISSION_PREFIX + "result", "github.copilot.error_code")
        ),
        **dict.fromkeys(("github.copilot.turn_id", "github.copilot.hook.type")),
    },
    spans={
        keys.OPERATION: {"execute_tool": _read_tool_span},
        _PERMISSION_PREFIX + "result": {ANY_VALUE: _read_permission_span},
    },
    targets={
        **dict.fromkeys(("view", "edit", "create"), ("path",)),
        **dict.fromkeys(("read_file", "create_file", "replace_string_in_file"), ("filePath",)),
    },
)
