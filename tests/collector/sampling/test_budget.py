import pytest

from spanledger_collector.sampling import SamplingSettings
from spanledger_collector.sampling.budget import MAX_FAMILIES, OVERFLOW_FAMILY, SamplingBudget, SpanCounts


class TrafficSimulator:
    def __init__(self):
        self.now = 0.0
        self.budget = SamplingBudget(SamplingSettings(), self.now)

    def send_spans(self, seconds, interval=0.1, error_rates=None, **per_second):
        """Send `per_second` spans of each family for `seconds`, and return the kept spans per second."""
        kept = dict.fromkeys(per_second, 0)
        for _ in range(round(seconds / interval)):
            self.now += interval
            rates = self.budget.compute_rates(self.now)
            span_counts = {}
            for family, spans in per_second.items():
                kept[family] += spans * interval / rates.get(family, rates.get(OVERFLOW_FAMILY, 1)) / seconds
                span_counts[family] = SpanCounts(
                    spans * interval, spans * interval * (error_rates or {}).get(family, 0.01)
                )
            self.budget.charge_spans(span_counts, self.now)
        return kept


def test_budget_keeps_all_spans_under_limit_and_during_burst():
    traffic = TrafficSimulator()
    assert traffic.send_spans(60, busy=1900) == {"busy": pytest.approx(1900)}
    assert traffic.send_spans(1, busy=20_000) == {"busy": pytest.approx(20_000)}
    assert traffic.send_spans(2, busy=20_000)["busy"] < 5000


@pytest.mark.parametrize(("spans", "interval"), [(2500, 0.1), (50_000, 0.05), (20_000, 5), (10_000, 11)])
def test_overload_is_sampled_to_budget_for_any_batch_size(spans, interval):
    traffic = TrafficSimulator()
    traffic.send_spans(55, interval, busy=spans)
    assert 1000 <= traffic.send_spans(55, interval, busy=spans)["busy"] <= (2000 if interval < 1 else 4000)


def test_sampling_stops_soon_after_overload():
    traffic = TrafficSimulator()
    traffic.send_spans(30, busy=50_000)
    traffic.send_spans(6, busy=100)
    assert traffic.send_spans(5, busy=100) == {"busy": pytest.approx(100)}


def test_rare_family_keeps_all_spans_and_busy_families_share_remainder():
    traffic, load = TrafficSimulator(), {"rare": 200, "busy": 10_000, "busier": 40_000}
    traffic.send_spans(5, **load)
    kept = traffic.send_spans(10, **load)
    assert kept == pytest.approx({"rare": 200, "busy": 900, "busier": 900}, rel=0.1)


def test_family_with_elevated_error_rate_gets_larger_share():
    traffic, load = TrafficSimulator(), {"steady": 30_000, "worse": 30_000}
    baseline_errors = {"steady": 0.2}
    traffic.send_spans(200, 0.5, baseline_errors, **load)
    before = traffic.send_spans(10, 0.5, baseline_errors, **load)
    traffic.send_spans(5, 0.5, baseline_errors | {"worse": 0.1}, **load)
    after = traffic.send_spans(10, 0.5, baseline_errors | {"worse": 0.1}, **load)
    assert before["worse"] == pytest.approx(before["steady"])
    assert after["worse"] > 3 * after["steady"]
    assert sum(after.values()) <= 2000


def test_unbounded_new_families_stay_within_budget_and_family_limit():
    traffic = TrafficSimulator()
    for step in range(40):
        kept = traffic.send_spans(0.1, **{f"family-{step}-{number}": 100 for number in range(300)})
    assert sum(kept.values()) < 3000
    assert len(traffic.budget.compute_rates(traffic.now)) <= MAX_FAMILIES + 1
