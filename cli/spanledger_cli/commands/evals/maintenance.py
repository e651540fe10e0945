"""Maintaining cases, judges and recordings: `eval generate`, `schema`, `agreement` and `drift`."""

import json
from pathlib import Path

import click

from spanledger_cli.commands.evals.options import (
    DIRECTORY,
    FRACTION,
    OUTPUT_FILE,
    POSITIVE_INT,
    SUITE_PATH,
    validate_new_file,
)
from spanledger_cli.commands.evals.setup import get_api_key
from spanledger_cli.options import EXISTING_FILE, json_option
from spanledger_cli.output.rows import print_json, print_rows
from spanledger_cli.output.terminal import ProgressReporter, format_count, print_line, print_notice
from spanledger_common.errors import RefusedError
from spanledger_evals.cases.generation import CaseGenerator
from spanledger_evals.cases.model import CaseFile, build_json_schema
from spanledger_evals.cases.suite import Suite, write_cases
from spanledger_evals.checks import agreement
from spanledger_evals.mocks import recordings
from spanledger_evals.results.gate import format_case_ids
from spanledger_evals.results.model import Report


@click.command()
@click.argument("suite", type=SUITE_PATH, required=False)
@click.option(
    "--out", required=True, type=OUTPUT_FILE, callback=validate_new_file, help="The case file to create."
)
@click.option(
    "--variants", type=POSITIVE_INT, help="Generate this many variants of each reviewed case in SUITE."
)
@click.option(
    "--case", "ids", metavar="ID", multiple=True, help="Generate variants of this case only. Repeatable."
)
@click.option(
    "--adversarial",
    metavar="DESCRIPTION",
    help="Generate five kinds of adversarial case for the agent with this description.",
)
@click.option(
    "--model-url", default="", metavar="URL", help="Generate with the model at this URL instead of templates."
)
@click.option(
    "--model",
    default="",
    metavar="NAME",
    help="The model for --model-url. Set its key in SPANLEDGER_EVAL_API_KEY.",
)
def generate_cases(
    suite: Path | None,
    out: Path,
    variants: int | None,
    ids: tuple[str, ...],
    adversarial: str | None,
    model_url: str,
    model: str,
) -> None:
    """Near-duplicates of cases in SUITE are dropped. The other cases are marked `review: PENDING`."""
    if not (variants or adversarial) or (variants and not suite):
        raise click.UsageError("pass --variants with a SUITE, --adversarial, or both")
    existing_suite = Suite.load(suite) if suite else None
    generator = CaseGenerator(existing_suite.cases if existing_suite else (), model_url, model, get_api_key())
    cases = generator.generate_attacks(adversarial) if adversarial else []
    if existing_suite and variants:
        seeds = [case for case in existing_suite.select(ids=ids).cases if ids or case.review != "PENDING"]
        with ProgressReporter("cases varied") as progress:
            for completed_count, seed in enumerate(seeds, 1):
                cases += generator.generate_variants(seed, variants)
                progress(completed_count, len(seeds))
    duplicates = format_count(generator.duplicate_count, "duplicate")
    if not cases:
        raise RefusedError(f"nothing new was generated: {duplicates} dropped")
    write_cases(out, CaseFile(tuple(cases)))
    print_notice(f"wrote {format_count(len(cases), 'case')} to {out}, awaiting review; {duplicates} dropped")


@click.command()
def print_schema() -> None:
    print(json.dumps(build_json_schema(), indent=2))


@click.command()
@click.argument("result", type=EXISTING_FILE)
@click.argument("labels_file", metavar="LABELS", type=EXISTING_FILE)
@click.option(
    "--min",
    "min_agreement",
    type=FRACTION,
    default=agreement.MIN_AGREEMENT,
    show_default=True,
    help="Exit with 1 if the agreement is lower.",
)
@json_option
def measure_agreement(result: Path, labels_file: Path, min_agreement: float, as_json: bool) -> None:
    """RESULT is a file from --report-json.

    LABELS is a file with a list `labels`. Each item has `caseId`, `passed` and optionally `trial`.
    """
    measurement = agreement.measure_agreement(Report.load(result), labels_file)
    rate = measurement.agreement
    if as_json:
        print_json(measurement)
    else:
        interval = f"{rate.low:.1%} to {rate.high:.1%}"
        print_line(f"agreement {rate.estimate:.1%} ({interval}) on {measurement.labelled} labels")
        print_line(
            "kappa is undefined: every verdict is the same"
            if measurement.kappa is None
            else f"kappa {measurement.kappa:.2f}"
        )
        for title, trials in (
            ("false passes", measurement.false_passes),
            ("false failures", measurement.false_failures),
            ("unjudged", measurement.unjudged),
        ):
            if trials:
                print_line(f"{title}: {format_case_ids(trials)}")
    if rate.estimate < min_agreement:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("older", type=DIRECTORY)
@click.argument("newer", type=DIRECTORY)
@json_option
def show_drift(older: Path, newer: Path, as_json: bool) -> None:
    """OLDER and NEWER are directories from `eval run --record`. The exit code is 1 if they differ."""
    differences = list(recordings.find_drift(older, newer))
    print_rows(differences, ("case_id", "difference"), as_json=as_json, empty_message="Nothing has drifted.")
    if differences:
        raise click.exceptions.Exit(1)
