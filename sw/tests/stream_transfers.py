"""Streams for loads, fills, stores and copies of awkward shapes."""

import numpy as np

from gemmate_hw.spec.memory import LINE_BYTES
from stream_models import past_one_block, wrap32

PAGE_BYTES = 4096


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


def strided_transfers(bench, asm, geometry):
    """Single bytes over more loops than an instruction has, some of them backwards."""
    data = bench.random(2, 3, 4, 2, 5)
    picked = data[:, ::-1, ::2].transpose(4, 2, 0, 3, 1)
    x, out = asm.alloc("input", picked.shape), asm.alloc("output", (picked.size,))
    asm.load(x, bench.input(data)[:, ::-1, ::2].transpose(4, 2, 0, 3, 1))
    asm.alu(out, x.reshape(-1))
    result = bench.output(picked.reshape(5, -1).T[::-1], np.int8)
    asm.store(result[::-1].transpose(), out.reshape(5, -1))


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


def page_edges(bench, asm, geometry):
    """Runs that start one beat before each line of a page, wherever the regions lie."""
    beat, lines = geometry.bus_bytes, PAGE_BYTES // LINE_BYTES
    length = min(2 * beat + 1, LINE_BYTES + beat)
    data = bench.random(PAGE_BYTES + 2 * LINE_BYTES)
    expected, first = np.zeros_like(data), LINE_BYTES - beat
    for start in range(first, first + PAGE_BYTES, LINE_BYTES):
        expected[start : start + length] = data[start : start + length]
    source, result = (
        handle[first:].window(0, length, stride=LINE_BYTES)[:lines]
        for handle in (bench.input(data), bench.output(expected, np.int8))
    )
    for line in range(0, lines, 8):
        for runs in (np.s_[line : line + 8 : 2], np.s_[line + 1 : line + 8 : 2]):
            _copy(asm, result[runs], source[runs])


def padding(bench, asm, geometry):
    """Each side alone, in rows one beat shorter than a burst, as long, and one beat longer."""
    sides = [((1, 0), (0, 0)), ((0, 1), (0, 0)), ((0, 0), (1, 0)), ((0, 0), (0, 1))]
    for beats in (-1, 0, 1):
        data = bench.random(1, geometry.burst_bytes + beats * geometry.bus_bytes)
        expected = np.concatenate([np.pad(data, s, constant_values=-77).ravel() for s in sides])
        source, result, done = bench.input(data), bench.output(expected, np.int8), 0
        for (top, bottom), (left, right) in sides:
            x = asm.alloc("input", (top + 1 + bottom, left + data.size + right))
            asm.fill(x, -77)
            asm.load(x[top : top + 1, left : left + data.size], source)
            for row in range(x.shape[0]):
                out = asm.alloc("output", x.shape[1])
                asm.alu(out, x[row])
                asm.store(result[done : done + x.shape[1]], out)
                asm.free(out)
                done += x.shape[1]
            asm.free(x)


def _copy(asm, result, source):
    x, out = asm.alloc("input", source.shape), asm.alloc("output", source.shape)
    asm.load(x, source)
    asm.alu(out, x)
    asm.store(result, out)
    asm.free(x)
    asm.free(out)
