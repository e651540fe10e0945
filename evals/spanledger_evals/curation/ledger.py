"""Replaying the curation steps in a tenant's audit log, and appending new ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct, structs

from spanledger_analysis.canary import CanaryResult
from spanledger_audit.crypto import vault
from spanledger_audit.log import AuditLog
from spanledger_audit.store.reader import LogReader, NonEventEntry
from spanledger_collector.privacy.scrub import Scrubber
from spanledger_common.errors import InvalidInputError, NotFoundError
from spanledger_common.versions import check_format_version
from spanledger_evals.cases.model import CaseFile
from spanledger_evals.curation import steps
from spanledger_evals.curation.state import (
    PRODUCTION_PREFIX,
    Candidate,
    CaseSet,
    SetMember,
    SetUse,
    StepRecord,
)
from spanledger_evals.curation.steps import ENCRYPTED_CASE_KIND, FORMAT_VERSION, STEP_KIND

_ASSOCIATED_DATA = ENCRYPTED_CASE_KIND.encode()


class _EncryptedCaseBody(Struct):
    format: int
    encrypted: bytes


class CurationState:
    """A tenant's candidates, sets and canary checks, replayed from the log in `reader`."""

    def __init__(self, reader: LogReader) -> None:
        self.reader = reader
        self._replay_log()

    def get_candidate(self, name: str) -> Candidate:
        if name not in self.candidates:
            raise NotFoundError(
                f"there is no candidate {name!r}: `spanledger eval candidate list` shows them"
            )
        return self.candidates[name]

    def get_case_set(self, name: str) -> CaseSet:
        if name not in self.sets:
            raise NotFoundError(f"there is no set {name!r}: `spanledger eval set list` shows them")
        return self.sets[name]

    def find_sets_containing(self, case_id: str) -> list[CaseSet]:
        return [case_set for case_set in self.sets.values() if case_id in case_set.active_members]

    def _replay_log(self) -> None:
        self.candidates: dict[str, Candidate] = {}
        self.sets: dict[str, CaseSet] = {}
        self.canaries: list[tuple[StepRecord, CanaryResult]] = []
        self.false_alarms: set[int] = set()  # log indexes of dismissed results
        self._next_index = 0
        self._apply_new_steps()

    def _apply_new_steps(self) -> None:
        start, self._next_index = self._next_index, self.reader.get_size()
        for entry in self.reader.iter_records(STEP_KIND, start):
            self._next_index = max(self._next_index, entry.index + 1)
            if entry.body is not None:
                self._apply_entry(entry)

    def _apply_entry(self, entry: NonEventEntry) -> None:
        check_format_version(f"entry {entry.index}", entry.body["format"], FORMAT_VERSION)
        step = msgspec.convert(entry.body, steps.Step)
        record = StepRecord(
            entry.body["step"], entry.index, entry.received, entry.by, entry.body.get("reason", "")
        )
        match step:
            case steps.Collected():
                self.candidates[step.candidate] = Candidate(step.candidate, step, [record])
            case steps.CandidateStep() if step.candidate in self.candidates:  # else it is being erased
                _apply_candidate_step(self.candidates[step.candidate], step, record)
            case steps.Created():
                self.sets[step.set] = CaseSet(step.set, step.purpose, history=[record])
            case steps.Used():
                self.sets[step.set].uses.append(SetUse(record, step.version, step.agents))
            case steps.Scored():
                use = next(use for use in self.sets[step.set].uses if use.record.index == step.use)
                use.feedback = step.feedback
            case steps.SetStep():
                self._apply_set_step(self.sets[step.set], step, record)
            case steps.Checked():
                self.canaries.append((record, step.canary))
            case steps.Dismissed():
                self.false_alarms.add(step.result)

    def _apply_set_step(self, case_set: CaseSet, step: steps.SetStep, record: StepRecord) -> None:
        case_set.history.append(record)
        match step:
            case steps.Added():
                case_set.version += 1
                for case in step.cases:
                    erased = (
                        case.case_id.startswith(PRODUCTION_PREFIX) and case.case_id not in self.candidates
                    )
                    case_set.members.append(SetMember(case, case_set.version, erased=erased))
            case steps.Retired():
                active_members = case_set.active_members
                case_set.version += 1
                for case_id in active_members.keys() & step.cases:
                    active_members[case_id].retired, active_members[case_id].reason = (
                        case_set.version,
                        step.reason,
                    )
            case steps.Sealed():
                case_set.terms = step.terms
            case steps.Exposed():
                case_set.purpose, case_set.exposure = "validation", record


