"""Candidates, sets, sealed uses and canary checks, through the API."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec import to_builtins

from spanledger_evals import Harness, Suite
from spanledger_evals.cases.model import Case, Turn
from spanledger_evals.curation.drafts import INPUT_PLACEHOLDER
from spanledger_evals.curation.health import EXPOSURE_USE_COUNT, SATURATION_RESULT_COUNT
from spanledger_evals.results.recorded import RecordedResult
from spanledger_evals.traces.trial import Trace, UnscoredTrial
from tests.support.console import sign_in_client
from tests.support.lifecycle import make_run_traces
from tests.support.otlp import make_span, make_tool_span, make_traces
from tests.support.server import parse_rows

MARKUP = "<script>alert(1)</script>"


class RoleClient:
    """Calls a tenant's API with one token for each role and subject."""

    def __init__(self, tenant):
        self.tenant, self._tokens = tenant, {}

    def _post_operation(self, role, operation, subject, arguments):
        key = role, subject or role
        if key not in self._tokens:
            self._tokens[key] = self.tenant.create_token(role, subject=key[1])
        return self.tenant.server.post_api(operation, self._tokens[key], **arguments)

    def call_as(self, role, operation, subject="", **arguments):
        response = self._post_operation(role, operation, subject, arguments)
        assert response.status_code == 200, response.text
        rows = parse_rows(response)
        return rows[0] if len(rows) == 1 else rows

    def assert_rejected(self, role, operation, expected_message, subject="", **arguments):
        """Assert that the call fails with `expected_message` and appends nothing to the log."""
        checkpoint = self.tenant.call_operation("audit.checkpoint")
        response = self._post_operation(role, operation, subject, arguments)
        assert 400 <= response.status_code < 500, response.text
        assert expected_message in response.json()["error"]["message"]
        assert self.tenant.call_operation("audit.checkpoint") == checkpoint

    def collect_candidate(self, run="run-1", trace_id=None):
        self.tenant.send_requests(make_traces(*make_run_spans(run, "failure", trace_id=trace_id)))
        return self.call_as("curator", "candidate.collect", run=run)["id"]

    def create_labelled_candidate(self, prompt="Refund it.", **run_options):
        name = self.collect_candidate(**run_options)
        self.call_as(
            "curator", "candidate.reproduce", candidate=name, agent="a", passed=0, failed=1, trials=1
        )
        self.call_as(
            "curator", "candidate.clean", candidate=name, file=make_case_file(make_case(name, prompt, None))
        )
        self.call_as(
            "labeller", "candidate.label", candidate=name, file=make_case_file(make_case(name, prompt))
        )
        return name

    def create_set(self, name, purpose, *cases, **terms):
        self.call_as("approver", "set.create", set=name, purpose=purpose)
        self.call_as("approver", "set.add", set=name, file=make_case_file(*cases))
        if terms:
            self.call_as("approver", "set.seal", set=name, terms=terms)

    def record_result(self, suite, **answers_by_case):
        cases = tuple(Case(name, (Turn("user", "q"),), expected_output="right") for name in answers_by_case)
        trials = [
            UnscoredTrial(name, answer, Trace())
            for name, case_answers in answers_by_case.items()
            for answer in case_answers
        ]
        report = Harness(Suite(suite, cases), repeats=len(trials) // len(cases)).score_trials(
            trials, name="agent"
        )
        return self.call_as("tester", "eval.record", result=to_builtins(RecordedResult.from_report(report)))


@pytest.fixture
def client(tenant):
    return RoleClient(tenant)


def make_case(name, prompt=None, expected="the hidden label"):
    fields = {
        "caseId": name,
        "inputConversation": [{"role": "user", "content": prompt or f"ask {len(name)}"}],
    }
    return fields | ({"expectedOutput": expected} if expected else {})


def make_case_file(*cases):
    return {"cases": cases}


