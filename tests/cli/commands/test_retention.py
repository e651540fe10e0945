import re

from spanledger_storage.delete.retention import RowRetentionPolicy


def test_retention_show_prints_default_periods_that_retention_set_accepts(tenant):
    rows = [re.split(r"  +", line) for line in tenant.get_output("retention", "show").splitlines()]
    periods = {name: period for name, period, _ in rows}
    (policy,) = tenant.run_json(
        "retention", "set", "--spans", periods["spans"], "--summaries", periods["summaries"], "--yes"
    )
    defaults = RowRetentionPolicy()
    assert policy["periods"]["spans"] == defaults.span_days * 86_400
    assert policy["periods"]["summaries"] == defaults.summary_days * 86_400
