"""Two exports in one design, which ``tb/pair_design.py`` writes. They share only the clock."""

import cocotb
import numpy as np
from cocotb.triggers import gather

from gemmate.compiler.matmul import compile_matmul
from tb.bench import start_clock
from tb.pair_design import PAIR
from tb.top_bench import TopBench


class Half(TopBench):
    def __init__(self, dut, config):
        self._config = config
        super().__init__(dut)

    def instance(self):
        return self._config, f"{self._config.module_prefix}_"


async def matmul(dut, config):
    """Gives the cycles in which the job was under way."""
    async with Half(dut, config) as bench:
        a, b = (bench.rng.integers(-128, 128, shape) for shape in ((24, 37), (37, 13)))
        job = compile_matmul(a, b, config)
        start = bench.cycle
        execution = await bench.execute(job.program, job.inputs)
        np.testing.assert_array_equal(job.product(execution.outputs), a @ b)
        return set(range(start, start + execution.cycles))


@cocotb.test
async def both_run_a_matmul_at_once(dut):
    start_clock(dut)
    left, right = await gather(*(matmul(dut, config) for config in PAIR.values()))
    assert left & right
