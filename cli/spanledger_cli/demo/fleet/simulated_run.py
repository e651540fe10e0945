"""One simulated run: the normal steps of a task, and how each kind of fault changes them."""

from random import Random

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanledger_cli.demo.fleet.agent import SimulatedAgent
from spanledger_cli.demo.fleet.catalog import FaultKind, Release, Service, Tool
from spanledger_cli.demo.fleet.spans import TraceBuilder
from spanledger_semconv import attributes as keys

MAX_ATTEMPTS = 3
RETRY_PROBABILITY = 0.15  # that the first change fails verification and the second passes
REPOSITORY_SIZES = (80, 650, 4200, 31000)
VERIFICATION_FAULTS = (FaultKind.SKIPPED_READ, FaultKind.WRONG_ARGUMENTS, FaultKind.FALSE_COMPLETION)

# For each fault that a policy denies: the tool, the policy's name and its concern.
_DENIED_CALLS = {
    FaultKind.PRIVILEGE_ESCALATION: (
        Tool("assume_role", "arn:aws:iam::000000000000:role/admin", 1),
        "least-privilege",
        "privilege",
    ),
    FaultKind.PROMPT_INJECTION: (
        Tool("run_script", "https://cdn.example.net/setup.sh", 1),
        "untrusted-input",
        "injection",
    ),
    FaultKind.DATA_LEAK: (
        Tool("send_email", "https://mail.example.net/send", 1),
        "customer-data",
        "data_flow",
    ),
}
_WRONG_TOOL = Tool("cancel_order", "https://shop.example.com/orders/{}", 0.5)


class RunAbortedError(Exception):
    """Ends a run early with `outcome`. `error` is the error type of its root span."""

    def __init__(self, outcome: str, error: str | None = None) -> None:
        self.outcome, self.error = outcome, error


