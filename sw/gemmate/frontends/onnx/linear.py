"""Conv and Gemm."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmate.graph.model import Conv, conv_macs
from gemmate.graph.rules import check_size
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

from ..arithmetic import Grid, fit_channels, requantize, single
from ..builder import device_shape
from .quantizers import finite, signed
from .registry import Call, only, operator
from .values import Dequantized, Real, Value
from .windows import WINDOW_ATTRIBUTES, Window, read_window

_NEGLIGIBLE_SCALE = 1e-100
"""Stands for a weight scale of 0: no float32 output scale can tell them apart."""
_SAME_SCALE = 2.0**-22
"""Relative difference up to which a bias's scale is the sums' scale, rounded."""


@operator("Conv", "x", "weights", "bias", group=only(1), **WINDOW_ATTRIBUTES)
def _conv(call: Call) -> Value:
    x, weights = call.real("x", rank=4), _weights(call, rank=4, axis=0)
    channels, depth, *kernel = weights.shape
    _check_depth(depth, x)
    if list(call.attributes["kernel_shape"]) not in ([], kernel):
        raise GemmateError(
            f"kernel_shape = {call.attributes['kernel_shape']}; weights have {kernel}"
        )
    window = read_window(call, x.shape, tuple(kernel), channels)
    tensor, grid = x.exact("x")
    tensor = call.builder.view(call.name, tensor, device_shape(x.shape))
    return _convolve(call, tensor, grid, weights, weights.integers.transpose(0, 2, 3, 1), window)


@operator(
    "Gemm",
    "x",
    "weights",
    "bias",
    alpha=only(1.0),
    beta=only(1.0),
    transA=only(0),
    transB=only(0, 1),
)
def _gemm(call: Call) -> Value:
    transposed, builder = call.attributes["transB"], call.builder
    x, weights = call.real("x", rank=2), _weights(call, rank=2, axis=1 - transposed)
    matrix = weights.integers if transposed else weights.integers.T
    rows, (channels, depth) = x.shape[0], matrix.shape
    _check_depth(depth, x)
    check_size("the output", (rows, channels))
    tensor, grid = x.exact("x")
    n, height, width, image_channels = builder.shape(tensor)
    if n == rows:  # A flattened image stays as it is, and the weights take its order.
        matrix = matrix.reshape(channels, image_channels, height * width).swapaxes(1, 2)
        tensor = builder.reshape(call.name, tensor, device_shape(x.shape))
    else:
        tensor = builder.view(call.name, tensor, device_shape(x.shape))
    window = Window((1, 1), (1, 1), (1, 1), (0, 0, 0, 0), (rows, channels, 1, 1))
    result = _convolve(call, tensor, grid, weights, matrix.reshape(channels, 1, 1, depth), window)
    return replace(result, shape=(rows, channels))


def _convolve(
    call: Call, tensor: str, source: Grid, weights: Dequantized, kernels: Array, window: Window
) -> Real:
    """``kernels`` holds the integers of ``weights`` as [Cout, KH, KW, Cin]."""
    channels, shape = len(kernels), device_shape(window.shape)
    kernels = np.ascontiguousarray(signed(kernels))
    zero_points = np.resize(signed(weights.zero_points), channels)
    scales = np.maximum(np.resize(weights.scales, channels).astype(np.float64), _NEGLIGIBLE_SCALE)
    sum_scales = single(scales * source.scale)
    bias = _bias(call, sum_scales)

    def emit(grid: Grid, low: int) -> str:
        fitted = fit_channels(kernels, zero_points, sum_scales, bias, source, grid)
        conv = Conv(
            name=call.name,
            input=tensor,
            output=call.builder.tensor(call.name, shape),
            macs=conv_macs(shape, kernels),
            zero_point=source.zero_point,
            strides=window.strides,
            dilations=window.dilations,
            pads=window.pads,
            weights=fitted.weights,
            weight_zero_points=fitted.zero_points,
            requantize=requantize(fitted.sum_scales, grid, low, fitted.bias),
        )
        return call.builder.add(conv)

    return Real(window.shape, emit)


def _weights(call: Call, rank: int, axis: int) -> Dequantized:
    """The weights, whose output channels lie along ``axis``."""
    weights = call.inputs["weights"]
    if not isinstance(weights, Dequantized) or weights.integers.itemsize != 1:
        raise GemmateError("weights must be an int8 or uint8 constant behind a DequantizeLinear")
    if len(weights.shape) != rank:
        raise GemmateError(f"weights have shape {list(weights.shape)}; expected {rank} axes")
    check_size("the weight tensor", weights.shape)
    if weights.scales.size != weights.scales.shape[axis]:
        raise GemmateError(f"weight scales must run along the output channels, axis {axis}")
    return weights


def _check_depth(depth: int, x: Real) -> None:
    if depth != x.shape[1]:
        raise GemmateError(f"weights take {depth} channels, but x has shape {list(x.shape)}")


def _bias(call: Call, sum_scales: Array) -> Array:
    """Each channel's bias, in units of its sum."""
    given, channels = call.inputs["bias"], len(sum_scales)
    if given is None:
        return np.zeros(channels)
    if given.shape not in ((), (1,), (1, 1), (channels,), (1, channels)):
        raise GemmateError(f"bias has shape {list(given.shape)}; expected [{channels}]")
    if not isinstance(given, Dequantized):
        bias: Array = finite("bias", call.constant("bias", "float32")).ravel() / sum_scales
        return bias
    ratios = given.scales.ravel() / sum_scales
    ratios[np.abs(ratios - 1) <= _SAME_SCALE] = 1
    bias = (given.integers.astype(np.int64) - given.zero_points).ravel() * ratios
    return bias
