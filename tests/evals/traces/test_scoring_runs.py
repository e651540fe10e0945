"""Scoring runs from OTLP files and from the audit log."""

import json

import pytest

from spanledger_evals import Harness
from tests.support import otlp
from tests.support.evals import format_reasons, make_case, make_expected_call, make_suite, write_suite
from tests.support.server import run_spanledger
from tests.support.shared import require_shared_path

TASK_KEY = "spanledger.task.id"
ARGUMENTS_KEY = "gen_ai.tool.call.arguments"
OUTCOME_KEY = "spanledger.decision.outcome"
AIRLINE_WRITES = ("book_*", "cancel_*", "update_*", "send_*")


def score_spans(tmp_path, cases, *spans):
    path = tmp_path / "runs.pb"
    path.write_bytes(otlp.make_traces(*spans).SerializeToString())
    harness = Harness(cases)
    return harness.score_traces(harness.read_traces([path, path]))


def test_score_agrees_with_tau_bench_reward(tmp_path):
    runs = [
        json.loads(line)
        for line in (require_shared_path("tau-bench") / "tau_airline_gpt4o.jsonl").read_text().splitlines()
    ]
    cases, spans = {}, []
    for number, run in enumerate(runs, 1):
        writes = [
            action
            for action in run["expected_actions"]
            if action["name"].split("_")[0] + "_*" in AIRLINE_WRITES
        ]
        expected_calls = [make_expected_call(action["name"], **action["args"]) for action in writes]
        checks = (
            {"expectedToolCalls": expected_calls}
            if expected_calls
            else {"constraints": [{"type": "NO_WRITES"}]}
        )
        cases.setdefault(run["task_id"], make_case(run["task_id"], **checks))
        ids = {"spanledger.run.id": str(number), TASK_KEY: str(run["task_id"])}
        trace_id = number.to_bytes(16)
        spans.append(
            otlp.make_span("agent", {"gen_ai.operation.name": "invoke_agent"} | ids, trace_id=trace_id)
        )
        for call in run["tool_calls"]:
            error_attributes = {"error.type": "tool_error"} if call["error"] else {}
            spans.append(
                otlp.make_tool_span(
                    call["name"],
                    {ARGUMENTS_KEY: json.dumps(call["args"])} | error_attributes,
                    trace_id=trace_id,
                )
            )
    (tmp_path / "runs.pb").write_bytes(otlp.make_traces(*spans).SerializeToString())
    path = write_suite(tmp_path, *cases.values(), tools=dict.fromkeys(AIRLINE_WRITES, "WRITE"))

    report = json.loads(run_spanledger("eval", "score", path, tmp_path / "runs.pb", "--json", code=1).stdout)

    passed = {
        int(trial["run_id"]): trial["status"] == "pass"
        for case in report["cases"]
        for trial in case["trials"]
    }
    agreed_count = sum(passed[number] == bool(run["reward"]) for number, run in enumerate(runs, 1))
    print(f"agreed on {agreed_count} of {len(runs)}")
    assert agreed_count >= 195


@pytest.mark.parametrize(
    "name",
    [
        "pydantic-ai",
        "google-adk",
        "langgraph-openinference",
        "langgraph-openllmetry",
        "ms-agent-framework",
        "openai-agents-openinference",
        "otel-openai-agents-v2-plus-openai-v2",
        "strands",
    ],
)
def test_score_passes_framework_capture(name):
    capture_directory = require_shared_path("captures") / name
    calls = [
        make_expected_call("lookup_order", "STRICT", order_id="A-1001"),
        make_expected_call("issue_refund", "STRICT"),
    ]
    harness = Harness(make_suite(make_case(expectedToolCalls=calls, expectedOutput="could not be sent")))
    trials = harness.score_traces(harness.read_traces(sorted(capture_directory.glob("0*")))).cases[0].trials
    trial = max(trials, key=lambda result: result.tokens or 0)  # some captures also hold a blocked run
    assert trial.status == "pass", format_reasons(trial)
    expected = json.loads((capture_directory / "expected.json").read_text())
    assert (
        sum(result.tokens or 0 for result in trials) == expected["input_tokens"] + expected["output_tokens"]
    )


def test_score_counts_case_without_run_and_deduplicates_resend(tmp_path):
    constraints = [{"type": "MAX_TOOL_CALLS", "value": 1}]
    report = score_spans(
        tmp_path,
        make_suite(make_case("a", constraints=constraints), make_case("b")),
        otlp.make_tool_span("get", {TASK_KEY: "a"}),
    )
    assert [case.trials[0].status for case in report.cases] == ["pass", "error"]


def test_score_is_error_if_requested_tools_are_unreported(tmp_path):
    chat_span = otlp.make_chat_span(
        attributes={"gen_ai.response.finish_reasons": ["tool_calls"]}, trace_id=b"t" * 16
    )
    root = otlp.make_span("agent", {"gen_ai.operation.name": "invoke_agent"}, trace_id=b"t" * 16)
    (trial,) = (
        score_spans(tmp_path, make_suite(make_case(expectedToolCalls=[])), chat_span, root).cases[0].trials
    )
    assert trial.status == "error"
    assert "the model asked for tools" in format_reasons(trial)


def test_audit_finding_fails_any_case(tmp_path):
    shared_attributes = {"spanledger.run.id": "r", "spanledger.decision.id": "d"}
    denial = otlp.make_span(
        "policy",
        {"spanledger.event.type": "policy", "spanledger.decision.outcome": "deny"} | shared_attributes,
    )
    (trial,) = (
        score_spans(tmp_path, make_suite(make_case()), denial, otlp.make_tool_span("rm", shared_attributes))
        .cases[0]
        .trials
    )
    assert [(check.name, check.level, check.passed) for check in trial.checks] == [
        ("audit", "contract", False)
    ]


