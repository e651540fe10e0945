"""Loads the settings. Flags override the environment, which overrides the TOML file."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec

from spanledger_common.errors import InvalidInputError
from spanledger_common.validation_hints import format_error_with_keys, format_validation_hint
from spanledger_server.auth.roles import check_tenant_name
from spanledger_server.settings.tables import Settings, TenantSettings, TlsSettings
from spanledger_storage.settings import FILE_KEYS

# Hints by a substring of the invalid line. The line is never quoted, since it may contain a password.
_SYNTAX_HINTS = {
    "\N{NO-BREAK SPACE}": "that line has a no-break space",
    "```": "remove the Markdown fence",
    "\N{LEFT DOUBLE QUOTATION MARK}": "use straight quotes",
    "\\": "put text with a backslash in single quotes",
    "=": "text goes in quotes, a number has no unit, and true and false are lower-case",
}

type TomlTables = dict[str, Any]


# By table, the keys whose values are paths relative to the settings file.
_PATH_KEYS = {
    "tls": TlsSettings.__struct_encode_fields__,
    "clickhouse": FILE_KEYS,
    "collectors": ("secret_file", "ca_file"),
}


def load_settings(path: Path | None, flags: Mapping[str, object]) -> Settings:
    """Merge the TOML file at `path`, the environment and `flags`, which are keyed by `table.key`.

    Each layer is validated as it is merged, so that an InvalidInputError names the layer at fault.
    """
    tables = _read_file(path) if path else {}
    tenant_tables = tables.pop("tenants", {})
    _convert_value(tables, Settings, str(path))
    for variable, layer in _read_environment_overrides():
        tables = _merge_tables(tables, layer)
        _convert_value(tables, Settings, variable)
    flag_tables: TomlTables = {}
    for name, value in flags.items():
        if value is not None:
            table, key = name.split(".")
            flag_tables = _merge_tables(flag_tables, {table: {key: value}})
    tables = _merge_tables(tables, flag_tables)
    settings = _convert_value(tables, Settings, "the command line")
    if bool(settings.tls.certificate) != bool(settings.tls.key):
        raise InvalidInputError("tls.certificate and tls.key must be set together")
    if settings.tls.client_ca and not settings.tls.certificate:
        raise InvalidInputError("tls.client_ca requires tls.certificate and tls.key")
    settings.collectors.check_consistency()

    tenant_defaults = {
        name: tables[name] for name in TenantSettings.__struct_encode_fields__ if name in tables
    }
    for name, overrides in _convert_value(tenant_tables, dict[str, TomlTables], f"{path}: [tenants]").items():
        try:
            check_tenant_name(name)
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}: [tenants]: {error}") from error
        overrides = _merge_tables(
            overrides, {table: flag_tables[table] for table in tenant_defaults if table in flag_tables}
        )
        settings.tenants[name] = _convert_value(
            _merge_tables(tenant_defaults, overrides), TenantSettings, f"{path}: [tenants.{name}]"
        )
    return settings


def _read_file(path: Path) -> TomlTables:
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = tomllib.loads(text)
    except OSError as error:
        raise InvalidInputError(f"cannot read the settings file {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InvalidInputError(f"{path} is not valid UTF-8; save it as UTF-8") from error
    except ValueError as error:
        raise InvalidInputError(
            f"{path} is not valid TOML: {error}{_get_syntax_hint(error, text)}"
        ) from error
    for name, keys in _PATH_KEYS.items():
        if isinstance(table := tables.get(name), dict):
            for key in keys:
                if (value := table.get(key)) and isinstance(value, str):
                    table[key] = str(path.parent / Path(value).expanduser())
    return tables


def _get_syntax_hint(error: ValueError, text: str) -> str:
    match = re.match(r"(?:Invalid|Expected|Unescaped).*\(at line (\d+)", str(error))
    line = text.split("\n")[int(match[1]) - 1] if match else ""
    return next((f"; {hint}" for substring, hint in _SYNTAX_HINTS.items() if substring in line), "")


def _read_environment_overrides() -> list[tuple[str, TomlTables]]:
    """Return each SPANLEDGER_TABLE_KEY variable that is set, with the one key that it overrides.

    TABLE and KEY are the names in the settings file, not those of the Python fields. Other SPANLEDGER_
    variables are ignored, since Kubernetes adds some.
    """
    layers = []
    for table in msgspec.structs.fields(Settings):
        if get_origin(table.type) is dict:
            continue
        for key in msgspec.structs.fields(table.type):
            variable = f"SPANLEDGER_{table.encode_name}_{key.encode_name}".upper()
            if text := os.environ.get(variable):
                value = _convert_value(_parse_variable(text, key.type), key.type, variable, strict=False)
                layers.append((variable, {table.encode_name: {key.encode_name: value}}))
    return layers


def _parse_variable(text: str, value_type: Any) -> str | list[str]:
    """Split `text` at commas if `value_type` is a list type.

    If the type accepts a keyword or a list, only a comma makes a list, so a misspelled keyword is rejected.
    """
    candidate_types = (value_type, *get_args(value_type)) if "," in text else (value_type,)
    if any(get_origin(candidate) in (tuple, frozenset) for candidate in candidate_types):
        return [item.strip() for item in text.split(",") if item.strip()]
    return text


def _merge_tables(base: TomlTables, override: TomlTables) -> TomlTables:
    """Merge tables recursively. Any other value in `override`, even a list, replaces that in `base`."""
    merged = dict(base)
    for key, value in override.items():
        are_both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if are_both_tables else value
    return merged


def _convert_value[T](value: object, value_type: type[T], source: str, *, strict: bool = True) -> T:
    """Convert `value` to `value_type`, or raise an InvalidInputError that names `source`."""
    try:
        return msgspec.convert(value, value_type, strict=strict)
    except InvalidInputError as error:
        raise InvalidInputError(f"{source}: {_reword_error(str(error))}") from error
    except msgspec.ValidationError as error:
        message = format_error_with_keys(error, value, value_type) + format_validation_hint(error, value_type)
        raise InvalidInputError(f"{source}: {_reword_error(message)}") from error


def _reword_error(message: str) -> str:
    """Replace msgspec's terms in `message` with those of the settings file."""
    message = message.replace("Object contains unknown field", "unknown setting").replace(" enum ", " ")
    return message.replace("Object missing required field", "missing setting").replace(" - at `$.", " in `")
