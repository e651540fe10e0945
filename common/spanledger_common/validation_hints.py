"""Adds the key path and the valid choices to msgspec validation errors in user-written files."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from msgspec import ValidationError, convert, inspect

_ANY_KEY = "[...]"
_STEP = re.compile(r"\.([^.\[`]+)|\[(\d+)\]|\[\.\.\.\]")


def format_validation_hint(error: ValidationError, target_type: Any) -> str:
    """Return a hint to append to `error`, raised by a conversion to `target_type`, or an empty string."""
    problem, _, path = str(error).partition(" - at `$")
    types = list(_iter_leaf_types([inspect.type_info(target_type)]))
    for name in re.findall(r"\.(\w+)", path):
        types = list(
            _iter_leaf_types(member_type for field, member_type in _iter_fields(types) if field == name)
        )
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem):
        close_matches = get_close_matches(unknown[1], [field for field, _ in _iter_fields(types)], 1)
        return (
            f"; did you mean `{close_matches[0]}`?"
            if close_matches and close_matches[0] != unknown[1]
            else ""
        )
    if re.match("Invalid (enum )?value", problem) and (choices := list(_iter_choices(types))):
        or_list = (
            ", or a list" if any(isinstance(member_type, inspect.StrType) for member_type in types) else ""
        )
        return f"; use one of {', '.join(map(str, choices))}{or_list}"
    return ""


def format_error_with_keys(error: ValidationError, data: Any, target_type: Any) -> str:
    """Format `error`, raised by converting `data`, with the mapping key wherever msgspec writes `[...]`."""
    problem, separator, path = str(error).rpartition(" - at `$")
    if not separator or _ANY_KEY not in path:
        return str(error)
    node = data = deepcopy(data)

    def reproduces_error(mapping: dict[str, Any], members: list[tuple[str, Any]]) -> bool:
        """Replace the contents of `mapping` with `members`, and return whether the same error occurs."""
        mapping.clear()
        mapping.update(members)
        try:
            convert(data, target_type)
        except ValidationError as new_error:
            return str(new_error) == str(error)
        return False

    def resolve_step(step: re.Match[str]) -> str:
        nonlocal node
        if step[0] != _ANY_KEY:
            node = node[step[1] or int(step[2])]
            return step[0]
        members = list(node.items())
        index = bisect_left(
            range(len(members) - 1), True, key=lambda last: reproduces_error(node, members[: last + 1])
        )
        reproduces_error(node, members[: index + 1])
        key, node = members[index]
        return f".{key}"

    return problem + separator + _STEP.sub(resolve_step, path)


def _iter_leaf_types(types: Iterable[inspect.Type]) -> Iterator[inspect.Type]:
    """Yield `types` with their unions, containers and metadata unwrapped."""
    for member_type in types:
        match member_type:
            case inspect.UnionType():
                yield from _iter_leaf_types(member_type.types)
            case inspect.CollectionType():
                yield from _iter_leaf_types([member_type.item_type])
            case inspect.DictType():
                yield from _iter_leaf_types([member_type.value_type])
            case inspect.Metadata():
                yield from _iter_leaf_types([member_type.type])
            case _:
                yield member_type


def _iter_fields(types: Iterable[inspect.Type]) -> Iterator[tuple[str, inspect.Type]]:
    for member_type in types:
        if isinstance(member_type, inspect.StructType):
            yield from ((field.encode_name, field.type) for field in member_type.fields)
            if member_type.tag_field and isinstance(member_type.tag, str):
                yield member_type.tag_field, inspect.LiteralType((member_type.tag,))


def _iter_choices(types: Iterable[inspect.Type]) -> Iterator[object]:
    for member_type in types:
        if isinstance(member_type, inspect.LiteralType):
            yield from member_type.values
        elif isinstance(member_type, inspect.EnumType):
            yield from (member.value for member in member_type.cls)
