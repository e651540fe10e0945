"""The notices that `audit check` prints after its findings."""

import pytest

from spanledger_cli.commands.evidence import _print_check_summary
from spanledger_server.results.evidence import CheckResult, FindingRow


@pytest.mark.parametrize(("reason", "has_rule"), [("decision_not_linked", False), ("partial_match", True)])
def test_notice_mentions_rule_only_if_reason_needs_one(capsys, reason, has_rule):
    finding = FindingRow("unjudged", "r1", "", "bash", "", "", "", [], (), reason)
    _print_check_summary(CheckResult([finding], 1, 1, {reason: 1}, 0, "", rules_logged=True))
    notices = capsys.readouterr().err
    assert ("A rule could apply" in notices) == has_rule
    assert ("A policy engine may have denied" in notices) != has_rule
