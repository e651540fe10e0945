import itertools

import pytest

from spanledger_analysis.attribution import (
    FailureClass,
    attribute_failure,
    classify_failure,
    is_unknown_error,
)
from spanledger_audit.events import Facts
from spanledger_audit.evidence import join, unlogged
from spanledger_semconv import attributes as keys


def make_call(tool, error="", **fields):
    status = "error" if error or fields.get("exit_code") else "ok"
    return {"type": "effect", "tool": tool, "status": status, "error_type": error} | fields


def make_verification(passed, version="v1"):
    status, verifier_attributes = "ok" if passed else "error", {keys.VERIFIER_NAME: "tests"}
    return {
        "type": "verification",
        "status": status,
        "resource_version": version,
        "attributes": verifier_attributes,
    }


def make_denial(tool, **attributes):
    return {"type": "policy", "tool": tool, "decision": "deny", "policy": "rule", "attributes": attributes}


def make_handoff(agent, delegate):
    return {"type": "delegation", "agent": agent, "delegate": delegate}


def make_run(*steps, outcome="failure", **end_fields):
    """Join `steps` and an end event into a run. The event ids are e0, e1 and so on."""
    steps = [*steps, {"type": "run.end", "outcome": outcome} | end_fields]
    facts = [
        Facts(
            **{"basis": "declared", "event_id": f"e{index}", "time": (index + 1) * 10**10, "run_id": "r"}
            | step
        )
        for index, step in enumerate(steps)
    ]
    (run,) = join(map(unlogged, facts))
    return run


def make_passing_runs(*steps):
    return [make_run(*steps, outcome="success")] * 3


def get_top_candidate(failed_run, passing_runs=()):
    candidate = attribute_failure(failed_run, passing_runs).candidates[0]
    return candidate.event_id, candidate.failure_class


RUNS_BY_FAILURE_CLASS = {
    "task_specification": make_run(make_call("get_order"), outcome="escalated"),
    "context_selection": make_run(make_call("read"), error_type="context_length_exceeded"),
    "reasoning_planning": make_run(*[make_call("search", arguments_digest="same")] * 4),
    "tool_selection": make_run(make_call("teleport", "ToolNotFoundError")),
    "tool_execution": make_run(make_call("patch", "KeyError")),
    "environment": make_run(make_call("shell", exit_code=127)),
    "permission": make_run(make_denial("deploy")),
    "verifier": make_run(make_verification(True), make_verification(False)),
    "coordination": make_run(*[make_handoff("a", "b"), make_handoff("b", "a")] * 2),
    "external_dependency": make_run(make_call("fetch", "503"), make_call("fetch", "503")),
    "model_capability": make_run(
        make_verification(False, "v1"), make_verification(False, "v2"), make_verification(False, "v3")
    ),
}


@pytest.mark.parametrize("name", FailureClass)
def test_attribution_infers_each_failure_class(name):
    attribution = attribute_failure(RUNS_BY_FAILURE_CLASS[name])
    assert (
        attribution.labels[0].failure_class
        == classify_failure(RUNS_BY_FAILURE_CLASS[name]).failure_class
        == name
    )
    assert 0 < attribution.labels[0].confidence < 1
    assert all(attribution.candidates[0].evidence)


@pytest.mark.parametrize(
    "failed_run",
    [
        make_run(make_call("edit")),
        make_run(make_call("fetch", "TimeoutError"), make_call("fetch")),
        make_run(make_call("edit"), outcome="escalated", attributes={keys.RUN_TAKEOVER: True}),
    ],
)
def test_attribution_has_no_class_without_evidence(failed_run):
    assert classify_failure(failed_run).failure_class == ""
    assert attribute_failure(failed_run).labels == ()


@pytest.mark.parametrize("outcome", ["success", "cancelled", ""])
def test_attribution_ignores_errors_of_run_that_did_not_fail(outcome):
    finished_run = make_run(
        make_call("fetch", "503"), make_verification(False), make_verification(True, "v2"), outcome=outcome
    )
    assert classify_failure(finished_run) is None
    assert not attribute_failure(finished_run).failed


def test_attribution_treats_false_completion_as_failure():
    assert get_top_candidate(make_run(make_call("edit"), make_verification(False), outcome="success")) == (
        "e1",
        "verifier",
    )


