"""Streams for the accumulators, the ALU and the epilogue, at their extremes."""

import numpy as np

from stream_models import (
    litert_requantize,
    past_one_block,
    requantize,
    round_shift,
    saturate,
    wrap32,
)

INT32 = (-(1 << 31), (1 << 31) - 1)


def _ramp(columns):
    """Every int8, in rows of ``columns``."""
    return np.resize(np.arange(-128, 128, dtype=np.int8), (-(-256 // columns), columns))


def accumulator_hazard(bench, asm, geometry):
    """Sums into one address 1, 2, 3 and more steps apart, within and between instructions."""
    k = geometry.config.block_in
    for lanes in sorted({1, geometry.slice_lanes, geometry.config.block_out}):
        b = bench.random(lanes, k)
        w = bench.weights(b)
        for apart in (1, 2, 3, 5):
            a, start = bench.random(4, apart, k), bench.random(apart, lanes, dtype=np.int32)
            x, acc = bench.tile("input", a), bench.tile("acc", start)
            repeated = acc.broadcast_to(4, apart, lanes)
            asm.gemm(repeated, x, w, operand=repeated)
            asm.gemm(acc[-1], x[0, 0], w, operand=acc[-1])
            asm.gemm(acc[-1], x[1, 0], w, operand=acc[-1], op="sub")
            products = a.astype(int) @ b.T
            sums = start + products.sum(axis=0)
            sums[-1] += products[0, 0] - products[1, 0]
            bench.expect_sums(acc, wrap32(sums))
            asm.free(x)
        asm.free(w)


def _finish(bench, asm, sums, scales, model, **epilogue):
    """Send chosen sums through the epilogue."""
    acc, tile = bench.tile("acc", np.int32(sums)), bench.scales(*scales)
    out = asm.alloc("output", sums.shape)
    asm.alu(out, None, operand=acc, epilogue=asm.epilogue(tile, **epilogue))
    bench.expect(out, model)
    asm.free(acc)
    asm.free(tile)


def litert_rounding(bench, asm, geometry):
    """Includes sums on which rounding twice differs from rounding once, and ties of each sign."""
    exponents = np.array([0, 1, 1, 2, 2, 3, 7, 12])
    multipliers = bench.rng.integers(1 << 30, 1 << 31, len(exponents))
    multipliers[[0, 1, 3]] = 1 << 30
    bias = np.array([0, 0, 1, 0, -3, 20, -900, 5000])
    sums = np.arange(-12, 12)[:, None] * np.array([1, 1, 1, 1, 3, 7, 555, 23456])
    twice = litert_requantize(sums + bias, multipliers, exponents)
    assert (twice != round_shift((sums + bias) * multipliers, exponents + 31, "up")).any()
    scales = bias, multipliers, exponents + 31
    _finish(bench, asm, sums, scales, saturate(twice - 2), rounding="twice", zero_point=-2)


def rounding_ties(bench, asm, geometry):
    """Exact halves, and their neighbours, from the least shift to the greatest."""
    halves = np.arange(-6, 6)[:, None]
    shifts = np.array([0, 1, 2, 9, 31, 31, 31, 32, 58, 58, 63])
    multipliers = np.array([3, 1, 2, 256, *(1 << 30) + np.array([0, 1, -1, 0, 0, 0]), INT32[1]])
    sums = halves * np.array([1, 1, 1, 1, 1, 1, 1, 2, 1 << 27, 1 << 27, 1 << 28])
    sums[:, 9] += 1
    scales = 0 * shifts, multipliers, shifts
    for rounding in ("even", "up"):
        _finish(bench, asm, sums, scales, requantize(sums, *scales, rounding), rounding=rounding)


def bias_overflow(bench, asm, geometry):
    """A sum plus its bias needs 33 bits."""
    sums = np.array([*INT32, 1, -1, 12345, -(1 << 30)])[:, None].repeat(6, axis=1)
    scales = (
        np.array(INT32 * 3),
        np.array([INT32[1], INT32[1], 1, 1, INT32[1], 0]),
        [56, 56, 26, 26, 0, 0],
    )
    for rounding in ("even", "up"):
        _finish(bench, asm, sums, scales, requantize(sums, *scales, rounding), rounding=rounding)


def lookup_table(bench, asm, geometry):
    """Every entry of the first and the last table, and a table replaced between uses."""
    values, entries = _ramp(geometry.lanewise_lanes), bench.random(9, 256)
    x, tables = bench.tile("input", values), bench.tile("table", entries[:8])

    def look_up(index, expected):
        out = asm.alloc("output", values.shape)
        asm.alu(out, x, epilogue=asm.epilogue().lookup(tables[index]))
        bench.expect(out, expected[values.astype(int) + 128])

    look_up(0, entries[0])
    look_up(7, entries[7])
    asm.load(tables[7], asm.constant(entries[8]))
    look_up(7, entries[8])


def residual_add(bench, asm, geometry):
    """A dense layer with a fused add and table; then the add's constants at their extremes."""
    k, n = past_one_block(geometry)
    a, b, skip = bench.random(4, k), bench.random(n, k), bench.random(4, n)
    skip[0, :2] = -128, 127
    x, w, residual = bench.tile("input", a), bench.weights(b), bench.tile("residual", skip)
    scales, entries = bench.random_scales(n, shift=39), bench.random(256)
    scaled, table = asm.epilogue(bench.scales(*scales), zero_point=4), bench.tile("table", entries)
    main = requantize(a.astype(int) @ b.T, *scales, zero_point=4)
    most = (1 << 24) - 1
    for *constants, clamp, looks_up in [
        (9_000_001, 5_123_457, 7_654_321, 24, (-100, 110), False),
        (9_000_001, 5_123_457, -7_654_321, 24, (-128, 127), True),
        (most, -most - 1, 0, 25, (-128, 127), False),
        (-most - 1, most, (1 << 39) - 1, 31, (-128, 127), False),
        (most, most, -(1 << 39), 31, (-128, 127), False),
        (1, -1, -1, 0, (-128, 127), False),
    ]:
        out, epilogue = asm.alloc("output", (4, n)), scaled.add(residual, *constants, clamp)
        asm.gemm(out, x, w, epilogue=epilogue.lookup(table) if looks_up else epilogue)
        a_factor, b_factor, offset, shift = constants
        total = np.clip((main * a_factor + skip.astype(int) * b_factor + offset) >> shift, *clamp)
        bench.expect(out, entries[total + 128] if looks_up else total)


ALU_MODELS = {
    "add": (lambda value, operand: operand + value, INT32),
    "sub": (lambda value, operand: operand - value, INT32),
    "min": (np.minimum, INT32),
    "max": (np.maximum, INT32),
    "mul": (lambda value, operand: value * operand, (-(1 << 17), (1 << 17) - 1)),
    "shift": (lambda value, operand: value >> operand, (0, 31)),
}


def alu_immediates(bench, asm, geometry):
    values = bench.random(2, geometry.lanewise_lanes)
    values[:, :2] = [[-128, 127], [-1, 0]]
    x = bench.tile("input", values)
    for op, (model, extremes) in ALU_MODELS.items():
        cases = [(extremes[0], 127), (extremes[1], -128), (3 if op == "shift" else -1, 0)]
        out = asm.alloc("output", (len(cases), *values.shape), np.int32)
        for index, (immediate, zero_point) in enumerate(cases):
            asm.alu(out[index], x, zero_point=zero_point, op=op, operand=immediate)
        bench.expect(out, [wrap32(model(values.astype(int) - z, i)) for i, z in cases])


def alu_tiles(bench, asm, geometry):
    """Each operation on an accumulator tile, and on a row of residuals that is broadcast."""
    channels = geometry.lanewise_lanes + 1
    values = bench.random(2, channels)
    x = bench.tile("input", values)
    for op, (model, (low, high)) in ALU_MODELS.items():
        wide = bench.rng.integers(low, high, values.shape, np.int32, endpoint=True)
        wide[0, :2] = low, high
        row = np.int8(wide[1] - 128) if op == "shift" else bench.random(channels)
        acc, residual = bench.tile("acc", wide), bench.tile("residual", row)
        out = asm.alloc("output", (2, *values.shape), np.int32)
        asm.alu(out[0], x, op=op, operand=acc)
        asm.alu(out[1], x, op=op, operand=residual, operand_zero_point=-128)
        operands = wide.astype(int), row.astype(int) + 128
        bench.expect(out, [wrap32(model(values.astype(int), operand)) for operand in operands])
        asm.free(acc)
        asm.free(residual)


def two_consumers(bench, asm, geometry):
    """Shift a tensor, scale the result, and take the larger of the two, all on chip."""
    values = bench.random(5, geometry.lanewise_lanes + 1)
    out, acc = asm.alloc("output", values.shape), asm.alloc("acc", values.shape)
    shifted = asm.alloc("input", values.shape)
    asm.alu(out, bench.tile("input", values), op="shift", operand=2)
    asm.store(shifted, out)
    asm.alu(acc, shifted, op="mul", operand=-3)
    asm.alu(out, shifted, op="max", operand=acc)
    bench.expect(out, np.maximum(values >> 2, (values >> 2) * -3))
