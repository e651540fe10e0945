"""Microsoft Agent Framework. It follows the GenAI conventions, with approvals as parts of its messages."""

from spanledger_collector.dialects import keys
from spanledger_collector.dialects.dialect import Dialect

DIALECT = Dialect(
    name="microsoft-agent-framework",
    scope=r"agent_framework|(Experimental\.)?Microsoft\.Agents\.AI.*",
    safe_keys={
        "agent_framework.function.name": keys.TOOL,
        "agent_framework.function.invocation.duration": None,
    },
)
