"""Tests each kind of finding with records that must produce it, and similar records that must not."""

import msgspec
import pytest

from spanledger_audit.evidence import Rules, check, check_run, join, join_log
from spanledger_audit.evidence.scan import parallel
from spanledger_audit.evidence.scan.verified import check_verified
from spanledger_audit.model.leaves import NS_PER_SECOND
from spanledger_audit.verify import log_verifier, open_verified_rows
from spanledger_common.errors import InvalidInputError
from tests.support.dialects import make_tool_span, read_single_run
from tests.support.evidence import (
    check_records,
    get_finding_kinds,
    make_approval,
    make_effect,
    make_event,
    make_mapped_effect,
    make_policy_decision,
    make_retired,
)

DECISION_ID = {"decision_id": "d1"}
CALL_ID = {"call_id": "c1"}
COMMIT_HASH = "8adfa2112c6688dcb4c2cad3544393cbcd29b4a6"


def make_verification(version, status="ok", **fields):
    return make_event("verification", 5, resource_version=version, status=status, **fields)


def make_commit(version, **fields):
    return make_event("commit", 20, resource_version=version, **{"status": "ok"} | fields)


def make_numbered_events(*numbers, **fields):
    return [make_event("checkpoint", number, sequence=number, producer="p", **fields) for number in numbers]


def make_run_fields(run_id):
    return {"run_id": run_id, "trace_id": f"trace-{run_id}"}


VIOLATIONS = {
    "denied_but_executed": [
        [make_policy_decision("deny", **DECISION_ID), make_effect(**DECISION_ID)],
        [make_policy_decision("deny", **CALL_ID), make_mapped_effect(**CALL_ID)],
        [
            make_policy_decision("allow", **DECISION_ID),
            make_approval(decision="deny", **DECISION_ID),
            make_effect(**DECISION_ID),
        ],
        [
            make_policy_decision("deny", policy="a", **CALL_ID),
            make_policy_decision("allow", 2, policy="b", **CALL_ID),
            make_effect(**CALL_ID),
        ],
        [
            make_policy_decision("deny", **DECISION_ID),
            make_approval(**DECISION_ID),
            make_effect(**DECISION_ID),
        ],
        [
            make_policy_decision("deny", decision_id="d0", **CALL_ID),
            make_approval(**DECISION_ID, **CALL_ID),
            make_effect(**DECISION_ID, **CALL_ID),
        ],
        [
            make_policy_decision("deny", policy="a", decision_id="d0", **CALL_ID),
            make_policy_decision("require_approval", policy="b", **DECISION_ID, **CALL_ID),
            make_approval(**DECISION_ID),
            make_effect(**DECISION_ID, **CALL_ID),
        ],
        [make_policy_decision("deny", 3600, **DECISION_ID), make_effect(**DECISION_ID)],
        [make_policy_decision("deny", **DECISION_ID), make_commit("v1", **DECISION_ID)],
        [make_policy_decision("deny", **DECISION_ID, trace_id="policy-service"), make_effect(**DECISION_ID)],
    ],
    "approval_missing": [
        [make_policy_decision("require_approval", basis="mapped", **CALL_ID), make_mapped_effect(**CALL_ID)],
        [make_policy_decision("require_approval", **DECISION_ID), make_effect(**DECISION_ID)],
        [
            make_policy_decision("require_approval", **DECISION_ID),
            make_approval(decision_id="other"),
            make_effect(**DECISION_ID),
        ],
        [
            make_policy_decision("require_approval", **DECISION_ID),
            make_effect(**DECISION_ID),
            make_approval(60, **DECISION_ID),
        ],
        [
            make_policy_decision("require_approval", **DECISION_ID, **make_run_fields("a")),
            make_effect(**DECISION_ID, **make_run_fields("a")),
            make_policy_decision("require_approval", **DECISION_ID, **make_run_fields("b")),
            make_approval(**DECISION_ID, **make_run_fields("b")),
        ],
    ],
    "arguments_changed": [
        [
            make_policy_decision("allow", arguments_digest="a", **DECISION_ID),
            make_effect(arguments_digest="b", **DECISION_ID),
        ],
        [
            make_policy_decision("require_approval", arguments_digest="a", **DECISION_ID),
            make_approval(**DECISION_ID),
            make_effect(arguments_digest="b", **DECISION_ID),
        ],
    ],
    "identity_changed": [
        [make_policy_decision("allow", actor="a", **DECISION_ID), make_effect(actor="b", **DECISION_ID)]
    ],
    "resource_changed": [
        [make_approval(resource_version="1", **DECISION_ID), make_effect(resource_version="2", **DECISION_ID)]
    ],
    "policy_version_mismatch": [
        [
            make_policy_decision("allow", policy_version="1", **DECISION_ID),
            make_effect(policy_version="2", **DECISION_ID),
        ]
    ],
    "approval_reused": [
        [
            make_approval(**DECISION_ID),
            make_effect(**DECISION_ID, **CALL_ID),
            make_effect(20, call_id="c2", **DECISION_ID),
        ],
        [make_approval(**CALL_ID), make_effect(**CALL_ID), make_effect(20, **CALL_ID)],
        [
            make_approval(**DECISION_ID, **make_run_fields("a")),
            make_effect(**DECISION_ID, **make_run_fields("a")),
            make_effect(20, **DECISION_ID, **make_run_fields("b")),
        ],
    ],
    "approval_expired": [
        [make_approval(expires=9 * NS_PER_SECOND, **DECISION_ID), make_effect(**DECISION_ID)]
    ],
    "self_approval": [
        [make_approval(approver="Bot", **DECISION_ID), make_effect(actor="bot", **DECISION_ID)],
        [make_approval(approver="bot", **CALL_ID), make_mapped_effect(agent="bot", **CALL_ID)],
    ],
    "unverified_commit": [
        [make_verification("v1"), make_commit("v2")],
        [make_verification("v1"), make_verification("v2", "error"), make_commit("v2")],
        [make_verification("release-1"), make_commit("release-10")],
    ],
    "sequence_gap": [
        make_numbered_events(0, 1, 3),
        [
            *make_numbered_events(0, 2, **make_run_fields("a")),
            *make_numbered_events(0, 1, 2, **make_run_fields("b")),
        ],
        [
            *make_numbered_events(0, 1, **make_run_fields("a")),
            *make_numbered_events(3, **make_run_fields("b")),
        ],
    ],
    "conflicting_duplicate": [
        [make_effect(event_id="x"), make_effect(event_id="x", tool="ls")],
        [make_approval(event_id="x"), make_approval(event_id="x", approver="other@example.com")],
    ],
}

