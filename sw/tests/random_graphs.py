"""Hypothesis strategies for configs and graphs, with constants that keep results unsaturated."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from configs import TINY
from gemmate import GemmateError
from gemmate.graph.model import (
    Add,
    Conv,
    Graph,
    Pool,
    Requantize,
    Reshape,
    Transpose,
    conv_macs,
    window_positions,
    window_span,
)
from gemmate.graph.ports import Port
from gemmate.graph.rules import check_graph, check_node
from gemmate_hw.spec.arithmetic import Reduce, Rounding

BLOCKS = st.sampled_from([2, 2, 4, 8, 16, 64])
KIB = st.sampled_from([1, 1, 1, 2, 32])
MAX_TENSOR_ITEMS = 20_000
MAX_MACS = 300_000


@st.composite
def configs(draw, bits=(8,)):
    """Buffers are as drawn, or else the smallest that the array and the bus allow."""
    keys = {
        "block_in": draw(BLOCKS),
        "block_out": draw(BLOCKS),
        "input_bits": draw(st.sampled_from(bits)),
        "weight_bits": draw(st.sampled_from(bits)),
        "epilogue_lanes": draw(st.sampled_from([1, 2, 8, 64])),
        "bus_bits": draw(st.sampled_from([32, 128, 512])),
        "memory": draw(st.sampled_from(["ultra96", "ideal"])),
    }
    keys |= {f"{name}_kib": draw(KIB) for name in ("input", "weight", "acc", "output", "residual")}
    while True:
        try:
            return replace(TINY, **keys)
        except GemmateError as error:
            keys[str(error).split()[0]] *= 2


class GraphMaker:
    """Builds a graph node by node. Each method returns the name of the tensor that it writes."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.tensors, self.nodes, self.inputs = {}, [], {}

    def input(self, shape):
        name = self._tensor(shape)
        n, h, w, c = shape
        self.inputs[name] = self.rng.integers(-128, 128, (n, c, h, w), np.int8)
        return name

    def conv(self, x, channels, kernel=(1, 1), *, offset_weights=False, **window):
        shape = (*self._positions(x, kernel, **window), channels)
        weights = self.rng.integers(-128, 128, (channels, *kernel, self.tensors[x][3]), np.int8)
        return self._node(
            Conv,
            shape,
            input=x,
            macs=conv_macs(shape, weights),
            weights=weights,
            weight_zero_points=self.rng.integers(-128, 128, channels, np.int8) * offset_weights,
            zero_point=self._level(),
            requantize=self._requantize(channels, 200 * math.sqrt(weights[0].size)),
            **window,
        )

    def pool(self, x, reduce, kernel=(1, 1), *, scaled=True, **window):
        shape = (*self._positions(x, kernel, **window), self.tensors[x][3])
        if scaled:
            gain = 2 * math.prod(kernel) ** 0.8 if reduce is Reduce.SUM else 2
            window |= {"zero_point": self._level(), "requantize": self._requantize(1, gain)}
        return self._node(Pool, shape, input=x, reduce=reduce, kernel=kernel, **window)

    def add(self, a, b):
        a_factor, b_factor, offset = map(int, self.rng.integers(-(1 << 20), 1 << 20, 3))
        constants = {"a_factor": a_factor, "b_factor": b_factor, "offset": offset, "shift": 20}
        return self._node(Add, self.tensors[a], a=a, b=b, low=-120, high=110, **constants)

    def reshape(self, x, shape):
        return self._node(Reshape, shape, input=x)

    def transpose(self, x):
        n, h, w, c = self.tensors[x]
        return self._node(Transpose, (n, c, h, w), input=x, batch=n, rows=h * w, columns=c)

    def graph(self, *outputs):
        def ports(names):
            shapes = {name: self.tensors[name] for name in names}
            return {
                name: Port(name, (n, c, h, w), np.dtype(np.int8), (n, h, w, c), converted=True)
                for name, (n, h, w, c) in shapes.items()
            }

        graph = Graph(ports(self.inputs), ports(outputs), self.tensors, tuple(self.nodes))
        check_graph(graph)
        return graph

    def _positions(self, x, kernel, strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0)):
        n, h, w, _ = self.tensors[x]
        return n, *window_positions((h, w), kernel, strides, dilations, pads)

    def _level(self):
        return int(self.rng.integers(-60, 60))

    def _requantize(self, channels, gain):
        shift = 30 + round(math.log2(gain))
        return Requantize(
            bias=self.rng.integers(-int(9 * gain), int(9 * gain), channels, np.int32),
            multiplier=self.rng.integers(1 << 29, 1 << 31, channels, np.int32),
            shift=np.full(channels, shift, np.int32),
            rounding=Rounding(self.rng.integers(len(Rounding))),
            zero_point=self._level() // 4,
            low=-125,
            high=126,
        )

    def _tensor(self, shape):
        name = f"t{len(self.tensors)}"
        self.tensors[name] = shape
        return name

    def _node(self, kind, shape, **fields):
        name = self._tensor(shape)
        self.nodes.append(kind(name=f"make {name}", output=name, **fields))
        return name


