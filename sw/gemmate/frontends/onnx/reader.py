"""Walks an ONNX graph, and reports everything in it that cannot run."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path

import numpy as np
import onnx

from gemmate.graph.model import Graph
from gemmate_hw.spec.errors import LIST_BREAK, GemmateError

from ..arithmetic import Grid
from ..builder import GraphBuilder
from . import elementwise, linear, pools, quantizers, shapes  # noqa: F401  (They fill the registry.)
from .files import check_constants, declared_input, load_model, read_tensor
from .registry import STANDARD_DOMAINS, Call, look_up
from .values import Integers, Real, Value

MIN_OPSET = 10
"""The first with QuantizeLinear."""

_QUANTIZED_PREFIXES = ("Q", "Dequantize", "DynamicQuantize")
_FLOAT_MODEL = (
    "a float model: quantise it first, with onnxruntime.quantization.quantize_static in QDQ form"
)


def read(path: str | os.PathLike[str]) -> Graph:
    """The graph of a QDQ model. One error lists all the nodes that are not supported."""
    try:
        model = load_model(Path(path))
        for opset in model.opset_import:
            if opset.domain in STANDARD_DOMAINS and opset.version < MIN_OPSET:
                raise GemmateError(f"opset {opset.version}; the oldest supported is {MIN_OPSET}")
        return _Reader(model.graph, Path(path).parent).read()
    except GemmateError as error:
        raise GemmateError(f"model {os.fspath(path)}: {error}") from None
    except RecursionError:
        raise GemmateError(
            f"model {os.fspath(path)}: hundreds of nodes in a row have no QuantizeLinear"
        ) from None


class _Refused(Exception):
    """Abandons work that depends on something whose problem is already on record."""


class _Reader:
    def __init__(self, graph: onnx.GraphProto, folder: Path) -> None:
        self._graph = graph
        self._folder = folder
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = [info for info in graph.input if info.name not in self._initializers]
        self._port_names = [info.name for info in (*self._inputs, *graph.output)]
        self._builder = GraphBuilder(self._port_names)
        self._values: dict[str, Value | None] = {}
        """None stands for the result of something that was refused."""
        self._problems: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        """For each operator and reason, the nodes concerned."""

    def read(self) -> Graph:
        if repeated := [name for name, uses in Counter(self._port_names).items() if uses > 1]:
            raise GemmateError(f"{repeated[0]!r} names more than one input or output")
        nodes, needed = _needed(self._graph)
        for info in self._inputs:
            self._values[info.name] = None
            with suppress(_Refused), self._recording():
                self._values[info.name] = self._input(info)
        if not any(node.op_type.startswith(_QUANTIZED_PREFIXES) for node in nodes) and any(
            isinstance(value, Real) for value in self._values.values()
        ):
            for node in nodes:
                with suppress(_Refused), self._recording(node):
                    look_up(node)
            raise GemmateError(self._report(_FLOAT_MODEL))
        check_constants(self._initializers.values(), nodes)
        for node in nodes:
            with suppress(_Refused), self._recording(node):
                self._node(node, needed)
            for name in node.output:
                self._values.setdefault(name, None)
        for info in self._graph.output:
            with suppress(_Refused), self._recording():
                self._output(info)
        if self._problems:
            raise GemmateError(self._report("these parts cannot run"))
        return self._builder.finish()

    def _input(self, info: onnx.ValueInfoProto) -> Value:
        name, builder = info.name, self._builder
        shape, dtype = declared_input(info)
        builder.input(name, shape, dtype)

        def emit(grid: Grid, low: int) -> str:
            builder.quantize_input(name, grid)
            return builder.regrid(name, name, grid, grid, low)

        return Real(shape, emit) if dtype.kind == "f" else Integers(name, shape, dtype)

    def _node(self, node: onnx.NodeProto, needed: set[str]) -> None:
        entry, names, attributes = look_up(node)
        output, *others = node.output
        if used := needed.intersection(others):
            raise GemmateError(f"only its first output is supported, not {min(used)!r}")
        if output in self._values or output in self._initializers:
            raise GemmateError(f"writes {output!r}, which already has a value")
        inputs = {role: self._value(name) if name else None for role, name in names.items()}
        value = entry.read(Call(_name(node), inputs, attributes, self._builder, self._folder))
        if isinstance(value, Real) and not any(
            isinstance(x, Real) and x.emit is value.emit for x in inputs.values()
        ):
            # Its nodes are added while a later one is read, but their faults are its own.
            value = replace(value, emit=self._recording(node)(value.emit))
        self._values[output] = value

    def _output(self, info: onnx.ValueInfoProto) -> None:
        what, value = f"output {info.name!r}", self._value(info.name)
        if isinstance(value, Real):
            tensor, grid = value.exact(what)
            self._builder.output(info.name, tensor, value.shape, np.dtype(np.float32), grid)
        elif isinstance(value, Integers):
            self._builder.output(info.name, value.tensor, value.shape, value.dtype, None)
        else:
            raise GemmateError(f"{what} is a constant")

    def _value(self, name: str) -> Value:
        if name not in self._values:
            if name not in self._initializers:
                raise GemmateError(f"{name!r} is not an input, a constant or an earlier result")
            self._values[name] = None
            self._values[name] = read_tensor(name, self._initializers[name], self._folder)
        if (value := self._values[name]) is None:
            raise _Refused
        return value

    @contextmanager
    def _recording(self, node: onnx.NodeProto | None = None) -> Iterator[None]:
        """Put an error on record, against ``node``, so that reading can go on."""
        try:
            yield
        except GemmateError as error:
            if node is None:
                self._problems["", str(error)] = {}
            else:
                op_name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
                self._problems[repr(op_name)[1:-1], str(error)][repr(_name(node))] = None
            raise _Refused from None

    def _report(self, heading: str) -> str:
        lines = [
            f"{op_name} {', '.join(nodes)}: {reason}" if nodes else reason
            for (op_name, reason), nodes in self._problems.items()
        ]
        return LIST_BREAK.join([heading + ":" * bool(lines), *lines])


def _name(node: onnx.NodeProto) -> str:
    name: str = node.name or node.output[0]
    return name


def _needed(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes and the names that the outputs depend on, each node after those that it reads."""
    writers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if writers.setdefault(name, index) != index:
                raise GemmateError(f"more than one node writes {name!r}")
    names = {info.name for info in graph.output}
    pending = sorted(writers[name] for name in names if name in writers)
    sources: dict[int, list[int]] = {}
    while pending:
        if (index := pending.pop()) not in sources:
            reads = list(filter(None, graph.node[index].input))
            names.update(reads)
            sources[index] = [writers[name] for name in reads if name in writers]
            pending += sources[index]
    sorter = TopologicalSorter(sources)
    try:
        sorter.prepare()
    except CycleError as error:
        raise GemmateError(f"node {_name(graph.node[error.args[1][0]])!r} is in a cycle") from None
    # The file's order is kept as far as it is valid.
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready, index)
        order.append(heappop(ready))
        sorter.done(order[-1])
    return [graph.node[index] for index in order], names
