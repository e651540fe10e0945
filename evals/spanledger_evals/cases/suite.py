"""Loading, selecting and writing suites of cases."""

import sys
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self, override

import msgspec
import yaml
from msgspec import Struct, structs

from spanledger_common.errors import InvalidInputError
from spanledger_common.versions import check_format_version
from spanledger_evals.cases import documents
from spanledger_evals.cases.model import FORMAT_VERSION, Case, CaseFile, Gate, Priority, ToolAccess
from spanledger_evals.output_files import FORMAT_PREFIX

CASE_FILE_SUFFIXES = (".yaml", ".yml", ".json")


class Suite(Struct, frozen=True):
    """Cases with the tool access marks, capabilities and gate that apply to them."""

    name: str
    cases: tuple[Case, ...]
    tools: dict[str, ToolAccess] = {}
    capabilities: dict[str, tuple[str, ...]] = {}  # by tag, patterns of the files its cases depend on
    gate: Gate = Gate()

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load the case file `path`, or every case file under the directory `path`.

        In a directory, hidden files and the harness's own reports and recordings are skipped.
        """
        path = Path(path)
        paths = _find_case_files(path) if path.is_dir() else [path]
        files = {
            file_path: _convert_case_file(file_path, data)
            for file_path in paths
            if not (_is_harness_output(data := documents.read_document(file_path)) and file_path != path)
        }
        if not any(file.cases for file in files.values()):
            raise InvalidInputError(f"{path}: there are no cases")
        name = (path in files and files[path].name) or path.resolve().stem
        return cls.from_files(name, {str(file_path): file for file_path, file in files.items()})

    @classmethod
    def from_files(cls, name: str, files: Mapping[str, CaseFile]) -> Self:
        """Merge `files`, whose keys name them in errors. Rejects duplicate ids and conflicting settings."""
        sources_by_case_id: dict[str, str] = {}
        for source, file in files.items():
            for case in file.cases:
                if case.id in sources_by_case_id:
                    raise InvalidInputError(
                        f"{source}: case {case.id}, field caseId: also used in {sources_by_case_id[case.id]}"
                    )
                sources_by_case_id[case.id] = source
        gates = _merge_tables(
            "gate", ((source, {"": file.gate}) for source, file in files.items() if file.gate)
        )
        return cls(
            name,
            tuple(case for file in files.values() for case in file.cases),
            _merge_tables("tools", ((source, file.tools) for source, file in files.items())),
            _merge_tables("capabilities", ((source, file.capabilities) for source, file in files.items())),
            gates.get("", Gate()),
        )

    def to_case_file(self) -> CaseFile:
        gate = None if self.gate == Gate() else self.gate
        return CaseFile(self.cases, tools=self.tools, capabilities=self.capabilities, gate=gate)

    def select(
        self,
        *,
        ids: Collection[str] = (),
        tags: Collection[str] = (),
        priority: Priority = "P2",
        changed: Collection[str] | None = None,
        limit: int | None = None,
    ) -> Self:
        """Return a suite of the cases that meet every given condition.

        `priority` is the lowest priority to include. `changed` lists changed files, and selects P0 cases and
        those with an affected capability. `limit` keeps the cases of highest priority.
        """
        if unknown := set(ids) - {case.id for case in self.cases}:
            raise InvalidInputError(f"{self.name} has no case {min(unknown)}")
        if unknown := set(tags).difference(*(case.tags for case in self.cases)):
            raise InvalidInputError(f"no case of {self.name} has the tag {min(unknown)}")
        affected_tags = None if changed is None else self._find_affected_tags(changed)
        matching_cases = [
            case
            for case in self.cases
            if (not ids or case.id in ids)
            and (not tags or not set(tags).isdisjoint(case.tags))
            and case.priority <= priority
            and (affected_tags is None or case.priority == "P0" or not affected_tags.isdisjoint(case.tags))
        ]
        kept_ids = {case.id for case in sorted(matching_cases, key=lambda case: case.priority)[:limit]}
        if not kept_ids:
            raise InvalidInputError(
                f"the selection leaves none of the {len(self.cases)} cases of {self.name}"
            )
        return structs.replace(self, cases=tuple(case for case in matching_cases if case.id in kept_ids))

    def _find_affected_tags(self, changed_paths: Collection[str]) -> set[str] | None:
        """Return the affected tags, or None if a path matches no capability and so could affect any case."""
        affected_tags: set[str] = set()
        for changed_path in changed_paths:
            tags = {
                tag
                for tag, patterns in self.capabilities.items()
                if any(fnmatchcase(changed_path.removeprefix("./"), pattern) for pattern in patterns)
            }
            if not tags:
                return None
            affected_tags |= tags
        return affected_tags


def write_cases(path: Path, cases: CaseFile) -> None:
    """Create `path` as JSON or YAML, according to its suffix. Raises FileExistsError if it exists."""
    if path.suffix.lower() == ".json":
        encoded = msgspec.json.format(msgspec.json.encode(cases)) + b"\n"
    else:
        encoded = dump_yaml(cases).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(encoded)


def dump_yaml(cases: CaseFile) -> str:
    """Return `cases` as YAML that `Suite.load` reads back unchanged."""
    data = msgspec.json.decode(msgspec.json.encode(cases))
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


class _Dumper(yaml.SafeDumper):
    @override
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote text that would load as another type, such as 1e3, or that has control characters."""
        printable = data.replace("\n", "").isprintable()
        style = (
            '"' if not (printable and documents.is_plain_yaml_string(data)) else "|" if "\n" in data else None
        )
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _find_case_files(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in CASE_FILE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def _is_harness_output(data: Any) -> bool:
    return isinstance(data, dict) and str(data.get("format")).startswith(FORMAT_PREFIX)


def _convert_case_file(path: Path, data: Any) -> CaseFile:
    if _is_harness_output(data):
        raise InvalidInputError(f"{path}: this is a report or a recording, not a case file")
    if not isinstance(data, dict) or "cases" not in data:
        raise InvalidInputError(f"{path}: a case file needs a top-level `cases` list")
    if type(version := data.get("version")) is int:
        check_format_version(path, version, FORMAT_VERSION)
    raw_cases = documents.convert_document(data["cases"] or [], list[Any], f"{path}: field cases")
    file = documents.convert_document(_drop_null_fields(data) | {"cases": []}, CaseFile, str(path))
    file.cases = tuple(_convert_case(path, number, raw_case) for number, raw_case in enumerate(raw_cases, 1))
    return file


def _convert_case(path: Path, number: int, raw_case: Any) -> Case:
    name = f"number {number}"
    if isinstance(raw_case, dict):
        name = raw_case.get("caseId") or name
        # In YAML, a key without a value is ambiguous: it could mean "no calls" or "no check".
        if raw_case.get("expectedToolCalls", ()) is None and path.suffix.lower() != ".json":
            raise InvalidInputError(
                f"{path}: case {name}, field expectedToolCalls: write [] to allow no calls, or omit the field"
            )
        raw_case = {
            key: list(map(_drop_null_fields, value)) if isinstance(value, list) else value
            for key, value in _drop_null_fields(raw_case).items()
        }
    return documents.convert_document(raw_case, Case, f"{path}: case {name}")


def _drop_null_fields(data: Any) -> Any:
    """Remove the null values of a mapping, so that a field without a value takes its default."""
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value is not None}


def _merge_tables(field: str, tables: Iterable[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for path, table in tables:
        for key, value in table.items():
            if merged.setdefault(key, value) != value:
                raise InvalidInputError(
                    f"{path}: field {field} {key}".rstrip() + ": conflicts with another file"
                )
    return merged