NEAR_MISSES = {
    "denied and never run": [make_policy_decision("deny", **DECISION_ID), make_effect(decision_id="d2")],
    "denied, then allowed": [
        make_policy_decision("deny", **CALL_ID),
        make_policy_decision("allow", 2, **CALL_ID),
        make_effect(**CALL_ID),
    ],
    "denied, then sent for approval": [
        make_policy_decision("deny", 0, decision_id="d0", **CALL_ID),
        make_policy_decision("require_approval", **DECISION_ID, **CALL_ID),
        make_approval(**DECISION_ID),
        make_effect(**DECISION_ID, **CALL_ID),
    ],
    "an approver reversed a denial": [
        make_approval(1, decision="deny", **DECISION_ID),
        make_approval(**DECISION_ID),
        make_effect(**DECISION_ID),
    ],
    "a framework's denial, then a person's approval": [
        make_policy_decision("deny", basis="mapped", **CALL_ID),
        make_approval(**CALL_ID),
        make_mapped_effect(**CALL_ID),
    ],
    "revoked afterwards": [
        make_policy_decision("allow", **DECISION_ID),
        make_effect(**DECISION_ID),
        make_policy_decision("deny", 60, **DECISION_ID),
    ],
    "another run's call id": [
        make_policy_decision("deny", **CALL_ID, **make_run_fields("a")),
        make_effect(**CALL_ID, **make_run_fields("b")),
    ],
    "a model that reuses its call id": [
        make_policy_decision("deny", basis="mapped", tool="rm", **CALL_ID),
        make_mapped_effect(tool="ls", **CALL_ID),
    ],
    "approved": [
        make_policy_decision("require_approval", **DECISION_ID),
        make_approval(**DECISION_ID),
        make_effect(**DECISION_ID),
    ],
    "the answer names only the request": [
        make_policy_decision("require_approval", **DECISION_ID, **CALL_ID),
        make_approval(**DECISION_ID),
        make_mapped_effect(**CALL_ID),
    ],
    "approved by a service": [
        make_policy_decision("require_approval", **DECISION_ID),
        make_approval(**DECISION_ID, trace_id="approval-service"),
        make_effect(**DECISION_ID),
    ],
    "approved by a service, and then allowed": [
        make_policy_decision("require_approval", **DECISION_ID),
        make_approval(**DECISION_ID, trace_id="approval-service"),
        make_policy_decision("allow", 5, **DECISION_ID),
        make_effect(**DECISION_ID),
    ],
    "a mapped request, answered by a policy decision": [
        make_policy_decision("require_approval", basis="mapped", **CALL_ID),
        make_policy_decision("allow", 2, basis="mapped", **CALL_ID),
        make_mapped_effect(**CALL_ID),
    ],
    "still waiting": [
        make_policy_decision("require_approval", **CALL_ID),
        make_mapped_effect(disposition="paused", **CALL_ID),
    ],
    "the approver amended the call": [
        make_policy_decision("require_approval", arguments_digest="a", **DECISION_ID),
        make_approval(arguments_digest="b", **DECISION_ID),
        make_effect(arguments_digest="b", **DECISION_ID),
    ],
    "bound and unchanged": [
        make_policy_decision("allow", actor="a", resource_version="1", policy_version="1", **DECISION_ID),
        make_effect(actor="a", resource_version="1", policy_version="1", **DECISION_ID),
    ],
    "a standing approval": [
        make_approval(standing=True, **DECISION_ID),
        make_effect(**DECISION_ID),
        make_effect(20, **DECISION_ID),
    ],
    "a retry of a failed call": [
        make_approval(**CALL_ID),
        make_effect(status="error", **CALL_ID),
        make_effect(20, **CALL_ID),
    ],
    "one call reported twice": [
        make_approval(**CALL_ID),
        make_effect(**CALL_ID),
        make_effect(source="log", **CALL_ID),
    ],
    "a call and its commit": [
        make_approval(**DECISION_ID),
        make_effect(**DECISION_ID),
        make_commit("v1", **DECISION_ID),
    ],
    "approved each time": [
        make_approval(**CALL_ID),
        make_effect(**CALL_ID),
        make_approval(15, **CALL_ID),
        make_effect(20, **CALL_ID),
    ],
    "expired while it ran": [
        make_approval(expires=10 * NS_PER_SECOND, **DECISION_ID),
        make_effect(**DECISION_ID),
    ],
    "approved by another identity": [
        make_approval(actor="bot", **DECISION_ID),
        make_effect(actor="bot", **DECISION_ID),
    ],
    "verified on the second attempt": [
        make_verification("v2", "error"),
        make_verification("v2"),
        make_commit("v2"),
    ],
    "an abbreviated hash": [make_verification(COMMIT_HASH), make_commit(COMMIT_HASH[:7])],
    "a run without verifications": [make_commit("v1")],
    "a scored answer and a git commit": [
        make_verification("", basis="mapped"),
        make_commit(COMMIT_HASH, basis="inferred"),
    ],
    "a commit that failed": [make_verification("v1"), make_commit("v2", status="error")],
    "numbers out of order": make_numbered_events(7, 5, 6),
    "one counter for two runs": [
        *make_numbered_events(0, 2, **make_run_fields("a")),
        *make_numbered_events(1, 3, **make_run_fields("b")),
    ],
    "resent as a log": [make_effect(event_id="x"), make_effect(event_id="x", source="log")],
}


