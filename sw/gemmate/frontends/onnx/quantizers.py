"""QuantizeLinear and DequantizeLinear, on activations and on constants."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from gemmate.graph.ports import UINT8_OFFSET
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from ..arithmetic import Grid
from .registry import Attribute, Call, only, operator
from .values import Dequantized, Integers, Real, Value

_AXIS = Attribute(AttributeProto.INT, 1)
_FLOAT = only(TensorProto.UNDEFINED, TensorProto.FLOAT)


@operator(
    "QuantizeLinear",
    "x",
    "scale",
    "zero_point",
    axis=_AXIS,
    block_size=only(0),
    output_dtype=only(TensorProto.UNDEFINED, TensorProto.UINT8, TensorProto.INT8),
    precision=_FLOAT,
    saturate=only(1, 0),  # It concerns only 8-bit floats.
)
def _quantize(call: Call) -> Value:
    dtype: np.dtype[Any]
    if call.inputs["zero_point"] is not None:
        dtype = call.constant("zero_point", "int8", "uint8").dtype
    else:
        dtype = np.dtype("int8" if call.attributes["output_dtype"] == TensorProto.INT8 else "uint8")
    if not isinstance(call.inputs["x"], np.ndarray):
        x = call.real("x")
        return Integers(x.quantize(_grid(call, dtype)), x.shape, dtype)
    values = finite("x", call.constant("x", "float32"))
    scales, zero_points = _parameters(call, values.shape, dtype, zero_scale=False)
    with np.errstate(over="ignore"):
        steps = np.rint(values / scales) + zero_points
    return np.asarray(np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@operator(
    "DequantizeLinear",
    "x",
    "scale",
    "zero_point",
    axis=_AXIS,
    block_size=only(0),
    output_dtype=_FLOAT,
)
def _dequantize(call: Call) -> Value:
    x = call.value("x")
    if isinstance(x, Integers):
        grid = _grid(call, x.dtype)
        return Real(
            x.shape, lambda new, low: call.builder.regrid(call.name, x.tensor, grid, new, low), grid
        )
    if not isinstance(x, np.ndarray):
        raise GemmateError("x is float; expected integers")
    integers = call.constant("x", "int8", "uint8", "int32")
    # A dead channel's scale, or its bias's, can underflow to 0.
    return Dequantized(integers, *_parameters(call, x.shape, x.dtype, zero_scale=True))


def signed(integers: Array) -> Array:
    """uint8 values moved to int8, and int8 values as they are."""
    if integers.dtype.kind == "u":
        return (integers.astype(np.int16) - UINT8_OFFSET).astype(np.int8)
    return integers


def _grid(call: Call, dtype: np.dtype[Any]) -> Grid:
    if (count := call.constant("scale", "float32").size) != 1:
        raise GemmateError(f"an activation has {count} scales; only one is supported")
    scale, zero_point = _parameters(call, (), dtype, zero_scale=False)
    return Grid(float(scale), int(signed(zero_point)))


def _parameters(
    call: Call, shape: tuple[int, ...], dtype: np.dtype[Any], *, zero_scale: bool
) -> tuple[Array, Array]:
    """The scales and zero points, with an axis for each of ``shape``."""
    scales = finite("scale", call.constant("scale", "float32"))
    if (bad := scales[scales < 0 if zero_scale else scales <= 0]).size:
        raise GemmateError(f"scale = {bad[0]:g}: must be positive")
    zero_points = np.zeros(scales.shape, dtype)
    if call.inputs["zero_point"] is not None:
        zero_points = call.constant("zero_point", dtype.name)
    if zero_points.size not in (1, scales.size):
        raise GemmateError(f"{zero_points.size} zero points for {scales.size} scales")
    along, axis = [1] * len(shape), call.attributes["axis"]
    if scales.size != 1:
        if not -len(shape) <= axis < len(shape) or scales.shape != (shape[axis],):
            raise GemmateError(
                f"scale has shape {list(scales.shape)}, "
                f"which does not fit axis {axis} of {list(shape)}"
            )
        along[axis] = scales.size
    return scales.reshape(along), np.resize(zero_points, along)


def finite(role: str, values: Array) -> Array:
    """``values``, or a refusal."""
    if not np.isfinite(values).all():
        raise GemmateError(f"{role} holds NaN or infinity")
    return values
