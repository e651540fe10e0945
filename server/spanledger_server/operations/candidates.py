"""Operations that turn a production run into an approved eval case. Each stage is signed in the log."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, field

from spanledger_analysis.attribution import sampling
from spanledger_audit.evidence import Citation, Run
from spanledger_audit.evidence.lookup import load_run
from spanledger_common.errors import ForbiddenError, InvalidInputError, NotFoundError, RefusedError
from spanledger_evals.cases.model import CaseFile, Name
from spanledger_evals.curation import drafts, steps
from spanledger_evals.curation.ledger import CurationEditor, CurationState
from spanledger_evals.curation.sets import require_checks
from spanledger_evals.curation.state import Candidate, Stage
from spanledger_server.auth.roles import Role
from spanledger_server.contexts import ReaderContext, WriterContext
from spanledger_server.operations import (
    OperationArguments,
    OperationCall,
    PeriodArguments,
    operation,
)
from spanledger_server.peers import run_content
lazy from spanledger_analysis.reports import Selection

MAX_COLLECTED_RUNS = 1000
MAX_CASE_BYTES = 32 << 20

ReasonText = Annotated[str, Meta(max_length=1000)]
RunCount = Annotated[int, Meta(ge=0, le=MAX_COLLECTED_RUNS)]


class ProductionFilterArguments(PeriodArguments, kw_only=True):
    service: str | None = None
    family: Annotated[str | None, Meta(description="A task family.")] = None

    def build_filters(self, **extra_filters: str | None) -> dict[str, str]:
        """Return the filters that are set, including `extra_filters`, by dimension."""
        filters = {"service": self.service, "family": self.family} | extra_filters
        return {name: value for name, value in filters.items() if value is not None}


class CollectCandidatesArguments(ProductionFilterArguments, kw_only=True):
    version: str | None = None
    cluster: Annotated[str | None, Meta(description="A failure cluster.")] = None
    run: Annotated[str | None, Meta(description="Collect only this run.")] = None
    limit: RunCount = 30
    failures: Annotated[
        RunCount | None,
        Meta(description="Number of failed runs. Defaults to a third of `limit`, or all with `cluster`."),
    ] = None


class ListCandidatesArguments(OperationArguments, kw_only=True):
    stage: Stage | None = None


class CandidateArguments(OperationArguments, kw_only=True):
    candidate: Annotated[str, Meta(description="The candidate's id.")]


class ReadCaseArguments(CandidateArguments, kw_only=True):
    purpose: Annotated[str, Meta(description="Required if the draft reads the vault.")] = ""


class ReproduceCandidateArguments(CandidateArguments, kw_only=True):
    agent: str
    passed: Annotated[int, Meta(ge=0)]
    failed: Annotated[int, Meta(ge=0)]
    trials: Annotated[int, Meta(ge=1)]
    pins: Annotated[
        dict[Name, Name], Meta(description="Parts of the environment, such as a container image.")
    ] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.passed + self.failed > self.trials:
            raise ValueError(
                f"passed ({self.passed}) plus failed ({self.failed}) exceeds trials ({self.trials})"
            )


class EditCaseArguments(CandidateArguments, kw_only=True):
    file: CaseFile


class ApproveCandidateArguments(CandidateArguments, kw_only=True):
    held_out: Annotated[bool, Meta(description="Allow only approvers to read the case.")] = False
    revision: Annotated[
        int | None, Meta(description="Fail unless this is still the index of the candidate's last entry.")
    ] = None


class RejectCandidateArguments(CandidateArguments, kw_only=True):
    reason: ReasonText


def create_editor(call: OperationCall[WriterContext]) -> CurationEditor:
    """Return an editor that records curation steps in the tenant's log as the caller."""
    return CurationEditor(call.context.tenants.get_log(call.tenant), call.caller.subject)


