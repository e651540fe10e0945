"""Operations on versioned sets of eval cases, including runs of sealed sets."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from spanledger_common.errors import ForbiddenError, InvalidInputError, RefusedError
from spanledger_evals.cases.model import CaseFile
from spanledger_evals.cases.suite import Suite
from spanledger_evals.curation import sealed, sets, steps
from spanledger_evals.curation.ledger import CurationState
from spanledger_evals.curation.state import CaseSet
from spanledger_evals.traces.trial import UnscoredTrial
from spanledger_server.auth.roles import EVAL_ROLES, TENANT_NAME_PATTERN, Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import OperationArguments, OperationCall, operation
from spanledger_server.operations.candidates import MAX_CASE_BYTES, ReasonText, create_editor

MAX_TRIAL_BYTES = 128 << 20
MAX_MEASURE_VALUE = 1e30  # far above any real value, and low enough that sums cannot overflow


class ListSetsArguments(OperationArguments, kw_only=True):
    set: str | None = None


class SetArguments(OperationArguments, kw_only=True):
    set: str


class CreateSetArguments(SetArguments, kw_only=True):
    purpose: steps.Purpose

    def __post_init__(self) -> None:
        if not TENANT_NAME_PATTERN.fullmatch(self.set):
            raise ValueError("a set's name must be up to 63 lower-case letters, digits and hyphens")


class AddCasesArguments(SetArguments, kw_only=True):
    cases: Annotated[
        tuple[str, ...], Meta(description="Ids of approved candidates, or of members of `source`.")
    ] = ()
    source: Annotated[str | None, Meta(description="The set to copy `cases` from.")] = None
    file: CaseFile | None = None

    def __post_init__(self) -> None:
        if bool(self.cases) == bool(self.file) or (self.file and self.source):
            raise ValueError("specify either case ids or a case file")


class SetReasonArguments(SetArguments, kw_only=True):
    reason: ReasonText


class RetireCasesArguments(SetReasonArguments, kw_only=True):
    cases: Annotated[tuple[str, ...], Meta(min_length=1)]


class SealSetArguments(SetArguments, kw_only=True):
    terms: steps.Terms


class PinSetArguments(SetArguments, kw_only=True):
    version: Annotated[int | None, Meta(description="Defaults to the latest.")] = None
    agents: Annotated[tuple[str, ...], Meta(description="The agents about to run. Empty for an export.")] = ()
    partial: Annotated[bool, Meta(description="Only some of the cases will be run.")] = False


class StartUseArguments(SetArguments, kw_only=True):
    agent: str


class FinishUseArguments(SetArguments, kw_only=True):
    use: Annotated[int, Meta(description="The `use` that `sealed.start` returned.")]
    trials: list[UnscoredTrial]

    def __post_init__(self) -> None:
        """Reject values that break scoring, which would leave the use open and leak a case's checks."""
        for trial in self.trials:
            measures = (trial.latency_ms, trial.trace.tokens, trial.trace.cost_usd)
            if any(abs(measure or 0) > MAX_MEASURE_VALUE for measure in measures):
                raise ValueError(
                    f"a trial of {trial.case_id} has a latency, tokens or cost over {MAX_MEASURE_VALUE:g}"
                )


class CaseSetSummary(Struct):
    """A case set, with its derived status and size."""

    set: CaseSet
    status: str
    cases: Annotated[int, Meta(description="Number of cases that are not retired.")]

    @classmethod
    def from_case_set(cls, case_set: CaseSet) -> CaseSetSummary:
        return cls(case_set, case_set.status, len(case_set.active_members))


@operation("set.list", Role.VIEWER)
def list_sets(call: OperationCall[ReaderContext], arguments: ListSetsArguments) -> Iterator[CaseSetSummary]:
    """List the case sets."""
    state = CurationState(call.context.logs.create_reader(call.tenant))
    yield from map(
        CaseSetSummary.from_case_set,
        state.sets.values() if arguments.set is None else [state.get_case_set(arguments.set)],
    )


@operation("set.create", Role.APPROVER, is_mutating=True, creates_data_dir=True)
def create_set(call: OperationCall[WriterContext], arguments: CreateSetArguments) -> Iterator[CaseSetSummary]:
    """Create an empty case set."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        if arguments.set in editor.sets:
            raise RefusedError(f"the set {arguments.set} already exists")
        editor.record_step(steps.Created(set=arguments.set, purpose=arguments.purpose))
    yield CaseSetSummary.from_case_set(editor.get_case_set(arguments.set))


@operation(
    "set.add",
    Role.APPROVER,
    is_mutating=True,
    get_max_argument_bytes=lambda _: MAX_CASE_BYTES,
)
def add_cases(call: OperationCall[WriterContext], arguments: AddCasesArguments) -> Iterator[CaseSetSummary]:
    """Add cases to a set, from approved candidates, another set or a case file."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        case_set = editor.get_case_set(arguments.set)
        if arguments.file:
            sets.add_file(editor, case_set, arguments.file)
        elif arguments.source:
            sets.add_members(editor, case_set, editor.get_case_set(arguments.source), arguments.cases)
        else:
            sets.add_candidates(editor, case_set, arguments.cases)
    yield CaseSetSummary.from_case_set(case_set)


