import ast
import json
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from opentelemetry.util.re import parse_env_headers

from spanledger_cli.commands.connect import print_agent_settings
from spanledger_collector.dialects.connect import AGENTS, QUEUE_ADDRESS, build_connection_instructions
from spanledger_common.errors import InvalidInputError, NotFoundError

ENDPOINT, TOKEN = "https://audit.example.com:4318", "sl_abc-123"
PARSERS = {"json": json.loads, "toml": tomllib.loads, "yaml": yaml.safe_load, "python": ast.parse}


@pytest.mark.parametrize("agent", AGENTS)
def test_instructions_contain_endpoint_and_token(agent):
    snippets = build_connection_instructions(agent, ENDPOINT, TOKEN).snippets
    assert ENDPOINT in snippets[0].text and TOKEN in snippets[0].text
    for snippet in snippets:
        assert PARSERS.get(snippet.language, str)(snippet.text)
    assert "Bearer" not in repr(build_connection_instructions(agent))


def test_shell_exports_produce_header_that_sdk_parses():
    script = (
        build_connection_instructions("gemini-cli", ENDPOINT, TOKEN).snippets[0].text
        + "printenv OTEL_EXPORTER_OTLP_HEADERS"
    )
    header = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert parse_env_headers(header.strip()) == {"authorization": f"Bearer {TOKEN}"}


def test_codex_settings_use_full_logs_url():
    settings = tomllib.loads(
        build_connection_instructions("Codex", f" {ENDPOINT}/v1/traces/\n", TOKEN).snippets[0].text
    )
    assert settings["otel"]["exporter"]["otlp-http"]["endpoint"] == f"{ENDPOINT}/v1/logs"


def test_queue_option_gives_token_only_to_queue():
    *agent_files, queue = build_connection_instructions("claude-code", ENDPOINT, TOKEN, queue=True).snippets
    for file_name in ("managed-settings", "hook"):
        agent_files += build_connection_instructions("claude-code", ENDPOINT, TOKEN, True, file_name).snippets
    assert [QUEUE_ADDRESS in file.text and TOKEN not in file.text for file in agent_files] == [True] * 3
    exporter = yaml.safe_load(queue.text)["exporters"]["otlp_http"]
    assert (exporter["endpoint"], exporter["headers"]) == (ENDPOINT, {"authorization": f"Bearer {TOKEN}"})
    assert exporter["sending_queue"]["storage"] == "file_storage"


def test_queues_compact_files_of_any_size_in_their_own_directory():
    for text in (
        build_connection_instructions("codex", queue=True).snippets[-1].text,
        (Path(__file__).parents[3] / "deploy/otel-collector/config.yaml").read_text(),
    ):
        [storage] = yaml.safe_load(text)["extensions"].values()
        compaction = storage["compaction"]
        assert compaction["on_start"] and compaction["on_rebound"] and compaction["cleanup_on_start"]
        assert compaction["directory"] == storage["directory"]
        assert compaction["rebound_needed_threshold_mib"] == 0 < compaction["rebound_trigger_threshold_mib"]


@pytest.mark.parametrize(
    ("endpoint", "queue", "has_warning"),
    [("http://127.0.0.1:4318", False, True), (ENDPOINT, True, True), (ENDPOINT, False, False)],
)
def test_copilot_instructions_warn_about_http_endpoint(endpoint, queue, has_warning):
    notes = build_connection_instructions("copilot", endpoint, queue=queue).notes
    assert any("Copilot CLI sends nothing" in note for note in notes) == has_warning


def test_instructions_warn_about_remote_endpoint_without_tls():
    assert "TLS" in build_connection_instructions("mcp", "http://localhost.example.com:4318").notes[-1]
    assert build_connection_instructions("mcp", "http://[::1]:4318").notes == ()


@pytest.mark.parametrize(
    ("endpoint", "token", "message"),
    [
        ("example.com:4318", "", "http or https"),
        ('http://example.com/"; rm', "", "http or https"),
        ("http://example.com:4317", "", "gRPC"),
        (ENDPOINT, 'a"\nb', "token has invalid characters"),
    ],
)
def test_instructions_reject_invalid_endpoint_or_token(endpoint, token, message):
    with pytest.raises(InvalidInputError, match=message):
        build_connection_instructions("codex", endpoint, token)


def test_unknown_agent_error_lists_choices():
    with pytest.raises(NotFoundError, match="claude-code, codex"):
        build_connection_instructions("clod")


def test_claude_code_command_prints_one_document():
    def run_connect(*options):
        return CliRunner().invoke(print_agent_settings, ["claude-code", *options], catch_exceptions=False)

    result = run_connect()
    assert list(json.loads(result.stdout)) == ["env"]
    assert "--file managed-settings" in result.stderr and "--file hook" in result.stderr
    assert list(json.loads(run_connect("--file", "managed-settings").stdout)) == ["env", "hooks"]
    assert "def evaluate_policy" in ast.unparse(ast.parse(run_connect("--file", "hook").stdout))


def test_instructions_reject_unknown_file_name():
    with pytest.raises(NotFoundError, match="managed-settings, hook"):
        build_connection_instructions("claude-code", file_name="settings")
    with pytest.raises(InvalidInputError, match="omit --file"):
        build_connection_instructions("codex", file_name="hook")
