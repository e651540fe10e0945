"""The agent and the user that the join gives an effect whose own span names neither."""

from spanledger_audit.events import Identities
from spanledger_audit.evidence import join, unlogged
from spanledger_audit.evidence.selection import effect_matches
from spanledger_audit.store.reader import EntryFilter
from tests.support.dialects import START, make_span, make_tool_span, read_facts, read_single_run

STEP_SPAN_ID = "e" * 16  # a span that is no audit event


def make_agent_span(agent, parent_span_id="", start=0, end=100):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
    return make_span(
        agent, attributes, parent_span_id=parent_span_id, time=START + start, duration=end - start
    )


def make_call(tool, parent_span_id, start=50, end=51, **fields):
    return make_tool_span(
        tool, parent_span_id=parent_span_id, time=START + start, duration=end - start, **fields
    )


def read_agents(*records):
    return {effect.facts.tool: effect.agent for effect in read_single_run(*records).effects}


def test_agent_comes_from_nearest_ancestor():
    root = make_agent_span("lead")
    worker = make_agent_span("worker", root.span_id, 10, 90)
    outer = make_call("outer", worker.span_id)
    records = (root, worker, outer, make_call("inner", outer.span_id), make_call("own", root.span_id))
    assert read_agents(*records) == {"outer": "worker", "inner": "worker", "own": "lead"}


def test_agent_below_unknown_parent_is_innermost_enclosing_agent():
    root = make_agent_span("lead")
    worker = make_agent_span("worker", root.span_id, 10, 60)
    calls = make_call("during", STEP_SPAN_ID), make_call("after", "d" * 16, 70, 71)
    assert read_agents(root, worker, *calls) == {"during": "worker", "after": "lead"}


def test_concurrent_agents_give_no_agent_below_unknown_parent():
    root = make_agent_span("lead")
    workers = make_agent_span("a", root.span_id, 10, 90), make_agent_span("b", root.span_id, 20, 80)
    assert read_agents(root, *workers, make_call("wire", STEP_SPAN_ID)) == {"wire": ""}


def test_call_beside_subagent_belongs_to_caller():
    records = make_agent_span("lead"), make_agent_span("worker", STEP_SPAN_ID, 10, 90)
    assert read_agents(*records, make_call("wire", STEP_SPAN_ID)) == {"wire": "lead"}


def test_call_below_delegating_tool_belongs_to_delegate():
    root = make_agent_span("lead")
    delegating_call = make_call(
        "ask_question_to_coworker", root.span_id, 10, 90, arguments={"coworker": "billing"}
    )
    records = root, delegating_call, make_call("wire", delegating_call.span_id)
    assert read_agents(*records) == {"ask_question_to_coworker": "lead", "wire": "billing"}
    [delegation] = read_single_run(*records).delegations
    assert (delegation.agent, delegation.delegate) == ("lead", "billing")


def test_call_after_handoff_belongs_to_delegate_without_agent_spans():
    handoff = make_call("handoff", STEP_SPAN_ID, 20, 21, arguments={"to_agent": "billing"})
    records = make_call("before", STEP_SPAN_ID, 10, 11), handoff, make_call("after", STEP_SPAN_ID)
    assert read_agents(*records) == {"before": "", "after": "billing"}


def test_user_comes_from_nearest_ancestor_unless_named_or_erased():
    root = make_agent_span("lead")
    worker = make_agent_span("worker", root.span_id, 10, 90)
    parents = {"top": root, "nested": worker, "named": root, "erased": root}
    calls = [make_call(tool, parent.span_id) for tool, parent in parents.items()]
    users = {"lead": "ann", "worker": "bob", "named": "cy"}
    records = []
    for facts in read_facts(root, worker, *calls):
        user = users.get(facts.tool or facts.agent)
        records.append(
            unlogged(facts, Identities(claimed={"user.id": user} if user else {"client.address": "h"}))
        )
    records[-1].identities = None
    [run] = join(records)
    assert {
        user: [effect.facts.tool for effect in run.effects if effect_matches(effect, EntryFilter(actor=user))]
        for user in users.values()
    } == {"ann": ["top"], "bob": ["nested"], "cy": ["named"]}