def make_run_spans(name, outcome, failing_tool="", trace_id=None, **extra_attributes):
    attributes, trace_id = {"spanledger.run.id": name} | extra_attributes, trace_id or os.urandom(16)
    root_attributes = {"gen_ai.operation.name": "invoke_agent", "spanledger.run.outcome": outcome}
    error = {"error.type": "TimeoutError"} if failing_tool else {}
    return [
        make_tool_span(failing_tool or "lookup", attributes | error, trace_id=trace_id),
        make_span("invoke_agent", attributes | root_attributes, trace_id=trace_id),
    ]


def make_submission(inputs, *outputs):
    cases = inputs["suite"]["cases"]
    trials = [
        {"case_id": item["caseId"], "output": output, "trace": {}}
        for item, output in zip(cases, outputs, strict=False)
    ]
    return {"set": "final", "use": inputs["use"], "trials": trials}


def test_collect_spreads_over_clusters_and_skips_collected_runs(client):
    common_spans = [span for n in range(6) for span in make_run_spans(f"common-{n}", "failure", "search")]
    success_spans = [span for n in range(4) for span in make_run_spans(f"good-{n}", "success")]
    rare_spans = [*make_run_spans("rare", "failure", "pay"), *make_run_spans("handed-over", "escalated")]
    client.tenant.send_requests(
        make_traces(*common_spans, *rare_spans, *success_spans, *make_run_spans("shaky", "success", "search"))
    )

    first_origins = [
        row["origin"] for row in client.call_as("curator", "candidate.collect", limit=7, failures=3)
    ]
    sources = {origin["run"]: origin["source"] for origin in first_origins}
    assert len({origin["cluster"] for origin in first_origins[:3]}) == 3
    assert sources["handed-over"] == "escalation"
    assert [run for run, source in sources.items() if source == "success"] == [f"good-{n}" for n in range(4)]
    remaining = client.call_as("curator", "candidate.collect", limit=30)
    assert len(remaining) == 6 and not sources.keys() & {row["origin"]["run"] for row in remaining}
    client.assert_rejected("curator", "candidate.collect", "already the candidate", run="rare")
    client.assert_rejected("curator", "candidate.collect", "no run", run="unknown")


def test_draft_without_vault_has_skeleton_and_input_placeholder(client):
    name = client.collect_candidate()
    file = client.call_as("curator", "candidate.case", candidate=name)
    (draft,) = file["cases"]
    assert draft["inputConversation"] == [{"role": "user", "content": INPUT_PLACEHOLDER}]
    assert (draft["metadata"], draft["review"]) == ({"skeleton": ["lookup: ok"]}, "PENDING")
    client.call_as("curator", "candidate.reproduce", candidate=name, agent="a", passed=0, failed=1, trials=1)
    client.assert_rejected("curator", "candidate.clean", "still lacks its input", candidate=name, file=file)


def test_candidate_rejects_skipped_stage_and_wrong_role(client):
    name = client.collect_candidate()
    target, file = {"candidate": name}, make_case_file(make_case(name, "Refund it."))
    client.call_as("approver", "set.create", set="main", purpose="regression")
    client.assert_rejected("curator", "candidate.clean", "must be reproduced next", file=file, **target)
    client.assert_rejected("labeller", "candidate.label", "must be reproduced next", file=file, **target)
    client.assert_rejected("approver", "candidate.approve", "must be reproduced next", **target)
    client.assert_rejected("approver", "set.add", "is not approved", set="main", cases=[name])
    client.assert_rejected("approver", "set.add", "is from production", set="main", file=file)
    client.assert_rejected("labeller", "candidate.case", "requires the role curator", **target)
    client.assert_rejected("admin", "candidate.case", "needs the role", **target)
    client.assert_rejected("curator", "candidate.approve", "needs the role approver", **target)

    client.call_as("curator", "candidate.reproduce", agent="a", passed=0, failed=1, trials=1, **target)
    client.call_as("curator", "candidate.clean", file=file, **target)
    client.assert_rejected(
        "labeller",
        "candidate.label",
        "cannot change the input",
        file=make_case_file(make_case(name, "Other")),
        **target,
    )
    client.assert_rejected(
        "labeller",
        "candidate.label",
        "no check",
        file=make_case_file(make_case(name, "Refund it.", None)),
        **target,
    )
    old_revision = client.call_as("labeller", "candidate.label", "Both", file=file, **target)["history"][-1][
        "index"
    ]
    client.assert_rejected("approver", "candidate.approve", "someone else must approve", "both", **target)
    client.call_as("labeller", "candidate.label", file=file, **target)
    client.assert_rejected("approver", "candidate.approve", "someone else must approve", "both", **target)
    client.assert_rejected("approver", "candidate.approve", "has changed", revision=old_revision, **target)
    client.call_as("approver", "candidate.approve", **target)
    client.assert_rejected("labeller", "candidate.label", "that stage is final", file=file, **target)
    assert client.call_as("viewer", "set.list")["cases"] == 0


