import json

import pytest

from spanledger_collector.dialects.tool_arguments import MAX_REPR_LENGTH, unwrap_arguments

ARGUMENTS = {"command": "ls"}


@pytest.mark.parametrize(
    "content",
    [
        ARGUMENTS,
        json.dumps(ARGUMENTS),
        repr(ARGUMENTS),
        json.dumps(json.dumps(json.dumps(ARGUMENTS))),
        json.dumps(repr(ARGUMENTS)),
        repr({"args": (), "kwargs": ARGUMENTS}),
        json.dumps({"kwargs": {"kwargs": json.dumps(ARGUMENTS)}}),
        json.dumps({"args": [], "sanitize_inputs_outputs": False, "kwargs": ARGUMENTS}),
        json.dumps({"name": "bash", "arguments": json.dumps(ARGUMENTS)}),
        json.dumps({"name": "bash", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}),
        json.dumps({"args": [], "kwargs": ARGUMENTS}),
        json.dumps({"input_str": "other", "inputs": ARGUMENTS, "kwargs": {"color": "green"}}),
        json.dumps({"input_str": repr(ARGUMENTS), "inputs": None, "kwargs": {"color": "green"}}),
        json.dumps({"input_str": "other", "inputs": json.dumps(ARGUMENTS)}),
    ],
)
def test_unwrap_arguments_removes_encodings_and_envelopes(content):
    assert unwrap_arguments(content) == ARGUMENTS


@pytest.mark.parametrize(
    "arguments",
    [
        {"input": {"a": 1}},
        {"task": "t", "args": [], "kwargs": {"a": 1}},
        {"queue": "q", "arguments": {"a": 1}},
    ],
)
def test_unwrap_arguments_keeps_parameters_that_resemble_an_envelope(arguments):
    assert unwrap_arguments(json.dumps(arguments)) == arguments


def test_unwrap_arguments_keeps_positional_arguments():
    assert unwrap_arguments({"args": ["a"], "kwargs": {"args": "b"}}) == {"args": "b", "*args": ["a"]}


@pytest.mark.parametrize(
    "content",
    [None, "ls", "12", '{"command": "l', "{'command': f()}", "{'a'}", repr({"a": "b" * MAX_REPR_LENGTH})],
    ids=range(7),
)
def test_unwrap_arguments_returns_other_content_unchanged(content):
    assert unwrap_arguments(content) == content


def test_unwrap_arguments_converts_python_literals_to_json_types():
    assert unwrap_arguments(r"{'a': (1, None), 2: b'key', 'c': '\ud800'}") == {
        "a": [1, None],
        "2": "b'key'",
        "c": "?",
    }
