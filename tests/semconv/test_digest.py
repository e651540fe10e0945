import random
import struct
from decimal import localcontext
from hashlib import sha256
from math import isfinite

import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from spanledger_semconv.digest import compute_arguments_digest, encode_canonical_json

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(1 - 2**53, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@settings(max_examples=60)
@given(JSON)
def test_canonical_json_matches_rfc8785_library(value):
    assert encode_canonical_json(value) == rfc8785.dumps(value)


def test_canonical_json_numbers_ignore_decimal_context():
    rng = random.Random(1)
    numbers = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(3000)]
    numbers += [
        mantissa * 10.0**exponent
        for exponent in range(-9, 24)
        for mantissa in (0.0, -0.0, 1, -1, 1.5, 9.999999999999999, rng.random())
    ]
    with localcontext(prec=2):
        for number in filter(isfinite, numbers):
            assert encode_canonical_json(number) == rfc8785.dumps(number)


def test_canonical_json_sorts_keys_by_utf16_and_escapes_only_control_characters():
    expected = '{"\U0001f600":"\\u001f\\n\x7f\u2028","\ufb33":[1,2]}'.encode()
    value = {"\ufb33": (1.0, 2), "\U0001f600": "\x1f\n\x7f\u2028"}
    assert encode_canonical_json(value) == expected
    assert compute_arguments_digest(value) == "sha256:" + sha256(expected).hexdigest()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (2**53, "as a string"),
        (float("nan"), "nan"),
        ({1: 2}, "key"),
        ({1}, "set"),
        ({"\ud800": 1}, "surrogate"),
    ],
)
def test_digest_rejects_non_json_values(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute_arguments_digest([value])


def test_digest_rejects_circular_reference():
    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(ValueError, match="circular reference"):
        compute_arguments_digest(cycle)
