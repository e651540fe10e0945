"""Generates the configuration that makes each supported agent export to a collector."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from importlib.resources import files
from urllib.parse import quote

from msgspec import Struct, field

from spanledger_common.errors import InvalidInputError, NotFoundError

DEFAULT_ENDPOINT = "http://127.0.0.1:4318"
QUEUE_ADDRESS = "127.0.0.1:14318"  # not 4318, which a collector on the same machine may be using
CLAUDE_HOOK_PATH = "/etc/claude-code/spanledger_hook.py"

_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~+/-]+=*")  # the syntax of a bearer token (RFC 6750)
_ENDPOINT_PATTERN = re.compile(
    r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?(?:/[\w./~%-]*)?", re.ASCII
)
_LOOPBACK_PATTERN = re.compile(r"http://(localhost|127\.0\.0\.1|\[::1\])([:/]|$)")
_ENVIRONMENT_LOCATION = "the agent's environment"
_CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Snippet(Struct, frozen=True):
    location: str = field(name="place")  # the file or environment that `text` belongs in
    language: str
    text: str


class ConnectionInstructions(Struct, frozen=True):
    title: str
    snippets: tuple[Snippet, ...]
    notes: tuple[str, ...]


class _ExportTarget(Struct, frozen=True):
    endpoint: str
    token: str


class AgentSetup(Struct, frozen=True, kw_only=True):
    """How to enable telemetry in one agent: its settings, any start-up `code`, and a `note` for the user."""

    title: str
    # Set in addition to the OTEL_EXPORTER_OTLP_* variables. "{endpoint}" in a value is substituted.
    environment_variables: Mapping[str, str] = {}
    # Renders the agent's settings file. If None, the variables are rendered as shell exports.
    render_settings: Callable[[_ExportTarget, Mapping[str, str]], Snippet] | None = None
    code: Snippet | None = None
    # Renders the files that are printed only on request, by name. Takes the arguments of `render_settings`.
    render_extra_files: Callable[[_ExportTarget, Mapping[str, str]], dict[str, Snippet]] | None = None
    note: str = ""
    plaintext_note: str = ""  # added if the agent would export to an http:// endpoint


def build_connection_instructions(
    agent: str, endpoint: str = DEFAULT_ENDPOINT, token: str = "", queue: bool = False, file_name: str = ""
) -> ConnectionInstructions:
    """Return the configuration with which `agent` exports to the OTLP/HTTP `endpoint`.

    With `queue`, the agent exports to a local OpenTelemetry Collector, which buffers unsent data on disk.
    With `file_name`, the only snippet is that one of the agent's extra files.
    """
    setup = AGENTS.get(agent.strip().lower())
    if setup is None:
        raise NotFoundError(f"unknown agent {agent!r}; choose from {', '.join(AGENTS)}")
    target = _parse_target(endpoint, token)
    first_hop = _ExportTarget(f"http://{QUEUE_ADDRESS}", "") if queue else target

    snippets = [(setup.render_settings or _render_shell_exports)(first_hop, setup.environment_variables)]
    notes = [setup.note] if setup.note else []
    if setup.code:
        snippets.append(setup.code)
    if setup.plaintext_note and first_hop.endpoint.startswith("http:"):
        notes.append(setup.plaintext_note)
    if queue:
        snippets.append(_render_queue_config(target))
        notes.append(
            "The queue stores the agent's telemetry, including content, until the collector acknowledges it. "
            "Its file is compacted every minute once the backlog is under 10 MiB."
        )
    if file_name:
        snippets = [_render_extra_file(setup, first_hop, file_name)]
    if target.endpoint.startswith("http:") and not _LOOPBACK_PATTERN.match(target.endpoint):
        notes.append(
            "This endpoint has no TLS, so the token and the agent's content cross the network unencrypted."
        )
    return ConnectionInstructions(setup.title, tuple(snippets), tuple(notes))


def _render_extra_file(setup: AgentSetup, target: _ExportTarget, file_name: str) -> Snippet:
    if setup.render_extra_files is None:
        raise InvalidInputError(f"{setup.title} has no extra files; omit --file")
    snippets = setup.render_extra_files(target, setup.environment_variables)
    if file_name not in snippets:
        raise NotFoundError(f"unknown file {file_name!r}; choose from {', '.join(snippets)}")
    return snippets[file_name]


def _parse_target(endpoint: str, token: str) -> _ExportTarget:
    endpoint, token = re.sub(r"(/v1/(traces|logs))?/*\Z", "", endpoint.strip(), count=1), token.strip()
    if not _ENDPOINT_PATTERN.fullmatch(endpoint):
        raise InvalidInputError(f"endpoint must be an http or https URL, such as {DEFAULT_ENDPOINT}")
    if endpoint.endswith(":4317"):
        raise InvalidInputError(
            "endpoint has port 4317, which is for gRPC; use the OTLP/HTTP port, 4318 by default"
        )
    if token and not _TOKEN_PATTERN.fullmatch(token):
        raise InvalidInputError(
            "token has invalid characters; pass it as `spanledger token create` printed it"
        )
    return _ExportTarget(endpoint, token)


def _build_variables(target: _ExportTarget, extra_variables: Mapping[str, str]) -> dict[str, str]:
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": target.endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    }
    if target.token:
        variables["OTEL_EXPORTER_OTLP_HEADERS"] = f"authorization={quote(f'Bearer {target.token}')}"
    return variables | {key: value.format(endpoint=target.endpoint) for key, value in extra_variables.items()}


def _render_shell_exports(target: _ExportTarget, extra_variables: Mapping[str, str]) -> Snippet:
    lines = [
        f"export {key}={shlex.quote(value)}\n"
        for key, value in _build_variables(target, extra_variables).items()
    ]
    return Snippet(_ENVIRONMENT_LOCATION, "sh", "".join(lines))


def _build_claude_variables(target: _ExportTarget, extra_variables: Mapping[str, str]) -> dict[str, str]:
    variables = _build_variables(target, extra_variables)
    if target.token:  # unencoded, as in Claude Code's documentation
        variables["OTEL_EXPORTER_OTLP_HEADERS"] = f"Authorization=Bearer {target.token}"
    return variables


def _render_claude_settings(target: _ExportTarget, extra_variables: Mapping[str, str]) -> Snippet:
    settings = {"env": _build_claude_variables(target, extra_variables)}
    return Snippet("~/.claude/settings.json", "json", json.dumps(settings, indent=2) + "\n")


def _render_claude_managed_files(
    target: _ExportTarget, extra_variables: Mapping[str, str]
) -> dict[str, Snippet]:
    """Return the managed settings, which users cannot override, and the hook that they install."""
    # -I ignores PYTHONPATH and the user's site directory, from which a user could replace a module.
    hook = {"type": "command", "command": f"python3 -I {CLAUDE_HOOK_PATH}", "timeout": 30}
    settings = {
        "env": _build_claude_variables(target, extra_variables),
        "hooks": {"PreToolUse": [{"matcher": "*", "hooks": [hook]}]},
    }
    source = files(__package__).joinpath("claude_code_hook.py").read_text(encoding="utf-8")
    source = source.replace('ENDPOINT = ""', f'ENDPOINT = "{target.endpoint}"')
    if target.token:
        source = source.replace('AUTHORIZATION = ""', f'AUTHORIZATION = "Bearer {target.token}"')
    return {
        "managed-settings": Snippet(
            "/etc/claude-code/managed-settings.json", "json", json.dumps(settings, indent=2) + "\n"
        ),
        "hook": Snippet(CLAUDE_HOOK_PATH, "python", source),
    }


def _render_codex_settings(target: _ExportTarget, extra_variables: Mapping[str, str]) -> Snippet:
    lines = ["[otel.exporter.otlp-http]", f'endpoint = "{target.endpoint}/v1/logs"', 'protocol = "binary"']
    if target.token:
        lines.append(f'headers = {{ authorization = "Bearer {target.token}" }}')
    return Snippet("~/.codex/config.toml", "toml", "\n".join(lines) + "\n")


def _render_queue_config(target: _ExportTarget) -> Snippet:
    headers = f'\n    headers: {{authorization: "Bearer {target.token}"}}' if target.token else ""
    text = f"""\
