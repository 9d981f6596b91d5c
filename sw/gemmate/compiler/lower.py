"""From a graph's nodes to layers: what can be fused, and one common form for every node."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from gemmate.graph.model import Add, Conv, Graph, Node, Pool, Requantize, Reshape, Transpose
from gemmate.graph.ports import Port
from gemmate_hw.spec.arithmetic import Array, Reduce

from .layouts import can_skip_padding
from .shapes import Axis, Pooling, Work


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
    pool: Layer | None = None
    """What becomes of the epilogue's values before they are stored."""
    nodes: tuple[Node, ...] = field(default=(), repr=False)
    """What it computes, in the graph's own terms."""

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
                    name=node.name,
                    kind="Transpose",
                    work=work,
                    source=source,
                    result=node.output,
                    nodes=(node,),
                )
            case Add():
                add = _swapped(node) if node.b in fused else node
                add = replace(add, b=storage[add.b])
                if conv := fused.get(add.a):
                    layer = _windowed(graph, conv, storage[conv.input])
                    work = replace(layer.work, residual=True)
                    layer = replace(layer, kind="Conv+Add", work=work, nodes=(conv, node))
                    yield replace(layer, result=add.output, add=add)
                else:
                    work = Work(channels=math.prod(graph.tensors[add.output]), residual=True)
                    yield Layer(
                        name=add.name,
                        kind="Add",
                        work=work,
                        source=source,
                        result=add.output,
                        add=add,
                        nodes=(node,),
                    )


def pooled(conv: Layer, pool: Layer) -> Layer | None:
    """The two as one layer, if ``pool`` is a pooling of ``conv`` that can stay on chip."""
    work = pool.work
    if not (
        conv.work.depth
        and isinstance(pool.nodes[0], Pool)
        and pool.nodes[0].input == conv.result
        and all(
            axis.dilation == 1 and (can_skip_padding(axis) or not axis.is_padded)
            for axis in (work.rows, work.columns)
        )
    ):
        return None
    return replace(
        conv,
        kind=f"{conv.kind}+{pool.kind}",
        macs=conv.macs + pool.macs,
        work=replace(conv.work, pool=Pooling(work.rows, work.columns, work.scaled)),
        result=pool.result,
        pool=pool,
        nodes=(*conv.nodes, *pool.nodes),
    )


def alone(graph: Graph, layer: Layer) -> Graph:
    """A graph of just this layer, with int8 inputs and an int8 output."""
    written = [node.output for node in layer.nodes]
    read = [name for node in layer.nodes for name in node.inputs if name not in written]
    tensors = {name: graph.tensors[name] for name in (*read, *written)}
    inputs, outputs = (
        {x: Port.plain(x, tensors[x], "int8") for x in names} for names in (read, written[-1:])
    )
    return Graph(inputs, outputs, tensors, layer.nodes)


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
        work=work,
        source=source,
        result=node.output,
        zero_point=node.zero_point,
        reduce=node.reduce if isinstance(node, Pool) else Reduce.SUM,
        weights=conv.weights if conv else None,
        weight_zero_points=conv.weight_zero_points if conv else None,
        requantize=node.requantize,
        nodes=(node,),
    )


def _kind(node: Conv | Pool, work: Work) -> str:
    if isinstance(node, Conv):
        return "Conv"
    if work.rows.is_pointwise and work.columns.is_pointwise and work.scaled:
        return "Requantize"
    return "MaxPool" if node.reduce is Reduce.MAX else "AveragePool"
