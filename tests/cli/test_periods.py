import pytest
from hypothesis import given, strategies

from spanledger_cli.periods import format_period, parse_period

SECONDS_PER_DAY = 86_400


@given(strategies.integers(0, 10**6), strategies.sampled_from([1, 3600, SECONDS_PER_DAY]))
def test_format_period_round_trips(count, unit_seconds):
    assert parse_period(format_period(count * unit_seconds)) == count * unit_seconds


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("13mo", "403 days"),
        ("7y", "2562 days"),
        ("24h", "1 day"),
        ("36 H", "36 hours"),
        ("90s", "90 seconds"),
    ],
)
def test_format_period_uses_largest_exact_unit(text, expected):
    assert format_period(parse_period(text)) == expected


@pytest.mark.parametrize("text", ["", "90", "5m", "-1d", "1.5d", "13 months"])
def test_parse_period_rejects_invalid_text(text):
    assert parse_period(text) is None
