"""The output of the eval commands: reports, case files and the exit code."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import click

from spanledger_cli.commands.evals.options import Options
from spanledger_cli.output.rows import print_json
from spanledger_cli.output.terminal import print_document, print_notice
from spanledger_cli.session import Session
from spanledger_evals.cases.model import CaseFile
from spanledger_evals.cases.suite import dump_yaml, write_cases
from spanledger_evals.output_files import write_file
from spanledger_evals.results import rendering
from spanledger_evals.results.model import EXIT_CODES, Report
lazy from spanledger_evals.results.recorded import RecordedResult
lazy from spanledger_server.operations import evals

_SUFFIXES_BY_OPTION = {"report_json": ".json", "report_markdown": ".md", "report_junit": ".xml"}


def check_output_paths(options: Options, inputs: Sequence[Path | None], report_count: int = 1) -> None:
    """Check that no report file would overwrite one of `inputs` or another report, and create its directory.

    Call this before running any trial. It ensures that only `eval baseline` can replace a baseline.
    """
    used_paths = {path.resolve() for path in inputs if path}
    for _, _, path in _list_report_files(options, report_count):
        if path.resolve() in used_paths:
            raise click.UsageError(
                f"a report would overwrite {path}; to replace a baseline, use `eval baseline`"
            )
        used_paths.add(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)


def publish_reports(session: Session, reports: Sequence[Report], options: Options) -> None:
    """Write `reports` to the --report-* files, print them, and with --audit record them in the audit log."""
    for report_index, suffix, path in _list_report_files(options, len(reports)):
        write_file(path, rendering.RENDERERS_BY_SUFFIX[suffix](reports[report_index]))
    for report_index, report in enumerate(reports):
        session.print_result(report, chain([""] if report_index else [], rendering.render_terminal(report)))
    if options["audit"]:
        for report in reports:
            index = session.call_one(evals.record_result, result=RecordedResult.from_report(report))
            print_notice(f"recorded in the audit log as entry {index}")


def _list_report_files(options: Options, report_count: int) -> Iterator[tuple[int, str, Path]]:
    """Yield (report index, format suffix, path) for each file. Paths are numbered if `report_count` > 1."""
    for name, suffix in _SUFFIXES_BY_OPTION.items():
        for report_index in range(report_count if (path := options[name]) else 0):
            yield (
                report_index,
                suffix,
                path.with_stem(f"{path.stem}-{report_index + 1}") if report_count > 1 else path,
            )


def exit_with_verdict(reports: Sequence[Report]) -> None:
    """Exit with the code of the worst verdict in `reports`. FAIL is worse than any other."""
    exit_codes = {report.exit_code for report in reports}
    raise click.exceptions.Exit(EXIT_CODES["FAIL"] if EXIT_CODES["FAIL"] in exit_codes else max(exit_codes))


def output_case_file(session: Session, file: CaseFile, out: Path | None) -> None:
    """Write `file` to `out`. If `out` is None, print it as YAML, or as JSON with --json."""
    if out:
        write_cases(out, file)
    elif session.as_json:
        print_json(file)
    else:
        print_document([dump_yaml(file).encode()])