def test_clean_filters_input_without_truncating_it(client):
    long_text = "word " * 5000
    name = client.collect_candidate()
    client.call_as("curator", "candidate.reproduce", candidate=name, agent="a", passed=0, failed=1, trials=1)
    client.call_as(
        "curator",
        "candidate.clean",
        candidate=name,
        file=make_case_file(make_case(name, f"{long_text}me@example.com")),
    )
    (cleaned,) = client.call_as("labeller", "candidate.case", candidate=name)["cases"]
    assert cleaned["inputConversation"][0]["content"].startswith(f"{long_text}[email:p_")


def test_set_version_keeps_cases_and_retirement_reason(client):
    client.create_set("main", "regression", make_case("a"), make_case("bb"))
    client.assert_rejected(
        "approver", "set.retire", "a reason is required", set="main", cases=["a"], reason=" "
    )
    client.call_as("approver", "set.retire", set="main", cases=["a"], reason="the feature is gone")
    client.assert_rejected(
        "approver", "set.add", "also used in", set="main", file=make_case_file(make_case("bb"))
    )
    client.assert_rejected("tester", "set.pin", "no version 3", set="main", version=3)

    def get_retired_reasons(**version):
        cases = client.call_as("tester", "set.pin", set="main", agents=["x"], **version)["cases"]
        return {row["caseId"]: row.get("retiredReason") for row in cases}

    assert get_retired_reasons(version=1) == {"a": None, "bb": None}
    assert get_retired_reasons() == {"a": "the feature is gone", "bb": None}


def test_set_add_separates_held_out_and_open_cases(client):
    client.create_set("dev", "development", make_case("a"))
    client.create_set("choice", "validation", make_case("bb"))
    client.assert_rejected(
        "approver",
        "set.add",
        "has been in dev",
        set="choice",
        file=make_case_file(make_case("renamed", "ask 1")),
    )
    client.assert_rejected(
        "approver", "set.add", "held out in choice", set="dev", source="choice", cases=["bb"]
    )
    client.assert_rejected("tester", "set.pin", "requires the role approver", set="choice")
    client.assert_rejected("curator", "set.pin", "needs the role tester", set="choice", agents=["x"])
    client.assert_rejected(
        "tester", "set.pin", "all of its cases must be run", set="choice", agents=["x"], partial=True
    )
    client.call_as("approver", "set.retire", set="choice", cases=["bb"], reason="seen too often")
    assert client.call_as("approver", "set.add", set="dev", source="choice", cases=["bb"])["cases"] == 2


