"""Adding cases to a set, and building the suite for one version of a set."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec import structs

from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_common.errors import InvalidInputError, RefusedError
from spanledger_evals.cases.model import Case, CaseFile
from spanledger_evals.cases.suite import Suite
from spanledger_evals.checks.judge import build_judge_questions
from spanledger_evals.curation import steps
from spanledger_evals.curation.ledger import CurationEditor
from spanledger_evals.curation.state import (
    HELD_OUT_PURPOSES,
    PRODUCTION_PREFIX,
    CaseSet,
    SetMember,
    format_versioned_name,
)

SEALED_PREFIX = "SEALED-"


def compute_input_fingerprint(secrets: TenantSecrets, case: Case) -> bytes:
    """Return a keyed hash of the input and mocks of `case`, independent of its name and checks."""
    return secrets.compute_tag(
        msgspec.json.encode((case.input_conversation, case.mocks), order="sorted").decode()
    )


def require_checks(case: Case) -> None:
    """Raise RefusedError if `case` has no check."""
    checks = (case.expected_output, case.expected_tool_calls, case.semantic_criteria)
    if not case.constraints and all(check is None for check in checks):
        raise RefusedError(f"{case.id} has no check, so nearly any agent would pass it")


def add_candidates(editor: CurationEditor, target: CaseSet, case_ids: Sequence[str]) -> None:
    """Add the approved candidates `case_ids` to `target`."""
    files = {}
    for candidate in map(editor.get_candidate, case_ids):
        if candidate.stage != "approved" or candidate.case_entry_index is None:
            raise RefusedError(f"{candidate.id} is not approved: its stage is `{candidate.stage}`")
        if target.purpose in HELD_OUT_PURPOSES and not candidate.held_out:
            raise RefusedError(f"{candidate.id} was approved as an open case, so it cannot be held out")
        files[candidate.case_entry_index] = editor.decrypt_case(candidate.case_entry_index)
    _add_cases(editor, target, files)


def add_members(editor: CurationEditor, target: CaseSet, source: CaseSet, case_ids: Sequence[str]) -> None:
    """Add the cases `case_ids` of `source` to `target`.

    Retired members are allowed: that is how a case moves from a held-out set to an open one.
    """
    members = {member.case.case_id: member for member in source.members if not member.erased}
    if unknown := set(case_ids) - members.keys():
        raise InvalidInputError(f"{source.name} has no case {min(unknown)}")
    _add_cases(editor, target, _decrypt_members(editor, [members[name] for name in case_ids]))


def add_file(editor: CurationEditor, target: CaseSet, file: CaseFile) -> None:
    """Add the cases in `file` to `target`. They must be reviewed, and must not come from production."""
    for case in file.cases:
        if case.id.startswith(PRODUCTION_PREFIX) or case.source_run:
            raise RefusedError(
                f"{case.id} is from production: add it as an approved candidate, not in a file"
            )
        if case.review == "PENDING" or case.retired_reason:
            raise RefusedError(f"{case.id} awaits review, or is retired")
    if target.purpose == "sealed":  # ids reach the log and the agent, and could hint at the answer
        blinded_ids = (
            SEALED_PREFIX + compute_input_fingerprint(editor.log.secrets, case).hex()[:12]
            for case in file.cases
        )
        cases = (
            structs.replace(case, case_id=blinded_id, name=case.name or case.id)
            for case, blinded_id in zip(file.cases, blinded_ids, strict=True)
        )
        file = structs.replace(file, cases=tuple(cases))
    _add_cases(editor, target, {}, file)


def _add_cases(
    editor: CurationEditor,
    target: CaseSet,
    files_by_index: dict[int, CaseFile],
    new_file: CaseFile | None = None,
) -> None:
    """Record a new version of `target` with the stored `files_by_index` and the not yet stored `new_file`."""
    target.check_mutable()
    files = [*files_by_index.values(), *filter(None, [new_file])]
    _check_addition(editor, target, [case for file in files for case in file.cases])
    existing_files = _decrypt_members(editor, list(target.active_members.values()))
    Suite.from_files(  # rejects duplicate ids and conflicting tool access marks
        target.name,
        {f"{target.name}, entry {index}": file for index, file in existing_files.items()}
        | {f"addition {number}": file for number, file in enumerate(files, 1)},
    )
    if new_file:
        files_by_index = files_by_index | {editor.encrypt_case(new_file): new_file}
    references = [
        steps.CaseReference(case.id, compute_input_fingerprint(editor.log.secrets, case), index)
        for index, file in files_by_index.items()
        for case in file.cases
    ]
    editor.record_step(steps.Added(set=target.name, cases=references))


def _check_addition(editor: CurationEditor, target: CaseSet, cases: Sequence[Case]) -> None:
    """Raise if one of `cases` has no check, would leak a held-out input, or cannot be sealed."""
    if not cases:
        raise InvalidInputError("there is no case to add")
    other_members = [
        (case_set, member)
        for case_set in editor.sets.values()
        if case_set is not target
        for member in case_set.members
    ]
    set_names_by_input = {member.case.fingerprint: case_set.name for case_set, member in other_members}
    held_out_set_names = {
        member.case.fingerprint: case_set.name
        for case_set, member in other_members
        if case_set.purpose in HELD_OUT_PURPOSES and member.is_in_version(case_set.version)
    }
    for case in cases:
        require_checks(case)
        fingerprint = compute_input_fingerprint(editor.log.secrets, case)
        if fingerprint in held_out_set_names:
            raise RefusedError(
                f"the input of {case.id} is held out in {held_out_set_names[fingerprint]}: "
                "it must be retired there first"
            )
        if target.purpose in HELD_OUT_PURPOSES and fingerprint in set_names_by_input:
            raise RefusedError(
                f"the input of {case.id} has been in {set_names_by_input[fingerprint]}, "
                "so it cannot be held out"
            )
        if target.purpose == "sealed" and (build_judge_questions(case) or (case.mocks and case.mocks.model)):
            raise RefusedError(
                f"{case.name or case.id} cannot be sealed: the server has no judge, "
                "and a scripted model would reveal the answer"
            )


def _decrypt_members(editor: CurationEditor, members: Sequence[SetMember]) -> dict[int, CaseFile]:
    """Return the cases of `members`, by the index of the entry that contains them."""
    case_ids_by_index: defaultdict[int, set[str]] = defaultdict(set)
    for member in members:
        case_ids_by_index[member.case.case_entry_index].add(member.case.case_id)
    files = {index: editor.decrypt_case(index) for index in case_ids_by_index}
    for index, file in files.items():
        file.cases = tuple(case for case in file.cases if case.id in case_ids_by_index[index])
    return files


def build_suite(editor: CurationEditor, case_set: CaseSet, version: int) -> Suite:
    """Return the active cases of `version`, followed by those retired by then, with their reasons."""
    if not 0 <= version <= case_set.version:
        raise InvalidInputError(f"{case_set.name} has no version {version}: its latest is {case_set.version}")
    latest_members = {
        member.case.case_id: member
        for member in case_set.members
        if member.added <= version and not member.erased
    }
    active_members = [member for member in latest_members.values() if member.is_in_version(version)]
    if not active_members:
        raise RefusedError(f"{format_versioned_name(case_set.name, version)} has no cases")
    retired_members = [member for member in latest_members.values() if not member.is_in_version(version)]
    files = {f"entry {index}": file for index, file in _decrypt_members(editor, active_members).items()}
    suite = Suite.from_files(format_versioned_name(case_set.name, version), files)
    cases = (
        *suite.cases,
        *(case for file in _decrypt_members(editor, retired_members).values() for case in file.cases),
    )
    for case in cases:
        case.review, case.visibility = (
            "APPROVED",
            "HELD_OUT" if case_set.purpose in HELD_OUT_PURPOSES else "OPEN",
        )
        case.retired_reason = (
            "" if latest_members[case.id].is_in_version(version) else latest_members[case.id].reason
        )
    return structs.replace(suite, cases=cases)
