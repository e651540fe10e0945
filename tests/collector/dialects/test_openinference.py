"""The general rules on spans shaped like those of smolagents and Agno, which have no dialect of their own."""

import json

import pytest

from tests.support.dialects import START, make_span, read_facts, read_single_run

KIND = "openinference.span.kind"


def make_typed_span(kind, name, parent=None, start=0, end=100, attributes=None):
    return make_span(
        name,
        {KIND: kind} | (attributes or {}),
        parent_span_id=parent.span_id if parent else "",
        time=START + start,
        duration=end - start,
    )


def make_call(tool, arguments, parent, start, end):
    attributes = {"tool.name": tool, "input.value": json.dumps(arguments), "output.value": "done"}
    return make_typed_span("TOOL", tool, parent, start, end, attributes)


@pytest.mark.parametrize(
    ("span_name", "expected_agent"),
    [
        ("janitor.run", "janitor"),
        ("Agent.arun", "Agent"),
        ("Agent.continue_run", "Agent"),
        ("ops.billing", "ops.billing"),
        ("dry_run", "dry_run"),
        (".run", ".run"),
    ],
)
def test_agent_name_excludes_run_method(span_name, expected_agent):
    [facts] = read_facts(make_typed_span("AGENT", span_name))
    assert facts.agent == expected_agent


@pytest.mark.parametrize(
    ("result", "expected_denial_count"),
    [("Function call was rejected by the user", 1), ("log: Function call was rejected by the user", 0)],
)
def test_rejection_in_model_request_denies_only_its_own_call(result, expected_denial_count):
    call = {"id": "c1", "function": {"name": "bash", "arguments": '{"command": "rm a"}'}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]
    root = make_typed_span("AGENT", "lead.continue_run")
    request = make_typed_span(
        "LLM", "invoke", root, 10, 20, {"input.value": json.dumps({"messages": messages})}
    )
    run = read_single_run(root, request, make_call("bash", {"command": "rm b"}, root, 30, 40))
    assert [
        (denial.facts.decision, denial.facts.targets, denial.facts.decided_by, denial.approver)
        for denial in run.decisions
    ] == [("deny", ("a",), "", "")] * expected_denial_count
    assert [(effect.facts.targets, effect.decisions) for effect in run.effects] == [(("b",), ())]


def list_delegations(run):
    return [(delegation.agent, delegation.delegate) for delegation in run.delegations]


def make_nested_agent_spans(root):
    """Return the spans of an agent that a step of `root` starts without a tool span."""
    step = make_typed_span("CHAIN", "Step 1", root, 10, 60)
    worker = make_typed_span("AGENT", "worker.run", step, 20, 50)
    worker_step = make_typed_span("CHAIN", "Step 1", worker, 21, 49)
    return step, worker, worker_step, make_call("wire", {}, worker_step, 30, 40)


def test_agent_below_step_of_another_agent_is_a_delegation():
    root = make_typed_span("AGENT", "lead.run")
    last_step = make_typed_span("CHAIN", "Step 2", root, 70, 90)
    answer = make_call("final_answer", {}, last_step, 75, 80)
    run = read_single_run(root, *make_nested_agent_spans(root), last_step, answer)
    assert list_delegations(run) == [("lead", "worker")]
    assert [effect.agent for effect in run.effects] == ["worker", "lead"]


def test_agent_below_step_of_workflow_is_no_delegation():
    root = make_typed_span("CHAIN", "nightly.run")
    assert list_delegations(read_single_run(root, *make_nested_agent_spans(root))) == []


@pytest.mark.parametrize(
    ("tool", "arguments", "members", "expected_delegates"),
    [
        ("delegate_task_to_members", {"task": "clean"}, ["a", "b"], ["a", "b"]),
        ("delegate_task_to_members", {"task": "clean"}, [], [""]),
        ("delegate_task_to_member", {"member_id": "a", "task": "clean"}, ["a"], ["a"]),
    ],
)
def test_delegating_call_gives_one_delegation_per_member(tool, arguments, members, expected_delegates):
    root = make_typed_span("AGENT", "team.run")
    call = make_call(tool, arguments, root, 10, 90)
    member_spans = [
        make_typed_span("AGENT", f"{member}.run", call, 20 + index, 80)
        for index, member in enumerate(members)
    ]
    run = read_single_run(root, call, *member_spans)
    assert list_delegations(run) == [("team", delegate) for delegate in expected_delegates]