def test_attribution_discounts_recovered_error():
    failed_run = make_run(
        make_call("fetch", "TimeoutError"), make_call("fetch"), make_call("deploy", "PermissionError")
    )
    assert get_top_candidate(failed_run) == ("e2", "permission")


def test_attribution_follows_dependencies_to_root_failure():
    def make_pipeline_run(**fields):
        transform = make_call("transform", output_refs=("file:b",), **fields)
        return make_run(
            make_call("download", exit_code=1),
            transform,
            make_call("load", "FileNotFoundError", input_refs=("file:b",)),
        )

    assert get_top_candidate(make_pipeline_run()) == ("e2", "environment")
    root_candidate, dependent_candidate = attribute_failure(make_pipeline_run(depends_on=("e0",))).candidates
    assert root_candidate.event_id == "e0"
    assert "depends on the failure of download" in dependent_candidate.evidence[0]


def test_attribution_selects_producer_of_rejected_version():
    failed_run = make_run(
        make_call("edit", state_after="v1"), make_call("read", state_after="v1"), make_verification(False)
    )
    assert get_top_candidate(failed_run) == ("e0", "reasoning_planning")


def test_attribution_assigns_several_labels_to_one_event():
    labels = attribute_failure(make_run(make_denial("sudo", **{keys.POLICY_CONCERN: "privilege"}))).labels
    assert [label.failure_class for label in labels] == ["permission", "tool_selection"]


def test_attribution_discounts_error_shared_with_passing_runs():
    shared_error = make_call("get_cache", "ConnectionError")
    failed_run = make_run(shared_error, make_call("refund", arguments_digest="900"))
    assert get_top_candidate(failed_run) == ("e0", "external_dependency")
    assert get_top_candidate(
        failed_run, make_passing_runs(shared_error, make_call("refund", arguments_digest="90"))
    ) == ("e1", "reasoning_planning")


def test_attribution_reports_skipped_step_on_next_step():
    passing_runs = make_passing_runs(
        make_call("search"), make_call("read_file"), make_call("edit"), make_verification(True)
    )
    assert get_top_candidate(
        make_run(make_call("search"), make_call("edit"), make_verification(False)), passing_runs
    ) == ("e1", "context_selection")
    assert get_top_candidate(
        make_run(make_call("search"), make_call("read_file"), make_call("drop_table")), passing_runs
    ) == ("e2", "tool_selection")


def test_attribution_ignores_steps_after_run_failed():
    attribution = attribute_failure(
        make_run(make_call("search", "503")),
        make_passing_runs(make_call("search"), make_call("edit"), make_verification(True)),
    )
    assert [candidate.event_id for candidate in attribution.candidates] == ["e0"]


def test_attribution_ignores_arguments_that_vary_among_passing_runs():
    passing_runs = [
        make_run(make_call("edit", arguments_digest=digest), outcome="success") for digest in "abc"
    ]
    assert attribute_failure(make_run(make_call("edit", arguments_digest="d")), passing_runs).candidates == ()


def test_classify_failure_clusters_by_tool_and_error_type():
    single_failure, repeated_failure = (
        make_run(make_call("fetch", "503")),
        make_run(make_call("plan"), *[make_call("fetch", "503")] * 3),
    )
    assert classify_failure(single_failure).cluster == classify_failure(repeated_failure).cluster
    distinct_runs = [
        single_failure,
        make_run(make_call("fetch", "429")),
        make_run(make_call("upload", "503")),
    ]
    assert all(
        classify_failure(first_run).cluster != classify_failure(second_run).cluster
        for first_run, second_run in itertools.combinations(distinct_runs, 2)
    )


@pytest.mark.parametrize(
    ("failure", "unknown"),
    [
        ({"error_type": "PatchFormatError"}, True),
        ({}, True),
        ({"error_type": "httpx.ReadTimeout"}, False),
        ({"error_type": "404"}, False),
        ({"exit_code": 1}, False),
    ],
)
def test_is_unknown_error_excludes_known_types_and_exit_codes(failure, unknown):
    assert is_unknown_error(make_run(make_call("tool", status="error") | failure).effects[0]) is unknown
