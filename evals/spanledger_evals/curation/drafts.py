"""Building a candidate and a draft case from a production run, and the privacy filter for cases."""

import re
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import UNSET, structs

from spanledger_analysis.attribution.sampling import SampledRun
from spanledger_audit.crypto.secrets import TenantSecrets
from spanledger_audit.evidence import Run
from spanledger_audit.run_membership import get_named_run_id
from spanledger_collector.dialects import DialectSettings
from spanledger_collector.privacy.scrub import Scrubber, is_secret_key
from spanledger_common.errors import InvalidInputError
from spanledger_evals.cases import documents
from spanledger_evals.cases.model import Case, CaseFile
from spanledger_evals.curation.state import PRODUCTION_PREFIX, Candidate
from spanledger_evals.curation.steps import CandidateSource, Collected
from spanledger_evals.traces import stored_runs

INPUT_PLACEHOLDER = "[write here what the agent was asked]"
PERSON_PLACEHOLDER = "[person]"
PRODUCTION_TAGS = ("production", "auto-generated")
LOW_CONFIDENCE_THRESHOLD = 0.5  # applies to the confidence of a failure's classification
MAX_SKELETON_CALLS = 100
MAX_NAME_LENGTH = 80

_ENVIRONMENT_LABELS = ("service", "service_version", "harness_version", "model", "environment")
_ROLES = ("system", "user", "assistant", "tool")
_MIN_IDENTITY_LENGTH = 3  # a shorter identity would match ordinary words and numbers


def derive_case_id(secrets: TenantSecrets, run_id: str) -> str:
    """Return a keyed hash of `run_id`, because the case id stays in sets and results after an erasure."""
    return PRODUCTION_PREFIX + secrets.compute_tag(PRODUCTION_PREFIX + run_id).hex()[:12]


def build_collected_step(
    secrets: TenantSecrets, run: Run, sampled: SampledRun, has_content: bool
) -> Collected:
    """Return the step that makes `run` a candidate. It has metadata only, and no content."""
    event_facts = [event.facts for event in run.events]
    erasure_keys = {
        name for facts in event_facts for name in (facts.trace_id, get_named_run_id(facts)) if name
    }
    return Collected(
        candidate=derive_case_id(secrets, run.id),
        run=run.id,
        tags=sorted(map(secrets.compute_tag, erasure_keys)),
        source=_classify_source(sampled),
        cluster=sampled.cluster,
        title=sampled.title,
        environment={name: value for name in _ENVIRONMENT_LABELS if (value := run.get_label(name))},
        skeleton=[(effect.facts.tool, effect.status) for effect in run.effects[:MAX_SKELETON_CALLS]],
        has_content=has_content,
    )


def _classify_source(sampled: SampledRun) -> CandidateSource:
    if not sampled.failed:
        return "finding" if sampled.cluster else "success"
    if sampled.outcome == "escalated":
        return "escalation"
    return "low_confidence" if sampled.confidence < LOW_CONFIDENCE_THRESHOLD else "failure"


def build_draft(
    candidate: Candidate, run: Run, vault: stored_runs.VaultContent, dialects: DialectSettings
) -> CaseFile:
    """Return an unfiltered draft case for `run`. Its checks are inferred: the run should succeed."""
    (trace,) = stored_runs.build_traces([run], vault, dialects, {})
    turns = stored_runs.read_conversation(run, vault) or [("user", INPUT_PLACEHOLDER)]
    succeeded = candidate.origin.source == "success"
    # A tool has only one mock. If a tool that later succeeded were mocked to fail, no agent could pass.
    completed_calls = [call for call in trace.calls if call.name and call.status != "error"]
    failed_tools = {call.name for call in trace.calls if call.name} - {call.name for call in completed_calls}
    mocks: dict[str, Any] = {name: {"error": "it failed in production"} for name in sorted(failed_tools)}
    mocks |= {
        call.name: {"value": call.result} for call in reversed(completed_calls) if call.result is not UNSET
    }
    case: dict[str, Any] = {
        "caseId": candidate.id,
        "inputConversation": [{"role": role, "content": text} for role, text in turns],
        "priority": "P1" if succeeded else "P0",
        "mocks": {"tools": mocks} if mocks else None,
        "metadata": {"skeleton": [f"{tool}: {status}" for tool, status in candidate.origin.skeleton]},
    }
    if run.ending and run.ending.facts.outcome:
        case["constraints"] = [{"type": "OUTCOME", "value": "success"}]
    if succeeded:
        tools = dict.fromkeys(tool for tool, status in candidate.origin.skeleton if tool and status == "ok")
        case["expectedToolCalls"] = [{"toolName": tool} for tool in tools] or None
        case["referenceSolution"] = trace.answer or ""
    return documents.convert_document({"cases": [case]}, CaseFile, candidate.id)


def get_single_case(candidate_id: str, file: CaseFile) -> Case:
    """Return the only case in `file`, after checking its id and that its input has been filled in."""
    if [case.id for case in file.cases] != [candidate_id]:
        raise InvalidInputError(f"the file must have exactly one case, whose caseId is {candidate_id}")
    if any(INPUT_PLACEHOLDER in (turn.content or "") for turn in file.cases[0].input_conversation):
        raise InvalidInputError(f"{candidate_id} still lacks its input: write it under inputConversation")
    return file.cases[0]


def set_default_name(case: Case) -> None:
    """Name an unnamed `case` after its input.

    Call it only after cleaning, or the name would keep text that the curator removes from the input.
    """
    case.name = case.name or " ".join((case.input_conversation[-1].content or "").split())[:MAX_NAME_LENGTH]


def add_provenance(candidate: Candidate, file: CaseFile) -> CaseFile:
    """Return `file` with the fields that its editor may not choose: source, digest, tags and review state."""
    (case,) = file.cases
    pins = candidate.reproduction.pins if candidate.reproduction else {}
    environment = msgspec.json.encode((candidate.origin.environment, pins, case.mocks), order="sorted")
    case = structs.replace(
        case,
        tags=tuple(dict.fromkeys((*PRODUCTION_TAGS, *case.tags))),
        source_run=candidate.origin.run,
        environment_digest=f"sha256:{sha256(environment).hexdigest()}",
        review="PENDING",
        retired_reason="",
    )
    return CaseFile((case,), tools=file.tools)


def apply_privacy_filter(file: CaseFile, secrets: TenantSecrets, run: Run | None) -> CaseFile:
    """Return `file` without credentials, email addresses, URL queries, or the identities in `run`."""
    scrubber = Scrubber(secrets)
    identities = [event.identities for event in run.events if event.identities] if run else []
    names = {name for identity in identities for name in (identity.approver, *identity.claimed.values())}
    sorted_names = sorted(
        (name for name in names if len(name) >= _MIN_IDENTITY_LENGTH), key=len, reverse=True
    )
    person_pattern = re.compile(
        rf"(?<![\w\[-])(?:{'|'.join(map(re.escape, sorted_names)) or '(?!)'})(?![\w-])", re.IGNORECASE
    )

    def filter_value(value: Any, is_secret: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                filter_value(key): filter_value(item, is_secret or is_secret_key(key))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [filter_value(item, is_secret) for item in value]
        if type(value) not in (str, int) or value in _ROLES:
            return value
        text = str(value)
        if is_secret and not text.startswith("[secret:"):
            return scrubber.make_secret_placeholder(text)
        filtered = person_pattern.sub(PERSON_PLACEHOLDER, scrubber.scrub_full_text(text))
        return value if filtered == text else filtered

    return documents.convert_document(
        filter_value(msgspec.to_builtins(file)), CaseFile, "after the privacy filter"
    )
