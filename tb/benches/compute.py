"""The compute stage as a whole, on models of its buffers, against the golden device."""

import math
from dataclasses import replace

import cocotb

from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Source, Target
from tb import stimuli
from tb.bench import Bench, with_and_without_stalls
from tb.follower import Follower


def steps(tasks):
    return sum(math.prod(task.counts) for task in tasks)


def gemm(bench, counts, **fields):
    config = bench.config
    task = Compute(
        opcode=Opcode.GEMM,
        counts=counts,
        lanes=config.block_out,
        valid=config.block_in,
        input=Pattern(bench.random.randrange(64), tuple(int(count > 1) for count in counts)),
        dest=Pattern(0, (0, 0, 0)),
        target=Target.ACC,
        low=-8,
        high=7,
    )
    return replace(task, **fields)


async def run(bench, tasks):
    pins = bench.pins
    follower = Follower(bench, stimuli.primed_core(bench), tasks)
    bench.source(pins.i, stimuli.payloads(bench, tasks))
    for buffer in (Buffer.INPUT, Buffer.WEIGHT, Buffer.ACC, Buffer.RESIDUAL, Buffer.SCALE):
        bench.add(follower.models[buffer].reader(getattr(pins, buffer.name.lower())))
    for port in pins.table:
        bench.add(follower.models[Buffer.TABLE].reader(port))
    follower.take_writes(pins.acc_write, Buffer.ACC, stalls=False)
    follower.take_writes(pins.output_write, Buffer.OUTPUT, stalls=False)
    follower.take_writes(pins.raw_write, Buffer.OUTPUT, stalls=False)
    follower.watch(pins.retire)

    @bench.add
    def one_output_write():
        assert not (pins.raw_write.valid.raw() and pins.output_write.valid.raw()), "writes collide"

    await bench.until(follower.finished, "the last instruction", cycles=1000 + 100 * steps(tasks))


@cocotb.test
@with_and_without_stalls
async def random_instructions(dut, stalls):
    async with Bench(dut, "compute", stalls=stalls) as bench:
        tasks, _ = stimuli.random_tasks(
            bench, 80, lambda task: isinstance(task, Compute) and steps([task]) <= 100
        )
        await run(bench, tasks)


@cocotb.test
async def accumulator_hazard(dut):
    """Sums into one address, at each distance, inside an instruction and across two."""
    async with Bench(dut, "compute", stalls=False) as bench:
        tasks = [
            gemm(bench, (1, 1, points, 1, 1, distance), source=Source.ACC, lanes=lanes)
            for distance in range(1, 10)
            for lanes in (1, bench.config.block_out)
            for points in (3, 1, 1)
        ]
        await run(bench, tasks)


@cocotb.test
async def raw_after_epilogue(dut):
    """A raw sum takes the shorter path, and must still land after an earlier activation."""
    async with Bench(dut, "compute", stalls=False) as bench:
        tasks = [
            gemm(bench, (1, 1, 1, 1, 1, distance), target=target)
            for distance in range(1, 24)
            for target in (Target.EPILOGUE, Target.RAW)
        ]
        await run(bench, tasks)


@cocotb.test
async def full_rate(dut):
    """One step a cycle, with no gap between reductions or between instructions."""
    async with Bench(dut, "compute", stalls=False) as bench:
        slices = bench.config.block_out // bench.geometry.slice_lanes
        tasks = [gemm(bench, (1, 2, 2, 1, 1, slices), target=Target.EPILOGUE) for _ in range(10)]
        retired_at = []
        bench.add(lambda: bench.pins.retire.raw() and retired_at.append(bench.cycle))
        await run(bench, tasks)
        assert retired_at[-1] - retired_at[0] == steps(tasks[1:])
