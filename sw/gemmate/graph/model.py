"""The quantised graph: what front ends write and the compiler reads.

Every activation is int8 [N, H, W, C]; a vector is [N, 1, 1, C]. Nodes name their tensors and hold
only the integer constants that the epilogue takes. ``reference`` says what each node computes,
and ``rules`` what a valid graph keeps to.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from gemmate_hw.spec.arithmetic import Array, Reduce, Rounding

from .ports import INT8_MAX, INT8_MIN, Port

Shape: TypeAlias = tuple[int, int, int, int]
"""N, H, W, C."""
Pair: TypeAlias = tuple[int, int]
"""Down the image, then across it."""
Pads: TypeAlias = tuple[int, int, int, int]
"""Top, left, bottom, right."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Requantize:
    """``clip(rescale(sum + bias, multiplier, shift, rounding) + zero_point, low, high)``.

    The three arrays are int32, with an item for each output channel of a :class:`Conv` and a
    single item for a :class:`Pool`.
    """

    bias: Array = field(repr=False)
    multiplier: Array = field(repr=False)
    shift: Array = field(repr=False)
    rounding: Rounding = Rounding.EVEN
    zero_point: int = 0
    low: int = INT8_MIN
    high: int = INT8_MAX


@dataclass(frozen=True, kw_only=True, eq=False)
class _Node:
    name: str
    """From the source model: any text, and not always unique."""
    output: str
    macs: int = 0
    """Nominal multiply-accumulates, taps on padding included."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Unary(_Node):
    input: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.input,)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Windowed(_Unary):
    zero_point: int = 0
    """The input's."""
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    pads: Pads = (0, 0, 0, 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Conv(_Windowed):
    """Sums ``(x - zero_point) * (weight - weight_zero_point)``. Padding adds nothing.

    No finished sum exceeds 32 bits. A window may lie wholly in the padding. A dense layer is a
    1x1 convolution.
    """

    weights: Array = field(repr=False)
    """int8 [Cout, KH, KW, Cin]."""
    weight_zero_points: Array = field(repr=False)
    """int8 [Cout]."""
    requantize: Requantize

    @property
    def kernel(self) -> Pair:
        return self.weights.shape[1], self.weights.shape[2]


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool(_Windowed):
    """The ``MAX`` or ``SUM`` of ``x - zero_point`` over the part of a window that is in the image.

    Every window holds at least one pixel. Without ``requantize``, ``reduce`` is ``MAX`` and
    ``zero_point`` is 0, so the result is already int8. A 1x1 window makes a clamp, a change of
    scale or a copy.
    """

    reduce: Reduce
    kernel: Pair = (1, 1)
    requantize: Requantize | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Add(_Node):
    """``clip((a * a_factor + b * b_factor + offset) >> shift, low, high)``, on equal shapes.

    ``a`` and ``b`` may be the same tensor.
    """

    a: str
    b: str
    a_factor: int
    b_factor: int
    offset: int
    shift: int
    low: int = INT8_MIN
    high: int = INT8_MAX

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.a, self.b)


@dataclass(frozen=True, kw_only=True, eq=False)
class Reshape(_Unary):
    """The same bytes under a new shape. It never writes an output of the graph."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Transpose(_Unary):
    """Reads the input's bytes as [batch, rows, columns] and writes [batch, columns, rows]."""

    batch: int
    rows: int
    columns: int


Node: TypeAlias = Conv | Pool | Add | Reshape | Transpose


@dataclass(frozen=True, eq=False)
class Graph:
    """A model, with its nodes in execution order.

    A port's key is both its name and its tensor's. Each tensor but an input is written by exactly
    one node. No output is an input, but later nodes may read an output.
    """

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    tensors: Mapping[str, Shape]
    nodes: tuple[Node, ...]

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)


def window_span(taps: int, dilation: int) -> int:
    """Pixels from a window's first tap to its last."""
    return (taps - 1) * dilation + 1


def window_positions(image: Pair, kernel: Pair, strides: Pair, dilations: Pair, pads: Pads) -> Pair:
    """The height and width of the output of a sliding window."""
    height, width = (
        (image[i] + pads[i] + pads[i + 2] - window_span(kernel[i], dilations[i])) // strides[i] + 1
        for i in range(2)
    )
    return height, width


def conv_macs(output: Shape, weights: Array) -> int:
    """What :attr:`Conv.macs` holds."""
    return math.prod(output) * math.prod(weights.shape[1:])