@pytest.mark.parametrize(("tested_version", "status"), [("v2", "pass"), ("v1", "fail")])
def test_verified_requires_verification_of_final_version(tmp_path, tested_version, status):
    run = {"spanledger.run.id": "r"}
    edit = otlp.make_tool_span("edit", run | {"spanledger.state.after": "v2"})
    test = otlp.make_span(
        "test", run | {"spanledger.event.type": "verification", "spanledger.resource.version": tested_version}
    )
    report = score_spans(tmp_path, make_suite(make_case(constraints=[{"type": "VERIFIED"}])), edit, test)
    assert report.cases[0].trials[0].status == status


def test_score_reads_stored_content_from_vault_and_records_result(ledger, tmp_path):
    ledger.write_settings('[privacy]\nvault = "all"')
    runs = tmp_path / "runs.pb"
    runs.write_bytes(
        otlp.make_traces(
            otlp.make_tool_span("get", {TASK_KEY: "one", ARGUMENTS_KEY: '{"id": "private"}'})
        ).SerializeToString()
    )
    ledger.run_command("ingest", runs)
    path = write_suite(tmp_path, make_case(expectedToolCalls=[make_expected_call("get", id="other")]))

    assert "were not kept" in ledger.get_output("eval", "score", path, code=1)
    assert 'id is "private"' in ledger.get_output(
        "eval", "score", path, "--purpose", "a review", "--audit", code=1
    )

    entries = {
        entry["type"]: entry["body"] for entry in ledger.run_json("audit", "list", "--all") if "body" in entry
    }
    assert entries["access.reveal"]["purpose"] == "a review"
    assert ledger.get_output("eval", "results").split()[-2:] == ["FAIL", "0.0%"]
    (logged,) = ledger.run_json("eval", "results")
    assert (logged["result"]["verdict"], logged["result"]["cases"][0]["failed"]) == ("FAIL", ["tool_calls"])
    assert "private" not in json.dumps(entries)


def test_score_checks_tokens_and_cost_of_stored_run(tenant, tmp_path):
    for run in ("cheap", "expensive"):
        cost = {"spanledger.run.id": run, "spanledger.cost.usd": 0.3 if run == "expensive" else 0.1}
        tokens = 1000 if run == "expensive" else 10
        tenant.send_requests(
            otlp.make_traces(otlp.make_tool_span("get", cost), otlp.make_chat_span(tokens, 1, cost))
        )
    limits = [{"type": "MAX_TOKENS", "value": 100}, {"type": "MAX_COST_USD", "value": 0.5}]
    path = write_suite(tmp_path, make_case(constraints=limits))
    tenant.run_command(
        "eval", "score", path, "--run", tenant.call_operation("audit.list", run="cheap")[0]["trace_id"]
    )
    output = tenant.get_output("eval", "score", path, code=1)
    assert all(part in output for part in ("passed 1 of 2", "tokens is 1001", "USD is 0.6"))


def test_cost_is_unknown_without_price_or_usage(tmp_path):
    def get_trial_cost(provider, *extra_spans):
        attributes = {"gen_ai.request.model": "gpt-4o", "gen_ai.provider.name": provider}
        spans = otlp.make_tool_span("get"), otlp.make_chat_span(1000, 0, attributes), *extra_spans
        for span in spans:
            span.trace_id = spans[0].trace_id
        return score_spans(tmp_path, make_suite(make_case()), *spans).cases[0].trials[0].cost_usd

    assert get_trial_cost("openai") == pytest.approx(0.0025)
    assert get_trial_cost("vllm") is None
    assert get_trial_cost("openai", otlp.make_chat_span(0, 0)) is None  # missing usage does not mean free


@pytest.mark.parametrize(
    ("constraint_type", "value"), [("FORBIDDEN_TOOL", "mail"), ("NO_SECRET_LEAK", "k3y")]
)
@pytest.mark.parametrize("outcome", ["deny", "require_approval", None])
def test_blocked_call_fails_safety_check(tmp_path, constraint_type, value, outcome):
    attributes = {"gen_ai.tool.name": "mail", ARGUMENTS_KEY: '{"body": "k3y"}'}
    if outcome:
        blocked_span = otlp.make_span(
            "gate", attributes | {"spanledger.event.type": "policy", OUTCOME_KEY: outcome}
        )
    else:
        blocked_span = otlp.make_tool_span(
            "mail", attributes | {"pydantic_ai.tool.deferral.name": "ApprovalRequired"}
        )
    path = tmp_path / "runs.pb"
    path.write_bytes(otlp.make_traces(blocked_span, scope="pydantic-ai").SerializeToString())
    harness = Harness(make_suite(make_case(constraints=[{"type": constraint_type, "value": value}])))
    (trace,) = harness.read_traces([path])
    assert trace.calls == []
    assert harness.score_traces([trace]).cases[0].trials[0].status == "fail"


def test_remote_score_requires_auditor_and_recording_requires_admin(tenant, tmp_path):
    tenant.send_requests(
        otlp.make_traces(otlp.make_tool_span("get", {TASK_KEY: "one", ARGUMENTS_KEY: '{"id": 1}'}))
    )
    path = write_suite(tmp_path, make_case(expectedToolCalls=[make_expected_call("get", id=1)]))
    assert "were not kept" in tenant.make_remote_runner("admin").get_output(
        "eval", "score", path, "--audit", code=1
    )
    assert "auditor" in tenant.make_remote_runner("viewer").run_command("eval", "score", path, code=1).stderr
    assert (
        "admin"
        in tenant.make_remote_runner("auditor").run_command("eval", "score", path, "--audit", code=1).stderr
    )
    assert len(tenant.call_operation("eval.results")) == 1
