"""Operations for release decisions: canary checks, dismissals and the eval harness's health report."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_analysis.attribution import sampling
from spanledger_analysis.canary import CanaryResult, evaluate_canary, query_strata
from spanledger_common.errors import NotFoundError, RefusedError, UnavailableError
from spanledger_evals.cases.model import Gate, Name, Ratio
from spanledger_evals.curation import health, steps
from spanledger_evals.curation.ledger import CurationState
from spanledger_evals.curation.state import StepRecord
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, WaitForSummaries, evals, operation
from spanledger_server.operations.candidates import ProductionFilterArguments, ReasonText, create_editor
from spanledger_server.operations.failures import get_summary_store
lazy from spanledger_analysis.reports import Selection, run_report

_DEFAULT_GATE = Gate()


class CheckCanaryArguments(ProductionFilterArguments, kw_only=True):
    baseline: Annotated[Name, Meta(description="The current version.")]
    candidate: Annotated[Name, Meta(description="The new version.")]
    alpha: Annotated[float, Meta(ge=1e-6, lt=0.5, description="The significance level.")] = (
        _DEFAULT_GATE.alpha
    )
    margin: Annotated[Ratio, Meta(description="The drop in pass rate that a PASS must rule out.")] = (
        _DEFAULT_GATE.margin
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.baseline == self.candidate:
            raise ValueError("the baseline and the candidate are the same version")


class DismissResultArguments(OperationArguments, kw_only=True):
    result: Annotated[int, Meta(description="The result's `index` in `eval.results`.")]
    reason: ReasonText


class HarnessHealthArguments(ProductionFilterArguments, kw_only=True):
    wait: WaitForSummaries = True


class LoggedCanary(Struct):
    signed: Annotated[StepRecord, Meta(description="The log entry that recorded the check.")]
    canary: CanaryResult


@operation("canary.check", Role.TESTER, is_mutating=True)
def check_canary(
    call: OperationCall[WriterContext], arguments: CheckCanaryArguments
) -> Iterator[CanaryResult]:
    """Compare two versions' production runs, and record the verdict."""
    selection = Selection(
        call.tenant,
        arguments.start,
        arguments.end,
        arguments.build_filters(),
        baseline=arguments.baseline,
        candidate=arguments.candidate,
    )
    if peer_errors := call.context.get_summaries().update_group_summaries(call.tenant, call.progress):
        raise UnavailableError(f"a canary needs every collector's runs: {'; '.join(peer_errors)}")
    strata = query_strata(call.context.telemetry.start_clickhouse(), selection)
    result = evaluate_canary(strata, selection, arguments.alpha, arguments.margin)
    create_editor(call).record_step(steps.Checked(canary=result))
    yield result


@operation("canary.list", Role.VIEWER)
def list_canaries(
    call: OperationCall[ReaderContext], arguments: OperationArguments
) -> Iterator[LoggedCanary]:
    """List the recorded canary checks."""
    yield from (
        LoggedCanary(*canary)
        for canary in CurationState(call.context.logs.create_reader(call.tenant)).canaries
    )


@operation("eval.dismiss", Role.APPROVER, is_mutating=True)
def dismiss_result(call: OperationCall[WriterContext], arguments: DismissResultArguments) -> Iterator[int]:
    """Record that a failed eval result was a false alarm, and get the index of the new entry."""
    logged_result = next(
        (entry for entry in evals.read_logged_results(call) if entry.index == arguments.result), None
    )
    if logged_result is None:
        raise NotFoundError(
            f"entry {arguments.result} is not an eval result: `spanledger eval results` lists them"
        )
    if logged_result.result.verdict != "FAIL":
        raise RefusedError(
            f"entry {logged_result.index} is not a failure: its verdict is {logged_result.result.verdict}"
        )
    editor = create_editor(call)
    yield editor.record_step(
        steps.Dismissed(result=logged_result.index, reason=editor.validate_reason(arguments.reason))
    )


@operation("eval.health", Role.VIEWER)
def get_harness_health(
    call: OperationCall[WriterContext], arguments: HarnessHealthArguments
) -> Iterator[health.HealthReport]:
    """Report how well the eval cases and results match production."""
    start, end = arguments.start, arguments.end
    selection = Selection(call.tenant, start, end, arguments.build_filters())
    clickhouse = get_summary_store(call, arguments.wait)
    results_by_index = {
        entry.index: entry.result
        for entry in evals.read_logged_results(call)
        if (not start or start <= entry.result.started) and (not end or entry.result.started < end)
    }
    yield health.build_health_report(
        CurationState(call.context.logs.create_reader(call.tenant)),
        results_by_index,
        sampling.query_incidents(clickhouse, selection),
        run_report(clickhouse, "verifiers", selection),
    )
