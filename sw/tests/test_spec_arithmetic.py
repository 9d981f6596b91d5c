"""The epilogue's rounding, against exact fractions and against LiteRT's two steps."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from gemmate_hw.spec.arithmetic import Rounding, rescale, wrap

HALF = Fraction(1, 2)


def twice(value, multiplier, shift):
    """A doubling high multiply that rounds halves up, then a division that rounds them outwards."""
    full = (value << max(31 - shift, 0)) * multiplier
    high = math.trunc(Fraction(full + (2**30 if full >= 0 else 1 - 2**30), 2**31))
    size = math.floor(Fraction(abs(high), 2 ** max(shift - 31, 0)) + HALF)
    return size if high >= 0 else -size


EXACT = {
    Rounding.UP: lambda value, factor, shift: math.floor(Fraction(value * factor, 2**shift) + HALF),
    Rounding.EVEN: lambda value, factor, shift: round(Fraction(value * factor, 2**shift)),
    Rounding.TWICE: twice,
}


def cases(bits):
    """Extremes and ties at every shift, then random values of every size."""
    limit, rng = 2 ** (bits - 1), np.random.default_rng(bits)
    values = [-limit, -(2**31), *range(-7, 8), 2**31, limit - 1]
    yield from product(values, [0, 1, 3, 2**30, 2**30 + 1, 2**31 - 1], range(64))
    for _ in range(5000):
        value = int(rng.integers(-limit, limit)) >> int(rng.integers(bits))
        yield value, int(rng.integers(2**31)), int(rng.integers(64))


@pytest.mark.parametrize("bits", [33, 49])
@pytest.mark.parametrize("rounding", Rounding)
def test_rescale(rounding, bits):
    rows = list(cases(bits))
    expected = [min(max(EXACT[rounding](*row), -(2**62)), 2**62) for row in rows]
    assert rescale(*np.array(rows).T, rounding).tolist() == expected


def test_wrap_matches_a_cast():
    values = np.random.default_rng(0).integers(-(2**62), 2**62, 1000)
    assert np.array_equal(wrap(values, 32), values.astype(np.int32))
