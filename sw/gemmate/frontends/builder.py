"""Assembles a graph for a source format that orders its values NCHW."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from gemmate.graph.model import Add, Conv, Graph, Node, Pool, Reshape, Shape, Transpose
from gemmate.graph.ports import INT8_MIN, Port
from gemmate.graph.rules import check_node, check_size
from gemmate_hw.spec.arithmetic import Reduce
from gemmate_hw.spec.errors import GemmateError

from .arithmetic import Grid, requantize

_UNIT = Grid(1.0, 0)


def device_shape(shape: Sequence[int]) -> Shape:
    """The NHWC shape of a source tensor. Axes that it lacks have size 1."""
    n, c, *image = (1,) * (2 - len(shape)) + tuple(shape)
    return n, math.prod(image[:-1]), math.prod(image[-1:]), c


class GraphBuilder:
    """Tensors and nodes so far.

    Reading any tensor in NCHW order gives the source's values in the source's order, so a
    reshape in the source costs nothing until a node needs the new shape: see :meth:`view`. An
    input takes the shape that its first reader needs, and the host does the reordering.
    """

    def __init__(self, port_names: Iterable[str]) -> None:
        self._taken = set(port_names)
        self._suffixes = count(1)
        self._inputs: dict[str, Port] = {}
        self._outputs: dict[str, Port] = {}
        self._input_grids: dict[str, Grid] = {}
        self._tensors: dict[str, Shape] = {}
        self._nodes: list[Node] = []
        self._views: dict[tuple[str, Shape], str] = {}

    def input(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Declare an input, whose tensor is ``name``."""
        self._inputs[name] = Port(name, shape, dtype, device_shape(shape), converted=True)

    def quantize_input(self, name: str, grid: Grid) -> None:
        """Have the host quantise a float input."""
        if (first := self._input_grids.setdefault(name, grid)) != grid:
            raise GemmateError(
                f"input {name!r} is quantised in two ways, with scale {first.scale:g} and zero "
                f"point {first.zero_point}, and with {grid.scale:g} and {grid.zero_point}"
            )

    def output(
        self,
        name: str,
        tensor: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        grid: Grid | None,
    ) -> None:
        """Declare an output. A float one has a ``grid``."""
        if tensor in self._inputs or tensor in self._outputs:
            copy = self.tensor(name, self.shape(tensor))
            tensor = self.add(Pool(name=name, input=tensor, output=copy, reduce=Reduce.MAX))
        port = Port(name, shape, dtype, self.shape(tensor), converted=True)
        self._outputs[tensor] = _on_grid(port, grid)

    def tensor(self, hint: str, shape: Shape) -> str:
        """A new tensor, named ``hint`` if that is free."""
        check_size("the output", (shape[0], shape[3], *shape[1:3]))
        name = hint
        while name in self._taken:
            name = f"{hint}.{next(self._suffixes)}"
        self._taken.add(name)
        self._tensors[name] = shape
        return name

    def shape(self, tensor: str) -> Shape:
        if tensor not in self._tensors:
            self._tensors[tensor] = device_shape(self._inputs[tensor].shape)
        return self._tensors[tensor]

    def add(self, node: Node) -> str:
        """Check and append a node, and return its output."""
        check_node(node, self._tensors)
        self._nodes.append(node)
        return node.output

    def view(self, name: str, tensor: str, shape: Shape) -> str:
        """A tensor of ``shape`` with the same values in NCHW order, for the node ``name``."""
        if self._tensors.setdefault(tensor, shape) == shape:
            return tensor
        if (tensor, shape) not in self._views:
            self._views[tensor, shape] = self._reorder(name, tensor, shape)
        return self._views[tensor, shape]

    def reshape(self, name: str, tensor: str, shape: Shape) -> str:
        """The same bytes under another shape."""
        if self.shape(tensor) == shape:
            return tensor
        return self.add(Reshape(name=name, input=tensor, output=self.tensor(name, shape)))

    def regrid(self, name: str, tensor: str, old: Grid, new: Grid, low: int) -> str:
        """``tensor`` moved from one grid to another, with nothing below ``low``."""
        if old == new and low == INT8_MIN:
            return tensor
        pool = Pool(
            name=name,
            input=tensor,
            output=self.tensor(name, self.shape(tensor)),
            reduce=Reduce.MAX,
            zero_point=old.zero_point,
            requantize=requantize(old.scale, new, low),
        )
        return self.add(pool)

    def finish(self) -> Graph:
        """The graph, with clamps folded into their producers and outputs named like their ports."""
        inputs = {
            name: _on_grid(
                replace(port, device_shape=self.shape(name)), self._input_grids.get(name)
            )
            for name, port in self._inputs.items()
        }
        names = {tensor: port.name for tensor, port in self._outputs.items()}
        nodes = [_renamed(node, names) for node in _fold_clamps(self._nodes, self._outputs)]
        shapes = {names.get(name, name): shape for name, shape in self._tensors.items()}
        tensors = {name: shapes[name] for name in (*inputs, *(node.output for node in nodes))}
        outputs = {port.name: port for port in self._outputs.values()}
        return Graph(inputs, outputs, tensors, tuple(nodes))

    def _reorder(self, name: str, tensor: str, shape: Shape) -> str:
        (n, h, w, c), (new_n, new_h, new_w, new_c) = self.shape(tensor), shape
        if (h * w, c) != (new_h * new_w, new_c):
            # From NHWC to the source's order, and from that to the new NHWC.
            for batch, rows, columns in ((n, h * w, c), (new_n, new_c, new_h * new_w)):
                if rows > 1 and columns > 1:
                    transpose = Transpose(
                        name=name,
                        input=tensor,
                        output=self.tensor(name, shape),
                        batch=batch,
                        rows=rows,
                        columns=columns,
                    )
                    tensor = self.add(transpose)
        return self.reshape(name, tensor, shape)


