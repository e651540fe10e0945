"""Finds the cloud resources in the arguments of a tool whose parameters are unknown, such as an MCP tool."""

from collections.abc import Iterator
from typing import Any

from spanledger_collector.dialects.actions import locators
from spanledger_collector.dialects.actions.arguments import is_text_option

MAX_NESTING_DEPTH = 4


def iter_cloud_resources(arguments: Any, depth: int = 0) -> Iterator[str]:
    """Yield each value that is wholly an ARN or a storage URI, except under a name that implies free text."""
    if type(arguments) is str:
        if len(arguments) <= locators.MAX_LOCATOR_LENGTH and len(arguments.split()) == 1:
            yield locators.sanitize_cloud_resource(arguments)
    elif depth < MAX_NESTING_DEPTH and type(arguments) is dict:
        for name, value in arguments.items():
            if not is_text_option(str(name).lower().replace("_", "-")):
                yield from iter_cloud_resources(value, depth + 1)
    elif depth < MAX_NESTING_DEPTH and type(arguments) is list:
        for item in arguments:
            yield from iter_cloud_resources(item, depth + 1)
