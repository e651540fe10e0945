"""Ranks a run's failure signals, and derives its candidates, labels and cluster from them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple

from spanledger_analysis.attribution.comparison import PassingRunBaseline
from spanledger_analysis.attribution.graph import find_root_failures
from spanledger_analysis.attribution.model import (
    Attribution,
    Candidate,
    Correction,
    FailureClass,
    FailureLabel,
    FailureSummary,
)
from spanledger_analysis.attribution.signals import find_failure_signals
from spanledger_analysis.attribution.steps import FailureSignal, Step, build_steps, format_count
from spanledger_audit.evidence import Run
from spanledger_audit.evidence.failure import has_failed

MAX_CANDIDATES = 5
MAX_CONFIDENCE = 0.9  # telemetry without content cannot prove a cause
MIN_CONFIDENCE = 0.15  # for a label; a weaker signal is still listed as a candidate
DOWNSTREAM_WEIGHT_FACTOR = 0.3  # scales the weight of a failure that depends on another failure
LATER_STEP_DISCOUNT = 0.5  # a step's weight is scaled by 1 - this * the highest earlier weight
CLUSTER_ID_LENGTH = 12


class CauseCandidate(NamedTuple):
    confidence: float
    signals: list[FailureSignal]  # all on one step, in descending order of weight


def classify_failure(run: Run, corrections: Sequence[Correction] = ()) -> FailureSummary | None:
    """Return the class and cluster of `run`, or None if it has not failed and has no correction.

    The last of `corrections` overrides the inferred labels. No other run is considered, so the cluster does
    not change as other runs arrive.
    """
    correction = corrections[-1] if corrections else None
    if not (has_failed(run) or correction):
        return None
    causes = _rank_causes(run, ())
    labels = correction.labels if correction else _infer_labels(causes)
    scope = run.get_label("task_family") or run.get_label("service")
    # Titles are hashed into stored cluster ids, so their text must not change.
    if not labels:
        title = f"{run.outcome} in {scope or 'a run'}, cause unseen"
        return FailureSummary("", 0.0, _compute_cluster_id("", title), title)
    label = max(labels, key=lambda label: label.confidence)
    event_id = correction.event_id if correction else ""
    signals = (
        signal for cause in causes for signal in cause.signals if event_id in ("", signal.step.facts.event_id)
    )
    title = next((signal.summary for signal in signals if signal.failure_class == label.failure_class), "")
    title = title or f"labelled {label.failure_class} in {scope}"
    cluster = _compute_cluster_id(label.failure_class, title)
    return FailureSummary(label.failure_class.value, label.confidence, cluster, title)


def attribute_failure(
    run: Run, passing_runs: Sequence[Run] = (), corrections: Sequence[Correction] = ()
) -> Attribution:
    """Return the ranked candidate causes, the labels and the cluster of `run`.

    `passing_runs` are successful runs of the same task. `corrections` are ordered oldest first.
    """
    correction = corrections[-1] if corrections else None
    if (failure := classify_failure(run, corrections)) is None:
        return Attribution(run.id, False, "", "", (), (), (), ())
    causes = _rank_causes(run, passing_runs)
    return Attribution(
        run_id=run.id,
        failed=True,
        cluster=failure.cluster,
        title=failure.title,
        labels=correction.labels if correction else _infer_labels(causes),
        candidates=tuple(map(_build_candidate, causes)),
        compared_with=tuple(passing_run.id for passing_run in passing_runs),
        corrections=tuple(corrections),
    )


def _rank_causes(run: Run, passing_runs: Sequence[Run]) -> list[CauseCandidate]:
    if not (steps := build_steps(run)):
        return []
    signals = _propagate_weights(list(find_failure_signals(run, steps)), find_root_failures(run, steps))
    if passing_runs:
        baseline = PassingRunBaseline(passing_runs)
        signals = [*map(baseline.adjust_weight, signals), *baseline.find_signals(run, steps)]
    signals_by_step: defaultdict[Step, list[FailureSignal]] = defaultdict(list)
    for signal in sorted(signals, key=lambda signal: (signal.step.index, -signal.weight)):
        signals_by_step[signal.step].append(signal)

    # Discount later steps, whose anomalies may be consequences of an earlier failure.
    causes, max_earlier_weight = [], 0.0
    for step_signals in signals_by_step.values():
        weight = _combine_weights(signal.weight for signal in step_signals)
        causes.append(CauseCandidate(weight * (1 - LATER_STEP_DISCOUNT * max_earlier_weight), step_signals))
        max_earlier_weight = max(max_earlier_weight, weight)
    return sorted(causes, key=lambda cause: -cause.confidence)[:MAX_CANDIDATES]


def _propagate_weights(signals: list[FailureSignal], roots: dict[Step, Step]) -> list[FailureSignal]:
    """Move weight from each dependent failure to its root failure in `roots`."""
    dependent_counts = Counter(roots.values())
    inherited_weights: defaultdict[Step, float] = defaultdict(float)
    for signal in signals:
        if root := roots.get(signal.step):
            inherited_weights[root] = max(inherited_weights[root], signal.weight)
    adjusted_signals = []
    for signal in signals:
        if root := roots.get(signal.step):
            evidence = f"{signal.evidence}; it depends on the failure of {root.name}"
            adjusted_signals.append(
                signal._replace(weight=signal.weight * DOWNSTREAM_WEIGHT_FACTOR, evidence=evidence)
            )
        elif count := dependent_counts[signal.step]:
            evidence = f"{signal.evidence}; {format_count(count, 'later failure')} depended on it"
            adjusted_signals.append(
                signal._replace(weight=max(signal.weight, inherited_weights[signal.step]), evidence=evidence)
            )
        else:
            adjusted_signals.append(signal)
    return adjusted_signals


def _infer_labels(causes: Sequence[CauseCandidate]) -> tuple[FailureLabel, ...]:
    """Return a label for each class with at least MIN_CONFIDENCE, in descending order of confidence.

    A class takes the maximum over its signals, so that many weak signals do not add up to a strong one.
    """
    confidences: defaultdict[FailureClass, float] = defaultdict(float)
    for confidence, signals in causes:
        for signal in signals:
            if signal.weight:
                signal_confidence = confidence * signal.weight / signals[0].weight
                confidences[signal.failure_class] = max(
                    confidences[signal.failure_class], round(signal_confidence, 2)
                )
    ranked_classes = sorted(confidences.items(), key=lambda item: -item[1])
    return tuple(
        FailureLabel(failure_class, confidence)
        for failure_class, confidence in ranked_classes
        if confidence >= MIN_CONFIDENCE
    )


def _build_candidate(cause: CauseCandidate) -> Candidate:
    top_signal = cause.signals[0]
    event = top_signal.step.event
    return Candidate(
        event_id=event.facts.event_id,
        index=event.index,
        span_id=event.facts.span_id,
        time=datetime.fromtimestamp(event.facts.time / 1e9, UTC),
        type=event.facts.type,
        tool=top_signal.step.name,
        failure_class=top_signal.failure_class,
        confidence=round(cause.confidence, 2),
        summary=top_signal.summary,
        evidence=tuple(signal.evidence for signal in cause.signals),
    )


def _combine_weights(weights: Iterable[float]) -> float:
    """Return the noisy-OR of `weights`, capped at MAX_CONFIDENCE."""
    return min(MAX_CONFIDENCE, 1 - math.prod(1 - weight for weight in weights))


def _compute_cluster_id(failure_class: str, title: str) -> str:
    return sha256(f"{failure_class}\n{title}".encode()).hexdigest()[:CLUSTER_ID_LENGTH]
