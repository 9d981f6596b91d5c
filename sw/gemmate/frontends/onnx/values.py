"""What an ONNX name can stand for while a model is read. A plain constant is a numpy array."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gemmate.graph.ports import INT8_MIN
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from ..arithmetic import Grid


@dataclass(frozen=True)
class Dequantized:
    """A constant behind a DequantizeLinear. ``scales`` and ``zero_points`` broadcast to it."""

    integers: Array
    scales: Array
    zero_points: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.integers.shape


@dataclass(frozen=True)
class Integers:
    """An int8 or uint8 activation. ``tensor`` holds it as int8."""

    tensor: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Real:
    """A float activation. It is computed only once a reader says on which grid it is wanted.

    ``emit(grid, low)`` adds the nodes that give ``max(quantise(value), low)``, and returns their
    tensor. Relu, MaxPool and reshapes commute with that, so they need no Q/DQ pair around them.
    """

    shape: tuple[int, ...]
    emit: Callable[[Grid, int], str]
    grid: Grid | None = None
    """A grid that holds the value exactly, if there is one."""
    rectified: bool = False
    """Whether a Relu follows what ``emit`` computes."""
    emitted: dict[tuple[Grid, int], str] = field(default_factory=dict)

    def quantize(self, grid: Grid, low: int = INT8_MIN) -> str:
        """The tensor that holds this value on ``grid``, with nothing below ``low``."""
        key = (grid, max(low, grid.zero_point) if self.rectified else low)
        if key not in self.emitted:
            self.emitted[key] = self.emit(*key)
        return self.emitted[key]

    def exact(self, what: str) -> tuple[str, Grid]:
        """The tensor that holds this value with no rounding, and its grid."""
        if self.grid is None:
            raise GemmateError(f"{what} is float, with no QuantizeLinear before it")
        return self.quantize(self.grid), self.grid


Value: TypeAlias = "Array | Dequantized | Integers | Real"
