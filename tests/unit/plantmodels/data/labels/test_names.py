"""Normalization of class names."""

from hypothesis import given, settings
from hypothesis import strategies as st

from plantmodels.data.labels.names import is_misspelling, normalize_name


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from(["", "grade ", "Rust_"]), st.integers(0, 99), st.integers(0, 99))
def test_decimal_and_range_are_different_names(prefix, first, second):
    names = {
        separator: f"{prefix}{first}{separator}{second}"
        for separator in (".", ",", "-", "_", " - ", "")
    }
    keys = {separator: normalize_name(name) for separator, name in names.items()}
    assert keys["."] == keys[","]
    assert keys["-"] == keys["_"] == keys[" - "]
    assert len({keys["."], keys["-"], keys[""]}) == 3
    assert not is_misspelling(names["."], names["-"])
