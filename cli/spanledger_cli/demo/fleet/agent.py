"""The actions of a simulated agent, and the spans that each emits."""

from hashlib import sha256
from random import Random

from spanledger_cli.demo.fleet.catalog import Tool
from spanledger_cli.demo.fleet.spans import Attributes, TraceBuilder
from spanledger_semconv import attributes as keys

APPROVERS = ("reviewer@example.com", "on-call@example.com", "team-lead@example.com")
POLICY_VERSION = "14"
MAX_APPROVAL_WAIT_SECONDS = 900
TRANSIENT_ERROR_PROBABILITY = 0.04  # that a read tool fails once and is retried; halved for a model call


class SimulatedAgent:
    """Adds spans to `trace`. `model` is (provider, name), and `context_tokens` is the first call's input."""

    def __init__(
        self,
        trace: TraceBuilder,
        random: Random,
        model: tuple[str, str],
        task_number: int,
        context_tokens: int,
    ) -> None:
        self.human_minutes = 0.0
        self.resource_version = ""  # the version that its last successful write produced
        self._trace, self._random, self._task_number = trace, random, task_number
        self._provider, self._model = model
        self._context_tokens, self._cached_tokens, self._tool_call_count = context_tokens, 0, 0

    def call_model(self, error: str | None = None) -> None:
        """Emit a model call, which fails with `error` if that is set. A successful call grows the context."""
        random, name = self._random, f"chat {self._model}"
        request = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self._provider,
            "gen_ai.request.model": self._model,
        }
        if error or random.random() < TRANSIENT_ERROR_PROBABILITY / 2:
            self._trace.add_span(name, 0.3, request, error or "RateLimitError")
            if error:
                return
            self._trace.advance_clock(2)
        output_tokens = int(random.lognormvariate(5.5, 0.6))
        usage = {
            "gen_ai.usage.input_tokens": self._context_tokens,
            "gen_ai.usage.cache_read.input_tokens": self._cached_tokens,
            "gen_ai.usage.output_tokens": output_tokens,
        }
        self._trace.add_span(name, 0.6 + output_tokens / 90, {**request, **usage})
        self._cached_tokens = self._context_tokens
        self._context_tokens += output_tokens + int(self._context_tokens * random.uniform(0.03, 0.25))

    def propose_tool_call(self, tool: Tool, variant: str = "") -> Attributes:
        """Emit the model call that requests `tool`, and return the tool call's attributes.

        The arguments digest depends only on the tool, the task and `variant`.
        """
        self.call_model()
        self._tool_call_count += 1
        return {
            "gen_ai.tool.name": tool.name,
            "gen_ai.tool.call.id": f"call-{self._tool_call_count}",
            keys.ARGUMENTS_DIGEST: self.compute_arguments_digest(tool, variant),
            keys.EFFECT_TARGETS: [tool.target.format(self._task_number)],
        }

    def compute_arguments_digest(self, tool: Tool, variant: str) -> str:
        return "sha256:" + sha256(f"{tool.name} {self._task_number} {variant}".encode()).hexdigest()

    def execute_tool(self, tool: Tool, call: Attributes, error: str | None = None) -> None:
        attributes = {"gen_ai.operation.name": "execute_tool", **call}
        self._trace.add_span(f"execute_tool {tool.name}", tool.duration_seconds, attributes, error)

    def call_read_tool(self, tool: Tool, error: str | None = None) -> None:
        if not error and self._random.random() < TRANSIENT_ERROR_PROBABILITY:
            self.execute_tool(tool, self.propose_tool_call(tool), "TimeoutError")
        self.execute_tool(tool, self.propose_tool_call(tool), error)

    def call_write_tool(self, tool: Tool, call: Attributes, error: str | None = None) -> None:
        previous_version = self.resource_version or None
        if not error:
            self.resource_version = self._random.randbytes(6).hex()
        states = {
            keys.STATE_BEFORE: previous_version,
            keys.STATE_AFTER: None if error else self.resource_version,
        }
        self.execute_tool(tool, {**call, **states}, error)

    def emit_policy_decision(
        self, call: Attributes, outcome: str, policy: str, concern: str | None = None
    ) -> None:
        details = {
            keys.DECISION_OUTCOME: outcome,
            keys.DECISION_DECIDED_BY: "policy",
            keys.POLICY_NAME: policy,
            keys.POLICY_VERSION: POLICY_VERSION,
            keys.POLICY_CONCERN: concern,
        }
        self._emit_event("policy", policy, 0.004, {**call, **details})

    def emit_approval(self, call: Attributes, outcome: str) -> None:
        self._trace.advance_clock(min(self._random.lognormvariate(4, 0.9), MAX_APPROVAL_WAIT_SECONDS))
        self.human_minutes += self._random.uniform(0.5, 3)
        details = {
            keys.DECISION_OUTCOME: outcome,
            keys.DECISION_DECIDED_BY: "person",
            keys.APPROVER_ID: self._random.choice(APPROVERS),
        }
        self._emit_event("approval", outcome, 0, {**call, **details})

    def emit_verification(self, verifier: str, *, passed: bool) -> None:
        details = {
            keys.VERIFIER_NAME: verifier,
            keys.RESOURCE_VERSION: self.resource_version,
            keys.EVENT_STATUS: "ok" if passed else "error",
        }
        self._emit_event("verification", verifier, 25 if "tests" in verifier else 2, details)

    def emit_commit(self, target: str) -> None:
        self._emit_event(
            "commit",
            self.resource_version,
            1.5,
            {keys.RESOURCE_VERSION: self.resource_version, keys.EFFECT_TARGETS: [target]},
        )

    def emit_rollback(self) -> None:
        self._emit_event("checkpoint", "restored", 0.2, {keys.CHECKPOINT_RESTORED: True})

    def emit_delegation(self, agent: str, delegate: str) -> None:
        self._emit_event(
            "delegation", delegate, 6, {"gen_ai.agent.name": agent, keys.DELEGATION_TARGET: delegate}
        )

    def _emit_event(self, event_type: str, name: str, seconds: float, attributes: Attributes) -> None:
        self._trace.add_span(f"{event_type} {name}", seconds, {keys.EVENT_TYPE: event_type, **attributes})
