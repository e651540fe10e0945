"""Signs each finding into the log once, from where the SIEM feed reads it.

The cursor in state/findings/TENANT.json passes an entry only once that entry is due and the findings of its
run are signed. A restart therefore loses no pending check.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable

from spanledger_audit.evidence.checks.findings import Finding
from spanledger_audit.log import AuditLog
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_server.consumers.steps import CHECK_BATCH_SIZE, CheckStep, StepExecutor
from spanledger_server.data_directory import DataDir
from spanledger_server.siem.feed import FINDING_KIND
from spanledger_server.state_envelope import load_state, save_state
from spanledger_server.tenants import TenantManager

CHECKER_SUBJECT = "spanledger"
# An entry is due after this delay. An approval can arrive after its effect, and a finding is irrevocable.
CHECK_DELAY_NANOSECONDS = 60 * NS_PER_SECOND


class FindingsRecorder:
    """Never uses ClickHouse. Between full batches it calls `wait_until_idle`, which gives ingest priority."""

    def __init__(
        self,
        data_dir: DataDir,
        tenants: TenantManager,
        executor: StepExecutor,
        wait_until_idle: Callable[[], None],
    ) -> None:
        self._data_dir = data_dir
        self._tenants = tenants
        self._executor = executor
        self._wait_until_idle = wait_until_idle
        self._cursors: dict[str, int] = {}  # by tenant, the index of the first unchecked entry
        self._lock = threading.Lock()  # the log consumer and a retirement can both check runs

    def check_runs_until(
        self,
        tenant: str,
        received_until: int,
        *,
        skip_passed_entries: bool = False,
        time_limit_seconds: float = math.inf,
    ) -> bool:
        """Sign the findings of the unchecked entries received up to `received_until`, in nanoseconds.

        Returns False if `time_limit_seconds` ended the work early. See CheckStep for `skip_passed_entries`.
        """
        deadline = time.monotonic() + time_limit_seconds
        while time.monotonic() < deadline:
            with self._lock:
                entry_count = self._check_batch(tenant, received_until, skip_passed_entries)
            if not entry_count:
                return True
            if entry_count == CHECK_BATCH_SIZE:
                self._wait_until_idle()
        return False

    def _check_batch(self, tenant: str, received_until: int, skip_passed_entries: bool) -> int:
        """Check the next batch, and return its number of entries."""
        log = self._tenants.get_log(tenant)
        cursor_path = self._data_dir.state_directory / "findings" / f"{tenant}.json"
        origin = _list_origins(log)[-1]
        if tenant not in self._cursors:
            saved_origin, saved_index = load_state(cursor_path, tuple[str, int]) or (origin, 0)
            self._cursors[tenant] = saved_index if saved_origin == origin else 0  # a restore changes it
        start_index = self._cursors[tenant]
        if start_index >= log.size or not _is_due(log, start_index, received_until):
            return 0
        log_directory = self._data_dir.logs_directory / tenant
        result = self._executor.run_check_step(
            CheckStep(tenant, log_directory, log.secrets, start_index, received_until, skip_passed_entries)
        )
        _sign_findings(log, result.findings, result.stop_index)
        save_state(cursor_path, (origin, result.stop_index))
        self._cursors[tenant] = result.stop_index
        return result.stop_index - start_index


def _list_origins(log: AuditLog) -> list[str]:
    return [entry.control.key.partition("+")[0] for entry in log.log_state.key_entries]


def _is_due(log: AuditLog, index: int, received_until: int) -> bool:
    """A missing entry counts as due, so that it does not block the checks of the later ones."""
    entries = log.reader.iter_entries(start=index, stop=index + 1)
    return all(entry.received <= received_until for entry in entries)


def _sign_findings(log: AuditLog, findings: Iterable[Finding], stop_index: int) -> None:
    """Append those of `findings` that are new, and whose first citation of `log` is below `stop_index`.

    Each collector signs the findings that cite its own log, and lists only those citations. An
    `unjudged` effect is signed with its reason, and does not extend its run's retention.
    """
    origins = _list_origins(log)
    due_findings = []
    for finding in findings:
        indexes = [citation.position for citation in finding.records if citation.origin in origins]
        if indexes and indexes[0] < stop_index:
            due_findings.append((finding, indexes))
    if not due_findings:
        return
    records = log.reader.iter_records(FINDING_KIND, start=min(indexes[0] for _, indexes in due_findings))
    signed_keys = {
        (body["kind"], body["rule"], body["indexes"][0]) for record in records if (body := record.body)
    }
    for finding, indexes in due_findings:
        key = (finding.kind, finding.rule, indexes[0])
        with log.lock_writes():
            # The run may have been erased since the step read it.
            if key not in signed_keys and not log.is_erased(finding.run_id):
                signed_keys.add(key)
                body = {"kind": finding.kind, "rule": finding.rule, "indexes": indexes}
                if finding.reason:
                    body["reason"] = finding.reason
                else:
                    log.extend_retention(finding.run_id, "finding", by=CHECKER_SUBJECT)
                log.append_record(FINDING_KIND, body, by=CHECKER_SUBJECT, run=finding.run_id)
