"""Tests of the shared argument checks."""

import math

import numpy as np
import pytest

from topicvae.errors import InputError
from topicvae.validation import validate_integer, validate_number


def test_numpy_scalars_are_converted_to_python_numbers():
    assert type(validate_integer("top_n", np.int64(3), 1, 3)) is int
    assert type(validate_number("min_p", np.float32(0), 0, 1)) is float


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        (0, "`top_n` must be an integer of at least 1, got 0."),
        (2.0, "`top_n` must be an integer of at least 1, got 2.0."),
        ("2", "`top_n` must be an integer of at least 1, got '2'."),
        (3000, "`top_n` must be at most 2,048, got 3,000."),
    ],
)
def test_invalid_integer_error_names_parameter_and_value(value, expected_message):
    with pytest.raises(InputError) as raised:
        validate_integer("top_n", value, 1, 2048)
    assert str(raised.value) == expected_message


@pytest.mark.parametrize(
    ("value", "bounds", "expected"),
    [
        (1, {"minimum": 0, "maximum": 1, "include_maximum": False}, "in [0, 1), got 1"),
        (0, {"minimum": 0, "maximum": 1, "include_minimum": False}, "in (0, 1], got 0"),
        (-0.5, {"minimum": 0}, "at least 0, got -0.5"),
        (0, {"minimum": 0, "include_minimum": False}, "greater than 0, got 0"),
        (1.5, {"maximum": 1}, "at most 1, got 1.5"),
        (1, {"maximum": 1, "include_maximum": False}, "less than 1, got 1"),
        (math.nan, {}, "a finite number, got nan"),
        (math.inf, {}, "a finite number, got inf"),
        ("1", {}, "a finite number, got '1'"),
    ],
)
def test_invalid_number_error_names_parameter_range_and_value(value, bounds, expected):
    with pytest.raises(InputError) as raised:
        validate_number("min_p", value, **bounds)
    assert str(raised.value) == f"`min_p` must be {expected}."