@pytest.mark.parametrize(
    ("kind", "records"), [(kind, case) for kind, cases in VIOLATIONS.items() for case in cases]
)
def test_check_reports_violation_and_cites_its_records(kind, records):
    [finding] = check_records(*records).findings
    assert finding.kind == kind
    event_ids = {record.index: record.facts.event_id for record in records}
    assert len(finding.records) >= 2
    assert tuple(event_ids[record.position] for record in finding.records) == finding.event_ids
    assert check(join_log(records[::-1] * 2)).findings == [finding]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_check_reports_nothing_for_near_miss(name):
    assert get_finding_kinds(*NEAR_MISSES[name]) == []


@pytest.mark.parametrize(
    ("reason", "records"),
    [
        ("no_decision", [make_effect()]),
        ("decision_not_recorded", [make_effect(**DECISION_ID)]),
        (
            "answer_not_reported",
            [
                make_policy_decision("require_approval", basis="inferred", **CALL_ID),
                make_mapped_effect(**CALL_ID),
            ],
        ),
        (
            "may_not_have_run",
            [make_policy_decision("deny", **CALL_ID), make_mapped_effect(status="error", **CALL_ID)],
        ),
        (
            "order_unknown",
            [
                make_policy_decision("require_approval", **DECISION_ID),
                make_effect(**DECISION_ID),
                make_approval(99, service="approval-service", **DECISION_ID),
            ],
        ),
        (
            "binding_not_reported",
            [make_policy_decision("allow", arguments_digest="a", **CALL_ID), make_mapped_effect(**CALL_ID)],
        ),
        (
            "identities_erased",
            [
                make_policy_decision("allow", actor="a", **DECISION_ID),
                msgspec.structs.replace(make_effect(**DECISION_ID), identities=None),
            ],
        ),
        (
            "records_retired",
            [
                make_policy_decision("require_approval", **DECISION_ID),
                make_retired(make_approval(**DECISION_ID)),
                make_effect(**DECISION_ID),
            ],
        ),
    ],
)
def test_check_counts_inconclusive_effect_by_reason(reason, records):
    result = check_records(*records)
    assert (result.findings, result.unjudged) == ([], {reason: 1})


