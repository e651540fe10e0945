"""Generates the OpenAPI 3.1 document of the JSON API from the operations' annotations and docstrings."""

from functools import cache
from typing import Any

import msgspec

from spanledger_server.operations import Operation, discover_api_operations
from spanledger_server.wire import API_PATH, ERROR_KINDS, JSON_LINES_MEDIA_TYPE, ErrorBody

_SCHEMA_PREFIX = "#/components/schemas/"
_ROWS_DESCRIPTION = (
    "Zero or more JSON lines. The schema describes one line. If the operation fails after its first line, "
    "the last line is an ErrorBody and the connection closes without terminating the chunked body."
)
_TOKEN_DESCRIPTION = (
    "A token from `spanledger token create`. Each operation lists the roles that may call it. "
    "`admin` includes `auditor`, and `auditor` and the eval roles include `viewer`."
)

type JsonObject = dict[str, Any]


@cache
def encode_openapi_document() -> bytes:
    """Return the document as JSON. It is built on the first call, so that it does not delay start-up."""
    return msgspec.json.encode(build_openapi_document())


def build_openapi_document() -> JsonObject:
    """Return the OpenAPI document of every operation that has a role."""
    operations = discover_api_operations().values()
    types: list[Any] = [ErrorBody]
    for operation in operations:
        types += [operation.arguments_type, operation.row_type]
    type_schemas, components = msgspec.json.schema_components(types, ref_template=_SCHEMA_PREFIX + "{name}")
    schemas = dict(zip(types, type_schemas, strict=True))
    error_responses = _build_error_responses(schemas[ErrorBody])
    error_references = {status: {"$ref": f"#/components/responses/{status}"} for status in error_responses}

    paths = {}
    for operation in operations:
        arguments_schema = schemas[operation.arguments_type]
        common_fields = _build_common_fields(operation, schemas[operation.row_type], error_references)
        request_body = {"required": True, "content": {"application/json": {"schema": arguments_schema}}}
        methods = {"post": {"operationId": operation.name, **common_fields, "requestBody": request_body}}
        parameters = _build_query_parameters(resolve_schema(arguments_schema, components), components)
        if parameters is not None and not operation.is_mutating:
            methods["get"] = {
                "operationId": f"{operation.name}.get",
                **common_fields,
                "parameters": parameters,
            }
        paths[API_PATH + operation.name] = methods

    return {
        "openapi": "3.1.0",
        "info": {"title": "Spanledger API", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": error_responses,
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": _TOKEN_DESCRIPTION}
            },
        },
    }


def resolve_schema(schema: JsonObject, components: JsonObject) -> JsonObject:
    """Return the schema in `components` that `schema` references, or `schema` if it is not a reference."""
    if "$ref" not in schema:
        return schema
    component: JsonObject = components[schema["$ref"].removeprefix(_SCHEMA_PREFIX)]
    return component


def _build_common_fields(
    operation: Operation[Any, Any], row_schema: JsonObject, error_references: JsonObject
) -> JsonObject:
    """Return the fields that the GET and the POST of `operation` share."""
    rows = {"description": _ROWS_DESCRIPTION, "content": {JSON_LINES_MEDIA_TYPE: {"schema": row_schema}}}
    return {
        "tags": [operation.name.partition(".")[0]],
        "summary": operation.summary,
        **({"description": operation.description} if operation.description else {}),
        "security": [{"token": [role.value]} for role in operation.roles],  # alternatives
        "responses": {"200": rows, **error_references},
    }


def _build_query_parameters(arguments_schema: JsonObject, components: JsonObject) -> list[JsonObject] | None:
    """Return the scalar arguments as query parameters, or None if a required argument is not a scalar."""
    parameters = []
    for name, field_schema in arguments_schema["properties"].items():
        is_required = name in arguments_schema["required"]
        schema = _remove_null(field_schema)
        if resolve_schema(schema, components).get("type") not in ("array", "object"):
            description = {"description": schema["description"]} if "description" in schema else {}
            parameters.append(
                {"name": name, "in": "query", "required": is_required, **description, "schema": schema}
            )
        elif is_required:
            return None
    return parameters


def _remove_null(schema: JsonObject) -> JsonObject:
    """Turn the schema of `T | None` into that of `T`. A query string expresses None by omission."""
    match schema:
        case {"anyOf": [{"type": "null"}, value_schema] | [value_schema, {"type": "null"}], **keywords}:
            return {key: value for key, value in (value_schema | keywords).items() if value is not None}
        case _:
            return schema


def _build_error_responses(error_schema: JsonObject) -> JsonObject:
    """Return a response object for each HTTP status in ERROR_KINDS."""
    kinds_by_status: dict[int, list[str]] = {}
    for kind, (_, status) in ERROR_KINDS.items():
        kinds_by_status.setdefault(status, []).append(f"`{kind}`")
    return {
        str(status): {
            "description": f"An error of kind {' or '.join(kinds)}.",
            "content": {"application/json": {"schema": error_schema}},
        }
        for status, kinds in sorted(kinds_by_status.items())
    }
