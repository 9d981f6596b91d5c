"""Keeps ONNX Runtime from multiplying uint8 by int8, which saturates on x86 without VNNI."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm")
_INPUT_ZERO_POINT, _WEIGHTS, _WEIGHT_ZERO_POINT = 2, 3, 5


def make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Add 128 to such a node's weights and to their zero point, which changes no result."""
    types = {info.name: info.type.tensor_type.elem_type for info in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if (
            node.op_type in _PRODUCTS
            and types.get(node.input[_INPUT_ZERO_POINT]) == TensorProto.UINT8
            and types.get(node.input[_WEIGHT_ZERO_POINT]) == TensorProto.INT8
        ):
            for at in (_WEIGHTS, _WEIGHT_ZERO_POINT):
                name = f"{node.output[0]}/unsigned input {at}"
                for step in reversed(_raised(node.input[at], name)):
                    graph.node.insert(index, step)
                node.input[at] = name


def _raised(source: str, name: str) -> list[onnx.NodeProto]:
    offset, wide, total = (f"{name}/{part}" for part in ("offset", "wide", "total"))
    value = numpy_helper.from_array(np.array(128, np.int32))
    return [
        helper.make_node("Constant", [], [offset], value=value),
        helper.make_node("Cast", [source], [wide], to=TensorProto.INT32),
        helper.make_node("Add", [wide, offset], [total]),
        helper.make_node("Cast", [total], [name], to=TensorProto.UINT8),
    ]
