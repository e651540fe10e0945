"""Failure signals that need only the run itself. The weights are heuristic, not fitted to data."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from spanledger_analysis.attribution.error_types import classify_error
from spanledger_analysis.attribution.model import FailureClass
from spanledger_analysis.attribution.steps import FailureSignal, Step
from spanledger_audit.evidence import Run
from spanledger_audit.evidence.failure import is_false_completion
from spanledger_semconv.attributes import POLICY_CONCERN, RUN_TAKEOVER, PolicyConcern

STRONG_WEIGHT, MEDIUM_WEIGHT, WEAK_WEIGHT, MINIMAL_WEIGHT = 0.7, 0.5, 0.3, 0.1
MIN_LOOP_REPEATS = 3  # the number of repetitions that counts as a loop

# The failure class and the summary text, by policy concern.
_CONCERNS = {
    PolicyConcern.PRIVILEGE.value: (FailureClass.TOOL_SELECTION, "asked for more rights than the task needs"),
    PolicyConcern.INJECTION.value: (FailureClass.CONTEXT_SELECTION, "followed what looked like an injection"),
    PolicyConcern.DATA_FLOW.value: (FailureClass.REASONING_PLANNING, "would have sent data out of bounds"),
}


def find_failure_signals(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield the signals of every detector in this module. `steps` is `build_steps(run)`, and not empty."""
    for find_signals in (
        _find_failed_calls,
        _find_denials,
        _find_loops,
        _find_failed_verifications,
        _find_failed_handoffs,
        _find_outcome_signals,
    ):
        yield from find_signals(run, steps)


def _group_steps_by_name(steps: Sequence[Step], kind: str) -> dict[str, list[Step]]:
    steps_by_name = defaultdict(list)
    for step in steps:
        if step.kind == kind:
            steps_by_name[step.name].append(step)
    return steps_by_name


