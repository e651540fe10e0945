"""The workflow of docs/evals-loop.md, from a failure in production to a release."""

import json
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support import shop_agent
from tests.support.server import build_environment
from tests.support.stored import find_text_locations

BROKEN_AGENT, FIXED_AGENT = (
    ("--python", f"{shop_agent.__file__}:{name}") for name in ("run_broken_version", "run_fixed_version")
)
EMAIL, KEY, NAME = "canary.person@example.com", "sk-canary0123456789abcdef", "Canary Nameling"
FILTERED_TEXTS = (EMAIL, KEY, shop_agent.CUSTOMER, shop_agent.CARD_TOKEN)
COMPLAINT = f"I am {NAME}, {EMAIL}, key {KEY}. Refund B-7, the teapot arrived in pieces."
HIDDEN_CHECK = "order B-900 cannot be refunded"


def run_in_production(server, version, requests):
    subprocess.run(
        [sys.executable, shop_agent.__file__, version],
        input="\n".join(requests),
        env=build_environment(
            OTEL_EXPORTER_OTLP_ENDPOINT=server.http,
            OTEL_RESOURCE_ATTRIBUTES=f"service.name=shop,service.version={version}",
        ),
        text=True,
        check=True,
    )


def test_eval_loop_turns_production_failure_into_case_and_releases_fix(ledger, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # the agent imports the example
    ledger.write_settings('[tenants.default.privacy]\nvault = "all"\n')
    with ledger.start_server() as server:
        roles = ("curator", "labeller", "approver", "tester", "auditor")
        curator, labeller, approver, tester, auditor = (
            server.make_remote_runner(server.create_token(role, subject=f"{role}@example.org"))
            for role in roles
        )
        ordinary_requests = [f"Please refund A-{number}." for number in range(100)]
        run_in_production(server, "1.0", [COMPLAINT, *ordinary_requests])

        # The failure becomes a reviewed case.
        candidates = curator.run_json("eval", "candidate", "collect", "--limit", 3)
        assert [candidate["origin"]["source"] == "success" for candidate in candidates] == [False, True, True]
        case_id, run_id = candidates[0]["id"], candidates[0]["origin"]["run"]
        draft_path, labelled_path = tmp_path / "draft.yaml", tmp_path / "labelled.yaml"
        curator.run_command(
            "eval", "candidate", "show", case_id, "--purpose", "incident 12", "--out", draft_path
        )
        assert "teapot" in draft_path.read_text()
        assert [canary for canary in FILTERED_TEXTS if canary in draft_path.read_text()] == []
        rejected_result = curator.run_command(
            "eval", "candidate", "reproduce", case_id, draft_path, *FIXED_AGENT, "--repeats", 1, code=1
        )
        assert "is not reproduced" in rejected_result.stderr
        curator.run_command(
            "eval", "candidate", "reproduce", case_id, draft_path, *BROKEN_AGENT, "--repeats", 1
        )
        draft_path.write_text(draft_path.read_text().replace(NAME, "a customer"))
        curator.run_command("eval", "candidate", "clean", case_id, draft_path)

        file = yaml.safe_load(labeller.get_output("eval", "candidate", "show", case_id))
        file["cases"][0] |= {
            "expectedOutput": "cannot be refunded",
            "referenceSolution": "Look, then decline.",
        }
        labelled_path.write_text(yaml.safe_dump(file))
        labeller.run_command("eval", "candidate", "label", case_id, labelled_path)
        approver.run_command("eval", "candidate", "approve", case_id)
        approver.run_command("eval", "set", "create", "incidents", "--purpose", "regression")
        approver.run_command("eval", "set", "add", "incidents", case_id)

        exported_path = tmp_path / "cases" / "incidents.yaml"
        tester.run_command("eval", "set", "export", "incidents@1", "--out", exported_path)
        assert [
            canary for canary in (*FILTERED_TEXTS, "Nameling") if canary in exported_path.read_text()
        ] == []
        (case,) = yaml.safe_load(exported_path.read_text())["cases"]
        assert (case["sourceRun"], case["priority"]) == (run_id, "P0")
        assert case["environmentDigest"].startswith("sha256:")
        assert case["referenceSolution"] == "Look, then decline."

        # The broken agent fails it, and the fixed one passes.
        assert "the outcome is failure" in tester.get_output(
            "eval", "run", exported_path, *BROKEN_AGENT, code=1
        )
        (report,) = tester.run_json("eval", "run", "--set", "incidents", *FIXED_AGENT)
        assert (report["suite"], report["verdict"]) == ("incidents@1", "PASS")

        # The sealed set runs once.
        sealed_path = tmp_path / "final.json"
        conversation = [{"role": "user", "content": "Money back for B-900, please."}]
        sealed_path.write_text(
            json.dumps(
                {
                    "cases": [
                        {"caseId": "x", "inputConversation": conversation, "expectedOutput": HIDDEN_CHECK}
                    ]
                }
            )
        )
        approver.run_command("eval", "set", "create", "final", "--purpose", "sealed")
        approver.run_command("eval", "set", "add", "final", "--file", sealed_path)
        approver.run_command("eval", "set", "seal", "final", "--uses", 1, "--stop", "budget")
        assert tester.run_json("eval", "set", "run", "final", *FIXED_AGENT) == [{"verdict": "PASS"}]
        assert "is spent" in tester.run_command("eval", "set", "run", "final", *FIXED_AGENT, code=1).stderr

        # The canary passes.
        run_in_production(server, "1.1", [COMPLAINT, *ordinary_requests])
        assert tester.get_output("eval", "canary", "1.0", "1.1").endswith("PASS")
        assert "1 of 1 cluster" in tester.get_output("eval", "health")

        # The signed checkpoint covers every step, and no step reveals content.
        entries = auditor.run_json("audit", "list", "--all")
        steps = [
            (entry["body"]["step"], entry["actor"].partition("@")[0])
            for entry in entries
            if entry["type"] == "record.eval.step"
        ]
        assert steps == [
            *((step, "curator") for step in ("collected", "collected", "collected", "reproduced", "cleaned")),
            ("labelled", "labeller"),
            *((step, "approver") for step in ("approved", "created", "added")),
            *[("used", "tester")] * 2,
            *((step, "approver") for step in ("created", "added", "sealed")),
            *((step, "tester") for step in ("used", "scored", "checked")),
        ]
        assert [entry["body"]["purpose"] for entry in entries if entry["type"] == "access.reveal"] == [
            "incident 12"
        ]
        assert sum(entry["type"] == "record.eval.result" for entry in entries) == 1
        export_directory, key = server.path / "export", server.call_operation("audit.key")[0]["key"]
        auditor.run_command("audit", "export", export_directory)
        (verdict,) = ledger.run_json("audit", "verify", export_directory, "--key", key)
        assert verdict["status"] == "ok"
        assert verdict["intact"] == verdict["size"] > entries[-1]["index"]
        private_texts = (KEY, EMAIL, NAME, "teapot", "then decline", "cannot be refunded", "B-900")
        assert find_text_locations(server, *private_texts) == set()
        assert any(location.startswith("export") for location in find_text_locations(server, "incident 12"))

        # Erasing the run also erases its case.
        erase_output = ledger.get_output("audit", "erase", "--run", run_id, "--reason", "request 9", "--yes")
        assert f"delete their files too: {case_id}" in erase_output
        assert "its run was erased" in tester.get_output("eval", "set", "show", "incidents")
        assert server.call_operation("audit.verify")[0]["status"] == "ok"
