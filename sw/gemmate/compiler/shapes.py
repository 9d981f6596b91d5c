"""The shape of a layer's work, and the ways to cut it into tiles.

Every layer slides a window over an NHWC image. A dense layer, an addition and a transpose are
the cases in which the window is one pixel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from gemmate.graph.model import window_span


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Axis(NamedTuple):
    """Tap ``t`` of output ``o`` reads pixel ``o * stride + t * dilation - pad``."""

    pixels: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @staticmethod
    def pointwise(pixels: int) -> Axis:
        return Axis(pixels, pixels)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads its own pixel, and no other."""
        steady = self.stride == 1 or self.pixels == 1
        return steady and (self.outputs, self.taps, self.pad) == (self.pixels, 1, 0)

    @property
    def is_global(self) -> bool:
        """Whether one output reads every pixel, and no padding."""
        steady = self.dilation == 1 or self.pixels == 1
        return steady and (self.outputs, self.taps, self.pad) == (1, self.pixels, 0)

    @property
    def is_padded(self) -> bool:
        reach = (self.outputs - 1) * self.stride + window_span(self.taps, self.dilation)
        return self.pad > 0 or reach > self.pixels


ONE_PIXEL = Axis.pointwise(1)


class Tile(NamedTuple):
    """A size on each of a layer's loops: four over its outputs, then three over its reduction."""

    images: int
    rows: int
    columns: int
    channels: int
    kernel_rows: int
    kernel_columns: int
    depth: int
    """Input channels that a convolution sums; 1 in any other layer."""

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self[:4]))} over {'x'.join(map(str, self[4:]))}"


@dataclass(frozen=True, kw_only=True)
class Work:
    """All that tiling needs to know of a layer. Layers of equal work get the same tiling."""

    images: int = 1
    rows: Axis = ONE_PIXEL
    columns: Axis = ONE_PIXEL
    channels: int
    """Of the output."""
    depth: int = 0
    """Input channels of a convolution; 0 where each channel only reads its own."""
    weight_zero_points: bool = False
    scaled: bool = False
    residual: bool = False
    raw: bool = False
    """The output is sums, not activations."""
    transposed: bool = False
    """The output is stored with its columns and channels swapped."""

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.images, self.rows.pixels, self.columns.pixels, self.depth or self.channels

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.images, self.rows.outputs, self.columns.outputs, self.channels

    @property
    def whole(self) -> Tile:
        return Tile(*self.output_shape, self.rows.taps, self.columns.taps, self.depth or 1)


class Block(NamedTuple):
    """A rectangle of a :class:`Layout`'s grid, and the pixel at its corner (``None``: padding)."""

    major: slice
    minor: slice
    pixel: int | None


class Layout(NamedTuple):
    """How one axis of the image lies in an input tile, as a grid of two axes.

    With a ``step``, the grid is every ``step``-th pixel from the tile's first tap to its last,
    by 1, and windows share pixels. With none, it is outputs by taps, which skips any gap.
    """

    axis: Axis
    step: int | None

    @staticmethod
    def tightest(axis: Axis, outputs: int, taps: int) -> Layout:
        step = math.gcd(axis.stride * (outputs > 1), axis.dilation * (taps > 1)) or 1
        shared = Layout(axis, step)
        return shared if shared.grid(outputs, taps)[0] <= outputs * taps else Layout(axis, None)

    @property
    def pitches(self) -> tuple[int, int]:
        """Pixels between neighbours on each axis of the grid."""
        return (self.step, 1) if self.step else (self.axis.stride, self.axis.dilation)

    @property
    def taps_adjacent(self) -> bool:
        return self.step in (None, self.axis.dilation)

    def grid(self, outputs: int, taps: int) -> tuple[int, int]:
        if self.step is None:
            return outputs, taps
        last = (outputs - 1) * self.axis.stride + (taps - 1) * self.axis.dilation
        return last // self.step + 1, 1

    def blocks(self, outputs: range, taps: range) -> Iterator[Block]:
        """Rectangles that cover the grid, each wholly in the image or wholly in the padding."""
        axis = self.axis
        first = outputs.start * axis.stride + taps.start * axis.dilation - axis.pad
        majors, minors = self.grid(len(outputs), len(taps))
        major_pitch, minor_pitch = self.pitches

        def inside(minor: int) -> tuple[int, int]:
            start = first + minor * minor_pitch
            low = max(ceil_div(-start, major_pitch), 0)
            high = min(ceil_div(axis.pixels - start, major_pitch), majors)
            return (low, high) if low < high else (0, 0)

        for (low, high), group in groupby(range(minors), inside):
            members = list(group)
            minor = slice(members[0], members[-1] + 1)
            corner = first + low * major_pitch + minor.start * minor_pitch
            for start, stop, pixel in ((0, low, None), (low, high, corner), (high, majors, None)):
                if start < stop:
                    yield Block(slice(start, stop), minor, pixel)


class Tiling(NamedTuple):
    """One way to run some work. Tiles at the far edges are smaller than ``tile``."""

    tile: Tile
    rows: Layout
    columns: Layout
    weights_outer: bool
    """Whether the loop over output channels lies outside those over pixels."""

    def weight_rows(self, kernel_rows: int, kernel_columns: int, depth: int) -> tuple[int, int]:
        """The runs of adjacent inputs that one output sums: how many, and their length."""
        if self.columns.taps_adjacent:
            return kernel_rows, kernel_columns * depth
        return kernel_rows * kernel_columns, depth
