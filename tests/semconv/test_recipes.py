"""Runs the code that docs/instrumenting.md shows or links to."""

import re
import runpy
from pathlib import Path

import pytest

from spanledger_semconv import attributes as keys
from spanledger_semconv.recorder import Recorder

ROOT = Path(__file__).parents[2]


def test_documented_snippet_records_expected_events(sink):
    [snippet] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/instrumenting.md").read_text(), re.DOTALL)
    namespace = {}
    exec(snippet, namespace)
    assert namespace["recorder"].close()
    types = [event[keys.EVENT_TYPE] for event in sink.events]
    assert types == ["run.start", "policy", "approval", "effect", "run.end"]


@pytest.mark.parametrize("allow", [True, False])
def test_langgraph_example_records_approver_once_when_another_recorder_resumes(sink, monkeypatch, allow):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGSMITH_ENDPOINT", sink.url)
    example = runpy.run_path(ROOT / "examples/langgraph_approval.py")
    saver, buckets, config = example["InMemorySaver"](), {"b"}, {"configurable": {"thread_id": "t1"}}
    resume = example["Command"](resume={"approver": "reviewer@example.com", "allow": allow})
    for step in ({"arguments": {"name": "b"}}, resume):
        assert buckets == {"b"}
        with Recorder() as recorder:
            example["build_graph"](recorder, buckets).compile(checkpointer=saver).invoke(step, config)

    assert buckets == (set() if allow else {"b"})
    assert [event[keys.EVENT_TYPE] for event in sink.events] == ["policy", "approval"] + ["effect"] * allow
    assert sink.events[1][keys.APPROVER_ID] == "reviewer@example.com"
    assert sink.events[1][keys.DECISION_OUTCOME] == ("allow" if allow else "deny")
    assert (
        len(
            {
                (event[keys.RUN_ID], event[keys.DECISION_ID], event[keys.ARGUMENTS_DIGEST])
                for event in sink.events
            }
        )
        == 1
    )
