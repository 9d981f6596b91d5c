"""How one axis of an image lies in an input tile, and which of its taps fall on padding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from .shapes import Axis, ceil_div, overlap

_MAX_SKIPPING_TAPS = 16
"""A kernel has up to twice as many bands as taps, and each band takes instructions."""


class Band(NamedTuple):
    """Neighbouring outputs that use the same taps."""

    outputs: range
    taps: range


@lru_cache(maxsize=1024)
def bands(axis: Axis) -> list[Band]:
    """All the outputs, with their taps that lie in the image."""
    borders = axis.pad, axis.pad + axis.pixels
    edges = {
        min(max(ceil_div(border - tap * axis.dilation, axis.stride), 0), axis.outputs)
        for border in borders
        for tap in range(axis.taps)
    }

    def taps(output: int) -> range:
        low, high = (ceil_div(border - output * axis.stride, axis.dilation) for border in borders)
        return overlap(range(low, high), range(axis.taps))

    return [Band(range(a, b), taps(a)) for a, b in pairwise(sorted({0, *edges, axis.outputs}))]


def can_skip_padding(axis: Axis) -> bool:
    """An instruction cannot have no taps, so every window must reach the image."""
    few = axis.taps <= _MAX_SKIPPING_TAPS
    return axis.is_padded and few and all(band.taps for band in bands(axis))


class Block(NamedTuple):
    """A rectangle of a :class:`Layout`'s grid, and the pixel at its corner (``None``: padding)."""

    major: slice
    minor: slice
    pixel: int | None


class Layout(NamedTuple):
    """One axis of an input tile, as a grid of two axes.

    With a ``step``, the grid is every ``step``-th pixel from the tile's first tap to its last,
    by 1, and windows share pixels. With none, it is outputs by taps, which leaves out any gap.
    """

    axis: Axis
    step: int | None
    skips: bool = False
    """Taps on padding are not run, and so the padding is not filled in. It needs whole kernels."""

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
        """The largest that a tile of this size has."""
        if self.step is None:
            return outputs, taps
        last = (outputs - 1) * self.axis.stride + (taps - 1) * self.axis.dilation
        held = min(last, self.axis.pixels - 1) if self.skips else last
        return held // self.step + 1, 1

    def pixel(self, output: int, tap: int) -> int:
        return output * self.axis.stride + tap * self.axis.dilation - self.axis.pad

    def majors(self, outputs: range, taps: range) -> range:
        """The pixel at the start of each line of one tile's grid."""
        first = self.pixel(outputs[0], taps[0])
        if self.step is None:
            return range(first, first + len(outputs) * self.axis.stride, self.axis.stride)
        stop = self.pixel(outputs[-1], taps[-1]) + 1
        if self.skips:
            first, stop = max(first, first % self.step), min(stop, self.axis.pixels)
        return range(first, stop, self.step)

    def shape(self, outputs: range, taps: range) -> tuple[int, int]:
        """Of one tile's grid."""
        return len(self.majors(outputs, taps)), 1 if self.step else len(taps)

    def parts(self, outputs: range, taps: range) -> list[Band]:
        """A tile's outputs with the taps to run for them."""
        if not self.skips:
            return [Band(outputs, taps)]
        met = (Band(overlap(band.outputs, outputs), band.taps) for band in bands(self.axis))
        return [band for band in met if band.outputs]

    def blocks(self, outputs: range, taps: range) -> Iterator[Block]:
        """Rectangles to write in one tile's grid, each wholly in the image or in the padding."""
        first = self.majors(outputs, taps).start
        majors, minors = self.shape(outputs, taps)
        major_pitch, minor_pitch = self.pitches

        def inside(minor: int) -> tuple[int, int]:
            start = first + minor * minor_pitch
            low = max(ceil_div(-start, major_pitch), 0)
            high = min(ceil_div(self.axis.pixels - start, major_pitch), majors)
            return (low, high) if low < high else (0, 0)

        for (low, high), group in groupby(range(minors), inside):
            members = list(group)
            minor = slice(members[0], members[-1] + 1)
            corner = first + low * major_pitch + minor.start * minor_pitch
            for start, stop, pixel in ((0, low, None), (low, high, corner), (high, majors, None)):
                if start < stop and not (self.skips and pixel is None):
                    yield Block(slice(start, stop), minor, pixel)