extensions:
  file_storage:
    directory: ${{env:HOME}}/.local/state/spanledger-queue
    create_directory: true
    directory_permissions: "0700"
    fsync: true
    compaction:  # without it, delivered requests stay in the file's free pages
      directory: ${{env:HOME}}/.local/state/spanledger-queue
      on_start: true
      cleanup_on_start: true
      on_rebound: true
      rebound_needed_threshold_mib: 0
      rebound_trigger_threshold_mib: 10
      check_interval: 1m
receivers:
  otlp:
    protocols:
      http: {{endpoint: "{QUEUE_ADDRESS}"}}
exporters:
  otlp_http:
    endpoint: "{target.endpoint}"{headers}
    sending_queue: {{storage: file_storage, queue_size: 100000}}
    retry_on_failure: {{max_elapsed_time: 0s}}
  nop:
service:
  extensions: [file_storage]
  pipelines:
    traces: {{receivers: [otlp], exporters: [otlp_http]}}
    logs: {{receivers: [otlp], exporters: [otlp_http]}}
    metrics: {{receivers: [otlp], exporters: [nop]}}
"""
    return Snippet("queue.yaml, for `otelcol-contrib --config queue.yaml`", "yaml", text)


def _render_python_setup(*lines: str) -> Snippet:
    """Return code that installs a tracer provider, then `lines`. Python's SDK exports nothing without one."""
    provider_lines = (
        "from opentelemetry import trace",
        "from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter",
        "from opentelemetry.sdk.trace import TracerProvider",
        "from opentelemetry.sdk.trace.export import BatchSpanProcessor",
        "",
        "provider = TracerProvider()",
        "provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))",
        "trace.set_tracer_provider(provider)",
    )
    return Snippet(
        "the agent's start-up", "python", "\n".join((*provider_lines, *(("", *lines) if lines else ()), ""))
    )


