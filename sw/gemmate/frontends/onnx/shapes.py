"""Operators that compute nothing: Constant, Identity, Flatten and Reshape."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from onnx import AttributeProto

from gemmate.graph.ports import MAX_RANK
from gemmate_hw.spec.errors import GemmateError

from .files import read_tensor
from .registry import Attribute, Call, only, operator
from .values import Dequantized, Value


@operator(
    "Constant",
    value=Attribute(AttributeProto.TENSOR),
    value_float=Attribute(AttributeProto.FLOAT),
    value_floats=Attribute(AttributeProto.FLOATS),
    value_int=Attribute(AttributeProto.INT),
    value_ints=Attribute(AttributeProto.INTS),
)
def _constant(call: Call) -> Value:
    given = {key: value for key, value in call.attributes.items() if value is not None}
    if len(given) != 1:
        raise GemmateError(f"has {len(given)} values; expected 1")
    key, value = given.popitem()
    if key == "value":
        return read_tensor(call.name, value, call.folder)
    return np.array(value, np.float32 if "float" in key else np.int64)


@operator("Identity", "x")
def _identity(call: Call) -> Value:
    return call.value("x")


@operator("Flatten", "x", axis=Attribute(AttributeProto.INT, 1))
def _flatten(call: Call) -> Value:
    x, axis = call.value("x"), call.attributes["axis"]
    if abs(axis) > len(x.shape):
        raise GemmateError(f"axis = {axis}, but x has shape {list(x.shape)}")
    return _reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Reshape", "x", "shape", allowzero=only(0, 1))
def _reshape(call: Call) -> Value:
    x, wanted = call.value("x"), call.constant("shape", "int64")
    if wanted.ndim != 1 or wanted.size > MAX_RANK:
        raise GemmateError(f"shape must be a list of at most {MAX_RANK} sizes")
    sizes, items = wanted.tolist(), math.prod(x.shape)
    if not call.attributes["allowzero"]:
        sizes = [x.shape[i] if s == 0 and i < len(x.shape) else s for i, s in enumerate(sizes)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = items // -math.prod(sizes)
    if min(sizes, default=1) < 1 or math.prod(sizes) != items:
        raise GemmateError(f"cannot reshape {list(x.shape)} to {wanted.tolist()}")
    return _reshaped(x, tuple(sizes))


def _reshaped(x: Value, shape: tuple[int, ...]) -> Value:
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    if not isinstance(x, Dequantized):
        return replace(x, shape=shape)
    if x.scales.size != 1:
        raise GemmateError("reshapes a constant that is quantised by channel")
    ones = (1,) * len(shape)
    return Dequantized(
        x.integers.reshape(shape), x.scales.reshape(ones), x.zero_points.reshape(ones)
    )