@operation("candidate.collect", Role.CURATOR, is_mutating=True)
def collect_candidates(
    call: OperationCall[WriterContext], arguments: CollectCandidatesArguments
) -> Iterator[Candidate]:
    """Sample production runs, and record them as candidates for eval cases."""
    limit, failures = arguments.limit, arguments.failures
    if failures is None:
        failures = limit if arguments.cluster else limit // 3
    sample_sizes = (1, 1) if arguments.run else (failures, max(0, limit - failures))
    editor = create_editor(call)
    candidate_ids_by_run = {candidate.origin.run: candidate.id for candidate in editor.candidates.values()}
    if arguments.run in candidate_ids_by_run:
        raise RefusedError(f"the run is already the candidate {candidate_ids_by_run[arguments.run]}")
    filters = arguments.build_filters(version=arguments.version, cluster=arguments.cluster, run=arguments.run)
    selection = Selection(call.tenant, arguments.start, arguments.end, filters)
    sampled_runs = sampling.sample_runs(
        call.context.get_summaries().wait_for_summaries(call.tenant),
        selection,
        *sample_sizes,
        set(candidate_ids_by_run),
    )
    if arguments.run and not sampled_runs:
        raise NotFoundError(f"no run {arguments.run!r} has ended, failed or had a finding")
    new_candidates = []
    for index, sampled_run in enumerate(sampled_runs):
        call.progress(index, len(sampled_runs))
        run = _find_stored_run(call, sampled_run.run)
        if arguments.run and not run:
            raise NotFoundError(f"the records of the run {arguments.run!r} have been retired")
        if run:
            step = drafts.build_collected_step(
                editor.log.secrets, run, sampled_run, bool(_find_vault_citations(call, run))
            )
            with editor.lock_and_refresh():
                is_erased = editor.log.is_erased(run.id) or editor.log.is_erased(step.candidate)
                if not is_erased and step.candidate not in editor.candidates:
                    editor.record_step(step)
                    new_candidates.append(editor.get_candidate(step.candidate))
    yield from new_candidates


@operation("candidate.list", Role.VIEWER)
def list_candidates(
    call: OperationCall[ReaderContext], arguments: ListCandidatesArguments
) -> Iterator[Candidate]:
    """List the candidates for eval cases."""
    candidates = CurationState(call.context.logs.create_reader(call.tenant)).candidates.values()
    yield from (candidate for candidate in candidates if arguments.stage in (None, candidate.stage))


@operation(
    "candidate.case",
    Role.CURATOR,
    Role.LABELLER,
    Role.APPROVER,
    is_mutating=True,
)
def read_case(call: OperationCall[WriterContext], arguments: ReadCaseArguments) -> Iterator[CaseFile]:
    """Get a candidate's case file.

    Until the candidate is cleaned, each call drafts the case from the vault, so that no second copy of the
    content is stored, and only a curator may read it. Only an approver may read a held-out case.
    """
    editor = create_editor(call)
    candidate = editor.get_candidate(arguments.candidate)
    if candidate.stage == "rejected":
        raise RefusedError(f"{candidate.id} was rejected")
    if any(case_set.purpose == "sealed" for case_set in editor.find_sets_containing(candidate.id)):
        raise RefusedError(f"{candidate.id} is in a sealed set, which cannot be read")
    if candidate.held_out and not call.caller.has_any_role(Role.APPROVER):
        raise ForbiddenError(f"{candidate.id} is held out, so reading it requires the role approver")
    if candidate.case_entry_index is None and not call.caller.has_any_role(Role.CURATOR):
        raise ForbiddenError(f"{candidate.id} is not cleaned yet, so reading it requires the role curator")
    draft = (
        _build_draft(call, editor, candidate, arguments.purpose)
        if candidate.case_entry_index is None
        else None
    )
    details = {"candidate": candidate.id, "stage": candidate.stage}
    editor.log.record_access("candidate.case", details, by=editor.subject, run=candidate.id)
    yield draft or editor.load_candidate_case(candidate)


@operation("candidate.reproduce", Role.CURATOR, is_mutating=True)
def record_reproduction(
    call: OperationCall[WriterContext], arguments: ReproduceCandidateArguments
) -> Iterator[Candidate]:
    """Record that an agent reproduced a candidate's outcome."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        candidate = editor.get_candidate(arguments.candidate)
        candidate.check_transition("reproduced")
        is_success = candidate.origin.source == "success"
        if not (matching_trial_count := arguments.passed if is_success else arguments.failed):
            outcome = "passed" if is_success else "failed"
            raise RefusedError(f"{candidate.id} is not reproduced: the agent ran and {outcome} in no trial")
        editor.record_step(
            steps.Reproduced(
                candidate=candidate.id,
                agent=editor.scrub_text(arguments.agent),
                matching_trials=matching_trial_count,
                trials=arguments.trials,
                pins={name: editor.scrub_text(value) for name, value in arguments.pins.items()},
            )
        )
    yield candidate


@operation(
    "candidate.clean",
    Role.CURATOR,
    is_mutating=True,
    get_max_argument_bytes=lambda _: MAX_CASE_BYTES,
)
def clean_candidate(call: OperationCall[WriterContext], arguments: EditCaseArguments) -> Iterator[Candidate]:
    """Apply the privacy filter to a candidate's edited case file, and store it."""
    editor = create_editor(call)
    run = _find_stored_run(call, editor.get_candidate(arguments.candidate).origin.run)
    drafts.get_single_case(arguments.candidate, arguments.file)
    case_file = drafts.apply_privacy_filter(arguments.file, editor.log.secrets, run)
    drafts.set_default_name(case_file.cases[0])
    with editor.lock_and_refresh():
        candidate = editor.get_candidate(arguments.candidate)
        candidate.check_transition("cleaned")
        encrypted_case = editor.encrypt_case(drafts.add_provenance(candidate, case_file), candidate.id)
        editor.record_step(steps.Cleaned(candidate=candidate.id, case_entry_index=encrypted_case))
    yield candidate


