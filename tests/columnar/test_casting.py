"""Which numbers a dtype holds. The reference is Python's own exact comparison of numbers."""

import math

import numpy as np
import pytest
import torch

from orca._arrow import casting

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
POWERS = [0, 1, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64]
EDGES = [sign * (2**power + step) for power in POWERS for step in (-1, 0, 1) for sign in (1, -1)]


def integers_of(dtype):
    least, greatest = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return range(least, greatest + 1)


def edges_as(dtype):
    if dtype in FLOATS:
        wide = np.array([*map(float, EDGES), 0.5, 1e300, math.inf, -math.inf, math.nan])
        with np.errstate(over="ignore"):
            return wide.astype(dtype)
    return np.array([each for each in EDGES if each in integers_of(dtype)], dtype)


@pytest.mark.parametrize("source", ["bool", *INTEGERS, *FLOATS])
@pytest.mark.parametrize("target", ["bool", *INTEGERS])
def test_an_integer_dtype_holds_the_whole_numbers_in_its_range(source, target):
    values = edges_as(source)
    held = [
        float(each).is_integer() and int(each) in integers_of(target) for each in values.tolist()
    ]
    assert (~casting.misfits(values, target)).tolist() == held


@pytest.mark.parametrize("source", INTEGERS)
@pytest.mark.parametrize("target", ["bfloat16", *FLOATS])
def test_a_float_dtype_holds_the_integers_that_it_does_not_round(source, target):
    values = edges_as(source)
    cast = torch.from_numpy(values.astype("float64")).to(getattr(torch, target)).tolist()
    changed = [before != after for before, after in zip(values.tolist(), cast, strict=True)]
    assert casting.misfits(values, target).tolist() == changed


def test_a_narrower_float_may_round_but_not_overflow():
    values = np.array([0.1, math.nan, math.inf, 1e300, -1e300])
    assert casting.misfits(values, "float32").tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(("dtype", "digits"), [("float16", 11), ("float32", 24), ("float64", 53)])
def test_floats_may_be_rounded_from_where_they_skip_integers(dtype, digits):
    values = np.array([2**digits - 1, math.nan, math.inf, 2**digits, -(2**digits)], dtype)
    assert casting.may_be_rounded(values).tolist() == [False, False, False, True, True]
