"""Times the operations that read runs, reports and the log: each command, then its routes and pages."""

from pathlib import Path

from benchmarks.tour.store import PopulatedStore
from benchmarks.tour.timer import REASON, OperationTimer
from spanledger_analysis.reports import REPORTS
from spanledger_cli.demo.fleet import BASELINE_VERSION, REGRESSED_SERVICE, REGRESSED_VERSION
from spanledger_server.auth.roles import Role

VERSIONS = {"baseline": BASELINE_VERSION, "candidate": REGRESSED_VERSION}
SQL_QUERY = "SELECT SpanName, count(), avg(Duration) FROM otel_traces GROUP BY 1"


def time_reports(timer: OperationTimer, store: PopulatedStore) -> None:
    timer.time_command("report", "usage", "--by", "model", note="usage")
    timer.time_command("report", "completeness", note="completeness")
    timer.time_api("report.list")
    timer.time_page("")
    timer.time_page("reports")
    timer.time_page("runs")
    timer.time_page("compare", **VERSIONS)
    timer.time_page("refine", page="runs", filter="service", value=REGRESSED_SERVICE)
    for name in (*REPORTS, "completeness"):
        timer.time_api("report", name=name, note=name, **VERSIONS if name == "compare" else {})
        timer.time_page(f"reports/{name}", note=name if name in REPORTS else "")

    timer.time_command("sql", SQL_QUERY)
    timer.time_api("sql", query=SQL_QUERY)
    timer.time_request("GET", "/", Role.SQL, params={"query": SQL_QUERY})
    timer.time_request("POST", "/", Role.SQL, content=SQL_QUERY)
    timer.time_api("span.list", traces=[store.trace_id])


def time_failures(timer: OperationTimer, store: PopulatedStore) -> None:
    run = store.failed_runs[0]
    timer.time_command("failure clusters")
    timer.time_api("failure.clusters")
    timer.time_command("failure list")
    timer.time_api("failure.list")
    timer.time_page("failures")
    timer.time_command("failure show", run)
    timer.time_api("failure.show", run=run)
    timer.time_command("failure label", run, "permission")
    timer.time_api("failure.label", run=run, labels=[{"failure_class": "verifier", "confidence": 1}])
    timer.time_form(f"label?run={run}", class0="permission")

    timer.time_command("alert check", expected_exit_code=1)
    timer.time_api("alert.check", verify=True, note="with verify")
    timer.time_command("alert list")
    timer.time_api("alert.list")
    timer.time_page("alerts")


def time_runs(timer: OperationTimer, store: PopulatedStore) -> None:
    run = store.failed_runs[0]
    timer.time_command("run list")
    timer.time_command("run list", "--from", "2h", note="of two hours")
    timer.time_api("run.list")
    timer.time_command("run show", run)
    timer.time_api("run.show", run=run)
    timer.time_page(f"runs/{run}")
    timer.time_page("run", id=run)
    timer.time_command("audit effects")
    timer.time_command("audit effects", "--run", run, note="of a run")
    timer.time_command("audit effects", "--target", "https://shop.example.com/orders/101", note="on a target")
    timer.time_api("audit.effects")
    timer.time_command("audit check", expected_exit_code=1)
    timer.time_command("audit check", "--run", run, note="of a run")
    timer.time_api("audit.check")
    timer.time_api("audit.rules")
    timer.time_page("findings")
    timer.time_form("findings")


def time_log_queries(timer: OperationTimer, store: PopulatedStore) -> None:
    timer.time_command("audit list")
    timer.time_command("audit list", "--run", store.failed_runs[0], note="of a run")
    timer.time_command("audit list", "--actor", "ops-agent-1", note="of an actor")
    timer.time_api("audit.list")
    timer.time_command("audit tail")
    timer.time_api("audit.tail")
    timer.time_command("audit reveal", "--run", store.run_with_content, "--purpose", REASON)
    timer.time_api("audit.reveal", run=store.run_with_content, purpose=REASON)
    (usage_row, *_) = timer.time_api(
        "report", name="usage", by="actor", service="analyst-agent", note="usage"
    )
    timer.time_api("audit.reveal_pseudonym", pseudonym=usage_row["actor"], purpose=REASON)
    timer.time_page("audit")


def time_proofs(timer: OperationTimer, store: PopulatedStore, directory: Path) -> None:
    run = store.failed_runs[0]
    export_directory, proof_path = directory / "export", directory / "proof.json"
    key = timer.time_command("audit key").strip()
    timer.time_api("audit.key")
    timer.time_command("audit checkpoint")
    timer.time_api("audit.checkpoint")
    timer.time_page("audit/checkpoint")
    timer.time_command("audit verify")
    timer.time_api("audit.verify")
    timer.time_form("audit")
    timer.time_command("audit export", export_directory)
    timer.time_command("audit export", export_directory, note="again")
    timer.time_api("audit.export")
    timer.time_api("audit.note_copy", kind="export", destination=str(export_directory), size=1)
    timer.time_command("audit verify", export_directory, "--key", key, note="of an export")
    timer.time_command("audit prove", "--run", run, "--output", proof_path, note="of a run")
    event_id = timer.time_api("audit.list", run=run, note="of a run")[-1]["event_id"]
    timer.time_command("audit prove", "--event", event_id, note="of an event")
    timer.time_api("audit.prove", run=run)
    timer.time_page("proof", run=run)
    timer.time_command("audit verify", proof_path, "--key", key, note="of a proof")
