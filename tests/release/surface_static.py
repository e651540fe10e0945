"""Collect the names that need no server: commands, settings, API schemas, file formats and Python names."""

import ast
import dataclasses
import enum
import importlib
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import sys
import typing
from contextlib import suppress
from pathlib import Path
from unittest import mock

import click
import msgspec

from tests.release import current_surface
from tests.release.surface_keys import list_schema_paths, list_type_paths
from tests.support.server import build_environment, run_spanledger

PUBLIC_MODULES = (
    "spanledger_audit.events",
    "spanledger_audit.evidence",
    "spanledger_audit.verify",
    "spanledger_evals",
    "spanledger_semconv.attributes",
    "spanledger_semconv.recorder",
)


def _walk_commands(command=current_surface.ROOT_COMMAND, path="spanledger"):
    """Yield the path and the parameters of `command` and of each command below it."""
    context = click.Context(command, **command.context_settings)
    yield path, command.get_params(context)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _walk_commands(command.get_command(context, name), f"{path} {name}")


def list_commands():
    """An argument is identified by its position, since a user never types its name."""
    for path, parameters in _walk_commands():
        yield path
        arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
        for parameter in parameters:
            if parameter in arguments:
                labels = [f"<argument {arguments.index(parameter) + 1}>"]
            else:
                labels = [*parameter.opts, *parameter.secondary_opts]
            for label in labels:
                yield f"{path} {label}"
                if parameter.multiple or parameter.nargs == -1:
                    yield f"{path} {label} (repeatable)"
                if isinstance(parameter.type, click.Choice):
                    choices = parameter.type.choices
                    yield from (f"{path} {label}={parameter.type.normalize_choice(c, None)}" for c in choices)
    # The values of AGENT are not a `click.Choice`, and only the help lists them.
    agents = run_spanledger("connect", "--help").stdout.partition("AGENT is one of:")[2]
    agents = re.sub(r"-\n\s*", "-", agents)  # The help may wrap a name at a hyphen.
    yield from (f"spanledger connect <argument 1>={agent}" for agent in re.findall(r"[\w-]+", agents))


def list_environment_variables():
    for path, parameters in _walk_commands():
        yield from (f"{option.envvar} ({path} {option.opts[0]})" for option in parameters if option.envvar)
    for key in list_type_paths(current_surface.SETTINGS_TYPE):
        variable = f"SPANLEDGER_{key.replace('.', '_').upper()}"
        if re.fullmatch(r"\w+\.\w+", key) and _is_settings_variable(variable):
            yield f"{variable} (setting {key})"
    yield from (f"{literal} (string literal)" for literal in _list_upper_case_literals())


def _is_settings_variable(variable):
    """Return whether the settings loader reads `variable`: it applies the value, or rejects it as invalid."""
    with mock.patch.dict(os.environ, build_environment(), clear=True):
        defaults = current_surface.load_settings_from_environment()
        os.environ[variable] = "12345"
        try:
            return current_surface.load_settings_from_environment() != defaults
        except current_surface.SETTINGS_ERROR_TYPE as error:
            return "unknown setting" not in str(error)


