import pytest

from spanledger_server.console.formatting import UNKNOWN_PLACEHOLDER, format_value


@pytest.mark.parametrize(
    ("value", "kind", "expected_text"),
    [
        (None, "usd", UNKNOWN_PLACEHOLDER),
        (0, "usd", "$0.00"),
        (0.000042, "usd", "$0.000042"),
        (12345.6, "usd", "$12,346"),
        (0.00001, "rate", "<0.1%"),
        (0.99999, "rate", ">99.9%"),
        (0.0123, "seconds", "12.3 ms"),
        (119.8, "seconds", "2 min"),
        (90, "minutes", "1 h 30 min"),
    ],
)
def test_format_value_rounds_without_hiding_small_or_unknown_values(value, kind, expected_text):
    assert format_value(value, kind) == expected_text