def _window(rng, image):
    """A kernel and the rest of a window. The far pads grow until one window fits."""
    kernel, strides, dilations, near, far = (
        tuple(map(int, rng.choice(choices, 2)))
        for choices in (
            [1, 1, 2, 3, 3, 5, 12],
            [1, 1, 1, 2, 3, 7],
            [1, 1, 1, 2, 9],
            [0, 0, 1, 2, 6],
            [0, 0, 1, 2, 6],
        )
    )
    spans = map(window_span, kernel, dilations)
    far = [max(pad, s - size - n) for pad, s, size, n in zip(far, spans, image, near, strict=True)]
    return kernel, {"strides": strides, "dilations": dilations, "pads": (*near, *far)}


def _grow(maker, kind, x):
    rng, (n, h, w, c) = maker.rng, maker.tensors[x]
    channels, offset = int(rng.choice([1, 2, 5, 16, 19, 70])), rng.random() < 0.3
    kernel, window = _window(rng, (h, w))
    if rng.random() < 0.2:
        kernel, window = ((1, 1), (h, w))[rng.integers(2)], {}
    match kind:
        case "conv":
            return maker.conv(x, channels, kernel, offset_weights=offset, **window)
        case "max":
            return maker.pool(x, Reduce.MAX, kernel, scaled=offset, **window)
        case "sum":
            return maker.pool(x, Reduce.SUM, kernel, **window)
        case "residual":
            y = maker.conv(x, c, (3, 1), pads=(1, 0, 1, 0), offset_weights=offset)
            return maker.add(*map(str, rng.permutation([x, y])))
        case "add":
            alike = [name for name, shape in maker.tensors.items() if shape == (n, h, w, c)]
            return maker.add(x, str(rng.choice(alike)))
        case "reshape":
            return maker.reshape(x, (1, w, n * c, h))
        case "transpose":
            return maker.transpose(x)


def _acceptable(maker, nodes):
    try:
        for node in nodes:
            check_node(node, maker.tensors)
    except GemmateError:
        return False
    return all(
        node.macs <= MAX_MACS and math.prod(maker.tensors[node.output]) <= MAX_TENSOR_ITEMS
        for node in nodes
    )


@st.composite
def graphs(draw):
    """A graph and its inputs. Some tensors are both outputs and read again, and some are dead."""
    maker = GraphMaker(draw(st.integers(0, 1 << 32)))
    sides = st.sampled_from([7, 1, 2, 13, 40])
    channels = st.sampled_from([3, 1, 8, 21, 130])
    shape = draw(st.tuples(st.integers(1, 3), sides, sides, channels))
    assume(math.prod(shape) <= MAX_TENSOR_ITEMS)
    x = maker.input(shape)
    kinds = ["conv", "conv", "max", "sum", "residual", "add", "reshape", "transpose"]
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5)):
        for _ in range(10):
            start = len(maker.nodes)
            y = _grow(maker, kind, x)
            if _acceptable(maker, maker.nodes[start:]):
                x = y if maker.rng.random() < 0.8 else x
                break
            for node in maker.nodes[start:]:
                del maker.tensors[node.output]
            del maker.nodes[start:]
    written = [node.output for node in maker.nodes if not isinstance(node, Reshape)]
    assume(written)
    outputs = [name for name in written[:-1] if maker.rng.random() < 0.3]
    return maker.graph(*outputs, written[-1]), maker.inputs