def test_sealed_set_discloses_only_inputs_and_agreed_feedback(client):
    name = client.create_labelled_candidate()
    client.call_as("approver", "candidate.approve", candidate=name, held_out=True)
    client.assert_rejected("labeller", "candidate.case", "requires the role approver", candidate=name)
    client.create_set(
        "final", "sealed", make_case("must-refuse") | {"tags": ["revealing"], "metadata": {"revealing": 1}}
    )
    client.call_as("approver", "set.add", set="final", cases=[name])
    client.assert_rejected("tester", "sealed.start", "no terms yet", set="final", agent="x")
    client.call_as("approver", "set.seal", set="final", terms={"uses": 3, "feedback": "rate"})
    client.assert_rejected("approver", "set.seal", "is sealed", set="final", terms={"uses": 9})
    client.assert_rejected(
        "approver", "set.add", "is sealed", set="final", file=make_case_file(make_case("more"))
    )
    client.assert_rejected("approver", "set.pin", "cannot be read", set="final")
    client.assert_rejected("approver", "candidate.case", "cannot be read", candidate=name)

    inputs = client.call_as("tester", "sealed.start", set="final", agent="x")
    submission = make_submission(inputs, "the hidden label")  # the second trial is left out
    client.assert_rejected("tester", "sealed.finish", "someone else", "other", **submission)
    client.assert_rejected(
        "tester", "sealed.finish", "more than was asked", **submission | {"trials": submission["trials"] * 2}
    )
    forged_trials = [submission["trials"][0] | {"failure": ["pass", ""]}]
    client.assert_rejected("tester", "sealed.finish", "failure", **submission | {"trials": forged_trials})
    feedback = client.call_as("tester", "sealed.finish", **submission)
    assert (feedback.pop("verdict"), feedback.pop("pass_rate")["estimate"], feedback) == ("FAIL", 0.5, {})
    client.assert_rejected("tester", "sealed.finish", "only once", **submission)

    visible_data = [inputs, client.call_as("viewer", "set.list"), client.call_as("viewer", "candidate.list")]
    logged = json.dumps(
        [client.call_as("auditor", "audit.list", all=True), client.call_as("auditor", "audit.tail")]
    )
    assert "eval.locked" in logged and "Refund it" not in logged
    assert [
        text
        for text in ("hidden label", "must-refuse", "revealing")
        if text in json.dumps(visible_data) + logged
    ] == []


def test_stopping_rule_applies_to_started_use(client):
    client.create_set("final", "sealed", make_case("a"), uses=3)
    first, second = (client.call_as("tester", "sealed.start", set="final", agent="x") for _ in range(2))
    assert client.call_as("tester", "sealed.finish", **make_submission(first, "the hidden label")) == {
        "verdict": "PASS"
    }
    client.assert_rejected("tester", "sealed.finish", "stopping rule", **make_submission(second, "a guess"))
    client.assert_rejected("tester", "sealed.start", "stopping rule", set="final", agent="x")


def test_sealed_finish_rejects_out_of_range_measurements(client):
    limited_case = make_case("a") | {"constraints": [{"type": "MAX_TOKENS", "value": 10}]}
    client.create_set("final", "sealed", limited_case, make_case("bb"), uses=1)
    submission = make_submission(client.call_as("tester", "sealed.start", set="final", agent="a"), "x", "y")
    for measurement in (
        {"latency_ms": -1e308},
        {"trace": {"cost_usd": 1e308}},
        {"trace": {"tokens": 10**400}},
    ):
        trials = [trial | measurement for trial in submission["trials"]]
        client.assert_rejected("tester", "sealed.finish", "tokens or cost", **submission | {"trials": trials})
    assert client.call_as("tester", "sealed.finish", **submission) == {"verdict": "FAIL"}


def test_audit_log_does_not_reveal_sealed_case(client):
    client.create_set("final", "sealed", make_case("a"), uses=1)
    entries = client.call_as("admin", "audit.list", all=True)
    (encrypted_index,) = (entry["index"] for entry in entries if entry["type"] == "record.eval.locked")
    assert "hidden label" not in json.dumps([entries, client.call_as("admin", "set.list")])
    client.assert_rejected("admin", "audit.reveal", "no content", index=encrypted_index, purpose="curiosity")


