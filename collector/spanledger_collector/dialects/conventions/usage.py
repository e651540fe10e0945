"""Reads the token counts that an emitter sends as one object, in a provider's spelling or its own."""

from typing import Any

from spanledger_collector.dialects import values
from spanledger_collector.dialects.tool_arguments import decode_content
from spanledger_collector.observations import ModelCall

_INPUT_KEYS = ("input", "input_tokens", "prompt_tokens", "promptTokens")
_OUTPUT_KEYS = ("output", "output_tokens", "completion_tokens", "completionTokens")
_TOTAL_KEYS = ("total", "total_tokens", "totalTokens")
_CACHE_READ_KEYS = ("cache_read_input_tokens", "input_cached_tokens", "input_cache_read")
_CACHE_WRITE_KEYS = ("cache_creation_input_tokens", "input_cache_creation")
_REASONING_KEYS = ("output_reasoning_tokens", "output_reasoning")
_TOTAL_COST_KEYS = ("total", "total_cost")


def apply_usage_object(call: ModelCall, content: Any, *, has_disjoint_counts: bool = False) -> None:
    """Fill the token counts that `call` lacks from the object that `content` encodes.

    With `has_disjoint_counts`, top-level cache and reasoning counts are in addition to the input and output
    counts, unless the object's total shows otherwise. OpenAI's nested details are always included in them.
    """
    usage = decode_content(content)
    if type(usage) is not dict:
        return
    input_tokens, output_tokens = _get_count(usage, *_INPUT_KEYS), _get_count(usage, *_OUTPUT_KEYS)
    cache_read, cache_write = _get_count(usage, *_CACHE_READ_KEYS), _get_count(usage, *_CACHE_WRITE_KEYS)
    reasoning = _get_count(usage, *_REASONING_KEYS)
    is_disjoint = has_disjoint_counts and _get_count(usage, *_TOTAL_KEYS) != input_tokens + output_tokens
    if is_disjoint or cache_read + cache_write > input_tokens:
        input_tokens += cache_read + cache_write
    if is_disjoint:
        output_tokens += reasoning
    input_details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    output_details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")

    call.input_tokens = call.input_tokens or input_tokens
    call.output_tokens = call.output_tokens or output_tokens
    call.cache_read_tokens = (
        call.cache_read_tokens or cache_read or _get_count(input_details, "cached_tokens")
    )
    call.cache_write_tokens = call.cache_write_tokens or cache_write
    call.reasoning_tokens = (
        call.reasoning_tokens or reasoning or _get_count(output_details, "reasoning_tokens")
    )


def apply_cost_object(call: ModelCall, content: Any) -> None:
    """Give `call` a cost, if it has none, from an object of costs in USD: its total, else the sum."""
    if call.cost_usd is None and (costs := values.parse_object(content)):
        parts = [values.parse_cost(costs[key]) for key in _TOTAL_COST_KEYS if key in costs][:1]
        parts = parts or [values.parse_cost(cost) for cost in costs.values()]
        call.cost_usd = None if None in parts else values.parse_cost(sum(filter(None, parts)))


def _get_count(usage: Any, *candidate_keys: str) -> int:
    if type(usage) is not dict:
        return 0
    return next(filter(None, (values.parse_token_count(usage.get(key)) for key in candidate_keys)), 0)
