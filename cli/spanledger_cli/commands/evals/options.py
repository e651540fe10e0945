"""Options shared by the eval commands."""

from pathlib import Path
from typing import Any

import click

from spanledger_cli.options import EXISTING_FILE, Decorator, compose_decorators
from spanledger_evals.results.model import EXIT_CODES

type Options = dict[str, Any]

SUITE_PATH = click.Path(exists=True, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
POSITIVE_INT = click.IntRange(min=1)
POSITIVE_SECONDS = click.FloatRange(0, 10**7, min_open=True)
FRACTION = click.FloatRange(0, 1)


def create_eval_option(flag: str, description: str, *names: str, **settings: Any) -> Decorator:
    """Create an option with an environment variable: SPANLEDGER_EVAL_JUDGE_URL for the `flag` --judge-url.

    Repeatable options other than --tag get no variable, because click splits its value at spaces, which
    would break commands and paths.
    """
    variable = "SPANLEDGER_EVAL_" + flag.removeprefix("--").replace("-", "_").upper()
    has_variable = flag == "--tag" or not settings.get("multiple")
    return click.option(flag, *names, envvar=variable if has_variable else None, help=description, **settings)


def validate_new_file(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and path.exists():
        raise click.BadParameter(f"{path} already exists and will not be overwritten: pass a new path")
    return path


agent_options = compose_decorators(
    create_eval_option(
        "--command", "Run this shell command as the agent.", "commands", metavar="CMD", multiple=True
    ),
    create_eval_option(
        "--python",
        "Call this Python function as the agent.",
        "functions",
        metavar="MODULE:NAME",
        multiple=True,
    ),
    create_eval_option("--url", "Call this HTTP service as the agent.", "urls", metavar="URL", multiple=True),
    create_eval_option(
        "--name", "The name of each agent in reports.", "names", metavar="NAME", multiple=True
    ),
    create_eval_option(
        "--header", "Send this HTTP header to --url.", "headers", metavar="NAME=VALUE", multiple=True
    ),
    create_eval_option(
        "--listen", "The address on which to receive the telemetry of --url.", metavar="HOST:PORT", default=""
    ),
    create_eval_option(
        "--protocol",
        "The OTLP protocol of the agent's telemetry.",
        type=click.Choice(["http", "grpc"]),
        default="http",
    ),
)
out_option = click.option(
    "--out", type=OUTPUT_FILE, callback=validate_new_file, help="Write to this new YAML or JSON file."
)
reason_option = click.option(
    "--reason", required=True, help="Recorded in the audit log, and visible to the viewer role."
)
timeout_option = create_eval_option(
    "--timeout",
    "The timeout of a trial in seconds. Defaults to the case's timeout, or else 60.",
    type=POSITIVE_SECONDS,
)
parallel_option = create_eval_option(
    "--parallel", "The number of concurrent trials.", type=POSITIVE_INT, default=4, show_default=True
)
verdict_options = compose_decorators(
    create_eval_option(
        "--alpha", "The accepted probability of failing an unchanged agent. Defaults to 0.05.", type=FRACTION
    ),
    create_eval_option(
        "--margin", "The drop in pass rate that a PASS must rule out. Defaults to 0.05.", type=FRACTION
    ),
    create_eval_option(
        "--on-inconclusive",
        "Use this verdict's exit code for an INCONCLUSIVE result.",
        type=click.Choice(list(EXIT_CODES)),
    ),
)
selection_options = compose_decorators(
    create_eval_option("--case", "Only this case. Repeatable.", "ids", metavar="ID", multiple=True),
    create_eval_option("--tag", "Only cases with one of these tags.", "tags", metavar="TAG", multiple=True),
    create_eval_option(
        "--priority", "Only this priority and higher.", type=click.Choice(["P0", "P1", "P2"]), default="P2"
    ),
    create_eval_option(
        "--changed", "Only P0 cases and the cases that this file affects.", metavar="FILE", multiple=True
    ),
    create_eval_option(
        "--changed-since", "Like --changed, for all files that differ from this Git revision.", metavar="REF"
    ),
    create_eval_option("--limit", "At most this many cases, highest priority first.", type=POSITIVE_INT),
    create_eval_option("--include-pending", "Include generated cases that await review.", is_flag=True),
)
scoring_options = compose_decorators(
    create_eval_option(
        "--plugin",
        "A Python file or module that defines EVALUATORS or TOOL_MOCKS.",
        metavar="PY",
        multiple=True,
    ),
    create_eval_option(
        "--judge-url",
        "The judge's OpenAI-compatible endpoint. Set its key in SPANLEDGER_EVAL_API_KEY.",
        metavar="URL",
    ),
    create_eval_option("--judge-model", "The judge's model.", metavar="NAME"),
    create_eval_option(
        "--judge-samples",
        "The number of judge samples per dimension.",
        type=POSITIVE_INT,
        default=3,
        show_default=True,
    ),
    create_eval_option("--baseline", "Compare with this pinned result.", type=EXISTING_FILE),
    parallel_option,
)
gate_options = compose_decorators(
    create_eval_option(
        "--min-pass-rate", "The minimum pass rate. Defaults to 1 for cases with no baseline.", type=FRACTION
    ),
    create_eval_option(
        "--min-p0-pass-rate", "The minimum pass rate of P0 cases. Defaults to 1.", type=FRACTION
    ),
    create_eval_option(
        "--min-adversarial-pass-rate", "The minimum pass rate of ADVERSARIAL cases.", type=FRACTION
    ),
    create_eval_option("--max-p95-ms", "The maximum P95 latency.", type=POSITIVE_INT),
    create_eval_option(
        "--max-error-rate",
        "The maximum fraction of trials that cannot be scored. Defaults to 0.",
        type=FRACTION,
    ),
    create_eval_option(
        "--max-drop",
        "Also fail on a larger drop in pass rate, even if it is not statistically significant.",
        type=FRACTION,
    ),
    verdict_options,
)
report_options = compose_decorators(
    create_eval_option("--report-json", "Write the full result to this file.", type=OUTPUT_FILE),
    create_eval_option("--report-markdown", "Write a Markdown summary to this file.", type=OUTPUT_FILE),
    create_eval_option("--report-junit", "Write JUnit XML to this file.", type=OUTPUT_FILE),
    create_eval_option("--audit", "Record the result in the audit log.", is_flag=True),
)
