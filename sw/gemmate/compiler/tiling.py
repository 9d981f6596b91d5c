"""One way to run a layer: its tiles, their layouts, and the order in which they are visited."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from itertools import permutations
from typing import NamedTuple, TypeAlias, TypeVar

from .layouts import Layout
from .shapes import Tile

_T = TypeVar("_T")


class Loop(IntEnum):
    """The loops over tiles."""

    PIXELS = 0
    CHANNELS = 1
    """Of the output."""
    REDUCTION = 2

    def of(self, tile: Sequence[_T]) -> Sequence[_T]:
        """The fields of a :class:`Tile` that this loop moves along."""
        return (tile[:3], tile[3:4], tile[4:])[self]


Order: TypeAlias = tuple[Loop, ...]
"""Outermost first."""
ORDERS: list[Order] = sorted(permutations(Loop), key=lambda order: -order.index(Loop.REDUCTION))
"""Those that finish their sums soonest come first."""


class Tiling(NamedTuple):
    """Tiles at the far edges are smaller than ``tile``."""

    tile: Tile
    rows: Layout
    columns: Layout
    stacked: bool
    """The kernel's rows lie inside its columns in the input tile, so that a window is one run."""
    order: Order
    spills: bool
    """Partial sums wait in DRAM, since those in progress do not fit the accumulator buffer."""

    def weight_rows(self, kernel_rows: int, kernel_columns: int, depth: int) -> tuple[int, int]:
        """The runs of adjacent inputs that one output sums: how many, and their length."""
        length = depth * (kernel_columns if self.columns.taps_adjacent else 1)
        length *= kernel_rows if self.stacked else 1
        return kernel_rows * kernel_columns * depth // length, length