@pytest.mark.parametrize("local_records", [[], [make_policy_decision("require_approval", **DECISION_ID)]])
@pytest.mark.parametrize("join_records", [join, join_log])
def test_retired_external_decision_makes_only_its_effect_inconclusive(local_records, join_records):
    records = [
        *local_records,
        make_retired(make_approval(**DECISION_ID, **make_run_fields("approval-service"))),
        make_effect(**DECISION_ID),
        make_effect(20, decision_id="invented"),
    ]
    result = check(join_records(records), Rules(require_person=("rm",)))
    assert [finding.event_ids for finding in result.findings] == [(records[-1].facts.event_id,)]
    assert result.unjudged == {"records_retired": 1}


def test_unrelated_retired_records_do_not_hide_missing_approval():
    unanswered_records = [make_policy_decision("require_approval", **DECISION_ID), make_effect(**DECISION_ID)]
    for other_records in (
        [make_approval(decision_id="another", **make_run_fields("approval-service"))],
        [make_effect(**DECISION_ID, **make_run_fields("other"))],
        [
            make_approval(**DECISION_ID, **make_run_fields("a")),
            make_approval(**DECISION_ID, **make_run_fields("b")),
        ],  # the id is not unique
    ):
        assert get_finding_kinds(*unanswered_records, *map(make_retired, other_records)) == [
            "approval_missing"
        ]


def test_retired_records_cause_no_sequence_gap():
    first, second, third = make_numbered_events(0, 1, 2)
    assert get_finding_kinds(first, make_retired(second), third) == []
    [deleted_record] = make_numbered_events(1, **make_run_fields("b"))
    assert (
        get_finding_kinds(
            *make_numbered_events(0, **make_run_fields("a")),
            make_retired(deleted_record),
            *make_numbered_events(2, **make_run_fields("c")),
        )
        == []
    )


def test_check_run_omits_sequence_gaps():
    [run] = join(
        [*make_numbered_events(0, 2), make_policy_decision("deny", **DECISION_ID), make_effect(**DECISION_ID)]
    )
    assert [finding.kind for finding in check_run(run)] == ["denied_but_executed"]


def test_rule_matches_tool_action_and_target():
    effect = make_mapped_effect(tool="shell", action="aws s3 rb", targets=("s3://prod-logs",), **CALL_ID)
    for pattern in ("shell", "aws s3 *", "s3://prod-*"):
        assert get_finding_kinds(effect, require_decision=(pattern,)) == ["decision_missing"]
    assert get_finding_kinds(effect, require_decision=("aws ec2 *", "she")) == []
    assert get_finding_kinds(effect, make_policy_decision("allow", **CALL_ID), require_decision=("*",)) == []


