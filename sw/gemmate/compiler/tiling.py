"""One way to run a layer: its tiles, their layouts, and the order in which they are visited."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from itertools import permutations
from typing import Any, NamedTuple, TypeAlias, TypeVar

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
        adjacent = self.columns.taps_adjacent
        return weight_rows(kernel_rows, kernel_columns, depth, self.stacked, adjacent)


def weight_rows(
    rows: Any, columns: Any, depth: Any, stacked: Any, adjacent: Any
) -> tuple[Any, Any]:
    """The runs of adjacent inputs that one output sums: how many, and their length.

    It takes the sizes of a part of a kernel, as numbers or as arrays of them.
    """
    joined = rows**stacked * columns**adjacent
    return rows * columns // joined, joined * depth
