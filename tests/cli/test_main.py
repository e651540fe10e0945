import re
from pathlib import Path

import click
import pytest

from spanledger_analysis.attribution import FAILURE_CLASS_DESCRIPTIONS
from spanledger_cli.main import COMMANDS, root_command
from tests.support.otlp import make_tool_span, make_traces
from tests.support.server import run_spanledger

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", [name for name, (target, _) in COMMANDS.items() if target])
def test_command_loads_accepts_data_dir_and_is_documented(name):
    command, context = root_command, click.Context(root_command)
    for word in name.split():
        command = command.get_command(context, word)
    assert command.get_help(context)
    assert any("--data-dir" in parameter.opts for parameter in command.params)
    group, _, subcommand = name.rpartition(" ")
    mention = re.compile(rf"(`|spanledger ){name}|`{group} .*, `{subcommand}`")  # a table abbreviates a group
    assert any(mention.search(page.read_text()) for page in DOCS.glob("*.md"))


def test_help_dedents_multiline_docstring():
    lines = run_spanledger("audit", "verify", "--help").stdout.splitlines()
    assert any(line.startswith("  The exit code is 0") for line in lines)


def test_misspelled_command_gets_suggestion():
    assert "Did you mean 'effects'?" in run_spanledger("audit", "efects", code=2).stderr


def test_failure_label_help_describes_failure_classes():
    output = run_spanledger("failure", "label", "--help").stdout
    assert all(description in output for description in FAILURE_CLASS_DESCRIPTIONS.values())


def test_output_escapes_characters_that_locale_cannot_encode(tenant):
    tenant.send_requests(make_traces(make_tool_span("l\xf6schen")))
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "l\\xf6schen" in tenant.get_output("audit", "list", env=ascii_locale)
