"""Failure attribution: classifies a failed run and finds the earliest events that may have caused it.

Start with `ranking`. It converts a run to `steps`, collects weighted signals from the run itself (`signals`)
and from passing runs of the same task (`comparison`), and ranks them. `labels` stores human corrections.
`queries` and `sampling` read the stored results from ClickHouse.
"""

from spanledger_analysis.attribution.error_types import is_unknown_error
from spanledger_analysis.attribution.labels import LABEL_RECORD_KIND, extract_corrections, record_correction
from spanledger_analysis.attribution.model import (
    FAILURE_CLASS_DESCRIPTIONS,
    Attribution,
    Candidate,
    Correction,
    FailureClass,
    FailureLabel,
    FailureSummary,
)
from spanledger_analysis.attribution.ranking import attribute_failure, classify_failure

__all__ = [
    "FAILURE_CLASS_DESCRIPTIONS",
    "LABEL_RECORD_KIND",
    "Attribution",
    "Candidate",
    "Correction",
    "FailureClass",
    "FailureLabel",
    "FailureSummary",
    "attribute_failure",
    "classify_failure",
    "extract_corrections",
    "is_unknown_error",
    "record_correction",
]
