"""Times the administrative operations: access control, ingest, backups, erasure and retention."""

import time
from base64 import b64encode
from pathlib import Path

from benchmarks.support.workload import Workload
from benchmarks.tour.store import PopulatedStore
from benchmarks.tour.timer import PAGE_PATH_PREFIX, REASON, OperationTimer
from spanledger_collector.records import Encoding, Signal
from spanledger_server.auth.roles import Role


def time_access(timer: OperationTimer) -> None:
    timer.time_command("tenant create", "second")
    timer.time_api("tenant.create", name="third")
    timer.time_command("tenant list")
    timer.time_api("tenant.list")
    timer.time_command("token revoke", timer.time_command("token create", "--role", "viewer").strip())
    timer.time_api("token.revoke", token=timer.time_api("token.create", role="viewer")[0]["token"])
    timer.time_command("token list")
    timer.time_api("token.list")

    timer.time_command("console")
    timer.time_request("GET", timer.time_api("console.link")[0]["path"], None)
    timer.time_request("POST", "/sign-in", None, data={"token": timer.tokens[Role.VIEWER]})
    timer.time_request("GET", "/", None, headers={"accept": "text/html"}, note="in a browser")
    timer.time_request("GET", PAGE_PATH_PREFIX.rstrip("/"), None)
    timer.time_request("GET", PAGE_PATH_PREFIX + "nowhere", Role.VIEWER, expected_error_status=404)
    timer.time_request("GET", "/static/console.js", None)
    timer.time_request("POST", "/sign-out", None)


def time_ingest(timer: OperationTimer, directory: Path) -> None:
    for path in ("/healthz", "/readyz", "/metrics", "/ping"):
        timer.time_request("GET", path, None)
    timer.time_command("status")
    timer.time_api("status")
    timer.time_command("connect", "codex")
    timer.time_page("connect")
    timer.time_api("intake.address")
    timer.time_api("ingest.limits")
    file_payload, api_payload = Workload(2).generate_payloads(2)
    (directory / "spans.pb").write_bytes(file_payload)
    timer.time_command("ingest", directory / "spans.pb")
    timer.time_api("ingest", requests=[(Signal.TRACES, Encoding.PROTOBUF, b64encode(api_payload).decode())])
    timer.time_command("spool retry")
    timer.time_api("spool.retry")
    timer.time_command("summaries rebuild")
    timer.time_api("report.rebuild")


def time_backup_and_key_rotation(timer: OperationTimer, directory: Path) -> None:
    backup_directory, export_directory = directory / "backup", directory / "latest"
    timer.time_command("backup", backup_directory, "--tenant", "default")
    timer.server.run_command("audit", "export", str(export_directory))
    timer.time_command(
        "restore", backup_directory, "--export", export_directory, "--data-dir", directory / "restored"
    )
    timer.time_command("audit rotate-key", "--yes")
    timer.time_api("audit.rotate_key")


def time_erasure(timer: OperationTimer, store: PopulatedStore) -> None:
    first_run, second_run, *_ = store.failed_runs
    timer.time_command("audit hold", "--run", first_run, "--reason", REASON)
    (hold,) = timer.time_api("audit.hold", run=second_run, reason=REASON)
    timer.time_command("audit holds")
    timer.time_api("audit.holds")
    timer.time_command("audit release", "--run", first_run)
    timer.time_api("audit.release", hold=hold["hold"])
    receipts = [
        *timer.time_json_command(
            "audit erase", "--run", first_run, "--reason", REASON, "--yes", note="of a run"
        ),
        *timer.time_api("audit.erase", run=second_run, reason=REASON, note="of a run"),
        *timer.time_json_command(
            "audit erase", "--person", "on-call@example.com", "--reason", REASON, "--yes", note="of a person"
        ),
    ]
    _check_deleted(receipts)
    timer.time_command("audit sweep")
    timer.time_api("audit.sweep")
    timer.time_command("report", "usage", note="usage, after erasures")


def time_retirement(timer: OperationTimer, store: PopulatedStore) -> None:
    """Retire the older half of the log through the API, and the rest with the command."""
    timer.time_command("retention show")
    timer.time_api("retention.show")
    timer.time_api("retention.set", periods={"audit": int(time.time() - store.midpoint_time)})
    (api_receipt,) = timer.time_api("audit.retire")
    timer.time_command("retention set", "--audit", "1s", "--yes")
    _check_deleted([api_receipt, *timer.time_json_command("audit retire", "--yes")])
    timer.time_api("audit.retirements")
    timer.time_command("audit verify", note="after retirements")


def _check_deleted(receipts: list[dict[str, object]]) -> None:
    if not all(receipt["records"] for receipt in receipts):
        raise RuntimeError(f"a timed deletion removed no records, so its timing is invalid: {receipts}")
