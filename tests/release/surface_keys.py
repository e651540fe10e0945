"""Flatten JSON documents and JSON Schemas to key paths, such as `cases[].mocks.tools.*.value`."""

import msgspec


def list_value_paths(value, path=""):
    """Yield the path of every key in a decoded JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield (key_path := _join_path(path, key))
            yield from list_value_paths(item, key_path)
    elif isinstance(value, list):
        for item in value:
            yield from list_value_paths(item, f"{path}[]")


def list_type_paths(msgspec_type, path=""):
    """Like `list_schema_paths`. A schema has the encoded field names, not the Python attribute names."""
    schema = msgspec.json.schema(msgspec_type, schema_hook=lambda _: {"type": "object"})
    return list_schema_paths(schema, path)


def list_schema_paths(schema, path=""):
    """Yield the path of every key, and `PATH=VALUE` for every enum value."""
    return _walk_schema(schema, path, schema.get("$defs", {}), ())


def _walk_schema(node, path, definitions, ancestors):
    def walk_child(child, child_path):
        return _walk_schema(child, child_path, definitions, ancestors) if isinstance(child, dict) else ()

    if reference := node.get("$ref"):
        if reference not in ancestors:  # A recursive type is expanded once.
            definition = definitions[reference.rpartition("/")[2]]
            yield from _walk_schema(definition, path, definitions, (*ancestors, reference))
        return
    yield from (f"{path}={value}" for value in node.get("enum", ()) if value is not None)
    if discriminator := node.get("discriminator"):
        for tag, reference in discriminator["mapping"].items():
            yield from walk_child({"$ref": reference}, f"{path}({tag})")
    else:
        for variant in node.get("anyOf", ()):
            yield from walk_child(variant, path)
    for key, child in node.get("properties", {}).items():
        yield (key_path := _join_path(path, key))
        yield from walk_child(child, key_path)
    for index, child in enumerate(node.get("prefixItems", ())):
        yield f"{path}[{index}]"
        yield from walk_child(child, f"{path}[{index}]")
    yield from walk_child(node.get("items"), f"{path}[]")
    yield from walk_child(node.get("additionalProperties"), _join_path(path, "*"))


def _join_path(path, key):
    return f"{path}.{key}" if path else key
