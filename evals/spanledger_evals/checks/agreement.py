"""Measuring how often the judge agrees with the user's labels."""

from pathlib import Path

from msgspec import Struct

from spanledger_analysis import statistics
from spanledger_analysis.statistics import Interval, PassCount
from spanledger_common.errors import InvalidInputError
from spanledger_evals.cases import documents
from spanledger_evals.cases.model import Name, PositiveInt
from spanledger_evals.results.model import Report

MIN_AGREEMENT = 0.85


class Label(Struct, rename="camel", forbid_unknown_fields=True):
    """The user's verdict on one trial of a case. Trials are numbered from 1."""

    case_id: Name | int
    passed: bool
    trial: PositiveInt = 1


class _LabelFile(Struct, forbid_unknown_fields=True):
    labels: list[Label]


class Agreement(Struct):
    labelled: int
    agreement: Interval
    kappa: float | None
    false_passes: list[str]  # passed by the judge, but labelled as failed
    false_failures: list[str]
    unjudged: list[str]  # labelled, but without a verdict from the judge; counted as disagreement


def measure_agreement(report: Report, path: Path) -> Agreement:
    """Compare the judge's verdicts in `report` with the labels in the file `path`."""
    cases = {case.case_id: case for case in report.cases}
    ratings: dict[str, tuple[bool | None, bool]] = {}
    for label in documents.convert_document(documents.read_document(path), _LabelFile, str(path)).labels:
        trial_name, case = f"{label.case_id}#{label.trial}", cases.get(str(label.case_id))
        if case is None or label.trial > len(case.trials):
            raise InvalidInputError(f"{path}: case {label.case_id}: the result has no trial {label.trial}")
        if trial_name in ratings:
            raise InvalidInputError(f"{path}: case {label.case_id}: trial {label.trial} is labelled twice")
        checks = case.trials[label.trial - 1].checks
        verdicts = {check.passed for check in checks if check.component == "semantic"}
        judge_verdict = False if False in verdicts else True if verdicts == {True} else None
        ratings[trial_name] = judge_verdict, label.passed
    if not ratings:
        raise InvalidInputError(f"{path}: there are no labels")
    agreed_count = sum(judge_verdict == label_verdict for judge_verdict, label_verdict in ratings.values())
    return Agreement(
        len(ratings),
        statistics.estimate_proportion(PassCount(agreed_count, len(ratings))),
        statistics.compute_cohens_kappa(list(ratings.values())),
        [trial_name for trial_name, rating in ratings.items() if rating == (True, False)],
        [trial_name for trial_name, rating in ratings.items() if rating == (False, True)],
        [trial_name for trial_name, (judge_verdict, _) in ratings.items() if judge_verdict is None],
    )
