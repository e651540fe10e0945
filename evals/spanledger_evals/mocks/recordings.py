"""Recordings: the model and tool requests that an agent made in one case, with their replies."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from spanledger_common.errors import InvalidInputError, NotFoundError
from spanledger_evals.cases.model import Case
from spanledger_evals.json_values import compute_digest, find_first_difference
from spanledger_evals.output_files import FORMAT_PREFIX, read_versioned_file, write_file

RECORDING_FORMAT = f"{FORMAT_PREFIX}.recording"
FORMAT_VERSION = 1

ExchangeKind = Literal["model", "tool"]


class Exchange(Struct):
    """One request to the model or to a tool, and its reply."""

    kind: ExchangeKind
    request: dict[str, Any]
    reply: dict[str, Any]


class Manifest(Struct):
    """The conditions that a recording pins. Anything else may differ on replay."""

    input: str  # the digest of the request to the agent
    models: list[str]  # the model snapshots that replied
    sampling: list[dict[str, Any]]  # each distinct set of request parameters
    tools: dict[str, str]  # by tool name, the digest of the definition sent to the model
    pins: dict[str, str]  # supplied by the user, such as an image or a tool version


class Recording(Struct, kw_only=True):
    """The contents of a recording file."""

    format: str = RECORDING_FORMAT
    version: int = FORMAT_VERSION
    case_id: str
    recorded: datetime
    manifest: Manifest
    exchanges: list[Exchange]


class Drift(Struct):
    """A difference between two recordings of one case."""

    case_id: str
    difference: str


def save_recording(directory: Path, case: Case, exchanges: list[Exchange], pins: Mapping[str, str]) -> None:
    """Write `exchanges` and their manifest to the file for `case` in `directory`."""
    model_calls = [exchange for exchange in exchanges if exchange.kind == "model"]
    sampling = [
        {key: value for key, value in exchange.request.items() if key not in ("messages", "tools")}
        for exchange in model_calls
    ]
    tool_definitions = [
        tool
        for exchange in model_calls
        for tool in exchange.request.get("tools") or ()
        if isinstance(tool, dict)
    ]
    manifest = Manifest(
        compute_digest(case.build_request()),
        sorted({str(exchange.reply.get("model", "")) for exchange in model_calls}),
        list({compute_digest(parameters): parameters for parameters in sampling}.values()),
        {str(tool.get("function", tool).get("name")): compute_digest(tool) for tool in tool_definitions},
        dict(pins),
    )
    recording = Recording(case_id=case.id, recorded=datetime.now(UTC), manifest=manifest, exchanges=exchanges)
    write_file(_get_recording_path(directory, case.id), msgspec.json.format(msgspec.json.encode(recording)))


def load_recording(directory: Path, case_id: str) -> Recording:
    if not (path := _get_recording_path(directory, case_id)).exists():
        raise NotFoundError(f"{directory} has no recording of the case {case_id}")
    return _read_recording(path)


def _read_recording(path: Path) -> Recording:
    return read_versioned_file(path, RECORDING_FORMAT, FORMAT_VERSION, Recording)


def _get_recording_path(directory: Path, case_id: str) -> Path:
    return directory / f"{re.sub(r'[^A-Za-z0-9_-]', '_', case_id)[:64]}.{compute_digest(case_id)[:8]}.json"


def find_drift(old_directory: Path, new_directory: Path) -> Iterator[Drift]:
    """Yield differences in manifests, tool choices and tool calls. The model's wording is not compared."""
    old_recordings, new_recordings = _load_all_recordings(old_directory), _load_all_recordings(new_directory)
    for case_id, old_recording in old_recordings.items():
        if case_id not in new_recordings:
            yield Drift(case_id, f"{new_directory} has no recording of it")
            continue
        for name, extract_part in (
            ("manifest", _extract_manifest),
            ("model", _extract_tool_choices),
            ("tools", _extract_tool_calls),
        ):
            if difference := find_first_difference(
                extract_part(old_recording), extract_part(new_recordings[case_id]), path=name
            ):
                yield Drift(case_id, difference)


def _load_all_recordings(directory: Path) -> dict[str, Recording]:
    recordings = [_read_recording(path) for path in sorted(directory.glob("*.json"))]
    if not recordings:
        raise InvalidInputError(f"{directory} has no recordings")
    return {recording.case_id: recording for recording in recordings}


def _extract_manifest(recording: Recording) -> Any:
    return msgspec.to_builtins(recording.manifest)


def _extract_tool_choices(recording: Recording) -> list[list[Any]]:
    """Return the names of the tools that the model requested at each step."""
    return [
        [call.get("function", {}).get("name") for call in choice.get("message", {}).get("tool_calls") or ()]
        for exchange in recording.exchanges
        if exchange.kind == "model"
        for choice in exchange.reply.get("choices", ())[:1]
    ]


def _extract_tool_calls(recording: Recording) -> dict[str, list[Any]]:
    calls: dict[str, list[Any]] = {}
    for exchange in recording.exchanges:
        if exchange.kind == "tool":
            calls.setdefault(exchange.request["tool"], []).append(
                {"arguments": exchange.request["arguments"]} | exchange.reply
            )
    return calls
