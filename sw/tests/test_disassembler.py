import re

import numpy as np

import gemmate
from configs import TINY
from digits_data import MODEL_PATH
from gemmate import Assembler
from gemmate.program.program import image_of
from gemmate_hw.spec.job import fingerprint
from stream_random import random_stream


def lines(program):
    return [" ".join(line.split()) for line in program.disassemble().splitlines()]


def meanings(program):
    return [line.split(" ;")[0] for line in lines(program) if line[:1].isdigit()]


def test_listing():
    asm = Assembler(TINY)
    x, w = asm.alloc("input", (3, 5), name="x"), asm.alloc("weight", (2, 5), name="w")
    scale, out = asm.alloc("scale", 2), asm.alloc("output", (3, 2))
    asm.fill(w, -1)
    with asm.layer("dense", macs=30):
        asm.load(x, asm.input("a", (3, 8), np.uint8)[:, 1:6], flip_sign=True)
        asm.load(scale, asm.scales([1, 2], 3, 4))
        asm.gemm(out, x, w, zero_point=-3, epilogue=asm.epilogue(scale, "up", clamp=(0, 6)))
        asm.store(asm.output("y", (3, 2), np.int8), out)
    asm.store(x[:, :2], out)
    program = asm.build()
    assert lines(program) == [
        f"; 4x4 array, fingerprint {fingerprint(TINY):#010x}, "
        f"9 instructions in {len(image_of(program).code)} bytes",
        "; region0: constants, 64 bytes",
        "; region1: scratch, 0 bytes",
        "; region2: input 'a', uint8 [3, 8], 24 bytes",
        "; region3: output 'y', int8 [3, 2], 6 bytes",
        "0 weights#0 fill w <- -1 ; 2 of 5 bytes, weight@0(1024) <- 0xffff",
        "",
        "; layer 0 'dense' (stream, 30 MACs)",
        "1 load#0 load x <- a[0,1] ; 3 of 5 bytes, input@0(5) <- region2@1(8) xor 0x8080",
        "2 weights#1 load scale_tile <- scales ; 2 of 9 bytes, scale@0(16) <- region0@0(9)",
        "3 compute wait for 2 (weights#1) to write scale_tile ; scale bytes 0..24",
        "4 compute wait for 1 (load#0) to write x ; input bytes 0..14",
        "5 compute#0 gemm output_tile <- x * w, scale by scale_tile ; 3 of 2 steps, "
        "output@0(1) as int8, lanes=2 valid=1 input@0(5,4) weight@0(0,1) scale@0(0) "
        "zero_point=-3 rounding=up low=0 high=6",
        "6 store wait for 5 (compute#0) to write output_tile ; output bytes 0..5",
        "7 store#0 store y <- output_tile ; 1 of 6 bytes, region3@0 <- output@0, mark",
        "",
        "; outside any layer",
        "8 store#1 copy x <- output_tile ; 3 of 2 bytes, input@0(5) <- output@0(2)",
    ]


def test_a_token_names_the_tile_that_is_about_to_be_replaced(tmp_path):
    asm, rows = Assembler(TINY), TINY.input_kib * 1024 // 4
    a, sums = asm.input("a", (2, rows, 4), np.int8), asm.alloc("acc", 4, name="sums")
    for half in range(2):
        x = asm.alloc("input", (rows, 4), name="x")
        asm.load(x, a[half])
        asm.alu(sums, x, "max", op="sub", operand=sums if half else 7)
        asm.free(x)
    asm.build().save(tmp_path / "saved.gmx")
    assert meanings(gemmate.load(tmp_path / "saved.gmx")) == [
        "0 load#0 load x.0 <- a",
        "1 compute wait for 0 (load#0) to write x.0",
        "2 compute#0 alu sums <- 7 - max(x.0)",
        "3 load wait for 2 (compute#0) to read x.0 before x.1 replaces it",
        "4 load#1 load x.1 <- a[1]",
        "5 compute wait for 4 (load#1) to write x.1",
        "6 compute#1 alu sums <- sums - max(x.1)",
    ]


def test_a_weight_is_indexed_by_its_row_though_rows_lie_across_lanes():
    asm = Assembler(TINY)
    asm.fill(asm.alloc("weight", (12, 8), name="w")[8:, 3:], 0)
    assert meanings(asm.build()) == ["0 weights#0 fill w[8,3] <- 0"]


def test_a_model_is_listed_in_its_own_names():
    text = "\n".join(lines(gemmate.compile(MODEL_PATH, TINY)))
    for part in ("; layer 1 'conv2' (Conv+Add", "<- conv2.weights", "<- conv2.scales", ", add r["):
        assert part in text
    assert re.search(r"load wait for \d+ \(store#\d+\) to write conv1 ; region1 bytes", text)


def test_every_instruction_has_one_line():
    program, _ = random_stream(TINY, np.random.default_rng(0))
    rows = [line.split() for line in program.disassemble().splitlines() if line.startswith(" ")]
    assert [(int(row[0]), row[2]) for row in rows] == [
        (at, i.opcode.name.lower()) for at, i in enumerate(image_of(program).instructions)
    ]


def test_names_cannot_break_a_line_or_steer_a_terminal():
    asm, name = Assembler(TINY), "größe\n\x1b[2J\ud800"
    with asm.layer(name):
        asm.load(asm.alloc("input", 1, name=name), asm.input(name[:-1], 1, np.int8))
    text = asm.build().disassemble()
    assert text.count(r"größe\n\x1b[2J") == 4 and text.count(r"\ud800") == 2
    assert text.replace("\n", "").isprintable()
