"""Times the eval harness, and the curation of production runs into case sets, by command and by API."""

import json
from pathlib import Path

from benchmarks.tour.queries import VERSIONS
from benchmarks.tour.store import PopulatedStore
from benchmarks.tour.timer import REASON, OperationTimer
from spanledger_cli.demo.fleet import REGRESSED_SERVICE
from spanledger_server.auth.roles import Role

EXAMPLE_DIRECTORY = Path(__file__).resolve().parents[2] / "examples" / "evals"
SUITE_PATH = EXAMPLE_DIRECTORY / "refunds.yaml"
GOOD_AGENT_OPTIONS, BROKEN_AGENT_OPTIONS = (
    ("--python", f"{EXAMPLE_DIRECTORY / 'agent.py'}:{name}") for name in ("good", "broken")
)


def time_harness(timer: OperationTimer, store: PopulatedStore, directory: Path) -> None:
    good_path, broken_path, labels_path, cases_path = (
        directory / f"{name}.json" for name in ("good", "broken", "labels", "scored")
    )
    timer.time_command(
        "eval run",
        SUITE_PATH,
        *GOOD_AGENT_OPTIONS,
        "--report-json",
        good_path,
        "--record",
        directory / "recorded",
    )
    timer.time_command(
        "eval run",
        SUITE_PATH,
        *BROKEN_AGENT_OPTIONS,
        "--report-json",
        broken_path,
        "--audit",
        expected_exit_code=1,
    )
    timer.time_command("eval baseline", good_path, directory / "baseline.json")
    timer.time_command("eval compare", good_path, broken_path, expected_exit_code=1)
    timer.time_command("eval drift", directory / "recorded", directory / "recorded")
    timer.time_command("eval generate", SUITE_PATH, "--variants", 2, "--out", directory / "variants.yaml")
    timer.time_command("eval schema")
    labels_path.write_text(json.dumps({"labels": [{"caseId": "refund", "passed": True}]}))
    timer.time_command("eval agreement", good_path, labels_path, "--min", 0)

    run, task = store.failed_runs[0], "bug-fix-101"
    cases_path.write_text(
        json.dumps(_build_failing_case(task, constraints=[{"type": "MAX_TOOL_CALLS", "value": 1}]))
    )
    timer.time_command("eval score", cases_path, "--service", REGRESSED_SERVICE, expected_exit_code=1)
    timer.time_api("eval.traces", tasks=[task])
    timer.time_api("eval.traces", run=run, note="of a run")
    timer.time_api("eval.reveal", run=store.run_with_content, purpose=REASON)

    timer.time_command("eval results")
    (result_entry,) = timer.time_api("eval.results")
    (recorded_index,) = timer.time_api("eval.record", result=result_entry["result"])
    timer.time_command("eval dismiss", result_entry["index"], "--reason", REASON)
    timer.time_api("eval.dismiss", result=recorded_index, reason=REASON)
    timer.time_page("evals")
    timer.time_page(f"evals/{recorded_index}")

    timer.time_command("eval canary", *VERSIONS.values(), expected_exit_code=1)
    timer.time_api("canary.check", **VERSIONS)
    timer.time_api("canary.list")
    timer.time_command("eval health")
    timer.time_api("eval.health")
    timer.time_page("harness")


def time_curation_commands(timer: OperationTimer, directory: Path) -> None:
    approved_id, rejected_id = (
        row["id"] for row in timer.time_json_command("eval candidate collect", "--limit", 2, "--failures", 2)
    )
    case_path = directory / "case.json"
    case_path.write_text(json.dumps(_build_failing_case(approved_id, expectedOutput="refunded")))
    timer.time_command("eval candidate list")
    timer.time_command("eval candidate show", approved_id, "--purpose", REASON)
    timer.time_command(
        "eval candidate reproduce", approved_id, case_path, *GOOD_AGENT_OPTIONS, "--repeats", 1
    )
    timer.time_command("eval candidate clean", approved_id, case_path)
    timer.time_command("eval candidate label", approved_id, case_path)
    approver_options = ("--server", timer.server.console_url, "--token", timer.tokens[Role.APPROVER])
    timer.time_command("eval candidate approve", approved_id, *approver_options)
    timer.time_command("eval candidate reject", rejected_id, "--reason", REASON)

    timer.time_command("eval set create", "open", "--purpose", "regression")
    timer.time_command("eval set add", "open", approved_id)
    timer.time_command("eval set list")
    timer.time_command("eval set show", "open")
    timer.time_command("eval set export", "open")
    timer.time_command("eval set retire", "open", approved_id, "--reason", REASON)
    timer.time_api("set.create", set="final", purpose="sealed")
    timer.time_command("eval set add", "final", "--file", SUITE_PATH)
    timer.time_command("eval set seal", "final")
    timer.time_command("eval set run", "final", *GOOD_AGENT_OPTIONS)
    timer.time_command("eval set expose", "final", "--reason", REASON)


def time_curation_requests(timer: OperationTimer) -> None:
    candidate_ids = [row["id"] for row in timer.time_api("candidate.collect", limit=4, failures=4)]
    approved_id, page_approved_id, rejected_id, page_rejected_id = candidate_ids
    timer.time_api("candidate.list")
    timer.time_page("review")
    for candidate in (approved_id, page_approved_id):
        case_file = _build_failing_case(candidate, expectedOutput="refunded")
        timer.time_api("candidate.case", candidate=candidate, purpose=REASON)
        timer.time_api(
            "candidate.reproduce", candidate=candidate, agent="example", passed=0, failed=1, trials=1
        )
        timer.time_api("candidate.clean", candidate=candidate, file=case_file)
        timer.time_api("candidate.label", candidate=candidate, file=case_file)
    timer.time_page(f"review/{approved_id}")
    timer.time_api("candidate.approve", candidate=approved_id)
    timer.time_form(f"review/{page_approved_id}/approve", Role.APPROVER)
    timer.time_api("candidate.reject", candidate=rejected_id, reason=REASON)
    timer.time_form(f"review/{page_rejected_id}/reject", Role.APPROVER, reason=REASON)

    timer.time_api("set.add", set="open", cases=[approved_id])
    timer.time_api("set.list")
    timer.time_api("set.pin", set="open")
    timer.time_page("sets")
    timer.time_page("sets/open")
    timer.time_api("set.retire", set="open", cases=[approved_id], reason=REASON)
    timer.time_api("set.create", set="last", purpose="sealed")
    timer.time_api("set.add", set="last", file=_build_failing_case("hidden", expectedOutput="refunded"))
    timer.time_api("set.seal", set="last", terms={})
    (sealed_use,) = timer.time_api("sealed.start", set="last", agent="example")
    trials = [{"case_id": case["caseId"], "output": "", "trace": {}} for case in sealed_use["suite"]["cases"]]
    timer.time_api("sealed.finish", set="last", use=sealed_use["use"], trials=trials)
    timer.time_api("set.expose", set="last", reason=REASON)


def _build_failing_case(name: str, **checks: object) -> dict[str, object]:
    """Build a case file with one case, which the example agent fails because of `checks`."""
    return {
        "cases": [
            {"caseId": name, "inputConversation": [{"role": "user", "content": f"Hello, {name}."}], **checks}
        ]
    }
