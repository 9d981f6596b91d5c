"""From a graph's nodes to layers: fusing additions, and giving every node one common form."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gemmate.graph.model import Add, Conv, Graph, Pool, Requantize, Reshape, Transpose
from gemmate_hw.spec.arithmetic import Array, Reduce

from .shapes import ONE_PIXEL, Axis, Work


@dataclass(frozen=True, kw_only=True, eq=False)
class Layer:
    """One pass over DRAM. It names tensors by their storage, which a reshape shares."""

    name: str
    kind: str
    macs: int = 0
    work: Work
    source: str
    result: str
    zero_point: int = 0
    reduce: Reduce = Reduce.SUM
    weights: Array | None = field(default=None, repr=False)
    """In the order [channels, kernel rows, kernel columns, depth]."""
    weight_zero_points: Array | None = field(default=None, repr=False)
    requantize: Requantize | None = None
    add: Add | None = None
    """Its ``a`` is the value in the epilogue, and its ``b`` the tensor to add."""

    @property
    def tensors(self) -> tuple[str, ...]:
        """The source, the result, and any tensor to add."""
        return self.source, self.result, *([self.add.b] if self.add else [])


def lower(graph: Graph) -> Iterator[Layer]:
    """A convolution that takes an addition into its epilogue runs in that addition's place."""
    fused = _fusions(graph)
    storage = {name: name for name in graph.tensors}
    for node in graph.nodes:
        source = storage[node.inputs[0]]
        match node:
            case Reshape():
                storage[node.output] = source
            case Conv() if node.output in fused:
                pass
            case Conv() | Pool():
                yield _windowed(graph, node, source)
            case Transpose():
                columns = Axis.pointwise(node.rows)
                work = Work(
                    images=node.batch, columns=columns, channels=node.columns, transposed=True
                )
                yield Layer(
                    name=node.name, kind="Transpose", work=work, source=source, result=node.output
                )
            case Add():
                add = _swapped(node) if node.b in fused else node
                add = replace(add, b=storage[add.b])
                if conv := fused.get(add.a):
                    layer = _windowed(graph, conv, storage[conv.input])
                    work = replace(layer.work, residual=True)
                    yield replace(layer, kind="Conv+Add", work=work, result=add.output, add=add)
                else:
                    work = Work(channels=math.prod(graph.tensors[add.output]), residual=True)
                    yield Layer(
                        name=add.name,
                        kind="Add",
                        work=work,
                        source=source,
                        result=add.output,
                        add=add,
                    )


def _fusions(graph: Graph) -> dict[str, Conv]:
    """The convolutions to fuse, by their output. Of two, the longer hides the residual's load."""
    readers = Counter(name for node in graph.nodes for name in node.inputs)
    private = {
        node.output: node
        for node in graph.nodes
        if isinstance(node, Conv) and readers[node.output] == 1 and node.output not in graph.outputs
    }
    fused = {}
    for node in graph.nodes:
        if isinstance(node, Add) and (convs := [private[n] for n in node.inputs if n in private]):
            conv = max(convs, key=lambda candidate: candidate.macs)
            fused[conv.output] = conv
    return fused


def _swapped(add: Add) -> Add:
    return replace(add, a=add.b, b=add.a, a_factor=add.b_factor, b_factor=add.a_factor)


def _windowed(graph: Graph, node: Conv | Pool, source: str) -> Layer:
    shape, result = graph.tensors[node.input], graph.tensors[node.output]
    window = node.kernel, node.strides, node.dilations, node.pads
    rows, columns = map(Axis, shape[1:3], result[1:3], *window)
    conv = node if isinstance(node, Conv) else None
    work = Work(
        images=shape[0],
        rows=rows,
        columns=columns,
        channels=result[3],
        depth=shape[3] if conv else 0,
        weight_zero_points=bool(conv and conv.weight_zero_points.any()),
        scaled=node.requantize is not None,
    )
    return Layer(
        name=node.name,
        kind=_kind(node, work),
        macs=node.macs,
        work=_simplified(work),
        source=source,
        result=node.output,
        zero_point=node.zero_point,
        reduce=node.reduce if isinstance(node, Pool) else Reduce.SUM,
        weights=conv.weights if conv else None,
        weight_zero_points=conv.weight_zero_points if conv else None,
        requantize=node.requantize,
    )


def _kind(node: Conv | Pool, work: Work) -> str:
    if isinstance(node, Conv):
        return "Conv"
    if work.rows.is_pointwise and work.columns.is_pointwise and work.scaled:
        return "Requantize"
    return "MaxPool" if node.reduce is Reduce.MAX else "AveragePool"


def _simplified(work: Work) -> Work:
    """The same work on the same bytes, with fewer and longer loops."""
    rows, columns, one = work.rows, work.columns, ONE_PIXEL
    pixels = rows.pixels * columns.pixels
    if rows.is_pointwise and columns.is_pointwise:
        if work.depth:
            return replace(work, images=1, rows=one, columns=Axis.pointwise(work.images * pixels))
        return replace(work, images=1, rows=one, columns=one, channels=math.prod(work.input_shape))
    if rows.is_global and columns.is_global:
        if work.depth:
            batch = Axis.pointwise(work.images)
            return replace(work, images=1, rows=one, columns=batch, depth=pixels * work.depth)
        return replace(work, rows=one, columns=Axis(pixels, 1, taps=pixels))
    if columns.is_pointwise and columns.pixels == 1:
        return replace(work, rows=one, columns=rows)
    return work
