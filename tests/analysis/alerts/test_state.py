from datetime import UTC, datetime, timedelta

import pytest

from spanledger_analysis.alerts.model import Breach, RuleResult
from spanledger_analysis.alerts.rules import AlertSettings
from spanledger_analysis.alerts.state import MAX_FIRING_GROUPS, AlertStateStore
from spanledger_common.errors import CorruptDataError, InconclusiveError

COST_RULE = AlertSettings().get_enabled_rules()["cost"]
NOW = datetime(2027, 1, 1, tzinfo=UTC)


def apply_and_save(path, result, *, announce=True):
    """Reopen the store at `path`, as a restart does, apply `result`, and return the queued statuses."""
    store = AlertStateStore(path)
    store.apply_result("cost", COST_RULE, result, NOW, announce=announce)
    store.save_state()
    return [notification.status for notification in store.state.outbox]


def test_apply_result_queues_one_notification_per_state_change(tmp_path):
    path, breach = tmp_path / "state.json", RuleResult((Breach("api", "expensive"),))
    assert apply_and_save(path, RuleResult((Breach("api", "expensive", settled=False),))) == []
    assert apply_and_save(path, breach, announce=False) == []
    assert (
        apply_and_save(path, breach)
        == apply_and_save(path, breach)
        == apply_and_save(path, RuleResult((), "error"))
        == ["firing"]
    )
    assert apply_and_save(path, RuleResult()) == apply_and_save(path, RuleResult()) == ["firing", "resolved"]
    assert [notification.status for notification in AlertStateStore(path).get_next_notifications(NOW)] == [
        "firing"
    ]
    assert AlertStateStore(path).get_next_notifications(NOW + timedelta(days=4)) == []


def test_retain_rules_resolves_alerts_of_removed_rule(tmp_path):
    apply_and_save(tmp_path / "state.json", RuleResult((Breach("api", "expensive"),)))
    store = AlertStateStore(tmp_path / "state.json")
    store.retain_rules([], NOW)
    assert (store.state.outbox[-1].status, store.state.outbox[-1].owner) == ("resolved", COST_RULE.owner)


def test_apply_result_limits_firing_groups(tmp_path):
    result = RuleResult(tuple(Breach(str(number), "") for number in range(1000)))
    assert len(apply_and_save(tmp_path / "state.json", result)) == MAX_FIRING_GROUPS


def test_store_rejects_newer_format_version(tmp_path):
    (tmp_path / "state.json").write_text('{"format": 2, "firing": 7}')
    with pytest.raises(InconclusiveError, match="format version 2, which is newer"):
        AlertStateStore(tmp_path / "state.json")


def test_store_rejects_corrupt_file(tmp_path):
    (tmp_path / "state.json").write_text('{"format": 1, "firing": 7}')
    with pytest.raises(CorruptDataError, match="Delete the file to reset the alert state"):
        AlertStateStore(tmp_path / "state.json")


def test_save_state_logs_write_error_and_retries(tmp_path, caplog):
    path = tmp_path / "state.json"
    store = AlertStateStore(path)
    store.apply_result("cost", COST_RULE, RuleResult((Breach("api", "expensive"),)), NOW, announce=True)
    path.mkdir()  # A file cannot replace a directory.
    store.save_state()
    assert "cannot save the alert state" in caplog.text
    assert len(store.get_next_notifications(NOW)) == 1

    path.rmdir()
    store.save_state()
    assert AlertStateStore(path).state == store.state
