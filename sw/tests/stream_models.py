"""Scaffolding for hand-written streams, and models that share no code with the product."""

import math
from fractions import Fraction

import numpy as np

from gemmate.program.assembler import Assembler


class Bench:
    """An assembler, with the inputs to give its program and the outputs to expect."""

    def __init__(self, config, rng):
        self.asm, self.rng = Assembler(config), rng
        self.inputs, self.expected = {}, {}

    def random(self, *shape, dtype=np.int8):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def random_scales(self, channels, shift):
        bias = self.rng.integers(-5000, 5000, channels)
        multiplier = self.rng.integers(1 << 30, 1 << 31, channels)
        return bias, multiplier, shift + self.rng.integers(0, 2, channels)

    def input(self, array):
        """A handle to the array as it is now. A program has few inputs, so some are constants."""
        if len(self.inputs) == 2:
            return self.asm.constant(array)
        name = f"in{len(self.inputs)}"
        self.inputs[name] = array.copy()
        return self.asm.input(name, array.shape, array.dtype)

    def output(self, expected, dtype):
        name = f"out{len(self.expected)}"
        self.expected[name] = np.asarray(expected).astype(dtype)
        assert np.array_equal(self.expected[name], expected)
        return self.asm.output(name, self.expected[name].shape, dtype)

    def tile(self, buffer, array):
        return self._loaded(buffer, self.input(array))

    def weights(self, array):
        return self._loaded("weight", self.asm.constant(array))

    def scales(self, bias, multiplier, shift):
        return self._loaded("scale", self.asm.scales(bias, multiplier, shift))

    def expect(self, tile, expected):
        """Store an output tile, and free it."""
        self.asm.store(self.output(expected, tile.dtype), tile)
        self.asm.free(tile)

    def expect_sums(self, acc, expected):
        """Store an accumulator tile, and free it."""
        out = self.asm.alloc("output", acc.shape, acc.dtype)
        self.asm.alu(out, None, operand=acc)
        self.asm.free(acc)
        self.expect(out, expected)

    def _loaded(self, buffer, source):
        tile = self.asm.alloc(buffer, source.shape)
        self.asm.load(tile, source)
        return tile


def past_one_block(geometry):
    """K and N that leave a partial step and a partial group."""
    return geometry.config.block_in + 1, geometry.config.block_out + 1


def wrap32(values):
    return np.asarray(values, np.int64).astype(np.int32)


def saturate(values, low=-128, high=127):
    return np.clip(values, low, high).astype(int)


def _elementwise(function, *arrays):
    """Apply ``function`` to Python's unbounded ints."""
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(a).astype(object) for a in arrays))


def round_shift(values, shift, rounding):
    rounded = {"even": round, "up": lambda exact: math.floor(exact + Fraction(1, 2))}[rounding]
    return _elementwise(lambda value, bits: rounded(Fraction(value, 1 << bits)), values, shift)


def requantize(sums, bias, multiplier, shift, rounding="even", zero_point=0, low=-128, high=127):
    products = _elementwise(lambda s, b, m: (s + b) * m, sums, bias, multiplier)
    return saturate(round_shift(products, shift, rounding) + zero_point, low, high)


def saturating_rounding_doubling_high_mul(a, b):
    if a == b == -(1 << 31):
        return (1 << 31) - 1
    nudge = 1 << 30 if a * b >= 0 else 1 - (1 << 30)
    return math.trunc(Fraction(a * b + nudge, 1 << 31))


def rounding_divide_by_pot(x, exponent):
    mask = (1 << exponent) - 1
    threshold = (mask >> 1) + (x < 0)
    return (x >> exponent) + (x & mask > threshold)


def litert_requantize(sums, multiplier, exponent):
    """The two steps of LiteRT's reference convolution."""
    high = _elementwise(saturating_rounding_doubling_high_mul, sums, multiplier)
    return _elementwise(rounding_divide_by_pot, high, exponent)


def convolve(image, kernel, stride=1, dilation=1):
    """[H, W, C] with [N, KH, KW, C], without padding."""
    spans = [(size - 1) * dilation + 1 for size in kernel.shape[1:3]]
    windows = np.lib.stride_tricks.sliding_window_view(image, spans, (0, 1))
    taps = windows[::stride, ::stride, :, ::dilation, ::dilation]
    return np.einsum("yxchw,nhwc->yxn", taps, kernel.astype(int))