@operation("set.retire", Role.APPROVER, is_mutating=True)
def retire_cases(
    call: OperationCall[WriterContext], arguments: RetireCasesArguments
) -> Iterator[CaseSetSummary]:
    """Retire cases from a set."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        case_set = editor.get_case_set(arguments.set)
        case_set.check_mutable()
        if unknown_ids := set(arguments.cases) - case_set.active_members.keys():
            raise InvalidInputError(f"{case_set.name} has no case {min(unknown_ids)}")
        reason = editor.validate_reason(arguments.reason)
        editor.record_step(steps.Retired(set=case_set.name, cases=list(arguments.cases), reason=reason))
    yield CaseSetSummary.from_case_set(case_set)


@operation("set.pin", *EVAL_ROLES, is_mutating=True)
def pin_set(call: OperationCall[WriterContext], arguments: PinSetArguments) -> Iterator[Suite]:
    """Get a version of a set's cases, and record that use before any result exists.

    With `agents` it requires the role `tester`. Exporting a validation set requires `approver`.
    """
    editor = create_editor(call)
    with editor.lock_and_refresh():
        case_set = editor.get_case_set(arguments.set)
        if case_set.purpose == "sealed":
            raise RefusedError(f"{case_set.name} is a sealed set, which cannot be read: use `eval set run`")
        if arguments.agents:
            call.context.authenticator.authorize_caller(call.caller, Role.TESTER)
        elif case_set.purpose == "validation" and not call.caller.has_any_role(Role.APPROVER):
            raise ForbiddenError(
                f"{case_set.name} is a validation set, so exporting it requires the role approver"
            )
        if arguments.partial and case_set.purpose == "validation":
            raise RefusedError(f"{case_set.name} is a validation set, so all of its cases must be run")
        version = case_set.version if arguments.version is None else arguments.version
        suite = sets.build_suite(editor, case_set, version)
        agents = [editor.scrub_text(agent) for agent in arguments.agents]
        editor.record_step(steps.Used(set=case_set.name, version=version, agents=agents))
    yield suite


@operation("set.seal", Role.APPROVER, is_mutating=True)
def seal_set(call: OperationCall[WriterContext], arguments: SealSetArguments) -> Iterator[CaseSetSummary]:
    """Seal a set, which fixes its cases and the terms of its use."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        case_set = editor.get_case_set(arguments.set)
        case_set.check_mutable()
        if case_set.purpose != "sealed" or not case_set.active_members:
            raise RefusedError(f"cannot seal {case_set.name}: it must have cases and the purpose `sealed`")
        editor.record_step(steps.Sealed(set=case_set.name, terms=arguments.terms))
    yield CaseSetSummary.from_case_set(case_set)


@operation("set.expose", Role.APPROVER, is_mutating=True)
def expose_set(call: OperationCall[WriterContext], arguments: SetReasonArguments) -> Iterator[CaseSetSummary]:
    """Record that a sealed set's cases were exposed."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        case_set = editor.get_case_set(arguments.set)
        if case_set.purpose != "sealed":
            raise RefusedError(f"{case_set.name} is a {case_set.purpose} set, not a sealed one")
        editor.record_step(steps.Exposed(set=case_set.name, reason=editor.validate_reason(arguments.reason)))
    yield CaseSetSummary.from_case_set(case_set)


@operation("sealed.start", Role.TESTER, is_mutating=True)
def start_use(
    call: OperationCall[WriterContext], arguments: StartUseArguments
) -> Iterator[sealed.SealedInputs]:
    """Start a use of a sealed set, and get the inputs of its cases."""
    editor = create_editor(call)
    yield sealed.start_sealed_use(editor, arguments.set, editor.scrub_text(arguments.agent))


@operation(
    "sealed.finish",
    Role.TESTER,
    is_mutating=True,
    get_max_argument_bytes=lambda _: MAX_TRIAL_BYTES,
)
def finish_use(call: OperationCall[WriterContext], arguments: FinishUseArguments) -> Iterator[steps.Feedback]:
    """Score the trials of a use of a sealed set, and get the feedback that its terms allow."""
    yield sealed.score_sealed_use(create_editor(call), arguments.set, arguments.use, arguments.trials)