class CurationEditor(CurationState):
    """A CurationState that appends steps on behalf of the subject `by`, and can decrypt cases."""

    def __init__(self, log: AuditLog, by: str) -> None:
        self.log, self.subject = log, by
        self._erasure_count = log.erasure_count
        super().__init__(log.reader)

    @contextmanager
    def lock_and_refresh(self) -> Iterator[None]:
        """Lock the log and apply new steps, so that a check and a write are atomic.

        Ingest blocks while the lock is held, so do slow work before entering.
        """
        with self.log.lock_writes():
            if self._erasure_count != self.log.erasure_count:
                self._erasure_count = self.log.erasure_count
                self._replay_log()
            self._apply_new_steps()
            yield

    def get_candidate(self, name: str) -> Candidate:
        if self.log.is_erased(name):  # its entries may not have been deleted yet
            raise NotFoundError(f"{name} was erased with its source run")
        return super().get_candidate(name)

    def record_step(self, step: steps.Step) -> int:
        """Append `step` and return its index. A candidate's id is its entries' run id, for erasure."""
        tag = step.candidate if isinstance(step, steps.CandidateStep) else ""
        index = self.log.append_record(STEP_KIND, step, by=self.subject, run=tag)
        self._apply_new_steps()
        return index

    def scrub_text(self, text: str) -> str:
        """Remove secrets from `text`. Viewers can read steps, and an agent's name is often a command line."""
        return Scrubber(self.log.secrets).scrub_text(text)

    def validate_reason(self, text: str) -> str:
        """Return `text` scrubbed. Raises InvalidInputError if it is blank."""
        if not text.strip():
            raise InvalidInputError("a reason is required")
        return self.scrub_text(text)

    def encrypt_case(self, cases: CaseFile, candidate: str = "") -> int:
        """Append `cases` as an encrypted entry, erasable with `candidate`, and return its index."""
        encrypted = vault.encrypt_content(self.log.secrets, msgspec.json.encode(cases), "", _ASSOCIATED_DATA)
        return self.log.append_record(
            ENCRYPTED_CASE_KIND, _EncryptedCaseBody(FORMAT_VERSION, encrypted), by=self.subject, run=candidate
        )

    def decrypt_case(self, index: int) -> CaseFile:
        """Return the case file in the encrypted entry at `index`."""
        (entry,) = self.reader.iter_entries(start=index, stop=index + 1)
        if not isinstance(entry, NonEventEntry) or entry.body is None:
            raise NotFoundError(f"the case in entry {index} was erased with its source run")
        check_format_version(f"entry {entry.index}", entry.body["format"], FORMAT_VERSION)
        encrypted = msgspec.convert(entry.body, _EncryptedCaseBody).encrypted
        content = vault.decrypt_content(self.log.secrets, index, encrypted, _ASSOCIATED_DATA).content
        return msgspec.json.decode(content, type=CaseFile)

    def load_candidate_case(self, candidate: Candidate) -> CaseFile:
        """Return the case of `candidate` as last cleaned or labelled, with its current review state."""
        assert candidate.case_entry_index is not None
        file = self.decrypt_case(candidate.case_entry_index)
        case = structs.replace(
            file.cases[0],
            review="APPROVED" if candidate.stage == "approved" else "PENDING",
            visibility="HELD_OUT" if candidate.held_out else "OPEN",
        )
        return structs.replace(file, cases=(case,))


def _apply_candidate_step(candidate: Candidate, step: steps.CandidateStep, record: StepRecord) -> None:
    candidate.history.append(record)
    match step:
        case steps.Reproduced():
            candidate.stage, candidate.reproduction = "reproduced", step
        case steps.Cleaned():
            candidate.stage, candidate.case_entry_index = "cleaned", step.case_entry_index
        case steps.Labelled():
            candidate.stage, candidate.case_entry_index = "labelled", step.case_entry_index
        case steps.Approved():
            candidate.stage, candidate.held_out = "approved", step.held_out
        case steps.Rejected():
            candidate.stage = "rejected"