def test_set_run_reports_agent_crash_to_tester(client):
    client.create_set("final", "sealed", make_case("a"), uses=1)
    result = client.tenant.make_remote_runner("tester").run_command(
        "eval", "set", "run", "final", "--command", "exit 7", code=1
    )
    assert result.stdout.strip() == "FAIL"
    assert "crash: exit code 7" in result.stderr


def test_concurrent_sealed_uses_stay_within_budget(client):
    client.create_set("final", "sealed", make_case("a"), uses=2)
    server, token = client.tenant.server, client.tenant.create_token("tester")
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: server.post_api("sealed.start", token, set="final", agent="x"), range(8))
    assert sorted(reply.status_code for reply in replies) == [200] * 2 + [409] * 6
    assert client.call_as("viewer", "set.list")["status"] == "spent"


def test_expose_turns_sealed_set_into_validation_set(client):
    client.create_set("final", "sealed", make_case("a"), uses=2)
    inputs = client.call_as("tester", "sealed.start", set="final", agent="x")
    assert client.call_as("viewer", "eval.health")["sets"] == {"sealed": 1}
    client.call_as("approver", "set.expose", set="final", reason=f"used for a fix {MARKUP}")
    assert client.call_as("viewer", "eval.health")["sets"] == {"validation": 1}
    client.assert_rejected("tester", "sealed.finish", "is a validation set", **make_submission(inputs, "x"))
    client.assert_rejected(
        "approver", "set.seal", "it must have cases and the purpose `sealed`", set="final", terms={}
    )
    assert client.call_as("approver", "set.pin", set="final")["cases"][0]["name"] == "a"
    with closing(sign_in_client(client.tenant, "viewer")) as reader:
        assert "Validation exposed" in reader.get_page("sets").text
        assert f"No longer sealed. used for a fix {MARKUP}" in reader.get_page("sets/final").text


def test_erase_person_erases_cases_made_from_their_runs(client):
    trace_id = os.urandom(16)
    name, other = client.create_labelled_candidate(trace_id=trace_id), client.collect_candidate("run-2")
    client.call_as("approver", "candidate.approve", candidate=name)
    client.tenant.send_requests(make_run_traces("run-1", trace_id, person="departed@example.com"))
    for dry_run in (True, False):
        receipt = client.call_as(
            "admin", "audit.erase", person="departed@example.com", reason="asked", dry_run=dry_run
        )
        assert (receipt["candidates"], receipt["cases"]) == (1, [name])
    assert client.call_as("viewer", "candidate.list")["id"] == other


def test_erase_by_trace_erases_case_unless_under_legal_hold(client):
    trace_id = os.urandom(16)
    name, other = client.create_labelled_candidate(trace_id=trace_id), client.collect_candidate("run-2")
    client.call_as("approver", "candidate.approve", candidate=name)
    client.create_set("main", "regression", make_case("a"))
    client.call_as("approver", "set.add", set="main", cases=[name])
    erase_arguments = {"run": trace_id.hex(), "reason": "asked"}
    assert client.call_as("admin", "audit.erase", dry_run=True, **erase_arguments)["cases"] == [name]

    hold = client.call_as("admin", "audit.hold", run=name, reason="a dispute")["hold"]
    receipt = client.call_as("admin", "audit.erase", dry_run=False, **erase_arguments)
    assert (receipt["cases"], receipt["holds"]) == ([], [hold])
    client.call_as("admin", "audit.release", hold=hold)
    assert client.call_as("admin", "audit.erase", dry_run=False, **erase_arguments)["cases"] == [name]

    assert client.call_as("viewer", "candidate.list")["id"] == other
    assert [row["caseId"] for row in client.call_as("tester", "set.pin", set="main")["cases"]] == ["a"]
    entries = client.tenant.call_operation("audit.list", all=True)
    assert [entry["body"] is None for entry in entries if entry["type"] == "record.eval.locked"] == [
        True,
        True,
        False,
    ]
    assert "run-1" not in json.dumps(entries)


