"""Hand-written streams that between them use the whole datapath.

``STREAMS[name](config, rng)`` gives a program, its inputs, and the outputs that plain numpy
expects. Each suits 8-bit configs from ``tiny`` up, and takes a few thousand cycles.
"""

import numpy as np
from stream_models import (
    Bench,
    convolve,
    litert_requantize,
    requantize,
    round_shift,
    saturate,
    wrap32,
)

from gemmate_hw.spec.geometry import Geometry

STREAMS = {}

INT32 = (-(1 << 31), (1 << 31) - 1)


def stream(write):
    def build(config, rng):
        bench = Bench(config, rng)
        write(bench, bench.asm, Geometry(config))
        return bench.asm.build(), bench.inputs, bench.expected

    STREAMS[write.__name__] = build
    return write


def past_one_block(geometry):
    """K and N that leave a partial step and a partial group."""
    return geometry.config.block_in + 1, geometry.config.block_out + 1


def ramp(columns):
    """Every int8, in rows of ``columns``."""
    return np.resize(np.arange(-128, 128, dtype=np.int8), (-(-256 // columns), columns))


@stream
def matmul(bench, asm, geometry):
    """Tiles of rows, so that loads, arithmetic and stores overlap."""
    k, n = past_one_block(geometry)
    a, b = bench.random(12, k), bench.random(n, k)
    a[0], b[0] = -128, -128
    source, result = bench.input(a), bench.output(a.astype(int) @ b.T, np.int32)
    w = bench.weights(b)
    with asm.layer("matmul", macs=a.size * n):
        for row in range(0, len(a), 3):
            x = asm.alloc("input", (3, k), name="x")
            out = asm.alloc("output", (3, n), np.int32, name="sums")
            asm.load(x, source[row : row + 3])
            asm.gemm(out, x, w)
            asm.store(result[row : row + 3], out)
            asm.free(x)
            asm.free(out)


@stream
def one_element(bench, asm, geometry):
    out = asm.alloc("output", (1,))
    a, b = np.int8([-7]), np.int8([[9]])
    asm.gemm(out, bench.tile("input", a), bench.weights(b))
    bench.expect(out, [-63])


@stream
def split_reduction(bench, asm, geometry):
    """Three parts of K: into the accumulator, onto it, and out through the epilogue."""
    k, n = past_one_block(geometry)
    a, b = bench.random(3, 3, k), bench.random(3, n, k)
    acc, out = asm.alloc("acc", (3, n)), asm.alloc("output", (3, n))
    scales = bench.random_scales(n, shift=39)
    epilogue = asm.epilogue(bench.scales(*scales), zero_point=3)
    for part, how in enumerate([{}, {"operand": acc}, {"operand": acc, "epilogue": epilogue}]):
        w = bench.weights(b[part])
        asm.gemm(out if part == 2 else acc, bench.tile("input", a[part]), w, zero_point=-5, **how)
        asm.free(w)
    sums = np.einsum("pmk,pnk->mn", a.astype(int) + 5, b.astype(int))
    bench.expect(out, requantize(sums, *scales, zero_point=3))


@stream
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


@stream
def spilled_sums(bench, asm, geometry):
    """Partial sums go raw to DRAM, and come back into the accumulator buffer."""
    k, n = geometry.config.block_in, geometry.config.block_out + 1
    a, b = bench.random(2, 3, k), bench.random(n, 2, k)
    x, w = bench.tile("input", a), bench.weights(b)
    raw, spill = asm.alloc("output", (3, n), np.int32), asm.scratch((3, n), np.int32)
    acc = asm.alloc("acc", (3, n))
    asm.gemm(raw, x[0], w[:, 0])
    asm.store(spill, raw)
    asm.load(acc, spill)
    asm.gemm(raw, x[1], w[:, 1], operand=acc)
    bench.expect(raw, np.einsum("pmk,npk->mn", a.astype(int), b.astype(int)))


@stream
def padded_convolution(bench, asm, geometry):
    """Uneven padding with the zero point, a stride, and each kernel row as one run."""
    n, zero_point = geometry.config.block_out + 1, -14
    image, kernel = bench.random(5, 6, 3), bench.random(n, 3, 3, 3)
    x = asm.alloc("input", (7, 7, 3))
    asm.fill(x, zero_point)
    asm.load(x[2:, :6], bench.input(image))
    taps = x.reshape(7, 21).window(1, 9, stride=6).window(0, 3, stride=2).transpose(0, 2, 1, 3)
    scales, out = bench.random_scales(n, shift=40), asm.alloc("output", (3, 3, n))
    epilogue = asm.epilogue(bench.scales(*scales), zero_point=-20, clamp=(-20, 127))
    w = bench.weights(kernel.reshape(n, 3, 9))
    asm.gemm(out, taps, w, zero_point=zero_point, epilogue=epilogue)
    padded = np.pad(image.astype(int) - zero_point, ((2, 0), (0, 1), (0, 0)))
    sums = convolve(padded, kernel, stride=2)
    bench.expect(out, requantize(sums, *scales, zero_point=-20, low=-20))


@stream
def dilated_convolution(bench, asm, geometry):
    channels, n = geometry.config.block_in + 1, geometry.config.block_out
    image, kernel = bench.random(6, 5, channels), bench.random(n, 3, 2, channels)
    x = bench.tile("input", image).window(1, 2, dilation=2).window(0, 3, dilation=2)
    out = asm.alloc("output", (2, 3, n), np.int32)
    asm.gemm(out, x.transpose(0, 2, 1, 3, 4), bench.weights(kernel), zero_point=127)
    bench.expect(out, convolve(image.astype(int) - 127, kernel, dilation=2))


@stream
def transposed_convolution(bench, asm, geometry):
    """Stride 2. Each pixel adds its products onto an overlapping window of the accumulator."""
    channels, n = geometry.config.block_in, 3
    image, kernel = bench.random(2, 2, channels), bench.random(n, 3, 2, channels)
    x, w, acc = bench.tile("input", image), bench.weights(kernel), asm.alloc("acc", (5, 4, n))
    asm.fill(acc, 0)
    windows = acc.window(1, 2, stride=2).window(0, 3, stride=2)
    x = x[:, None, :, None].broadcast_to(2, 3, 2, 2, channels)
    w = w[:, None, :, None].broadcast_to(n, 2, 3, 2, 2, channels)
    asm.gemm(windows, x, w, zero_point=9, operand=windows)
    spread = np.zeros((7, 5, channels), int)
    spread[2:5:2, 1:4:2] = image.astype(int) - 9
    bench.expect_sums(acc, convolve(spread, kernel[:, ::-1, ::-1]))


def depthwise(bench, asm, channels, taps, kernel_width):
    image, kernel = (
        bench.random(4, kernel_width + 2, channels),
        bench.random(channels, 3, kernel_width),
    )
    x = bench.tile("input", image).window(1, kernel_width).window(0, 3).transpose(0, 2, 1, 3, 4)
    x = x.reshape(2, 3, 3, -1, taps, channels)
    w = bench.weights(kernel.reshape(channels, 3, -1, taps))
    scales, out = bench.random_scales(channels, shift=39), asm.alloc("output", (2, 3, channels))
    asm.depthwise(out, x, w, zero_point=-128, epilogue=asm.epilogue(bench.scales(*scales)))
    diagonal = kernel[..., None] * np.eye(channels, dtype=int)[:, None, None]
    bench.expect(out, requantize(convolve(image.astype(int) + 128, diagonal), *scales))
    asm.free(w)


@stream
def depthwise_one_tap(bench, asm, geometry):
    for channels in (geometry.lanewise_lanes, geometry.lanewise_lanes - 1):
        depthwise(bench, asm, channels, 1, 3)


@stream
def depthwise_many_taps(bench, asm, geometry):
    for taps in range(1, geometry.depthwise_taps + 1):
        depthwise(bench, asm, geometry.lanewise_lanes, taps, 2 * taps)


@stream
def pooling(bench, asm, geometry):
    channels = geometry.lanewise_lanes + 1
    image = bench.random(5, 5, channels)
    image[..., 0], image[..., 1] = -1 - abs(image[..., 0] // 2), abs(image[..., 1] // 2) + 1
    x = bench.tile("input", image)
    taps = x.window(1, 3, stride=2).window(0, 3, stride=2).transpose(0, 2, 1, 3, 4)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))[::2, ::2]
    for reduce, model in (("max", np.max), ("min", np.min)):
        out = asm.alloc("output", (2, 2, channels))
        asm.alu(out, taps, reduce)
        bench.expect(out, model(windows, axis=(3, 4)))
    out, scales = asm.alloc("output", (channels,)), (0, round(2**35 / 25), 35)
    epilogue = asm.epilogue(bench.scales(np.zeros(channels, int), *scales[1:]), zero_point=7)
    asm.alu(out, x, zero_point=7, epilogue=epilogue)
    bench.expect(out, requantize((image.astype(int) - 7).sum(axis=(0, 1)), *scales, zero_point=7))


def finish(bench, asm, sums, scales, model, **epilogue):
    """Send chosen sums through the epilogue."""
    acc, tile = bench.tile("acc", np.int32(sums)), bench.scales(*scales)
    out = asm.alloc("output", sums.shape)
    asm.alu(out, None, operand=acc, epilogue=asm.epilogue(tile, **epilogue))
    bench.expect(out, model)
    asm.free(acc)
    asm.free(tile)


@stream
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
    finish(bench, asm, sums, scales, saturate(twice - 2), rounding="twice", zero_point=-2)


@stream
def rounding_ties(bench, asm, geometry):
    """Exact halves, and their neighbours, from the least shift to the greatest."""
    halves = np.arange(-6, 6)[:, None]
    shifts = np.array([0, 1, 2, 9, 31, 31, 31, 32, 58, 58, 63])
    multipliers = np.array([3, 1, 2, 256, *(1 << 30) + np.array([0, 1, -1, 0, 0, 0]), INT32[1]])
    sums = halves * np.array([1, 1, 1, 1, 1, 1, 1, 2, 1 << 27, 1 << 27, 1 << 28])
    sums[:, 9] += 1
    scales = 0 * shifts, multipliers, shifts
    for rounding in ("even", "up"):
        finish(bench, asm, sums, scales, requantize(sums, *scales, rounding), rounding=rounding)


@stream
def bias_overflow(bench, asm, geometry):
    """A sum plus its bias needs 33 bits."""
    sums = np.array([*INT32, 1, -1, 12345, -(1 << 30)])[:, None].repeat(6, axis=1)
    scales = (
        np.array(INT32 * 3),
        np.array([INT32[1], INT32[1], 1, 1, INT32[1], 0]),
        [56, 56, 26, 26, 0, 0],
    )
    for rounding in ("even", "up"):
        finish(bench, asm, sums, scales, requantize(sums, *scales, rounding), rounding=rounding)


@stream
def lookup_table(bench, asm, geometry):
    """Every entry of the first and the last table, and a table replaced between uses."""
    values, entries = ramp(geometry.lanewise_lanes), bench.random(9, 256)
    x, tables = bench.tile("input", values), bench.tile("table", entries[:8])

    def look_up(index, expected):
        out = asm.alloc("output", values.shape)
        asm.alu(out, x, epilogue=asm.epilogue().lookup(tables[index]))
        bench.expect(out, expected[values.astype(int) + 128])

    look_up(0, entries[0])
    look_up(7, entries[7])
    asm.load(tables[7], asm.constant(entries[8]))
    look_up(7, entries[8])


@stream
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


@stream
def weight_zero_point(bench, asm, geometry):
    """uint8 operands, and a second, negated GEMM against a tile of the weights' zero points."""
    k, n = geometry.config.block_in, geometry.config.block_out + 1
    a, b = bench.random(3, 2, k, dtype=np.uint8), bench.random(n, 2, k, dtype=np.uint8)
    zeros = bench.random(n, 1, 1, dtype=np.uint8)
    x, acc = asm.alloc("input", a.shape), asm.alloc("acc", (3, n))
    w, z = asm.alloc("weight", b.shape), asm.alloc("weight", (n, 1, k))
    asm.load(x, bench.input(a), flip_sign=True)
    asm.load(w, asm.constant(b), flip_sign=True)
    asm.load(z, asm.constant(zeros).broadcast_to(z.shape), flip_sign=True)
    out = asm.alloc("output", (3, n), np.int32)
    asm.gemm(acc, x, w, zero_point=114 - 128)
    asm.gemm(out, x, z.broadcast_to(w.shape), zero_point=114 - 128, op="sub", operand=acc)
    bench.expect(out, np.einsum("mrk,nrk->mn", a.astype(int) - 114, b.astype(int) - zeros))


@stream
def matmul_of_activations(bench, asm, geometry):
    """A batch of ``a @ b``, where the job computes ``b`` and loads it, transposed, as weights."""
    k, n = geometry.config.block_in + 1, 3
    a, b = bench.random(2, 3, k), bench.random(2, k, n)
    made, scratch = asm.alloc("output", b.shape), asm.scratch(b.shape, np.int8)
    with asm.layer("clip"):
        asm.alu(made, bench.tile("input", b), epilogue=asm.epilogue(clamp=(-50, 90)))
        asm.store(scratch, made)
        asm.free(made)
    with asm.layer("product", macs=a.size * n):
        w, out = asm.alloc("weight", (n, 2, k)), asm.alloc("output", (2, 3, n), np.int32)
        asm.load(w, scratch.transpose(2, 0, 1))
        asm.gemm(out, bench.tile("input", a), w[:, :, None].broadcast_to(n, 2, 3, k), zero_point=11)
        bench.expect(out, (a.astype(int) - 11) @ np.clip(b, -50, 90))


ALU_MODELS = {
    "add": (lambda value, operand: operand + value, INT32),
    "sub": (lambda value, operand: operand - value, INT32),
    "min": (np.minimum, INT32),
    "max": (np.maximum, INT32),
    "mul": (lambda value, operand: value * operand, (-(1 << 17), (1 << 17) - 1)),
    "shift": (lambda value, operand: value >> operand, (0, 31)),
}


@stream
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


@stream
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


@stream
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


@stream
def odd_offsets(bench, asm, geometry):
    """Runs of awkward lengths, at awkward offsets on both sides, that spare their neighbours."""
    beat = geometry.bus_bytes
    lengths = [1, 2, 3, beat - 1, beat, beat + 1, min(geometry.burst_bytes, 256) + 1]
    width = max(lengths) + beat + 7
    data = bench.random(2, width)
    source = bench.input(data)
    for length in lengths:
        read, at, copied, written = bench.rng.integers(0, beat + 7, 4)
        x, out = asm.alloc("input", data.shape), asm.alloc("output", data.shape)
        asm.fill(x, 85)
        asm.load(x[:, at : at + length], source[::-1, read : read + length])
        asm.alu(out, x)
        asm.store(x[:, copied : copied + length], out[:, at : at + length])
        asm.alu(out, x)
        model = np.full(data.shape, 85)
        model[:, at : at + length] = data[::-1, read : read + length]
        model[:, copied : copied + length] = data[::-1, read : read + length]
        expected = np.zeros((3, width + 2), int)
        expected[2, :width] = model[0]
        expected[:2, written : written + length] = model[:, at : at + length]
        result = bench.output(expected, np.int8)
        asm.store(result[2, :width], out[0])
        asm.store(result[:2, written : written + length], out[:, at : at + length])
        asm.free(x)
        asm.free(out)


@stream
def strided_transfers(bench, asm, geometry):
    """Single bytes over more loops than an instruction has, some of them backwards."""
    data = bench.random(2, 3, 4, 2, 5)
    picked = data[:, ::-1, ::2].transpose(4, 2, 0, 3, 1)
    x, out = asm.alloc("input", picked.shape), asm.alloc("output", (picked.size,))
    asm.load(x, bench.input(data)[:, ::-1, ::2].transpose(4, 2, 0, 3, 1))
    asm.alu(out, x.reshape(-1))
    result = bench.output(picked.reshape(5, -1).T[::-1], np.int8)
    asm.store(result[::-1].transpose(), out.reshape(5, -1))


@stream
def fills(bench, asm, geometry):
    """A fill of each buffer that can take one, over part of what was there."""
    k, n = past_one_block(geometry)
    a, b, skip = bench.random(3, k), bench.random(n, k), bench.random(3, n)
    sums, entries = bench.random(3, n, dtype=np.int32), bench.random(256)
    x, w, residual = bench.tile("input", a), bench.weights(b), bench.tile("residual", skip)
    acc, table = bench.tile("acc", sums), bench.tile("table", entries)
    for tile, array, key, value in [
        (x, a, np.s_[::2, 1:], -128),
        (w, b, np.s_[:, 1::2], 127),
        (residual, skip, np.s_[1], -3),
        (acc, sums, np.s_[0], -1),
        (acc, sums, np.s_[1, 1:], -123_456_789),
        (table, entries, np.s_[101:140], 42),
    ]:
        asm.fill(tile[key], value)
        array[key] = value
    raw, out = asm.alloc("output", (3, n), np.int32), asm.alloc("output", (3, n))
    asm.gemm(raw, x, w, operand=acc)
    asm.alu(out, None, operand=residual, epilogue=asm.epilogue().lookup(table))
    bench.expect(raw, wrap32(a.astype(int) @ b.T + sums))
    bench.expect(out, entries[skip.astype(int) + 128])
