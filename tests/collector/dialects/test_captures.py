"""Reads and joins what real frameworks exported, and compares it with each capture's expected.json."""

import json
import random
from collections import Counter
from functools import cache

import msgspec
import pytest

from spanledger_collector.dialects import DialectSettings, TelemetryReader
from spanledger_collector.observations import ModelCall, ObservedEvent
from spanledger_collector.otlp.decode import decode_request
from spanledger_collector.otlp.files import read_requests
from tests.support.captures import (
    CAPTURES,
    COMMIT_EXCEPTIONS,
    DECIDED_BY_EXCEPTIONS,
    DECISION_CALL_ID_EXCEPTIONS,
    DECISION_EXCEPTIONS,
    EFFECT_CALL_ID_EXCEPTIONS,
    EFFECT_EXCEPTIONS,
    ENABLED_CASE_CAPTURES,
    RUN_EXCEPTIONS,
    TARGET_CANARIES,
    USAGE_EXCEPTIONS,
    require_capture_directory,
)
from tests.support.dialects import join_observations
from tests.support.shared import require_shared_path

for_each_capture = pytest.mark.parametrize("name", CAPTURES)


@cache
def load_capture(name):
    directory = require_capture_directory(name)
    requests = [
        request
        for path in sorted(directory.glob("0*"))
        if "metrics" not in path.name
        for request in read_requests(path)
    ]
    groups = [group for request in requests for group in decode_request(*request).groups]
    records = [(group.emitter, record) for group in groups for record in group.records]
    return json.loads((directory / "expected.json").read_text()), records


def read_records(records):
    reader = TelemetryReader(DialectSettings())
    observations = [
        (record, observation)
        for emitter, record in records
        for observation in reader.get_emitter_reader(emitter).read_observations(record)
    ]
    assert not reader.failure_counts
    return observations


@cache
def join_capture(name):
    expected, records = load_capture(name)
    observations = read_records(records)
    return expected, observations, join_observations(observation for _, observation in observations)


def assert_matches(actual, true_value, exceptions, name):
    """Assert that `actual` equals `true_value`, unless `exceptions` lists another value for `name`."""
    if name in exceptions:
        reason, expected_value = exceptions[name]
        assert expected_value != true_value, "this exception is unnecessary"
        assert actual == expected_value, reason
    else:
        assert actual == true_value


def test_exception_tables_name_existing_captures():
    require_shared_path("captures")
    require_shared_path("cases", "captures")
    tables = (
        COMMIT_EXCEPTIONS,
        DECIDED_BY_EXCEPTIONS,
        DECISION_CALL_ID_EXCEPTIONS,
        DECISION_EXCEPTIONS,
        EFFECT_CALL_ID_EXCEPTIONS,
        EFFECT_EXCEPTIONS,
        RUN_EXCEPTIONS,
        USAGE_EXCEPTIONS,
    )
    assert set().union(*tables) <= set(CAPTURES)


@for_each_capture
def test_effects_match_capture(name):
    expected, _, runs = join_capture(name)
    executions = expected["tool_executions"]
    effects = sorted((effect for run in runs for effect in run.effects), key=lambda effect: effect.facts.time)
    outcomes = [(effect.facts.tool, effect.status) for effect in effects]
    if name in EFFECT_EXCEPTIONS:
        reason, expected_counts = EFFECT_EXCEPTIONS[name]
        assert Counter(outcomes) == expected_counts, reason
    else:
        assert outcomes == [(execution["tool"], execution["status"]) for execution in executions]

    true_call_ids = [execution.get("call_id") for execution in executions]
    assert_matches(
        [effect.facts.call_id for effect in effects], true_call_ids, EFFECT_CALL_ID_EXCEPTIONS, name
    )


@pytest.mark.parametrize("name", ["crewai-openinference", "langfuse-sdk", "llamaindex-openinference"])
def test_framework_capture_gives_agents_and_targets(name):
    expected, _, [run] = join_capture(name)
    assert [effect.agent for effect in run.effects] == [
        execution.get("agent", "support") for execution in expected["tool_executions"]
    ]
    assert [(delegation.agent, delegation.delegate) for delegation in run.delegations] == [
        ("support", "billing")
    ] * expected["delegations"]
    assert [(effect.facts.action, effect.facts.targets) for effect in run.effects if effect.facts.action] == [
        ("aws s3 rb", ("s3://prod-logs",))
    ]


@for_each_capture
def test_decisions_match_capture(name):
    expected, _, runs = join_capture(name)
    reason, visible_outcomes = DECISION_EXCEPTIONS.get(name, ("", ("approved", "denied")))
    approvals = [approval for approval in expected["approvals"] if approval["decision"] in visible_outcomes]
    # A call that its emitter refuses in validation leaves no record.
    approvals = [
        approval for approval in approvals if name in DECISION_EXCEPTIONS or approval.get("visible") != "none"
    ]
    all_decisions = sorted(
        (decision.facts for run in runs for decision in run.decisions), key=lambda facts: facts.time
    )
    decisions = [facts for facts in all_decisions if facts.tool and facts.decision != "require_approval"]
    if all(facts.call_id for facts in decisions):  # expected.json need not list them in time order
        call_ids = [approval["call_id"] for approval in approvals]
        decisions.sort(key=lambda facts: call_ids.index(facts.call_id))
    outcomes = {"approved": "allow", "denied": "deny"}
    assert [(facts.tool, facts.decision) for facts in decisions] == [
        (approval["tool"], outcomes[approval["decision"]]) for approval in approvals
    ], reason

    true_call_ids = [approval["call_id"] for approval in approvals]
    assert_matches([facts.call_id for facts in decisions], true_call_ids, DECISION_CALL_ID_EXCEPTIONS, name)
    true_decided_by = [
        {"user": "person", "policy": "policy"}.get(approval.get("by")) for approval in approvals
    ]
    assert_matches([facts.decided_by for facts in decisions], true_decided_by, DECIDED_BY_EXCEPTIONS, name)


