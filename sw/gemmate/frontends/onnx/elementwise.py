"""Relu and Add."""

from __future__ import annotations

from dataclasses import replace

from gemmate.graph.model import Add
from gemmate_hw.spec.errors import GemmateError

from ..arithmetic import Grid, add_constants
from .registry import Call, operator
from .values import Real, Value


@operator("Relu", "x")
def _relu(call: Call) -> Value:
    return replace(call.real("x"), rectified=True)


@operator("Add", "a", "b")
def _add(call: Call) -> Value:
    a, b, builder = call.real("a"), call.real("b"), call.builder
    if a.shape != b.shape:
        raise GemmateError(f"adds shapes {list(a.shape)} and {list(b.shape)}; they must be equal")
    (a_tensor, a_grid), (b_tensor, b_grid) = a.exact("a"), b.exact("b")
    shape = builder.shape(a_tensor)
    b_tensor = builder.view(call.name, b_tensor, shape)

    def emit(grid: Grid, low: int) -> str:
        constants = add_constants(a_grid, b_grid, grid)._asdict()
        output = builder.tensor(call.name, shape)
        add = Add(name=call.name, a=a_tensor, b=b_tensor, output=output, low=low, **constants)
        return builder.add(add)

    return Real(a.shape, emit)
