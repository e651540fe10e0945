"""Using a sealed set: the tester gets the inputs, submits trials, and sees only the agreed feedback."""

from collections.abc import Sequence

from msgspec import Struct, structs

from spanledger_common.errors import ForbiddenError, NotFoundError, RefusedError
from spanledger_evals.cases.model import Case, Gate
from spanledger_evals.cases.suite import Suite
from spanledger_evals.curation import steps
from spanledger_evals.curation.ledger import CurationEditor
from spanledger_evals.curation.sets import build_suite
from spanledger_evals.curation.state import SetUse
from spanledger_evals.traces.trial import UnscoredTrial
lazy from spanledger_evals.harness import Harness


class SealedInputs(Struct):
    """What a tester receives for one use of a sealed set."""

    use: int  # the log index of the Used step
    terms: steps.Terms
    uses_left: int
    suite: Suite  # inputs only, without checks


def start_sealed_use(editor: CurationEditor, name: str, agent: str) -> SealedInputs:
    """Count one use of the set `name` against its budget, and return the inputs of its cases."""
    with editor.lock_and_refresh():
        case_set = editor.get_case_set(name)
        terms = case_set.get_active_terms()
        if len(case_set.uses) >= terms.uses:
            raise RefusedError(
                f"the budget of {name} is spent: {len(case_set.uses)} of {terms.uses} uses have started"
            )
        suite = build_suite(editor, case_set, case_set.version)
        use_index = editor.record_step(steps.Used(set=name, version=case_set.version, agents=[agent]))
    # Copy an allowlist of fields, so that a new field of Case is hidden by default.
    cases = tuple(
        Case(case.id, case.input_conversation, timeout_ms=case.timeout_ms, mocks=case.mocks)
        for case in suite.cases
        if not case.retired_reason
    )
    return SealedInputs(use_index, terms, terms.uses - len(case_set.uses), Suite(suite.name, cases))


def score_sealed_use(
    editor: CurationEditor, name: str, use_index: int, trials: Sequence[UnscoredTrial]
) -> steps.Feedback:
    """Score `trials` for the use at `use_index`, and record and return the feedback that the terms allow."""
    terms, use = _get_pending_use(editor, name, use_index)
    case_set = editor.get_case_set(name)
    # Only the terms and the safety checks decide. Case priorities and the files' gates are ignored.
    gate = Gate(min_pass_rate=terms.min_pass_rate, min_p0_pass_rate=0)
    suite = structs.replace(build_suite(editor, case_set, use.version), gate=gate)
    erased_ids = {member.case.case_id for member in case_set.members if member.erased}
    report = Harness(suite, repeats=terms.repeats).score_trials(
        (trial for trial in trials if trial.case_id not in erased_ids), name=use.agents[0]
    )
    feedback = steps.Feedback(
        report.verdict,
        report.summary.pass_rate if terms.feedback != "verdict" else None,
        {case.case_id: case.pass_count for case in report.cases} if terms.feedback == "cases" else None,
    )
    with editor.lock_and_refresh():
        _get_pending_use(editor, name, use_index)  # a concurrent call may have scored it or stopped the set
        editor.record_step(steps.Scored(set=name, use=use_index, feedback=feedback))
    return feedback


def _get_pending_use(editor: CurationEditor, name: str, use_index: int) -> tuple[steps.Terms, SetUse]:
    """Return the set's terms and the use at `use_index`, if `editor.subject` may still have it scored."""
    case_set = editor.get_case_set(name)
    terms = case_set.get_active_terms()
    use = next((use for use in case_set.uses if use.record.index == use_index), None)
    if use is None:
        raise NotFoundError(f"entry {use_index} is not a use of {name}")
    if use.record.by != editor.subject:
        raise ForbiddenError(f"use {use_index} was started by someone else")
    if use.feedback:
        raise RefusedError(f"use {use_index} has already been scored; a use is scored only once")
    return terms, use
