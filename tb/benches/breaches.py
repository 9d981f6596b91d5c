"""Tests that must fail, as the bench itself breaks a rule. ``tb/test_axi_rules.py`` runs them."""

import cocotb

from gemmate_hw.spec.geometry import Stage
from tb.jobs import good_job
from tb.top_bench import TopBench


@cocotb.test
async def data_that_nobody_asked_for(dut):
    """It comes while the driver runs a job, on the port that only stores use."""
    async with TopBench(dut) as bench:
        bench.add(lambda: bench.cycle == 200 and bench.port_of(Stage.STORE).bus.rvalid.set(1))
        await good_job(bench)


@cocotb.test
async def request_during_the_reset(dut):
    bench = TopBench(dut)

    async def ask():
        bench.pins.s_axi_control.arvalid.set(1)

    cocotb.start_soon(ask())  # It runs once the reset has begun.
    async with bench:
        pass
