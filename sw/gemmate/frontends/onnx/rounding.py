"""Rounds weights so that their errors cancel, as SQuant does (Guo et al., ICLR 2022).

Neighbouring pixels are alike, and after a ReLU all inputs have one sign. So what a layer's output
sees is mostly the sum of the errors over each kernel, and over each output channel.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from gemmate.graph.ports import INT8_MAX
from gemmate_hw.spec.arithmetic import Array

_WEIGHTS_AT_ONCE = 1 << 18


def round_weights(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Move the weights of ``nodes`` onto the steps that the quantiser will give them.

    Each channel keeps its largest weight, and so its scale. No two nodes may share weights.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in nodes:
        tensor = constants.get(node.input[1]) if len(node.input) > 1 else None
        if tensor is None or (axis := _channel_axis(node, len(tensor.dims))) is None:
            continue
        weights = numpy_helper.to_array(tensor).copy()
        channels = np.moveaxis(weights, axis, 0)
        step = max(_WEIGHTS_AT_ONCE * len(channels) // weights.size, 1)
        for start in range(0, len(channels), step):
            part = channels[start : start + step]
            part[...] = _rounded(part.reshape(*part.shape[:2], -1)).reshape(part.shape)
        tensor.ClearField("float_data")
        tensor.raw_data = weights.astype("<f4", copy=False).tobytes()


def _channel_axis(node: onnx.NodeProto, rank: int) -> int | None:
    if node.op_type == "Gemm":
        return 0 if any(x.name == "transB" and x.i for x in node.attribute) else 1
    # In a strided ConvTranspose, no output sees a whole kernel.
    return {"Conv": 0, "MatMul": 1 if rank == 2 else None}.get(node.op_type)


def _rounded(weights: Array) -> Array:
    """``weights`` is [outputs, inputs, taps]. Each goes to one of the two steps beside it."""
    largest = np.abs(weights).max((1, 2), keepdims=True).astype(np.float64)
    exact = weights / np.where(largest > 0, largest, 1) * INT8_MAX
    steps = np.rint(exact)
    if weights.shape[2] > 1:
        steps += _moves(exact - steps)
    # A kernel that the channel's sum moves again does so at the tap that it harms least.
    short = exact - steps
    moves = _moves(short.sum(2))[..., None]
    steps += moves * (np.arange(weights.shape[2]) == (short * moves).argmax(2, keepdims=True))
    rounded: Array = steps / INT8_MAX * largest
    return rounded


def _moves(short: Array) -> Array:
    """The -1, 0 or 1 for each item that leaves at most a half of the last axis's sum.

    The items that lack most move, and the first among equals.
    """
    total = np.rint(short.sum(-1, keepdims=True))
    sign, count = np.sign(total), np.abs(total).astype(int)
    lack = short * sign
    least = np.take_along_axis(np.sort(lack), -np.maximum(count, 1), -1)
    above, equal = lack > least, lack == least
    moves: Array = sign * (above | equal & (equal.cumsum(-1) <= count - above.sum(-1)[..., None]))
    return moves
