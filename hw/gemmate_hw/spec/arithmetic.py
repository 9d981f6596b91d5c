"""What the ALU and the epilogue compute, in numpy. ``core/`` has the circuits."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"

MULTIPLIER_BITS = 31
SHIFT_BITS = 6
ADD_FACTOR_BITS = 25
"""A residual factor: 24 bits and a sign."""
ADD_SHIFT_BITS = 5
ALU_FACTOR_BITS = 18
ALU_SHIFT_BITS = 5


class Reduce(IntEnum):
    """How the steps of a reduction combine."""

    SUM = 0
    MIN = 1
    MAX = 2


class AluOp(IntEnum):
    """How a finished reduction combines with its second operand."""

    ADD = 0
    SUB = 1
    MIN = 2
    MAX = 3
    MUL = 4
    SHIFT = 5


class Rounding(IntEnum):
    """How a scaled sum loses its fraction."""

    UP = 0
    """Once, halves up: LiteRT's dense layers."""
    EVEN = 1
    """Once, halves to even: ONNX."""
    TWICE = 2
    """At bit 31 and again at the shift: LiteRT's convolutions."""


def add_offset_bits(input_bits: int) -> int:
    """The residual sum's constant holds two products of a factor and a zero point, with room."""
    return ADD_FACTOR_BITS + input_bits + 7


def signed_range(bits: int) -> tuple[int, int]:
    """The least and the greatest value of ``bits`` bits."""
    return -(1 << bits - 1), (1 << bits - 1) - 1


def wrap(value: Any, bits: int) -> Any:
    """The low ``bits`` bits of an int or an int64 array, read as signed."""
    sign = 1 << bits - 1
    return ((value & (2 * sign - 1)) ^ sign) - sign


ALU_OPS: dict[AluOp, tuple[str, Callable[[Array, Array], Array]]] = {
    AluOp.ADD: ("`operand + value`", lambda value, operand: operand + value),
    AluOp.SUB: ("`operand - value`", lambda value, operand: operand - value),
    AluOp.MIN: ("The lesser", np.minimum),
    AluOp.MAX: ("The greater", np.maximum),
    AluOp.MUL: (
        f"`value * operand`, on the low {ALU_FACTOR_BITS} bits of each, read as signed",
        lambda value, operand: wrap(value, ALU_FACTOR_BITS) * wrap(operand, ALU_FACTOR_BITS),
    ),
    AluOp.SHIFT: (
        f"`value >> operand`, arithmetic, by the operand's low {ALU_SHIFT_BITS} bits",
        lambda value, operand: value >> (operand & (1 << ALU_SHIFT_BITS) - 1),
    ),
}
"""Each operation's description and meaning, on int64 arrays. The result wraps to a sum's width."""


def rescale(biased: Array, multiplier: Any, shift: Any, rounding: Rounding) -> Array:
    """``biased * multiplier / 2**shift``, rounded. Results past 2**62 in size are clipped."""
    biased, multiplier, shift = (np.asarray(x, np.int64) for x in (biased, multiplier, shift))
    if np.abs(biased).max(initial=0) > 1 << 32:  # A 48-bit sum: the product outgrows int64.
        biased, multiplier, shift = (x.astype(object) for x in (biased, multiplier, shift))
    product = biased * multiplier
    if rounding is Rounding.TWICE:
        nudge = 1 << MULTIPLIER_BITS - 1
        product = product + np.where(
            shift > MULTIPLIER_BITS, np.where(biased < 0, -nudge, nudge), 0
        )
    half_bit = np.maximum(shift - 1, 0)
    floor, halves = product >> shift, product >> half_bit
    up = (halves & 1 == 1) & (shift > 0)
    if rounding is Rounding.EVEN:
        up &= (halves << half_bit != product) | (floor & 1 == 1)
    return np.asarray(np.clip(floor + up, -(1 << 62), 1 << 62), np.int64)


def add_residual(
    a: Array, b: Array, a_factor: int, b_factor: int, offset: int, shift: int
) -> Array:
    """The residual sum, before its clamp. ``offset`` holds the zero points and the rounding."""
    return (a.astype(np.int64) * a_factor + b.astype(np.int64) * b_factor + offset) >> shift
