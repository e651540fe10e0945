"""Records a coding task with the helpers, from the first policy decision to the commit.

The model and the reviewer are scripted. The edit, the test and the release really run, in a temporary
directory.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from opentelemetry.sdk.resources import Resource

from spanledger_semconv.recorder import Recorder, Run

BUGGY_SOURCE = "def add(a, b):\n    return a - b\n"
FIXED_SOURCE = "def add(a, b):\n    return a + b\n"
TEST_SCRIPT = "from calc import add; assert add(2, 3) == 5"
POLICY = {"write_file": "allow", "publish": "require_approval"}


def compute_version(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def run_tests(run: Run, source_path: Path) -> bool:
    process = subprocess.run(
        [sys.executable, "-B", "-c", TEST_SCRIPT], cwd=source_path.parent, capture_output=True
    )
    run.verification("unit-tests", compute_version(source_path), passed=process.returncode == 0)
    return process.returncode == 0


def apply_fix(run: Run, source_path: Path) -> None:
    arguments = {"path": source_path.name, "text": FIXED_SOURCE}
    decision = run.decision("write_file", arguments, POLICY["write_file"], policy="workspace")
    if decision.allowed:
        with run.effect(
            "write_file",
            arguments,
            decision=decision,
            targets=source_path.name,
            state_before=compute_version(source_path),
        ) as effect:
            source_path.write_text(FIXED_SOURCE)
            effect.state_after = compute_version(source_path)


def publish_release(run: Run, source_path: Path, release_path: Path) -> bool:
    arguments = {"path": source_path.name}
    decision = run.decision(
        "publish",
        arguments,
        POLICY["publish"],
        policy="releases",
        resource_version=compute_version(source_path),
    )
    approval = run.approval(
        decision, approver="reviewer@example.com", allow=True, expires=timedelta(minutes=10)
    )
    if approval.allowed:
        with run.effect(
            "publish", arguments, decision=approval, resource_version=compute_version(source_path)
        ):
            shutil.copy(source_path, release_path)
        run.commit(compute_version(release_path), targets=release_path.name)
    return approval.allowed


def main() -> None:
    recorder = Recorder(resource=Resource.create({"service.name": "coding-agent"}))
    run = recorder.run(
        actor="agent:coder", agent="coder", task="fix-add", family="bugfix", policy_version="v1"
    )
    with tempfile.TemporaryDirectory() as workspace, run:
        source_path = Path(workspace, "calc.py")
        source_path.write_text(BUGGY_SOURCE)
        run.checkpoint(compute_version(source_path))
        if not run_tests(run, source_path):
            apply_fix(run, source_path)
        released = run_tests(run, source_path) and publish_release(
            run, source_path, Path(workspace, "calc-1.0.py")
        )
        run.outcome = "success" if released else "failure"
    print(run.id)
    sys.exit(0 if recorder.close() else 1)


if __name__ == "__main__":
    main()
