"""Loading user-written YAML and JSON, with errors that give the line or field and suggest a fix."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from spanledger_common.errors import InvalidInputError, TooLargeError
from spanledger_common.validation_hints import format_error_with_keys, format_validation_hint

MAX_FILE_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_ALIASED_SIZE = 64 << 20  # characters that aliases may add; a value counts as _MIN_VALUE_SIZE or more
_MIN_VALUE_SIZE = 16

# YAML 1.2 scalars, without leading zeros. In YAML 1.1, `no`, `12:30`, `2027-01-31` and `007` are not strings.
_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER_PATTERN = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(\.[0-9]+)?|(\.[0-9]+))([eE][-+]?[0-9]{1,2})?")
_UNQUOTED_STRING_ERROR = re.compile(r"Expected `(int \| )?str.*got `(int|float|bool)`")
_NUMERIC_COMMENT_PATTERN = re.compile(r"[ \t]+(#[0-9]\w*)")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

_YAML_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "there is a no-break space on or above that line",
    "```": "remove the Markdown fence",
}
_JSON_HINTS = {
    "```": _YAML_HINTS["```"],
    **dict.fromkeys(("//", "/*", "#"), "JSON allows no comments; use YAML"),
}


def read_document(path: Path) -> Any:
    """Load `path` as plain data: JSON if its suffix is .json, and otherwise YAML.

    Raises InvalidInputError for a syntax error, a duplicate key, a YAML tag or an exceeded limit.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TooLargeError(
                f"{path}: the file exceeds {MAX_FILE_BYTES >> 20} MiB; split it into several files"
            )
        if path.suffix.lower() == ".json":
            document = json.loads(
                data, object_pairs_hook=_build_json_object, parse_constant=_reject_json_constant
            )
            msgspec.json.encode(document)  # rejects unpaired surrogates, which the json module accepts
            return document
        return _YamlBuilder(data).build_document()
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise InvalidInputError(f"{path}: {_format_yaml_error(error, data)}") from None
    except json.JSONDecodeError as error:
        raise InvalidInputError(
            f"{path}: line {error.lineno}: not valid JSON: {_format_json_error(error)}"
        ) from None
    except yaml.YAMLError, UnicodeError:
        raise InvalidInputError(f"{path}: the file is not valid text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path}: {error}") from None


def _format_yaml_error(error: yaml.MarkedYAMLError, data: bytes) -> str:
    line_index = error.problem_mark.line if error.problem_mark else 0
    nearby_lines = b"".join(data.splitlines()[max(0, line_index - 2) : line_index + 1])
    hint = next((f"; {text}" for marker, text in _YAML_HINTS.items() if marker.encode() in nearby_lines), "")
    if not hint and str(error.problem).startswith("mapping values are not allowed"):
        hint = "; check the indentation, and put text that contains a colon in quotes"
    return f"line {line_index + 1}: not valid YAML: {error.problem}{hint}"


def _format_json_error(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not (before or after):
        return "the file is empty"
    if error.msg.startswith("Illegal trailing comma"):  # error.pos is the index of the comma
        return f"remove the comma before the {after[1:].lstrip()[0]}"
    return next((hint for marker, hint in _JSON_HINTS.items() if after.startswith(marker)), error.msg)


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"duplicate key `{key}`")
        members[key] = value
    return members


def _reject_json_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


class _YamlBuilder:
    """Builds plain data from PyYAML's parser events, enforcing the limits as it reads.

    PyYAML's composer is not used because it keeps a node for every value: on a large case file it takes about
    twice the time and three times the memory. It also hides aliases, so their expansion could not be reported
    by line.
    """

    def __init__(self, data: bytes) -> None:
        self._events: Iterator[Any] = yaml.parse(data, _LOADER)
        self._lines = data.splitlines() if re.search(rb"[ \t]#[0-9]", data) else []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._expanded_size = self._aliased_size = 0

    def build_document(self) -> Any:
        start_events = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        documents = [
            value for _ in start_events if (value := self._build_value(next(self._events), 0)) is not None
        ]
        if len(documents) > 1:
            raise ValueError("the file contains several YAML documents; keep one in each file")
        return documents[0] if documents else None

    def _build_value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event)
        if depth > MAX_DEPTH:
            raise _make_line_error(event, f"values are nested more than {MAX_DEPTH} levels deep")
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise _make_line_error(event, f"the tag {event.tag} is not allowed: only plain data is accepted")
        size_before = self._expanded_size
        self._expanded_size += _MIN_VALUE_SIZE
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            self._expanded_size += len(event.value)
            value = event.value if event.style or event.tag else self._build_plain_scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._build_value(item, depth + 1) for item in self._iter_item_events()]
        else:
            value = self._build_mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._expanded_size - size_before
        return value

    def _build_plain_scalar(self, event: Any) -> Any:
        """Reject text such as `order #1001`: YAML would drop the number, changing an input or a check."""
        end = event.end_mark
        if end.line < len(self._lines):
            line = self._lines[end.line].decode("utf-8-sig", "replace")
            if comment := _NUMERIC_COMMENT_PATTERN.match(line, end.column):
                raise _make_line_error(
                    event, f"`{comment[1]}` starts a comment; quote the text, or put a space after the #"
                )
        return _parse_plain_scalar(event.value)

    def _iter_item_events(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key in self._iter_item_events():
            if not isinstance(key, yaml.ScalarEvent):
                raise _make_line_error(
                    key, "a key must be a string; put quotes around a value that starts with a brace"
                )
            if key.value in members:
                raise _make_line_error(key, f"duplicate key `{key.value}`")
            members[key.value] = self._build_value(next(self._events), depth)
        merged = members.pop("<<", [])
        for merged_mapping in merged if isinstance(merged, list) else [merged]:
            if not isinstance(merged_mapping, dict):
                raise ValueError("`<<` merges only mappings")
            members = merged_mapping | members
        return members

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _make_line_error(event, f"the anchor &{event.anchor} is not defined before this alias")
        value, size = self._anchors[event.anchor]
        self._expanded_size += size
        self._aliased_size += size
        if self._aliased_size > MAX_ALIASED_SIZE:
            raise _make_line_error(event, f"aliases expand to more than {MAX_ALIASED_SIZE >> 20} MiB")
        return value


def _make_line_error(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")


def _parse_plain_scalar(text: str) -> Any:
    if len(text) <= len("false") and text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if number := _NUMBER_PATTERN.fullmatch(text):
        return float(text) if number.lastindex else int(text)
    return text


def is_plain_yaml_string(text: str) -> bool:
    """Return whether `text` is loaded as a string even without quotes."""
    return text.lower() not in _KEYWORDS and not _NUMBER_PATTERN.fullmatch(text)


def convert_document[T](data: Any, target_type: type[T], location: str) -> T:
    """Convert `data` to `target_type`. An error gives `location`, the field, and a hint."""
    try:
        return msgspec.convert(data, target_type)
    except msgspec.ValidationError as error:
        problem, _, field = format_error_with_keys(error, data, target_type).partition(" - at `$")
        prefix = f"{location}, field {field.strip('.`')}" if field else location
        problem = problem.removeprefix("Object contains ").removeprefix("Object ")
        hint = (
            "; put it in quotes"
            if _UNQUOTED_STRING_ERROR.match(problem)
            else format_validation_hint(error, target_type)
        )
        raise InvalidInputError(f"{prefix}: {problem[0].lower()}{problem[1:]}{hint}") from None