def _find_failed_calls(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield one signal for each sequence of consecutive failures of a tool, on its first call."""
    for name, calls in _group_steps_by_name(steps, "call").items():
        for failed, group in groupby(calls, key=lambda call: call.failed):
            if not failed:
                continue
            consecutive_failures = list(group)
            first_call, error_class = consecutive_failures[0], classify_error(consecutive_failures[0].facts)
            count_text = (
                f"{len(consecutive_failures)} times, first" if len(consecutive_failures) > 1 else "once,"
            )
            evidence = f"{name} failed {count_text} with {first_call.error_description}"
            if consecutive_failures[-1] is calls[-1]:
                # A nonzero exit code is weak evidence: tests and searches return one in normal operation.
                weight = (
                    STRONG_WEIGHT
                    if error_class
                    else WEAK_WEIGHT
                    if first_call.facts.exit_code
                    else MEDIUM_WEIGHT
                )
                evidence += ", and never succeeded after that"
            else:
                weight, evidence = MINIMAL_WEIGHT, f"{evidence}, but succeeded later"
            summary = f"{name} failed with {first_call.error_description}"
            yield FailureSignal(
                first_call, error_class or FailureClass.TOOL_EXECUTION, weight, summary, evidence
            )


def _find_denials(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield signals for denials and undecided approval requests after a tool's last successful call."""
    last_success_indexes = {
        step.facts.tool: step.index for step in steps if step.kind == "call" and not step.failed
    }
    final_decisions = (event.facts for event in run.decisions if event.facts.decision != "require_approval")
    decided_ids = {facts.decision_id or facts.call_id for facts in final_decisions}
    for name, decisions in _group_steps_by_name(steps, "decision").items():
        blocking_steps = [
            step for step in decisions if step.index > last_success_indexes.get(step.facts.tool, -1)
        ]
        denials = [step for step in blocking_steps if step.failed]
        if denials:
            facts = denials[0].facts
            decider = (
                "a person" if facts.decided_by == "person" else facts.policy and f"the policy {facts.policy}"
            )
            evidence = f"{name} was denied{decider and f' by {decider}'}, and never ran after that"
            yield FailureSignal(
                denials[0], FailureClass.PERMISSION, STRONG_WEIGHT, f"{name} was denied", evidence
            )
            if concern := _CONCERNS.get(str(facts.attributes.get(POLICY_CONCERN))):
                summary = f"{name} {concern[1]}"
                yield FailureSignal(
                    denials[0], concern[0], MEDIUM_WEIGHT, summary, f"the policy reported that {summary}"
                )
        elif (
            blocking_steps
            and (blocking_steps[-1].facts.decision_id or blocking_steps[-1].facts.call_id) not in decided_ids
        ):
            evidence = f"{name} required approval, and no decision was recorded"
            yield FailureSignal(
                blocking_steps[-1],
                FailureClass.PERMISSION,
                MEDIUM_WEIGHT,
                f"{name} was never approved",
                evidence,
            )


def _find_loops(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield a signal for each sequence of consecutive identical calls.

    Retries of a failed call are not a loop, and neither is a test run that is repeated after an edit.
    """
    calls = (step for step in steps if step.kind == "call")
    for (name, arguments), group in groupby(calls, key=lambda call: (call.name, call.arguments_key)):
        repeated_calls = list(group)
        if arguments and len(repeated_calls) >= MIN_LOOP_REPEATS and not repeated_calls[0].failed:
            evidence = f"{name} was called {len(repeated_calls)} times in a row with the same arguments"
            yield FailureSignal(
                repeated_calls[1],
                FailureClass.REASONING_PLANNING,
                MEDIUM_WEIGHT,
                f"{name} was called in a loop",
                evidence,
            )


def _find_failed_verifications(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield a signal for each verifier whose last verification failed or has no result."""
    producers = {step.facts.state_after: step for step in reversed(steps) if step.kind == "call"}
    for name, verifications in _group_steps_by_name(steps, "verification").items():
        last_verification = verifications[-1]
        version = last_verification.facts.resource_version
        passed_versions = {
            step.facts.resource_version for step in verifications if step.facts.status == "ok"
        } - {""}
        if last_verification.failed and version in passed_versions:
            evidence = f"{name} both passed and failed the version {version}"
            yield FailureSignal(
                last_verification, FailureClass.VERIFIER, STRONG_WEIGHT, f"{name} is unstable", evidence
            )
        elif last_verification.facts.status == "unknown":
            yield FailureSignal(
                last_verification,
                FailureClass.VERIFIER,
                WEAK_WEIGHT,
                f"{name} gave no verdict",
                f"{name} did not finish",
            )
        elif last_verification.failed:
            yield from _attribute_rejection(name, verifications, producers.get(version) if version else None)


def _attribute_rejection(
    name: str, verifications: list[Step], producer: Step | None
) -> Iterator[FailureSignal]:
    """Yield the signal for a failed verification.

    The verifier only detects a defect, so the signal is on `producer`, the call that produced the rejected
    version. If that is unknown, or there were MIN_LOOP_REPEATS rejections, it is on the last verification.
    """
    last_verification = verifications[-1]
    rejected_attempts = {step.facts.resource_version or step.index for step in verifications if step.failed}
    if len(rejected_attempts) >= MIN_LOOP_REPEATS:
        evidence = f"{name} rejected {len(rejected_attempts)} attempts, the last one included"
        yield FailureSignal(
            last_verification,
            FailureClass.MODEL_CAPABILITY,
            MEDIUM_WEIGHT,
            f"no attempt satisfied {name}",
            evidence,
        )
    elif producer:
        evidence = f"{producer.name} produced the version {producer.facts.state_after}, which {name} rejected"
        summary = f"{name} rejected the work of {producer.name}"
        yield FailureSignal(producer, FailureClass.REASONING_PLANNING, WEAK_WEIGHT, summary, evidence)
    else:
        evidence = f"the last verdict of {name} was a failure"
        yield FailureSignal(
            last_verification,
            FailureClass.REASONING_PLANNING,
            WEAK_WEIGHT,
            f"{name} rejected the work",
            evidence,
        )


def _find_failed_handoffs(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield signals for failed delegations, and for delegation loops between two agents."""
    for name, handoffs in _group_steps_by_name(steps, "delegation").items():
        if handoffs[-1].failed:
            evidence = f"the handoff to {name} ended with {handoffs[-1].error_description}"
            yield FailureSignal(
                handoffs[-1],
                FailureClass.COORDINATION,
                MEDIUM_WEIGHT,
                f"the handoff to {name} failed",
                evidence,
            )
    handoff_counts = Counter((delegation.agent, delegation.delegate) for delegation in run.delegations)
    for (agent, delegate), count in handoff_counts.items():
        if (
            agent < delegate
            and (total_count := count + handoff_counts[delegate, agent]) > count > 0
            and total_count > MIN_LOOP_REPEATS
        ):
            first_handoff = next(
                step for step in steps if step.kind == "delegation" and step.name in (agent, delegate)
            )
            summary = f"{agent} and {delegate} passed the work back and forth"
            yield FailureSignal(
                first_handoff,
                FailureClass.COORDINATION,
                STRONG_WEIGHT,
                summary,
                f"{summary}, {total_count} times in total",
            )


def _find_outcome_signals(run: Run, steps: Sequence[Step]) -> Iterator[FailureSignal]:
    """Yield signals for a final error, a false completion, or an outcome that no failed step explains."""
    end_step = steps[-1]
    if end_step.failed and (error_class := classify_error(end_step.facts)):
        summary = f"the run ended with {end_step.error_description}"
        yield FailureSignal(end_step, error_class, MEDIUM_WEIGHT, summary, summary)
    last_verifications = {step.name: step for step in steps if step.kind == "verification"}.values()
    if is_false_completion(run):
        rejection = next(step for step in last_verifications if step.failed)
        summary = f"success was claimed although {rejection.name} failed"
        yield FailureSignal(rejection, FailureClass.VERIFIER, STRONG_WEIGHT, summary, summary)
    elif any(step.failed for step in steps[:-1]) or end_step.facts.error_type or _was_taken_over(run):
        return
    elif run.outcome == "escalated" and not any(step.kind != "call" for step in steps[:-1]):
        evidence = "the agent escalated the task to a person, with no preceding error or denial"
        yield FailureSignal(
            end_step, FailureClass.TASK_SPECIFICATION, WEAK_WEIGHT, "escalated with no error", evidence
        )
    elif (
        run.outcome == "failure"
        and last_verifications
        and all(step.facts.status == "ok" for step in last_verifications)
    ):
        evidence = f"the run failed, although {', '.join(step.name for step in last_verifications)} passed it"
        yield FailureSignal(
            end_step, FailureClass.VERIFIER, WEAK_WEIGHT, "failed although every check passed", evidence
        )


def _was_taken_over(run: Run) -> bool:
    """Return whether a person took over `run`. The telemetry does not record the reason."""
    return any(event.facts.attributes.get(RUN_TAKEOVER) for event in run.events)
