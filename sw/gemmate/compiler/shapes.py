"""The shape of a layer's work.

Every layer slides a window over an NHWC image. A dense layer, an addition and a transpose are
the cases in which the window is one pixel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from gemmate.graph.model import window_span
from gemmate_hw.spec.arithmetic import Array

_Count = TypeVar("_Count", int, Array)


def ceil_div(value: _Count, divisor: _Count | int) -> _Count:
    return -(-value // divisor)


def cut(extent: int, size: int) -> list[range]:
    """Parts of ``size``, and what is left."""
    return [range(start, min(start + size, extent)) for start in range(0, extent, size)]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def within(part: range, whole: range) -> slice:
    """Where ``part`` lies in an array that holds ``whole``."""
    return slice(part.start - whole.start, part.stop - whole.start)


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


class Pooling(NamedTuple):
    """A pooling that takes a convolution's output without its going to DRAM."""

    rows: Axis
    columns: Axis
    scaled: bool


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
    pool: Pooling | None = None
    joined_row: int = 0
    """Where the image's rows have been joined into one, the outputs that each had."""

    @property
    def row(self) -> int:
        """Outputs in a row of the image."""
        return self.joined_row or self.columns.outputs

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.images, self.rows.pixels, self.columns.pixels, self.depth or self.channels

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.images, self.rows.outputs, self.columns.outputs, self.channels

    @property
    def whole(self) -> Tile:
        return Tile(*self.output_shape, self.rows.taps, self.columns.taps, self.depth or 1)

    def simplified(self) -> Work:
        """The same work on the same bytes, with fewer and longer loops."""
        if self.transposed or self.pool:
            return self
        rows, columns = self.rows, self.columns
        pixels, line = rows.pixels * columns.pixels, replace(self, images=1, rows=ONE_PIXEL)
        if rows.is_pointwise and columns.is_pointwise:
            if self.depth:
                joined = Axis.pointwise(self.images * pixels)
                return replace(line, columns=joined, joined_row=columns.pixels)
            return replace(line, columns=ONE_PIXEL, channels=math.prod(self.input_shape))
        if rows.is_global and columns.is_global:
            if self.depth:
                batch = Axis.pointwise(self.images)
                return replace(line, columns=batch, joined_row=1, depth=pixels * self.depth)
            return replace(self, rows=ONE_PIXEL, columns=Axis(pixels, 1, taps=pixels))
        if columns.is_pointwise and columns.pixels == 1:
            return replace(self, rows=ONE_PIXEL, columns=rows, joined_row=1)
        return self