def _list_upper_case_literals():
    """Find the variables that the code reads or sets by name, and that no option or setting declares."""
    for package in ("spanledger_cli", "spanledger_evals", "spanledger_server"):
        for source_path in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(source_path.read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isupper():
                    yield node.value


def list_settings():
    yield from list_type_paths(current_surface.SETTINGS_TYPE)
    yield from list_type_paths(current_surface.ALERT_RULE_TYPE, "alerts.rules.*")


def list_api_operations():
    for name, operation in current_surface.get_operation_types().items():
        yield name
        yield from (f"{name} role={role}" for role in operation.roles)


def list_api_request_keys():
    for name, operation in current_surface.get_operation_types().items():
        yield from (f"{name} {path}" for path in list_type_paths(operation.request_type))


def list_api_response_keys():
    for name, operation in current_surface.get_operation_types().items():
        if name != "canary.list":  # The release's annotation does not resolve, so a real response is used.
            yield from (f"{name} {path}" for path in list_type_paths(operation.response_type))


def list_event_keys():
    """The optional keys of an event in `audit.list`, in the SIEM feed and in an export."""
    for body_type in current_surface.EVENT_BODY_TYPES:
        yield from list_type_paths(body_type)


def list_case_file_keys():
    return list_schema_paths(json.loads(run_spanledger("eval", "schema").stdout))


def list_eval_result_keys():
    return list_type_paths(importlib.import_module("spanledger_evals").Report)


def list_conventions():
    """The constants of `spanledger_semconv.attributes`, with their values."""
    for name, value in vars(importlib.import_module("spanledger_semconv.attributes")).items():
        if isinstance(value, str) and name.isupper():
            yield f"{name}={value}"
        elif isinstance(value, enum.EnumType):
            yield from (f"{name}.{member.name}={member.value}" for member in value)


def list_entry_points(working_directory):
    for entry_point in importlib.metadata.distribution("spanledger").entry_points:
        entry_point.load()
        yield f"{entry_point.group} {entry_point.name}"
    if "Usage:" in run_spanledger("--help").stdout:
        yield "python -m spanledger_cli"
    for listing, pattern, label in (
        ("--help", r"^  (--[\w-]+)", "option"),
        ("--fixtures", r"^(\w+) ", "fixture"),
    ):
        output = subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "no:langsmith_plugin", "--color=no", listing],
            cwd=working_directory,
            env=build_environment(),
            capture_output=True,
            text=True,
            timeout=120,
        ).stdout
        yield from (f"pytest {label} {name}" for name in re.findall(pattern, output, re.MULTILINE))


def list_python_names():
    """Yield `MODULE:NAME`, `MODULE:NAME.MEMBER`, `...(keyword=)` and `...(POSITION: name)`.

    A type that users never import is identified by the expression that leads to it, such as `Trial.trace`,
    so its class can be renamed or moved.
    """
    for module_name in PUBLIC_MODULES:
        with suppress(ModuleNotFoundError):
            module = importlib.import_module(module_name)
            yield module_name
            for name in {*dir(module), *getattr(module, "__all__", ())}:
                if not name.startswith("_") and hasattr(module, name):
                    yield from _describe_object(f"{module_name}:{name}", getattr(module, name))
    yield from _list_recorder_instance_attributes()


def _describe_object(path, value):
    yield path
    if not getattr(value, "__module__", "").startswith("spanledger_"):
        return
    yield from _list_parameters(path, value)
    if inspect.isclass(value):
        yield from _list_members(path, value, depth=3)
    elif inspect.isfunction(value):
        yield from _list_annotation_members(f"{path}()", _get_annotations(value).get("return"), depth=2)


def _list_parameters(path, function):
    with suppress(TypeError, ValueError, NameError):  # It is not callable, or has no signature.
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        for position, parameter in enumerate(parameters, start=1):
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield f"{path}({parameter.name}=)"
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.POSITIONAL_ONLY):
                yield f"{path}({position}: {parameter.name})"


def _list_members(path, owner, depth):
    annotations = _get_annotations(owner)
    for name in {*dir(owner), *annotations}:
        if not name.startswith("_") or name in ("__enter__", "__aenter__"):
            yield f"{path}.{name}"
            yield from _list_parameters(f"{path}.{name}", getattr(owner, name, None))
            yield from _list_annotation_members(f"{path}.{name}", annotations.get(name), depth - 1)


def _list_annotation_members(path, annotation, depth):
    origin = typing.get_origin(annotation)
    if origin is not None:
        suffix = "" if origin is typing.Union else "[]"
        for argument in typing.get_args(annotation):
            yield from _list_annotation_members(path + suffix, argument, depth)
    elif depth and (isinstance(annotation, msgspec.StructMeta) or dataclasses.is_dataclass(annotation)):
        yield from _list_members(path, annotation, depth)


def _get_annotations(value):
    try:
        return typing.get_type_hints(value)
    except NameError:  # An annotation is imported under TYPE_CHECKING only.
        return {}


def _list_recorder_instance_attributes():
    """Attributes that `__init__` assigns are not visible on the class. Nothing is exported."""
    module = importlib.import_module("spanledger_semconv.recorder")
    with module.Recorder(exporter=mock.Mock) as recorder:
        run = recorder.run()
        for class_name, instance in (("Run", run), ("Effect", run.effect("tool"))):
            yield from (f"{module.__name__}:{class_name}.{name}" for name in dir(instance))
