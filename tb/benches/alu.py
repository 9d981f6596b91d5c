"""One ALU lane against ``spec.arithmetic``, with a new operation in every cycle."""

from itertools import product

import cocotb
import numpy as np

from gemmate_hw.spec.arithmetic import ALU_FACTOR_BITS, ALU_OPS, AluOp, signed_range, wrap
from gemmate_hw.spec.timing import ALU_CYCLES
from tb.bench import Bench
from tb.pins import set_each


async def run(bench, cases):
    pins, bits = bench.pins, bench.geometry.sum_bits
    bench.random.shuffle(cases)
    await bench.pipeline(
        [(case, wrap(int(ALU_OPS[case[0]][1](*np.int64(case[1:]))), bits)) for case in cases],
        drive=lambda case: set_each([pins.op, pins.value, pins.operand], case),
        sample=pins.result.get,
        latency=ALU_CYCLES,
    )


@cocotb.test
async def extremes(dut):
    async with Bench(dut, "alu") as bench:
        low, high = signed_range(ALU_FACTOR_BITS)
        values = [*signed_range(bench.geometry.sum_bits), low - 1, low, high, high + 1]
        values += [-1, 0, 1, 31, 32]
        await run(bench, list(product(AluOp, values, values)))


@cocotb.test
async def random_operands(dut):
    async with Bench(dut, "alu") as bench:
        bits = bench.geometry.sum_bits
        await run(bench, [(op, bench.number(bits), bench.number(bits)) for op in 300 * [*AluOp]])
