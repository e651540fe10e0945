import json

import pytest

from spanledger_common.errors import InconclusiveError, InvalidInputError
from spanledger_evals import Suite
from spanledger_evals.cases.model import CaseFile, build_json_schema
from spanledger_evals.cases.suite import write_cases
from tests.support.evals import make_case, make_expected_call, make_suite, write_suite

ONE_CASE_YAML = "cases:\n- caseId: a\n  inputConversation: [{role: user, content: hi}]\n"


def load_suite(tmp_path, text, encoding="utf-8", name="cases.yaml"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return Suite.load(tmp_path / name)


@pytest.mark.parametrize(
    ("appended_text", "message"),
    [
        ("  expectedOuput: x", r"case a: unknown field `expectedOuput`; did you mean `expectedOutput`"),
        ("  priority: high", r"case a, field priority: .*use one of P0, P1, P2"),
        ("  expectedToolCalls: [{order: ANY}]", r"case a, field expectedToolCalls\[0\]: .*`toolName`"),
        ("  expectedToolCalls:", r"case a, field expectedToolCalls: write \[\]"),
        (
            "  constraints: [{type: MAX_TOOL_CALLS, value: few}]",
            r"case a, field constraints\[0\]: the `value`",
        ),
        ("  constraints: [{type: MUST_MATCH, value: (}]", r"case a, field constraints\[0\]"),
        ("  semanticCriteria: {passThreshold: 70}", r"case a, field semanticCriteria.passThreshold"),
        ("  expectedOutput: ''", "case a: every answer contains"),
        ("  name: 1.10", "case a, field name: .*put it in quotes"),
        ("- inputConversation: []", "case number 2"),
        (ONE_CASE_YAML.removeprefix("cases:\n"), "case a, field caseId: also used"),
        ("  tags: [a]\n  tags: [b]", "line 5: duplicate key `tags`"),
        ("  name: !!python/name:os.getcwd", "line 4: the tag .* is not allowed"),
        ("\tname: a", "indent with spaces"),
        ("  name: [", "line .*not valid YAML"),
        ("  name: " + "[" * 100 + "]" * 100, "nested more than"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "aliases expand",
        ),
        ("gate: {minPassRate: 95}", "field gate.minPassRate"),
        ("tools: {ls: READ, rm: write, cp: READ}", "field tools.rm: .*use one of READ, WRITE"),
        ("  mocks: {tools: {ls: {value: 1}, rm: {error: 1}}}", "case a, field mocks.tools.rm.error: "),
        ("  expectedOutput: café order #1001 is refunded", "line 4: `#1001` starts a comment"),
        ("  expectedOutput: #1001", "line 4: `#1001` starts a comment"),
        ("  expectedOutput: Status: done", "line 4: .*contains a colon in quotes"),
    ],
    ids=lambda value: value[:24],
)
def test_load_error_names_file_case_and_field(tmp_path, appended_text, message):
    with pytest.raises(
        InvalidInputError, match=rf"cases\.yaml: ?.*{message}|cases\.yaml, {message}|cases\.yaml, .*{message}"
    ):
        load_suite(tmp_path, ONE_CASE_YAML + appended_text + "\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "the file is empty"),
        ('{"cases": [],\n}', "remove the comma before the }"),
        ('{"cases": [1, ]}', "remove the comma before the ]"),
        ('// ours\n{"cases": []}', "no comments"),
        ('```json\n{"cases": []}\n```', "remove the Markdown fence"),
        ('{"cases" []}', "Expecting ':'"),
    ],
)
def test_load_describes_json_syntax_error(tmp_path, text, message):
    with pytest.raises(InvalidInputError, match=f"not valid JSON: .*{message}"):
        load_suite(tmp_path, text, name="cases.json")


@pytest.mark.parametrize("text", ["", "cases:", "cases: []", "- a"])
def test_load_rejects_empty_suite(tmp_path, text):
    with pytest.raises(InvalidInputError):
        load_suite(tmp_path, text)


