import numpy as np

from configs import TINY
from gemmate import Assembler
from gemmate.program.program import image_of
from gemmate_hw.spec.job import fingerprint
from stream_random import random_stream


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
    assert program.disassemble().splitlines() == [
        f"; 4x4 array, fingerprint {fingerprint(TINY):#010x}, "
        f"9 instructions in {len(image_of(program).code)} bytes",
        "; region 0: constants, 64 bytes",
        "; region 1: scratch, 0 bytes",
        "; region 2: input 'a', uint8 [3, 8], 24 bytes",
        "; region 3: output 'y', int8 [3, 2], 6 bytes",
        "     0  weights#0     fill      weight@0(1024) <- 0xffff, 2 of 5 bytes  ; w",
        "",
        "; layer 'dense' (stream, 30 MACs)",
        "     1  load#0        load      input@0(5) <- region2@1(8) xor 0x8080, 3 of 5 bytes"
        "  ; x <- a",
        "     2  weights#1     load      scale@0(16) <- region0@0(9), 2 of 9 bytes",
        "     3  compute       wait      until weights#1 retires  ; load at 2",
        "     4  compute       wait      until load#0 retires  ; load at 1: x <- a",
        "     5  compute#0     gemm      output@0(1) as int8, 3 of 2 steps, lanes=2 valid=1 "
        "input@0(5,4) weight@0(0,1) scale@0(0) zero_point=-3 scaled rounding=up low=0 high=6"
        "  ; output tile <- x, w",
        "     6  store         wait      until compute#0 retires  ; gemm at 5: output tile <- x, w",
        "     7  store#0       store     region3@0 <- output@0, 1 of 6 bytes, mark"
        "  ; y <- output tile",
        "",
        "; outside any layer",
        "     8  store#1       copy      input@0(5) <- output@0(2), 3 of 2 bytes"
        "  ; x <- output tile",
    ]


def test_every_instruction_has_one_line():
    program, _ = random_stream(TINY, np.random.default_rng(0))
    rows = [line.split() for line in program.disassemble().splitlines() if line.startswith(" ")]
    assert [(int(row[0]), row[2]) for row in rows] == [
        (at, i.opcode.name.lower()) for at, i in enumerate(image_of(program).instructions)
    ]


def test_names_cannot_break_a_line_or_steer_a_terminal():
    asm, name = Assembler(TINY), "größe\n\x1b[2J\ud800"
    with asm.layer(name):
        asm.load(asm.alloc("input", 1, name=name), asm.input(name, 1, np.int8))
    text = asm.build().disassemble()
    assert text.count(r"größe\n\x1b[2J\ud800") == 4
    assert text.replace("\n", "").isprintable()