@operation(
    "candidate.label",
    Role.LABELLER,
    is_mutating=True,
    get_max_argument_bytes=lambda _: MAX_CASE_BYTES,
)
def label_candidate(call: OperationCall[WriterContext], arguments: EditCaseArguments) -> Iterator[Candidate]:
    """Store the checks of a candidate's case."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        candidate = editor.get_candidate(arguments.candidate)
        candidate.check_transition("labelled")
        new_case = drafts.get_single_case(candidate.id, arguments.file)
        (old_case,) = editor.load_candidate_case(candidate).cases
        if (new_case.input_conversation, new_case.mocks) != (old_case.input_conversation, old_case.mocks):
            raise RefusedError(
                "labelling cannot change the input or the mocks: a curator can clean the case again"
            )
        require_checks(new_case)
        encrypted_case = editor.encrypt_case(drafts.add_provenance(candidate, arguments.file), candidate.id)
        editor.record_step(steps.Labelled(candidate=candidate.id, case_entry_index=encrypted_case))
    yield candidate


@operation("candidate.approve", Role.APPROVER, is_mutating=True)
def approve_candidate(
    call: OperationCall[WriterContext], arguments: ApproveCandidateArguments
) -> Iterator[Candidate]:
    """Approve a labelled candidate."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        candidate = editor.get_candidate(arguments.candidate)
        candidate.check_transition("approved")
        candidate.check_approver(editor.subject)
        if arguments.revision not in (None, candidate.revision):
            raise RefusedError(f"{candidate.id} has changed since entry {arguments.revision}: read it again")
        editor.record_step(steps.Approved(candidate=candidate.id, held_out=arguments.held_out))
    yield candidate


@operation(
    "candidate.reject",
    Role.CURATOR,
    Role.LABELLER,
    Role.APPROVER,
    is_mutating=True,
)
def reject_candidate(
    call: OperationCall[WriterContext], arguments: RejectCandidateArguments
) -> Iterator[Candidate]:
    """Reject a candidate."""
    editor = create_editor(call)
    with editor.lock_and_refresh():
        candidate = editor.get_candidate(arguments.candidate)
        candidate.check_transition("rejected")
        editor.record_step(
            steps.Rejected(candidate=candidate.id, reason=editor.validate_reason(arguments.reason))
        )
    yield candidate


def _find_stored_run(call: OperationCall[WriterContext], run_id: str) -> Run | None:
    """Return the run `run_id`, or None if none of its events is still stored."""
    with suppress(NotFoundError):  # summaries and candidates may outlive the records
        run = load_run(call.context.get_peers().create_union_reader(call.tenant, by_run=True), run_id)
        if run.events:
            return run
    return None


def _find_vault_citations(call: OperationCall[WriterContext], run: Run) -> set[Citation]:
    return run_content.find_vault_citations(
        call.context.get_peers(), call.tenant, (event.citation for event in run.events)
    )


def _build_draft(
    call: OperationCall[WriterContext], editor: CurationEditor, candidate: Candidate, purpose: str
) -> CaseFile:
    run = _find_stored_run(call, candidate.origin.run) or Run(candidate.origin.run, 0, 0)
    citations = _find_vault_citations(call, run)
    if citations and not purpose.strip():
        raise InvalidInputError(f"{candidate.id} is drafted from the vault, which requires a purpose")
    content = run_content.reveal_content(
        call.context.get_peers(), editor.log, call.tenant, citations, by=editor.subject, purpose=purpose
    )
    draft = drafts.build_draft(candidate, run, content, call.get_tenant_settings().dialects)
    return drafts.add_provenance(candidate, drafts.apply_privacy_filter(draft, editor.log.secrets, run))
