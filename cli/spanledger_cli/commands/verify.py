"""The `audit verify` command."""

from pathlib import Path

import click
from msgspec.structs import asdict

from spanledger_audit.verify import UnionVerifier, Verdict
from spanledger_cli.options import EXISTING_FILE, define_command, export_options, get_single_key
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import ProgressReporter, format_count, print_line
from spanledger_cli.session import Session
from spanledger_server.operations import proofs


@define_command()
@export_options
@click.option(
    "--checkpoint",
    "checkpoints",
    multiple=True,
    type=EXISTING_FILE,
    help="A previously saved checkpoint, which its log must extend.",
)
@click.option("--witness", "witnesses", multiple=True, metavar="VKEY", help="A witness's key. Repeatable.")
@click.option(
    "--quorum", type=click.IntRange(min=1), help="How many witnesses must have cosigned. Defaults to all."
)
@click.option(
    "--witness-policy", type=EXISTING_FILE, help="A C2SP tlog-policy file, instead of --witness and --quorum."
)
def verify_log(
    session: Session,
    paths: tuple[Path, ...],
    keys: tuple[str, ...],
    partial: bool,
    checkpoints: tuple[Path, ...],
    witnesses: tuple[str, ...],
    quorum: int | None,
    witness_policy: Path | None,
) -> None:
    """PATH is an export or a proof, and needs no data directory. Without PATH, verifies the tenant's log.

    With several collectors, pass each one's export. One key is enough: a log records its peers' keys.

    The exit code is 0 if verification succeeds, 1 if it fails, and 3 if it is inconclusive.
    """
    if (quorum and not witnesses) or (witnesses and witness_policy):
        raise click.UsageError("pass either --witness, optionally with --quorum, or --witness-policy")
    checkpoint_notes = [checkpoint.read_bytes() for checkpoint in checkpoints]
    if len(checkpoint_notes) > max(len(paths), 1):
        raise click.UsageError("pass at most one --checkpoint per log")
    policy = witness_policy.read_text("utf-8", errors="replace") if witness_policy else None
    witness_arguments = proofs.VerifyLogArguments(witnesses=witnesses, quorum=quorum, witness_policy=policy)
    with ProgressReporter("Verifying") as progress:
        if paths:
            verdicts = UnionVerifier(paths, keys, partial=partial).verify_logs(
                checkpoint_notes, witness_arguments.build_witness_policy(), progress
            )
        else:
            log_arguments = {
                "tenant": session.tenant,
                "key": get_single_key(keys),
                "checkpoint": checkpoint_notes[0] if checkpoint_notes else None,
            }
            verdicts = [
                session.call_one(proofs.verify_log, progress, **asdict(witness_arguments) | log_arguments)
            ]
    if session.remote and not paths:
        verdicts[0].unchecked.append(
            "the server's honesty: it verified its own log. Verify an export to check it independently"
        )
    for verdict in verdicts:
        if session.as_json:
            print_json(verdict)
        else:
            _print_verdict(verdict)
    raise click.exceptions.Exit(verdicts[-1].exit_code)


def _print_verdict(verdict: Verdict) -> None:
    if verdict.status == "ok":
        print_line(f"OK: {verdict.origin} verifies at {format_count(verdict.size, 'entry', 'entries')}.")
        print_line(
            f"Records: {verdict.intact:,} intact, {verdict.retired:,} retired, {verdict.missing:,} missing."
        )
        if verdict.witnessed:
            entries = format_count(verdict.witnessed, "entry", "entries")
            print_line(f"A quorum of witnesses cosigned the first {entries}.")
    else:
        print_line(f"{verdict.status.upper()}: {verdict.problem}")
        if verdict.first_bad is not None:
            print_line(f"First bad record: index {verdict.first_bad}")
    for limitation in verdict.unchecked:
        print_line(f"Not checked: {limitation}")
