"""The tiles of a pooling that is fused into a convolution.

An output of the pooling belongs to the convolution's tile that holds its last pixel. Where windows
straddle two tiles, the earlier one's edge is copied to both of the pooling's: nothing is computed
twice.
"""

from __future__ import annotations

from typing import NamedTuple

from .layouts import Layout
from .shapes import Axis, ceil_div, cut, overlap


def pool_layout(axis: Axis) -> Layout:
    return Layout(axis, 1, skips=axis.is_padded)


def halo(axis: Axis) -> int:
    """Pixels that a tile needs from the one before, if tiles start on multiples of the stride."""
    return max(axis.taps - 1 - (axis.taps - 1 - axis.pad) % axis.stride, 0)


def outputs_before(axis: Axis, pixel: int) -> int:
    """How many windows end before a pixel."""
    return min(max(ceil_div(pixel + axis.pad - axis.taps + 1, axis.stride), 0), axis.outputs)


class PoolTile(NamedTuple):
    """Along one axis."""

    outputs: range
    sources: int
    """How many of the convolution's tiles it takes pixels from."""


def fed_tiles(axis: Axis, size: int) -> dict[range, list[PoolTile]]:
    """For each of the convolution's tiles along an axis, the pooling's that need some of it."""
    parts, layout = cut(axis.pixels, size), pool_layout(axis)
    fed: dict[range, list[PoolTile]] = {part: [] for part in parts}
    for index, part in enumerate(parts):
        stop = axis.outputs if part.stop == axis.pixels else outputs_before(axis, part.stop)
        if outputs := range(outputs_before(axis, part.start), stop):
            pixels = layout.majors(outputs, range(axis.taps))
            near = parts[max(index - 1, 0) : index + 1]
            sources = [source for source in near if overlap(source, pixels)]
            for source in sources:
                fed[source].append(PoolTile(outputs, len(sources)))
    return fed