def _render_instrumentor_setup(module: str, name: str) -> Snippet:
    return _render_python_setup(f"from {module} import {name}", "", f"{name}().instrument()")


_VERCEL_SETUP = """\
import { OpenTelemetry } from "@ai-sdk/otel";
import { NodeSDK } from "@opentelemetry/sdk-node";
import { registerTelemetry } from "ai";

new NodeSDK().start();
registerTelemetry(new OpenTelemetry());
"""

AGENTS = {
    "claude-code": AgentSetup(
        title="Claude Code",
        environment_variables={
            "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
            "OTEL_LOGS_EXPORTER": "otlp",
            "OTEL_LOG_TOOL_DETAILS": "1",
        },
        render_settings=_render_claude_settings,
        render_extra_files=_render_claude_managed_files,
        note="OTEL_LOG_TOOL_DETAILS sends the commands and the ids of commits. To enforce telemetry and a "
        "policy for every user of a machine, install the output of `spanledger connect claude-code` with "
        "`--file managed-settings` and with `--file hook`. "
        "On macOS, managed-settings.json belongs in /Library/Application Support/ClaudeCode/.",
    ),
    "codex": AgentSetup(
        title="Codex CLI",
        render_settings=_render_codex_settings,
        note="Its log records contain every decision, command and token count, so traces stay disabled.",
    ),
    "copilot": AgentSetup(
        title="GitHub Copilot",
        environment_variables={
            "COPILOT_OTEL_ENABLED": "true",
            _CAPTURE_CONTENT_VARIABLE: "true",
            "COPILOT_OTEL_CAPTURE_CONTENT": "true",
        },
        note="Commands and commits are read from content; the CLI and VS Code each have a switch for it.",
        plaintext_note="Copilot CLI sends nothing to an http:// endpoint, even on this machine, and shows no "
        "error. These settings work only in VS Code. For the CLI, pass an https:// --endpoint whose "
        "certificate the machine trusts, without --queue.",
    ),
    "gemini-cli": AgentSetup(
        title="Gemini CLI",
        environment_variables={
            "GEMINI_TELEMETRY_ENABLED": "true",
            "GEMINI_TELEMETRY_TARGET": "local",
            "GEMINI_TELEMETRY_OTLP_ENDPOINT": "{endpoint}",
            "GEMINI_TELEMETRY_OTLP_PROTOCOL": "http",
            "GEMINI_TELEMETRY_LOG_PROMPTS": "true",
        },
        note="Without GEMINI_TELEMETRY_LOG_PROMPTS it reports neither commands nor exit codes.",
    ),
    "google-adk": AgentSetup(
        title="Google ADK",
        environment_variables={_CAPTURE_CONTENT_VARIABLE: "SPAN_AND_EVENT"},
        code=_render_python_setup(),
        note="Without content a pause looks like a success, so every call that did not fail is `unknown`.",
    ),
    "langgraph": AgentSetup(
        title="LangChain and LangGraph",
        code=_render_instrumentor_setup("openinference.instrumentation.langchain", "LangChainInstrumentor"),
        note="Needs openinference-instrumentation-langchain. A `thread_id` joins a run to its resume.",
    ),
    "mcp": AgentSetup(title="MCP SDK and FastMCP", code=_render_python_setup()),
    "microsoft-agent-framework": AgentSetup(
        title="Microsoft Agent Framework",
        environment_variables={"ENABLE_INSTRUMENTATION": "true", "ENABLE_SENSITIVE_DATA": "true"},
        code=_render_python_setup(),
        note="Approvals are only in its messages, which ENABLE_SENSITIVE_DATA sends.",
    ),
    "openai-agents": AgentSetup(
        title="OpenAI Agents SDK",
        code=_render_instrumentor_setup(
            "openinference.instrumentation.openai_agents", "OpenAIAgentsInstrumentor"
        ),
        note="Needs openinference-instrumentation-openai-agents. Put a run and its resume in one "
        "`with agents.trace(...)`, or the resumed run reports nothing.",
    ),
    "pydantic-ai": AgentSetup(
        title="pydantic-ai",
        code=_render_python_setup("from pydantic_ai import Agent", "", "Agent.instrument_all()"),
    ),
    "strands": AgentSetup(
        title="Strands Agents",
        code=_render_python_setup(),
        note='Pass `trace_attributes={"session.id": ...}` to the agent, to join a run to its resume.',
    ),
    "vercel-ai": AgentSetup(
        title="Vercel AI SDK",
        code=Snippet("the agent's start-up", "typescript", _VERCEL_SETUP),
        note="With version 6, start the NodeSDK alone and give `experimental_telemetry: {isEnabled: true}` "
        "to each call. Approvals are only in its messages, so leave `recordInputs` and `recordOutputs` on.",
    ),
    "opentelemetry": AgentSetup(title="Any OpenTelemetry SDK"),
}