def test_health_reports_coverage_false_alarms_flaky_cases_and_proposals(client):
    name = client.create_labelled_candidate()
    client.tenant.send_requests(make_traces(*make_run_spans("run-2", "failure", "pay")))
    client.call_as("approver", "candidate.approve", candidate=name)
    client.create_set("hard", "capability", make_case("easy"), make_case("shaky"))
    assert client.call_as("viewer", "eval.health")["caught"] == 0
    client.call_as("approver", "set.create", set="main", purpose="regression")
    client.call_as("approver", "set.add", set="main", cases=[name])
    for _ in range(EXPOSURE_USE_COUNT):
        client.call_as("tester", "set.pin", set="hard", agents=["agent"])
    for _ in range(SATURATION_RESULT_COUNT):
        result_index = client.record_result("hard@1", easy=["right", "right"], shaky=["right", "wrong"])
    client.call_as("approver", "eval.dismiss", result=result_index, reason="the case is noisy")
    client.assert_rejected(
        "approver",
        "eval.dismiss",
        "is not a failure",
        result=client.record_result("other", a=["right"]),
        reason="x",
    )

    health = client.call_as("viewer", "eval.health")
    assert [health[key] for key in ("caught", "incidents", "false_alarms", "alarms", "results")] == [
        1,
        2,
        1,
        5,
        6,
    ]
    assert health["flaky"] == [{"suite": "hard", "case_id": "shaky", "mixed": 5, "repeated": 5}]
    actions = {row["case_id"]: row["action"] for row in health["proposals"]}
    assert actions == {"easy": "move to regression", "shaky": "retire"}
    with closing(sign_in_client(client.tenant, "viewer")) as reader:
        assert "Move to regression: easy" in reader.get_page("harness?period=all").text
        assert "hard@1" in reader.get_page("sets/hard").text


def test_canary_fails_on_regression_but_not_on_changed_task_mix(client):
    def send_runs(version, family, successes, failures):
        outcomes = ["success"] * successes + ["failure"] * failures
        labels = {"spanledger.task.family": family}
        spans = [
            make_run_spans(f"{version}{family}{n}", outcome, **labels)[1]
            for n, outcome in enumerate(outcomes)
        ]
        client.tenant.send_requests(make_traces(*spans, resource={"service.version": version}))

    send_runs("1", "easy", 90, 0), send_runs("1", "hard", 5, 5)
    send_runs("2", "easy", 10, 0), send_runs("2", "hard", 20, 20)
    send_runs("3", "easy", 20, 10)
    verdicts = [
        client.call_as("tester", "canary.check", baseline="1", candidate=new)["verdict"] for new in "234"
    ]
    assert verdicts == ["INCONCLUSIVE", "FAIL", "INCONCLUSIVE"]
    assert "regressed by 33.3 points" in client.tenant.get_output("eval", "canary", "1", "3", code=1)


def test_console_review_escapes_case_and_enforces_roles(client):
    name = client.create_labelled_candidate(f"Refund it. {MARKUP}")
    with closing(sign_in_client(client.tenant, "viewer")) as viewer:
        assert name in viewer.get_page("review").text
        assert "Refund it" not in viewer.get_page(f"review/{name}").text
        assert viewer.submit_form(f"review/{name}/approve").status_code == 403
    with closing(sign_in_client(client.tenant, "approver")) as approver:
        assert MARKUP in approver.get_page(f"review/{name}").text
        assert approver.submit_form(f"review/{name}/approve", revision=1).status_code == 409
        assert approver.submit_form(f"review/{name}/approve", held_out="on").status_code == 200
        other = client.collect_candidate("run-2")
        approver.submit_form(f"review/{other}/reject", reason="a duplicate")
    stages = [(row["stage"], row["held_out"]) for row in client.call_as("viewer", "candidate.list")]
    assert stages == [("approved", True), ("rejected", False)]
