"""Streams for operands of 4, 8 or 16 bits."""

import numpy as np

from stream_models import requantize


def _levels(bench, bits, *shape):
    """Random values of so many bits, starting with the least and the greatest."""
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    values = bench.rng.integers(low, high, shape, f"int{max(bits, 8)}", endpoint=True)
    values.flat[:2] = low, high
    return values


def _weights(bench, bits, values):
    """Two 4-bit weights share a byte, the first in its low half."""
    if bits == 4:
        halves = values.view(np.uint8) % 16
        values = halves[:, ::2] + 16 * halves[:, 1::2]
    return bench.weights(values)


def round_trip(bench, asm, geometry):
    """Activations come back as they went in, and unsigned ones less half their range."""
    bits = geometry.config.input_bits
    values = _levels(bench, bits, 3, geometry.lanewise_lanes + 1)
    unsigned = (values.astype(int) + (1 << bits - 1)).astype(f"uint{max(bits, 8)}")
    for source, flip_sign in ((values, False), (unsigned, True)):
        x, out = asm.alloc("input", values.shape), asm.alloc("output", values.shape)
        asm.load(x, bench.input(source), flip_sign=flip_sign)
        asm.alu(out, x)
        bench.expect(out, values)


def extreme_products(bench, asm, geometry):
    """The greatest products, raw and through the epilogue."""
    config = geometry.config
    k, n, top = 2 * config.block_in + 2, config.block_out + 1, (1 << config.input_bits - 1) - 1
    a, b = _levels(bench, config.input_bits, 3, k), _levels(bench, config.weight_bits, n, k)
    a[1], b[1] = a.min(), b.min()
    x, w = bench.tile("input", a), _weights(bench, config.weight_bits, b)
    sums = (a.astype(int) - top) @ b.T
    raw = asm.alloc("output", (3, n), f"int{8 * geometry.sum_bytes}")
    asm.gemm(raw, x, w, zero_point=top)
    bench.expect(raw, sums)
    scales, out = bench.random_scales(n, shift=32 + config.weight_bits), asm.alloc("output", (3, n))
    asm.gemm(out, x, w, zero_point=top, epilogue=asm.epilogue(bench.scales(*scales), zero_point=1))
    bench.expect(out, requantize(sums, *scales, zero_point=1, low=-top - 1, high=top))


def add_and_look_up(bench, asm, geometry):
    """A table has at most 256 entries, so the top bits of a wider value index it."""
    bits, shape = geometry.config.input_bits, (4, geometry.lanewise_lanes)
    a, b, index_bits = _levels(bench, bits, *shape), _levels(bench, bits, *shape), min(bits, 8)
    entries, out = _levels(bench, bits, 1 << index_bits), asm.alloc("output", shape)
    epilogue = asm.epilogue().add(bench.tile("residual", b), 3, 1, 2, shift=2)
    asm.alu(out, bench.tile("input", a), epilogue=epilogue.lookup(bench.tile("table", entries)))
    mean = (3 * a.astype(int) + b + 2) // 4
    bench.expect(out, entries[(mean + (1 << bits - 1)) >> bits - index_bits])
