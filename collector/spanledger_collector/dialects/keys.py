"""The standard attribute keys. A dialect maps its own keys to these, in `safe_keys` and `aliases`."""

from spanledger_audit import events

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
SESSION = "gen_ai.conversation.id"
AGENT = "gen_ai.agent.name"
MODEL = "gen_ai.request.model"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
TOOL = "gen_ai.tool.name"
CALL_ID = "gen_ai.tool.call.id"
ERROR_TYPE = "error.type"
EXIT_CODE = "process.exit.code"

INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
COST = "gen_ai.usage.cost"

# Content
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
CONTENT_KEYS = (ARGUMENTS, RESULT, INPUT_MESSAGES, OUTPUT_MESSAGES)

USER_KEYS = events.USER_KEYS  # the join also reads these
