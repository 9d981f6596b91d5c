"""Views against numpy's, memory, layers, and the example in the docs."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from configs import TINY
from gemmate import Assembler, GemmateError, open_device
from gemmate.program.program import CONSTANTS_REGION, SCRATCH_REGION, image_of
from gemmate_hw.spec.encoding import MAX_COUNT
from gemmate_hw.spec.isa import Opcode

ROOMY = replace(TINY, input_kib=256, output_kib=256)


def run(asm, **inputs):
    program = asm.build()
    with open_device("golden", program.config) as device:
        return device.run(program, inputs).outputs


def copy_through_the_chip(asm, name, source):
    x, out = asm.alloc("input", source.shape), asm.alloc("output", source.shape)
    asm.load(x, source)
    asm.alu(out, x)
    asm.store(asm.output(name, source.shape, np.int8), out)


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/assembler.md").read_text()
    example, of_cores = re.findall(r"```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    np.testing.assert_array_equal(names["c"], names["a"].astype(int) @ names["b"].T)
    exec(of_cores, names := {})
    [tokens] = re.findall(r"```text\n(.*?)```", page, re.S)
    assert [
        line for line in tokens.splitlines() if line not in names["program"].disassemble()
    ] == []


def random_view(rng, handle, array):
    axis, shape = int(rng.integers(array.ndim)), array.shape
    size, stride, dilation = (int(n) for n in rng.integers(1, 3, 3))
    match rng.integers(6):
        case 0:
            key = (slice(None),) * axis + (
                slice(rng.integers(-3, 2), None, rng.choice([-2, 1, 2])),
            )
            return handle[key], array[key]
        case 1:
            key = (None, ..., -1) if size == 1 else (0, ..., None)
            return handle[key], array[key]
        case 2:
            order = rng.permutation(array.ndim).tolist()
            return handle.transpose(order), array.transpose(order)
        case 3:
            shape = (*shape[:axis], size, -1, *shape[axis + dilation :])
            return handle.reshape(shape), array.reshape(shape)
        case 4:
            return handle.broadcast_to(size, *shape), np.broadcast_to(array, (size, *shape))
    windows = handle.window(axis, size, stride, dilation)
    starts = np.arange(0, shape[axis] - (size - 1) * dilation, stride)
    return windows, array.take(starts[:, None] + dilation * np.arange(size), axis)


def test_views_equal_those_of_numpy():
    rng, made = np.random.default_rng(0), 0
    for _ in range(200):
        asm, data = Assembler(ROOMY), rng.integers(-128, 128, (4, 3, 6), np.int8)
        handle, array = asm.input("x", data.shape, np.int8), data
        for _ in range(5):
            with suppress(GemmateError):
                handle, array = random_view(rng, handle, array)
                made += 1
        copy_through_the_chip(asm, "y", handle)
        np.testing.assert_array_equal(run(asm, x=data)["y"], array, strict=True)
    assert made > 700


def test_a_view_as_another_type():
    asm, data = Assembler(TINY), np.arange(-3000, 3000, 1000, np.int16).reshape(2, 3)
    copy_through_the_chip(asm, "y", asm.input("x", data.shape, np.int16)[:, 1:].view(np.int8))
    np.testing.assert_array_equal(run(asm, x=data)["y"], data.view(np.int8)[:, 2:])


def test_loops_longer_than_a_count_field():
    asm, length = Assembler(ROOMY), 2 * MAX_COUNT + 8
    data = np.random.default_rng(0).integers(-128, 128, length, np.int8)
    x, total = asm.alloc("input", length), asm.alloc("output", 1, np.int32)
    asm.load(x, asm.input("x", length, np.int8)[::-1])
    asm.alu(total, x[:, None])
    asm.store(asm.output("total", 1, np.int32), total)
    asm.alu(out := asm.alloc("output", length), x)
    asm.store(asm.output("y", length, np.int8), out)
    outputs = run(asm, x=data)
    assert outputs["total"][0] == data.sum(dtype=int)
    np.testing.assert_array_equal(outputs["y"], data[::-1])


def test_contiguous_axes_make_one_run():
    asm = Assembler(TINY)
    copy_through_the_chip(asm, "y", asm.input("x", (2, 3, 2, 5, 4), np.int8))
    moves = [
        i for i in image_of(asm.build()).instructions if i.opcode in (Opcode.LOAD, Opcode.STORE)
    ]
    assert [(move.length, move.counts) for move in moves] == [(240, (1, 1, 1))] * 2


def test_constants_are_copied_and_equal_ones_shared():
    asm, data = Assembler(TINY), np.int8([1, 2, 3])
    first, second = asm.constant(data), asm.constant(data.reshape(3, 1))
    data[0] = 9
    copy_through_the_chip(asm, "first", first)
    copy_through_the_chip(asm, "second", second)
    assert [y.tolist() for y in run(asm).values()] == [[1, 2, 3], [[1], [2], [3]]]
    assert image_of(asm.build()).regions[CONSTANTS_REGION].size_bytes == 64


def test_freed_memory_joins_up_and_is_used_again():
    asm = Assembler(TINY)
    tiles = [asm.alloc("input", 1024) for _ in range(4)]
    asm.free(tiles[0])
    asm.free(tiles[2][5:])
    with pytest.raises(GemmateError, match=r"2048 of 4096 free \(at most 1024 in one piece\)"):
        asm.alloc("input", 2048)
    asm.free(tiles[1])
    assert asm.alloc("input", 3072).shape == (3072,)
    for _ in range(3):
        asm.free(asm.scratch(1024, np.int8))
    assert image_of(asm.build()).regions[SCRATCH_REGION].size_bytes == 1024


def test_a_layer_is_marked_at_its_last_store():
    asm = Assembler(TINY)
    with asm.layer("copies", macs=7):
        copy_through_the_chip(asm, "a", asm.constant(np.int8([1])))
        copy_through_the_chip(asm, "b", asm.constant(np.int8([2])))
    with asm.layer("idle"):
        pass
    image = image_of(asm.build())
    assert [i.mark for i in image.instructions if i.opcode is Opcode.STORE] == [False, True]
    assert [(x.name, x.macs, x.marks) for x in image.layers] == [("copies", 7, 1), ("idle", 0, 0)]


def test_a_built_program_does_not_change_when_the_assembler_goes_on():
    asm = Assembler(TINY)
    copy_through_the_chip(asm, "a", asm.constant(np.int8([1])))
    first = asm.build()
    text = first.disassemble()
    copy_through_the_chip(asm, "b", asm.constant(np.int8([2])))
    assert (first.disassemble(), list(run(asm))) == (text, ["a", "b"])


def test_the_listing_names_the_operand_of_the_alu():
    asm = Assembler(TINY)
    asm.fill(sums := asm.alloc("acc", 4, name="sums"), 1)
    asm.alu(asm.alloc("output", 4, name="out"), None, op="max", operand=sums)
    assert "out <- max(0, sums)" in asm.build().disassemble()