def test_load_rejects_newer_format_version(tmp_path):
    with pytest.raises(InconclusiveError, match="version 2"):
        load_suite(tmp_path, ONE_CASE_YAML + "version: 2\nnovelty: 1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_accepts_windows_encodings_and_line_endings(tmp_path, encoding):
    expected_cases = load_suite(tmp_path, ONE_CASE_YAML).cases
    assert load_suite(tmp_path, ONE_CASE_YAML.replace("\n", "\r\n"), encoding).cases == expected_cases
    assert (
        load_suite(tmp_path, json.dumps({"cases": [make_case("a", "hi")]}), encoding, "cases.json").cases
        == expected_cases
    )


def test_load_uses_default_for_null_field(tmp_path):
    (case,) = load_suite(
        tmp_path, ONE_CASE_YAML + "  name:\n  constraints: [{type: VERIFIED, description: }]\ntools:"
    ).cases
    assert (case.name, case.constraints[0].description) == ("", "")


def test_load_accepts_number_sign_in_quotes_or_comment(tmp_path):
    (case,) = load_suite(
        tmp_path, ONE_CASE_YAML + "  name: a  # see #12\n  expectedOutput: 'order #1001' #2\n"
    ).cases
    assert (case.name, case.expected_output) == ("a", "order #1001")


def test_load_does_not_apply_yaml_1_1_conversions(tmp_path):
    params = "{<<: {n: 1.5}, insured: no, day: 2027-01-31, zip: 01234, at: 12:30, on: true}"
    (case,) = load_suite(
        tmp_path, f"{ONE_CASE_YAML}  expectedToolCalls: [{{toolName: t, expectedParams: {params}}}]"
    ).cases
    expected_params = {
        "n": 1.5,
        "insured": "no",
        "day": "2027-01-31",
        "zip": "01234",
        "at": "12:30",
        "on": True,
    }
    assert case.expected_tool_calls[0].expected_params == expected_params


@pytest.mark.parametrize("name", ["out.yaml", "new/out.json"])
def test_write_cases_round_trips(tmp_path, name):
    texts = ["1e3", "", "null", "TRUE", "a: b\n- c", "\x1b[0m\u2028", "!!python/none", "<<"]
    cases = make_suite(
        *(
            make_case(f"c{n}", text, expectedToolCalls=[make_expected_call("t", x=text, y=1e-7)])
            for n, text in enumerate(texts)
        )
    ).cases
    write_cases(tmp_path / name, CaseFile(tuple(cases)))
    assert Suite.load(tmp_path / name).cases == cases


def test_load_merges_directory(tmp_path):
    load_suite(tmp_path, ONE_CASE_YAML + "tools: {rm: WRITE}")
    write_suite(tmp_path, make_case("b"))
    (tmp_path / "baseline.json").write_text('{"format": "spanledger.eval.result", "cases": []}')
    suite = Suite.load(tmp_path)
    assert ([case.id for case in suite.cases], suite.tools) == (["a", "b"], {"rm": "WRITE"})
    write_suite(tmp_path, make_case("b"), tools={"rm": "READ"})
    with pytest.raises(InvalidInputError, match="tools rm: conflicts with another file"):
        Suite.load(tmp_path)


SELECTION_SUITE = make_suite(
    make_case("low", priority="P2", tags=["mail"]),
    make_case("mid", tags=["pay"]),
    make_case("top", priority="P0"),
    capabilities={"pay": ("src/pay/*",), "docs": ("*.md",)},
)


@pytest.mark.parametrize(
    ("conditions", "ids"),
    [
        ({"tags": ["mail", "pay"]}, "low mid"),
        ({"priority": "P1"}, "mid top"),
        ({"limit": 1}, "top"),
        ({"changed": ["src/pay/a/b.py"]}, "mid top"),
        ({"changed": ["README.md"]}, "top"),
        ({"changed": ["prompt.txt"]}, "low mid top"),
    ],
)
def test_select_filters_cases(conditions, ids):
    assert [case.id for case in SELECTION_SUITE.select(**conditions).cases] == ids.split()


@pytest.mark.parametrize(
    "conditions", [{"tags": ["pay", "tpyo"]}, {"ids": ["x"]}, {"tags": ["mail"], "priority": "P0"}]
)
def test_select_rejects_unknown_name_or_empty_result(conditions):
    with pytest.raises(InvalidInputError):
        SELECTION_SUITE.select(**conditions)


def test_schema_requires_only_id_and_input():
    assert build_json_schema()["$defs"]["Case"]["required"] == ["caseId", "inputConversation"]
