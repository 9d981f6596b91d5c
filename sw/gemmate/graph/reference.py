"""What a graph means, in numpy. The golden device and the RTL equal it bit for bit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from gemmate_hw.spec.arithmetic import Array, Reduce, add_residual, rescale

from .model import Add, Conv, Graph, Node, Pool, Requantize, Reshape, Shape, Transpose
from .ports import INT8_MAX, INT8_MIN, inputs_to_device

_BLOCK_ITEMS = 1 << 22
"""Weights, or sums, that are held as float64 at once."""


def run(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The model's outputs. Inputs and outputs are as the source model declares them."""
    tensors = evaluate(graph, inputs_to_device(graph.inputs, inputs))
    return {name: port.from_device(tensors[name]) for name, port in graph.outputs.items()}


def evaluate(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Every tensor of the graph. Inputs and results are int8 [N, H, W, C]."""
    tensors = dict(inputs)
    for node in graph.nodes:
        operands = [tensors[name] for name in node.inputs]
        result = _compute(node, graph.tensors[node.output], *operands)
        tensors[node.output] = result.astype(np.int8, order="C", copy=False)
    return tensors


def _compute(node: Node, shape: Shape, x: Array, *others: Array) -> Array:
    match node:
        case Conv():
            return _conv(node, x, shape)
        case Pool():
            return _pool(node, x, shape)
        case Add():
            sums = add_residual(x, others[0], node.a_factor, node.b_factor, node.offset, node.shift)
            return np.clip(sums, node.low, node.high)
        case Reshape():
            return x.reshape(shape)
        case Transpose():
            return x.reshape(node.batch, node.rows, node.columns).swapaxes(1, 2).reshape(shape)


def _conv(node: Conv, x: Array, shape: Shape) -> Array:
    """Sums in float64, which is exact far beyond 32 bits and lets BLAS do the work."""
    centred = x.astype(np.float64) - node.zero_point
    taps = [list(_taps(node, axis, x.shape, shape)) for axis in range(2)]
    result = np.empty(shape, np.int8)
    step = max(_BLOCK_ITEMS // max(node.weights[0].size, result[..., 0].size), 1)
    for first in range(0, shape[3], step):
        channels = slice(first, first + step)
        weights = node.weights[channels].astype(np.float64)
        weights -= node.weight_zero_points[channels, None, None, None]
        sums = np.zeros((*shape[:3], len(weights)))
        for (row, out_rows, in_rows), (column, out_columns, in_columns) in product(*taps):
            pixels = centred[:, in_rows, in_columns]
            sums[:, out_rows, out_columns] += np.tensordot(pixels, weights[:, row, column].T, 1)
        result[..., channels] = _requantize(sums.astype(np.int64), node.requantize, channels)
    return result


def _pool(node: Pool, x: Array, shape: Shape) -> Array:
    """Reduces down the image, then across it."""
    combine, start = (np.add, 0) if node.reduce is Reduce.SUM else (np.maximum, INT8_MIN - INT8_MAX)
    values = x.astype(np.int32) - node.zero_point
    for axis in range(2):
        lines = np.moveaxis(values, axis + 1, 0)
        reduced = np.full((shape[axis + 1], *lines.shape[1:]), start, np.int32)
        for _, outputs, inputs in _taps(node, axis, x.shape, shape):
            combine(reduced[outputs], lines[inputs], out=reduced[outputs])
        values = np.moveaxis(reduced, 0, axis + 1)
    if node.requantize is None:
        return values
    return _requantize(values.astype(np.int64), node.requantize, slice(None))


def _taps(
    node: Conv | Pool, axis: int, source: tuple[int, ...], result: Shape
) -> Iterator[tuple[int, slice, slice]]:
    """Each tap along an axis, with the outputs at which it is in the image and their inputs."""
    stride = node.strides[axis]
    for tap in range(node.kernel[axis]):
        offset = tap * node.dilations[axis] - node.pads[axis]
        first = max(-(offset // stride), 0)
        last = min((source[axis + 1] - 1 - offset) // stride, result[axis + 1] - 1)
        if first <= last:
            inputs = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield tap, slice(first, last + 1), inputs


def _requantize(sums: Array, how: Requantize, channels: slice) -> Array:
    biased = sums + how.bias[channels]
    scaled = rescale(biased, how.multiplier[channels], how.shift[channels], how.rounding)
    return np.clip(scaled + how.zero_point, how.low, how.high)
