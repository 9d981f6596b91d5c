"""Both load stages, each on a reader, against the golden device."""

from dataclasses import replace

import cocotb
from cocotbext.axi import AxiResp

from gemmate_hw.core.runs import buffers_of
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import Opcode, Pattern
from gemmate_hw.spec.registers import Cause
from tb import stimuli
from tb.bench import Bench, each, with_and_without_stalls
from tb.follower import Follower, moved_bytes
from tb.memory import PAGE_BYTES
from tb.stimuli import transfer

both_stages = each("block", ["load", "weights"])


def buffers(block):
    return buffers_of(Stage[block.upper()])


async def run(bench, block, regions, tasks, *, doomed=()):
    """``tasks`` must run as on the golden device. Nothing of the ``doomed`` may be written."""
    pins = bench.pins
    job = stimuli.golden_job(bench, regions)
    follower = Follower(bench, stimuli.primed_core(bench), tasks, job)
    port = bench.memory_port(pins.bus)
    stimuli.serve_regions(pins.region, regions)
    bench.source(pins.i, stimuli.payloads(bench, [*tasks, *doomed]))
    for buffer in buffers(block):
        follower.take_writes(getattr(pins, buffer.name.lower()), buffer, stalls=True)
    follower.watch(pins.retire)
    cycles = 1000 + 20 * sum(map(moved_bytes, tasks))
    await bench.until(follower.finished, "the last instruction", cycles=cycles)
    if not doomed:
        assert (pins.range_fault.get().cause, pins.bus_fault.get()) == (Cause.NONE, Cause.NONE)
    return port.traffic


@cocotb.test
@both_stages
@with_and_without_stalls
async def random_patterns(dut, block, stalls):
    async with Bench(dut, block, stalls=stalls) as bench:
        queue = Stage[block.upper()]
        tasks, sizes = stimuli.random_tasks(bench, 30, lambda task: task.queue is queue)
        await run(bench, block, stimuli.map_regions(bench, sizes), tasks)


@cocotb.test
@both_stages
async def page_edges(dut, block):
    async with Bench(dut, block) as bench:
        tasks = []
        for offset, length in stimuli.near_page_edges(bench):
            buffer = bench.random.choice(buffers(block))
            local = bench.random.randint(0, bench.geometry.size_bytes[buffer] - length)
            tasks.append(transfer(Opcode.LOAD, buffer, length, local=local, remote=offset))
        regions = stimuli.map_regions(bench, [offset + length], aligned=True)
        await run(bench, block, regions, tasks)


@cocotb.test
async def adjacent_runs_share_bursts(dut):
    """Even runs of one byte, of which a whole burst must wait inside the stage."""
    async with Bench(dut, "load") as bench:
        size = bench.geometry.burst_bytes
        lengths = (1, 2, size // 4)
        tasks = [transfer(Opcode.LOAD, buffers("load")[0], n, rows=size // n) for n in lengths]
        traffic = await run(bench, "load", stimuli.map_regions(bench, [size], aligned=True), tasks)
        assert len(traffic.bursts["ar"]) == len(tasks)
        assert traffic.beat_bytes["read"] == len(tasks) * size


@cocotb.test
@both_stages
@each("case", ["past_region", "before_region", "past_buffer", "fill_past_buffer", "empty_region"])
async def range_fault(dut, block, case):
    """A run that just fits passes. One byte on, the stage stops."""
    async with Bench(dut, block) as bench:
        buffer = bench.random.choice(buffers(block))
        local, remote = bench.geometry.size_bytes[buffer] - 9, 300
        fits = transfer(Opcode.LOAD, buffer, 9, local=local, remote=remote)
        past = Pattern(local + 1, (0, 0, 0))
        doomed, cause = {
            "past_region": (replace(fits, remote=Pattern(remote + 1, (0, 0, 0))), Cause.REGION),
            "before_region": (replace(fits, remote=Pattern(2**32 - 1, (0, 0, 0))), Cause.REGION),
            "empty_region": (transfer(Opcode.LOAD, buffer, 1, region=1), Cause.REGION),
            "past_buffer": (replace(fits, local=past), Cause.BUFFER),
            "fill_past_buffer": (replace(fits, opcode=Opcode.FILL, local=past), Cause.BUFFER),
        }[case]
        regions = stimuli.map_regions(bench, [remote + 9, 0])
        await run(bench, block, regions, [fits, fits], doomed=[doomed, fits])
        fault = bench.pins.range_fault
        await bench.until(lambda: fault.get().cause, "the fault", cycles=500)
        await bench.cycles(100)
        assert (fault.get().cause, fault.get().index) == (cause, 2)


@cocotb.test
@each("error", ["SLVERR", "DECERR"])
async def bus_fault(dut, error):
    async with Bench(dut, "load") as bench:
        bench.dram.map(PAGE_BYTES, bench.rng)
        bench.dram.error = AxiResp[error]
        good = transfer(Opcode.LOAD, buffers("load")[0], 50, remote=PAGE_BYTES - 50)
        unmapped = replace(good, remote=Pattern(PAGE_BYTES, (0, 0, 0)))
        regions = [(bench.dram.start, 2 * PAGE_BYTES)]
        await run(bench, "load", regions, [good], doomed=[unmapped, good])
        await bench.until(bench.pins.bus_fault.raw, "the fault", cycles=500)
        await bench.cycles(100)
        assert bench.pins.bus_fault.get() == Cause[error]