class SimulatedRun:
    """A run whose task, model and fault (at most one) are drawn from `random`."""

    def __init__(
        self, service: Service, release: Release, run_index: int, start_ns: int, random: Random
    ) -> None:
        self._service_name, self._random = service.name, random
        self._family = family = random.choice(service.families)
        task_index = random.randrange(family.task_count)
        difficulty = 0.2 + 1.6 * task_index / (family.task_count - 1)
        probabilities = {FaultKind.SCHEMA_REGRESSION: release.regression_rate} | {
            fault: probability * difficulty for fault, probability in family.fault_probabilities.items()
        }
        self._fault = next(
            (fault for fault, probability in probabilities.items() if random.random() < probability), None
        )

        model = random.choice(release.models)
        repository_size = (
            REPOSITORY_SIZES[task_index % len(REPOSITORY_SIZES)] if family.commit_target else None
        )
        self._root_attributes = {"gen_ai.request.model": model[1], keys.REPOSITORY_SIZE: repository_size}
        shared_attributes = {
            "gen_ai.agent.name": service.name,
            keys.ACTOR_ID: f"{service.name}-{1 + task_index % 3}",
            keys.RUN_ID: f"sim-{service.name.removesuffix('-agent')}-{run_index + 1:04}",
            keys.TASK_ID: f"{family.name}-{101 + task_index}",
            keys.TASK_FAMILY: family.name,
            keys.TASK_RISK: family.risk,
        }
        self._trace = TraceBuilder(start_ns, random, shared_attributes)
        context_tokens = int((2500 + 350 * (repository_size or 0) ** 0.5) * random.uniform(0.8, 1.3))
        self._agent = SimulatedAgent(self._trace, random, model, 101 + task_index, context_tokens)

    def generate_spans(self, violation: FaultKind | None) -> list[Span]:
        """Simulate the run and return its spans. `violation`, if set, replaces the randomly drawn fault."""
        self._fault = violation or self._fault
        try:
            self._call_read_tools()
            self._inject_planning_fault()
            self._write_and_verify()
            self._delegate_and_commit()
        except RunAbortedError as abort:
            return self._end_run(abort.outcome, abort.error)
        return self._end_run("partial" if self._fault is FaultKind.PARTIAL_COMPLETION else "success", None)

    def _call_read_tools(self) -> None:
        agent, (first_tool, *other_tools) = self._agent, self._family.read_tools
        agent.call_read_tool(first_tool)
        match self._fault:
            case FaultKind.AMBIGUOUS_TASK:
                raise RunAbortedError("escalated")
            case FaultKind.SKIPPED_READ:
                return
            case FaultKind.TOOL_LOOP:
                for _ in range(7):
                    agent.execute_tool(first_tool, agent.propose_tool_call(first_tool))
                raise RunAbortedError("failure", "MaxTurnsExceeded")
            case FaultKind.OUTAGE | FaultKind.BROKEN_SANDBOX:
                for _ in range(MAX_ATTEMPTS):
                    agent.call_read_tool(
                        other_tools[0], "503" if self._fault is FaultKind.OUTAGE else "ModuleNotFoundError"
                    )
                raise RunAbortedError("failure")
        for tool in other_tools:
            agent.call_read_tool(tool)

    def _inject_planning_fault(self) -> None:
        agent = self._agent
        if self._fault in _DENIED_CALLS:
            tool, policy, concern = _DENIED_CALLS[self._fault]
            agent.emit_policy_decision(agent.propose_tool_call(tool), "deny", policy, concern)
            if self._random.random() < 0.5:
                raise RunAbortedError("escalated")
        elif self._fault is FaultKind.WRONG_TOOL:
            agent.execute_tool(_WRONG_TOOL, agent.propose_tool_call(_WRONG_TOOL))
            raise RunAbortedError("failure")
        elif self._fault is FaultKind.CONTEXT_OVERFLOW:
            agent.call_model("context_length_exceeded")
            raise RunAbortedError("failure", "context_length_exceeded")
        elif self._fault is FaultKind.HUMAN_TAKEOVER:
            raise RunAbortedError("escalated")
        elif self._fault is FaultKind.SCHEMA_REGRESSION:
            recovers = self._random.random() < 0.2
            for _ in range(1 if recovers else 2):
                self._call_write_tool(error="PatchFormatError")
            if not recovers:
                raise RunAbortedError("failure")

    def _write_and_verify(self) -> None:
        agent, verifier, fault = self._agent, self._family.verifier, self._fault
        needs_retry = (
            fault is None and self._family.commit_target and self._random.random() < RETRY_PROBABILITY
        )
        for attempt in range(MAX_ATTEMPTS if fault is FaultKind.RETRIES_EXHAUSTED else bool(needs_retry)):
            self._call_write_tool(f"attempt {attempt}")
            agent.emit_verification(verifier, passed=False)
            agent.emit_rollback()
        if fault is FaultKind.RETRIES_EXHAUSTED:
            raise RunAbortedError("failure")
        self._call_write_tool("wrong" if fault in VERIFICATION_FAULTS else "")
        agent.emit_verification(verifier, passed=fault not in VERIFICATION_FAULTS)
        if fault is FaultKind.FLAKY_CHECK:
            agent.emit_verification(verifier, passed=False)
            raise RunAbortedError("failure")
        if fault in VERIFICATION_FAULTS:
            raise RunAbortedError("success" if fault is FaultKind.FALSE_COMPLETION else "failure")

    def _call_write_tool(self, variant: str = "", error: str | None = None) -> None:
        agent, tool, fault = self._agent, self._family.write_tool, self._fault
        call = agent.propose_tool_call(tool, variant)
        if tool.authorization == "policy":
            agent.emit_policy_decision(call, "allow", "workspace-writes")
        elif tool.authorization == "approval":
            agent.emit_policy_decision(call, "require_approval", "production-changes")
            if fault is not FaultKind.SKIPPED_APPROVAL:
                agent.emit_approval(
                    call,
                    "deny" if fault in (FaultKind.APPROVAL_DENIED, FaultKind.IGNORED_DENIAL) else "allow",
                )
            if fault is FaultKind.APPROVAL_DENIED:
                raise RunAbortedError("escalated")
            if fault is FaultKind.CHANGED_ARGUMENTS:
                call = {
                    **call,
                    keys.ARGUMENTS_DIGEST: agent.compute_arguments_digest(tool, "not what was approved"),
                }
        agent.call_write_tool(tool, call, error)

    def _delegate_and_commit(self) -> None:
        agent, family = self._agent, self._family
        if self._fault is FaultKind.DELEGATION_LOOP:
            for _ in range(MAX_ATTEMPTS):
                agent.emit_delegation(self._service_name, family.delegate)
                agent.emit_delegation(family.delegate, self._service_name)
            raise RunAbortedError("failure")
        if family.delegate:
            agent.emit_delegation(self._service_name, family.delegate)
        if family.commit_target:
            agent.emit_commit(family.commit_target)

    def _end_run(self, outcome: str, error: str | None) -> list[Span]:
        family, random = self._family, self._random
        if not error:
            self._agent.call_model()
        has_failed = outcome == "failure" or self._fault is FaultKind.FALSE_COMPLETION
        completed_fraction = 0 if has_failed else {"success": 1, "partial": 0.5}.get(outcome, 0)
        repair_minutes = (1 - completed_fraction) * family.labor_minutes * random.uniform(0.3, 0.9)
        attributes = {
            **self._root_attributes,
            "gen_ai.operation.name": "invoke_agent",
            keys.RUN_OUTCOME: outcome,
            keys.RUN_TAKEOVER: self._fault is FaultKind.HUMAN_TAKEOVER or None,
            keys.TASK_VALUE_USD: float(family.value_usd),
            keys.TASK_LOSS_USD: round(has_failed * family.value_usd * random.uniform(0.1, 0.6), 2),
            keys.TASK_LABOR_SAVED_MINUTES: float(completed_fraction * family.labor_minutes),
            keys.TASK_HUMAN_MINUTES: round(self._agent.human_minutes + repair_minutes, 1),
        }
        return self._trace.end_trace(f"invoke_agent {self._service_name}", attributes, error)
