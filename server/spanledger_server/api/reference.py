"""Renders the OpenAPI document as Markdown. `make docs` runs this module to write docs/api-reference.md."""

import sys

from spanledger_server.api.openapi import JsonObject, build_openapi_document, resolve_schema
from spanledger_server.wire import API_PATH, JSON_LINES_MEDIA_TYPE

_INTRODUCTION = """\
# API reference

<!-- Generated from server/spanledger_server/operations/ by `make docs`. Do not edit. -->

Each operation is served at `/api/v1/NAME`. [The HTTP API](api.md) explains how to call one. Every operation
also accepts `tenant`, which defaults to the token's tenant. This page lists top-level keys. Nested objects,
defaults and limits are in the OpenAPI document at `/api/v1/openapi.json`."""


def render_reference(document: JsonObject) -> str:
    """Return an index of the operations in the OpenAPI `document`, followed by a section for each."""
    components = document["components"]["schemas"]
    index = ["| Operation | Summary |", "|---|---|"]
    sections = []
    first_operation_by_row_type: dict[str, str] = {}
    for path, methods in document["paths"].items():
        name, post = path.removeprefix(API_PATH), methods["post"]
        index.append(f"| {_format_link(name)} | {post['summary']} |")
        roles = " or ".join(f"`{requirement['token'][0]}`" for requirement in post["security"])
        sections += [
            f"## `{name}`",
            post["summary"],
            post.get("description"),
            f"{' or '.join(map(str.upper, sorted(methods)))}. Role: {roles}.",
        ]

        arguments = resolve_schema(post["requestBody"]["content"]["application/json"]["schema"], components)
        fields = {key: schema for key, schema in arguments["properties"].items() if key != "tenant"}
        sections.append(_render_table("Argument", fields, arguments["required"], components))

        row = post["responses"]["200"]["content"][JSON_LINES_MEDIA_TYPE]["schema"]
        if "$ref" not in row:
            sections.append(f"Each line is a JSON {_format_type(row, components)}.")
        elif (first_name := first_operation_by_row_type.setdefault(row["$ref"], name)) != name:
            sections.append(f"The result keys are the same as for {_format_link(first_name)}.")
        else:
            fields = resolve_schema(row, components)["properties"]
            sections.append(_render_table("Result key", fields, [], components))
    return "\n\n".join([_INTRODUCTION, "\n".join(index), *filter(None, sections)]) + "\n"


def _render_table(
    heading: str, fields: JsonObject, required_keys: list[str], components: JsonObject
) -> str | None:
    """Return a table of `fields`, which maps keys to schemas, or None if there are none."""
    if not fields:
        return None
    lines = [f"| {heading} | Type | Description |", "|---|---|---|"]
    for key, schema in fields.items():
        label = f"`{key}` (required)" if key in required_keys else f"`{key}`"
        lines.append(f"| {label} | {_format_type(schema, components)} | {schema.get('description', '')} |")
    return "\n".join(lines)


def _format_type(schema: JsonObject, components: JsonObject) -> str:
    match resolve_schema(schema, components):
        case {"anyOf": alternatives}:
            return " or ".join(dict.fromkeys(_format_type(option, components) for option in alternatives))
        case {"enum": values}:
            return ", ".join("null" if value is None else f"`{value}`" for value in values)
        case {"format": "date-time"}:
            return "timestamp"
        case {"contentEncoding": "base64"}:
            return "base64"
        case {"type": "array", "items": dict(item_schema)}:
            return f"array of {_format_type(item_schema, components)}"
        case {"type": str(type_name)}:
            return type_name
        case _:
            return "any"


def _format_link(operation_name: str) -> str:
    return f"[`{operation_name}`](#{operation_name.replace('.', '')})"


if __name__ == "__main__":
    sys.stdout.write(render_reference(build_openapi_document()))
