import re
from pathlib import Path

import pytest

from spanledger_analysis.alerts.rules import BUILTIN_RULES
from spanledger_common.errors import InvalidInputError
from spanledger_server.settings import load_settings

OWNER_AND_RUNBOOK = 'owner = "sre"\nrunbook = "https://wiki.example.com/x"\n'
THRESHOLD_RULE = f'[alerts.rules.custom]\n{OWNER_AND_RUNBOOK}kind = "threshold"\n'


def load_toml(tmp_path, toml):
    (tmp_path / "s.toml").write_text(toml)
    return load_settings(tmp_path / "s.toml", {})


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (
            '[alerts.rules.custom]\nkind = "findings"\nowner = "sre"',
            "rules.custom.*needs an `owner` and a `runbook`",
        ),
        ('[alerts.rules.custom]\nkind = "findings"\nrunbook = "call"', "needs an `owner`"),
        ('[tenants.a.alerts.rules.cost]\nowner = " "', "tenants.a.*rules.cost.*needs an `owner`"),
        ("[alerts.rules.cost]\nfactr = 3", "factr"),
        (f"[alerts.rules.csot]\n{OWNER_AND_RUNBOOK}", "kind"),
        (
            f'[alerts.rules.custom]\n{OWNER_AND_RUNBOOK}kind = "findings"\nfindings = ["bogus_finding"]',
            "bogus_finding",
        ),
        ('[alerts]\nwebhook = "hooks.example.com/secret"', "webhook must be a URL"),
        (
            THRESHOLD_RULE + 'report = "tasks"\nmeasure = "bogus"\nabove = 1',
            "unsupported measure 'bogus'.*failure_rate",
        ),
        (THRESHOLD_RULE + 'report = "tasks"\nmeasure = "failure_rate"\nabove = 5', "write 5% as 0.05"),
        (THRESHOLD_RULE + 'report = "human-cost"\nmeasure = "runs"\nabove = 1', "unsupported group 'week'"),
        (THRESHOLD_RULE + 'report = "tasks"\nmeasure = "failure_rate"', "exactly one of `above` and `below`"),
        (
            THRESHOLD_RULE + 'report = "tasks"\nmeasure = "runs"\nabove = 1\nby = ["actor"]',
            "unsupported group 'actor'",
        ),
        (THRESHOLD_RULE + 'report = "tasks"\nmeasure = "runs"\nabove = 1\nwhere.actor = "ann"', "pseudonym"),
        (
            THRESHOLD_RULE + 'report = "tasks"\nmeasure = "runs"\nabove = 1\nwhere.has = "bogus"',
            "unknown value 'bogus'",
        ),
    ],
)
def test_settings_reject_invalid_rule(tmp_path, toml, message):
    with pytest.raises(InvalidInputError, match=message) as error:
        load_toml(tmp_path, toml)
    assert "secret" not in str(error.value)


def test_tenant_override_of_builtin_rule_affects_only_that_tenant(tmp_path):
    toml = '[alerts.rules.cost]\nowner = "finance"\n[tenants.a.alerts.rules]\ncost.factor = 3\n'
    settings = load_toml(tmp_path, toml + "false-completions.enabled = false")
    tenant_rules, default_rules = (
        settings.get_tenant_settings(name).alerts.get_enabled_rules() for name in "ab"
    )
    assert (tenant_rules["cost"].owner, tenant_rules["cost"].factor, default_rules["cost"].factor) == (
        "finance",
        3,
        1.5,
    )
    assert default_rules.keys() - tenant_rules.keys() == {"false-completions"}


def test_alerts_doc_has_every_runbook_and_valid_examples(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/alerts.md").read_text()
    for name, rule in BUILTIN_RULES.items():
        assert rule["runbook"].endswith(f"docs/alerts.md#{name}")
        assert f"\n### {name}\n" in manual
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert len(load_toml(tmp_path, "\n".join(examples)).alerts.get_enabled_rules()) > len(BUILTIN_RULES)