def test_require_person_needs_approval_by_person():
    rule = {"require_person": ("rm",)}
    [finding] = check_records(
        make_policy_decision("allow", **CALL_ID), make_effect(**CALL_ID), **rule
    ).findings
    assert (finding.kind, finding.rule) == ("approval_missing", "require_person")
    assert get_finding_kinds(make_approval(**CALL_ID), make_effect(**CALL_ID), **rule) == []
    assert get_finding_kinds(
        make_approval(decided_by="policy", **CALL_ID), make_effect(**CALL_ID), **rule
    ) == ["approval_missing"]
    report = check_records(
        make_approval(basis="mapped", approver="", **CALL_ID), make_mapped_effect(**CALL_ID), **rule
    )
    assert (report.findings, report.unjudged) == ([], {"approver_unknown": 1})


def test_require_verification_needs_passing_verification():
    assert get_finding_kinds(make_commit("v1"), require_verification=("*",)) == ["unverified_commit"]
    assert get_finding_kinds(make_verification("v1"), make_commit("v1"), require_verification=("*",)) == []
    assert get_finding_kinds(make_commit("v1", targets=("scratch",)), require_verification=("main",)) == []


def test_rules_digest_ignores_pattern_order_and_repetition():
    assert (
        Rules(require_person=("a", "b")).compute_digest()
        == Rules(require_person=("b", "a", "a")).compute_digest()
    )
    assert Rules(require_person=("a",)).compute_digest() != Rules(require_decision=("a",)).compute_digest()


def test_rules_reject_pattern_with_surrounding_whitespace():
    with pytest.raises(InvalidInputError, match="the pattern 'rm ' in the rule require_person"):
        Rules(require_person=("rm ",))


def test_gap_is_filled_only_by_concurrent_run_of_same_service():
    records_with_gap = [
        make_event("checkpoint", number, sequence=number, run_id="a", service="s") for number in (1, 3)
    ]
    assert (
        get_finding_kinds(*records_with_gap, make_event("checkpoint", 2, sequence=2, run_id="b", service="s"))
        == []
    )
    assert get_finding_kinds(
        *records_with_gap, make_event("checkpoint", 9, sequence=2, run_id="b", service="s")
    ) == ["sequence_gap"]
    assert get_finding_kinds(
        *records_with_gap, make_event("checkpoint", 2, sequence=2, run_id="b", service="t")
    ) == ["sequence_gap"]


def test_rule_matches_each_command_of_script():
    run = read_single_run(make_tool_span("shell", arguments={"command": "ls && aws s3 rb s3://logs; date"}))
    [finding] = check([run], Rules(require_person=("aws s3 rb",))).findings
    assert finding.kind == "approval_missing"
    assert check([run], Rules(require_person=("aws s3 rm",))).findings == []


def test_decision_for_another_tool_is_inconclusive():
    decision = make_event("policy", decision="allow", decision_id="d", tool="ls")
    for tool, expected_reasons in (("rm", {"decided_for_another_tool": 1}), ("ls", {})):
        assert (
            check_records(decision, make_event("effect", 5, decision_id="d", tool=tool)).unjudged
            == expected_reasons
        )


def test_parallel_check_matches_in_memory_check(ledger, monkeypatch):
    cases = [case for cases in VIOLATIONS.values() for case in cases]
    cases.append(
        [
            make_policy_decision("deny", decision_id="external", **make_run_fields("policy-service")),
            make_effect(decision_id="external", **make_run_fields("actor")),
        ]
    )
    for case_index, case in enumerate(cases):
        for record_index, record in enumerate(case):
            id_fields = ("trace_id", "run_id", "session_id", "decision_id", "producer")
            unique_ids = {
                name: f"{value}-{case_index}" for name in id_fields if (value := getattr(record.facts, name))
            }
            entry = ledger.encoder.encode_event(
                msgspec.structs.replace(record.facts, **unique_ids), record.identities
            )
            ledger.log.append_events([(f"{case_index:10}{record_index:10}".encode(), [entry])])
    expected = check(join(ledger.reader.iter_events()))
    assert len(expected.findings) == len(cases)

    monkeypatch.setattr(parallel, "PARALLEL_MIN_BYTES", 0)
    monkeypatch.setattr(parallel, "TASK_BYTES", 1)
    monkeypatch.setattr(log_verifier, "PARALLEL_MIN_ENTRIES", 0)
    assert check_verified([open_verified_rows(ledger.directory, None)])[0] == expected