def _on_grid(port: Port, grid: Grid | None) -> Port:
    return port if grid is None else replace(port, scale=grid.scale, zero_point=grid.zero_point)


def _renamed(node: Node, names: dict[str, str]) -> Node:
    keys = ("a", "b", "output") if isinstance(node, Add) else ("input", "output")
    changes: dict[str, Any] = {
        key: names.get(getattr(node, key), getattr(node, key)) for key in keys
    }
    return replace(node, **changes)


def _fold_clamps(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Move each plain clamp into the node before it, if nothing else reads that node."""
    readers = Counter([*outputs, *(name for node in nodes for name in node.inputs)])
    result: list[Node] = []
    writers: dict[str, int] = {}
    for node in nodes:
        low, source = _clamp_floor(node), node.inputs[0]
        if low is not None and readers[source] == 1 and source in writers:
            index = writers[source]
            if (clamped := _clamped(result[index], low)) is not None:
                result[index] = replace(clamped, output=node.output)
                writers[node.output] = index
                continue
        writers[node.output] = len(result)
        result.append(node)
    return result


def _clamp_floor(node: Node) -> int | None:
    """The lower bound, if applying one is all that ``node`` does."""
    if not isinstance(node, Pool) or (how := node.requantize) is None:
        return None
    unscaled = int(how.multiplier[0]) == 1 << int(how.shift[0])
    plain = node.kernel == node.strides == (1, 1) and node.zero_point == how.zero_point
    return how.low if unscaled and plain else None


def _clamped(node: Node, low: int) -> Node | None:
    if isinstance(node, Add):
        return replace(node, low=max(node.low, low))
    if isinstance(node, Conv | Pool):
        how = node.requantize or requantize(_UNIT.scale, _UNIT, INT8_MIN)
        return replace(node, requantize=replace(how, low=max(how.low, low)))
    return None
