"""The registry, the constants and docs/conventions.md must agree."""

import re
import subprocess
import sys
import zipfile
from enum import StrEnum
from importlib.resources import files
from pathlib import Path

import yaml

from spanledger_semconv import attributes

ROOT = Path(__file__).parents[2]
GROUPS = yaml.safe_load((files("spanledger_semconv") / "registry/attributes.yaml").read_text())["groups"]
REGISTRY = [attribute for group in GROUPS for attribute in group["attributes"]]
ENUMS = {
    attribute["id"]: attribute["type"]["members"]
    for attribute in REGISTRY
    if isinstance(attribute["type"], dict)
}


def test_constants_match_registry_keys():
    expected = {
        attribute["id"].removeprefix("spanledger.").replace(".", "_").upper(): attribute["id"]
        for attribute in REGISTRY
    }
    assert {
        name: key for name, key in vars(attributes).items() if name.isupper() and isinstance(key, str)
    } == expected
    assert sorted(attributes.ALL_KEYS) == sorted(attribute["id"] for attribute in REGISTRY)


def test_enum_classes_match_registry_members():
    expected = [{member["id"].upper(): member["value"] for member in members} for members in ENUMS.values()]
    classes = [
        enum_class for enum_class in StrEnum.__subclasses__() if enum_class.__module__ == attributes.__name__
    ]
    assert [dict(enum_class.__members__) for enum_class in classes] == expected


def test_identity_keys_match_registry_annotations():
    annotated_keys = {
        attribute["id"]
        for attribute in REGISTRY
        if attribute.get("annotations") == {"spanledger": {"identity": True}}
    }
    assert annotated_keys == attributes.IDENTITY_KEYS


def test_reference_page_tables_match_registry():
    expected = []
    for group in GROUPS:
        expected += [f"## {group['display_name']}", "| Key | Type | Meaning |"]
        for attribute in group["attributes"]:
            type_name = "enum" if attribute["id"] in ENUMS else attribute["type"]
            expected.append(f"| `{attribute['id']}` | {type_name} | {attribute['brief']} |")
        for key in (attribute["id"] for attribute in group["attributes"] if attribute["id"] in ENUMS):
            expected += [
                f"| `{key}` | Meaning |",
                *(f"| `{member['value']}` | {member['brief']} |" for member in ENUMS[key]),
            ]
    assert re.findall(r"^(?:##|\|) .*", (ROOT / "docs/conventions.md").read_text(), re.MULTILINE) == expected


def test_attributes_module_does_not_import_opentelemetry():
    code = "import sys, spanledger_semconv.attributes; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wheel_includes_registry_and_imports_no_other_spanledger_package(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT / "semconv", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "spanledger_semconv/registry/attributes.yaml" in wheel.namelist()
        source = "".join(wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py"))
    imported_packages = set(re.findall(r"^ *(?:from|import) (\w+)", source, re.MULTILINE))
    assert imported_packages - sys.stdlib_module_names == {"opentelemetry", "spanledger_semconv"}