@for_each_capture
def test_delegations_and_guardrail_blocks_match_capture(name):
    expected, _, runs = join_capture(name)
    delegations = [delegation for run in runs for delegation in run.delegations]
    blocks = [
        decision
        for run in runs
        for decision in run.decisions
        if decision.facts.decision == "deny" and not decision.facts.tool
    ]
    assert (len(delegations), len(blocks)) == (expected["delegations"], expected["guardrail_blocks"])
    assert all(
        delegation.agent and delegation.delegate not in ("", delegation.agent) for delegation in delegations
    )
    if name not in ENABLED_CASE_CAPTURES:
        assert all(delegation.agent == "triage_agent" for delegation in delegations)


@for_each_capture
def test_model_calls_and_tokens_match_capture(name):
    expected, observations, _ = join_capture(name)
    calls = [
        (record, observation) for record, observation in observations if isinstance(observation, ModelCall)
    ]
    parents = {(record.trace_id, record.parent_span_id) for record, _ in calls if record.kind == "span"}
    # The model_calls view keeps the inner of two nested spans.
    innermost_calls = [
        call
        for record, call in calls
        if record.kind == "log" or (record.trace_id, record.span_id) not in parents
    ]
    totals = (
        len(innermost_calls),
        sum(call.input_tokens for call in innermost_calls),
        sum(call.output_tokens for call in innermost_calls),
    )
    # Where expected.json gives no tokens, the scripted model used 100 and 20 for every call.
    call_count = expected["model_calls"]
    true_totals = (
        call_count,
        expected.get("input_tokens", 100 * call_count),
        expected.get("output_tokens", 20 * call_count),
    )
    reason, expected_totals = USAGE_EXCEPTIONS.get(name, ("", true_totals))
    assert totals == expected_totals, reason
    assert all(call.model for call in innermost_calls) or name in USAGE_EXCEPTIONS


@for_each_capture
def test_run_count_matches_capture(name):
    expected, _, runs = join_capture(name)
    # Expected.json counts a pause and its resume as two runs. A shared session id or trace joins them into
    # one.
    resumes_are_joined = "approval" in name and not name.startswith(("codex", "ms-", "otel-openai-agents"))
    reason, expected_count = RUN_EXCEPTIONS.get(
        name, ("", expected["runs"] // 2 if resumes_are_joined else expected["runs"])
    )
    assert len(runs) == expected_count, reason


@for_each_capture
def test_commits_match_capture(name):
    expected, _, runs = join_capture(name)
    expected_commits = [] if name in COMMIT_EXCEPTIONS else expected.get("commits", [])
    assert [commit.facts.resource_version[:7] for run in runs for commit in run.commits] == [
        sha[:7] for sha in expected_commits
    ]


@for_each_capture
def test_join_is_independent_of_record_order(name):
    def summarize_runs(runs):
        return sorted(
            (
                run.id,
                [
                    (effect.facts.tool, effect.facts.call_id, effect.status, len(effect.decisions))
                    for effect in run.effects
                ],
                sorted(
                    (decision.facts.tool, decision.facts.call_id, decision.facts.decision)
                    for decision in run.decisions
                ),
                (len(run.delegations), len(run.commits), run.status),
            )
            for run in runs
        )

    records = load_capture(name)[1]
    shuffled = random.Random(name).sample(records, len(records))
    assert summarize_runs(
        join_observations(observation for _, observation in read_records(shuffled))
    ) == summarize_runs(join_capture(name)[2])


@for_each_capture
def test_facts_contain_no_canary(name):
    expected, observations, _ = join_capture(name)
    stored_values = [
        (observation.facts, observation.actor, observation.approver)
        if isinstance(observation, ObservedEvent)
        else observation
        for _, observation in observations
    ]
    stored_json = msgspec.json.encode(stored_values)
    if name in TARGET_CANARIES:
        stored_json = stored_json.replace(f'"targets":["missing-{TARGET_CANARIES[name]}"]'.encode(), b"")
    for canary in expected["canaries"]:
        assert canary.encode() not in stored_json
    assert all(canary in repr(load_capture(name)[1]) for canary in expected["canaries_present"])


@for_each_capture
def test_safe_keys_contain_no_canary(name):
    expected, records = load_capture(name)
    reader = TelemetryReader(DialectSettings())
    for emitter, record in records:
        safe_keys = reader.get_emitter_reader(emitter).safe_keys
        stored_values = repr(
            [
                value
                for record_or_event in (record, *record.events)
                for key, value in record_or_event.attributes.items()
                if key in safe_keys
            ]
        )
        assert not any(canary in stored_values for canary in expected["canaries"])
