"""Faults that other accelerators have shipped with, where timing decides: each at its smallest.

``sw/tests/test_field_faults.py`` has those where it does not.
"""

from itertools import chain, cycle, repeat

import cocotb
import numpy as np
import pytest

from gemmate.devices.backend import Fault
from gemmate.program.assembler import Assembler
from gemmate.program.elements import elements_of
from gemmate.program.program import image_of
from gemmate_hw.spec.geometry import Stage, memory_port_name
from tb.bench import each
from tb.handshakes import fires
from tb.jobs import good_job, short_job
from tb.memory import PAGE_BYTES
from tb.top_bench import TopBench

TIMEOUT_CYCLES = 100


def copy_job(bench, count, *, sums=False):
    """One load and one store of random activations, or of sums: the program and its inputs."""
    elements, asm = elements_of(bench.config), Assembler(bench.config)
    dtype = elements.sum if sums else elements.activation
    low, high = (-(1 << 31), (1 << 31) - 1) if sums else elements.levels
    values = bench.rng.integers(low, high, count, endpoint=True).astype(dtype)
    tile, out = asm.alloc("acc" if sums else "input", count), asm.alloc("output", count, dtype)
    asm.load(tile, asm.input("x", count, dtype))
    if sums:
        asm.alu(out, None, operand=tile)
    else:
        asm.alu(out, tile)
    asm.store(asm.output("y", count, dtype), out)
    return asm.build(), {"x": values}


async def copy(bench, count, *, sums=False):
    program, inputs = copy_job(bench, count, sums=sums)
    np.testing.assert_array_equal((await bench.execute(program, inputs)).outputs["y"], inputs["x"])


def record_waits(bench, bus, channel):
    """A list that gains, at each handshake, the cycles for which its offer had waited."""
    waits, waited, valid = [], 0, getattr(bus, f"{channel}valid")

    @bench.add
    def record():
        nonlocal waited
        if fires(bus, channel):
            waits.append(waited)
            waited = 0
        else:
            waited += valid.raw()

    return waits


@cocotb.test
async def stale_done_flag(dut):
    """The first job's end does not pass for that of the second, which is slow to load."""
    async with TopBench(dut, stalls=False) as bench:
        registers = bench.registers
        reads, writes = bench.port_of(Stage.LOAD), bench.port_of(Stage.STORE)
        layouts = bench.place([copy_job(bench, 1), copy_job(bench, 1)])
        jobs = [layout.descriptor_address for layout in layouts]
        expected = bench.predict(*jobs)

        async def poll(cycles):
            """Whether either register says, within so many cycles, that both jobs have ended."""
            end = bench.cycle + cycles
            while bench.cycle < end:
                busy = (await registers.fields("status"))["busy"]
                if await registers.read("jobs_ended") == len(jobs) or not busy:
                    return True
            return False

        for address in jobs:
            await registers.queue(address)
        await bench.until(bench.pins.interrupt.raw, "the first job's end", cycles=2000)
        reads.blocked.add("r")
        writes.blocked.add("b")
        assert not await poll(500), "done before the load"
        reads.blocked.remove("r")
        assert not await poll(500), "done before the write's response"
        assert writes.traffic.open["aw"] == 1 and writes.traffic.whole_writes == len(jobs)
        writes.blocked.remove("b")
        assert await poll(100), "not done after it"
        bench.check_dram(expected)


@cocotb.test
async def back_pressure_inside_an_element(dut):
    """Each element takes two beats, and the second waits for 3 cycles.

    Where the bus is as wide as a sum or wider, the element is a vector of sums.
    """
    async with TopBench(dut, stalls=False) as bench:
        port, geometry, elements = bench.port_of(Stage.STORE), bench.geometry, 2
        waits = record_waits(bench, port.bus, "w")

        def until_the_data_wait():
            while not port.bus.wvalid.raw():
                yield True

        pattern = cycle([False, True, True, True, False])
        port.stalls["w"] = chain(until_the_data_wait(), repeat(True, 10), pattern)
        await copy(bench, elements * 2 * geometry.bus_bytes // geometry.sum_bytes, sums=True)
        assert waits[1:] == [3, 0, 3]


@cocotb.test
async def page_edge(dut):
    """A tensor starts one beat before a page's edge, both where it is read and where written."""
    async with TopBench(dut) as bench:
        beat = bench.geometry.bus_bytes
        program, inputs = copy_job(bench, 3 * beat // bench.geometry.element_bytes)
        [layout] = bench.place([(program, inputs)], spare_pages=3)
        source, result = (bench.dram.end - pages * PAGE_BYTES - beat for pages in (1, 2))
        kinds = [region.kind for region in image_of(program).regions]
        for kind, address in (("input", source), ("output", result)):
            bench.move_region(layout, kinds.index(kind), address, 3 * beat)
        bench.dram.put(source, inputs["x"].tobytes())
        expected = bench.predict(layout.descriptor_address)
        await bench.drive(layout.descriptor_address)
        bench.check_dram(expected)
        assert bench.dram.span(result, 3 * beat).tobytes() == inputs["x"].tobytes()
        for stage, channel, start in ((Stage.LOAD, "ar", source), (Stage.STORE, "aw", result)):
            bursts = [b for b in bench.port_of(stage).traffic.bursts[channel] if b.start >= start]
            assert bursts == [range(start, start + beat), range(start + beat, start + 3 * beat)]


@cocotb.test
async def shortest_transfer(dut):
    """One element goes in and out, and every channel is slow."""
    async with TopBench(dut) as bench:
        for port in bench.ports:
            port.wary = True
            for channel in port.stalls:
                lead = repeat(True, bench.random.randrange(6))
                port.stalls[channel] = chain(lead, cycle([True] * 5 + [False]))
        stages = {"ar": Stage.LOAD, "aw": Stage.STORE, "w": Stage.STORE}
        waits = [record_waits(bench, bench.port_of(s).bus, name) for name, s in stages.items()]
        await copy(bench, 1)
        assert all(some and min(some) > 0 for some in waits)


@cocotb.test
@each("case", ["fetch_ar", "fetch_r", "load_ar", "load_r", "store_aw", "store_w", "store_b"])
async def silent_memory(dut, case):
    """One channel stops. The error names its port, and once that answers the next job is exact."""
    async with TopBench(dut, stalls=False, timeout_cycles=TIMEOUT_CYCLES) as bench:
        stage, channel = case.split("_")
        port = bench.port_of(Stage[stage.upper()])
        name = memory_port_name(bench.ports.index(port))
        [layout] = bench.place([short_job(bench)[:2]])
        port.blocked.add(channel)
        job = cocotb.start_soon(_timeout_of(bench, layout.descriptor_address))
        request = port.bus.awvalid if stage == "store" else port.bus.arvalid
        await bench.until(request.raw, "a burst", cycles=5000)
        await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=4 * TIMEOUT_CYCLES)
        timeout = await job
        assert timeout.ports == (name,) and str(timeout).endswith(f"does not answer ({name})")
        assert bench.port_of(timeout.stage) is port and not port.idle
        port.blocked.clear()
        await good_job(bench)


async def _timeout_of(bench, descriptor):
    with pytest.raises(Fault) as caught:
        await bench.drive(descriptor)
    return caught.value
