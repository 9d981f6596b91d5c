"""Whole jobs on the exported Verilog: random streams, the job queue, faults and recovery."""

from dataclasses import replace
from itertools import pairwise

import cocotb
import pytest
from cocotbext.axi import AxiResp

from gemmate.devices.backend import Fault
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import Buffer, Geometry, Stage, memory_port_name
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Target, Wait
from gemmate_hw.spec.registers import QOS, Cause
from stream_random import random_stream
from tb.bench import each, with_and_without_stalls
from tb.jobs import SPARE, after, good_job, load, raw_program, short_job, store
from tb.settings import simulated_config
from tb.stimuli import transfer
from tb.top_bench import TopBench


@cocotb.test
@with_and_without_stalls
async def random_instructions(dut, stalls):
    async with TopBench(dut, stalls=stalls) as bench:
        await bench.execute(*random_stream(bench.config, bench.rng, 40, bench.config.cores))


@cocotb.test
async def highest_addresses(dut):
    async with TopBench(dut) as bench:
        await good_job(bench, topmost=True, notify=True)


@cocotb.test
async def queued_jobs(dut):
    """Each job's closing write comes after all its other writes, and before the next job's."""
    async with TopBench(dut) as bench:
        names = ("round_trip", "extreme_products", "add_and_look_up", "round_trip")
        layouts = bench.place([short_job(bench, name)[:2] for name in names], notify=True)
        jobs = [layout.descriptor_address for layout in layouts]
        states = [bench.predict(*jobs[: count + 1]) for count in range(len(jobs))]
        flags = [bench.dram.span(address, WORD_BYTES).view("<u4") for address in bench.flags]
        closed = bench.scoreboard.expect("DRAM at a closing write", list(states))

        @bench.add
        def watch_flags():
            if flags and flags[0][0] == len(jobs) - len(flags) + 1:
                del flags[0]
                closed(bench.dram.bytes.tobytes())

        for address in jobs:
            await bench.registers.queue(address)
        deadline = bench.cycle + bench.job_cycles
        while (ended := await bench.registers.read("jobs_ended")) < len(jobs):
            assert ended <= len(jobs) - len(flags), "a job ended before its closing write"
            assert bench.cycle < deadline, f"only {ended} jobs ended"
        bench.check_dram(states[-1])
        assert not any((await bench.registers.fields("status")).values())


@cocotb.test
async def qos_of_each_port(dut):
    """Every address of a job has the levels that it started with, whatever is written meanwhile."""
    async with TopBench(dut) as bench:
        buses = [getattr(bench.pins, memory_port_name(at)) for at in range(len(bench.ports))]
        seen = set()

        @bench.add
        def watch_addresses():
            for at, bus in enumerate(buses):
                for valid, qos in ((bus.arvalid, bus.arqos), (bus.awvalid, bus.awqos)):
                    if valid.raw():
                        seen.add((at, qos.get()))

        async def write(levels):
            value = QOS.pack({field.name: x for field, x in zip(QOS.fields, levels, strict=True)})
            await bench.registers.write("qos", value)
            assert await bench.registers.read("qos") == value

        rounds = [(0, 0, 0, 0), (5, 10, 15, 6), (10, 5, 3, 9), (0, 0, 0, 0)]
        for levels, following in pairwise(rounds):
            [layout] = bench.place([short_job(bench, "round_trip")[:2]])
            seen.clear()
            await bench.registers.flag("irq_status", "done")
            await bench.registers.queue(layout.descriptor_address)
            await bench.until(lambda: seen, "the first address", cycles=100)
            await write(following)
            assert not bench.pins.interrupt.get()
            await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=bench.job_cycles)
            assert seen <= set(enumerate(levels))
            assert {*map(bench.geometry.port_of, (Stage.LOAD, Stage.STORE))} <= dict(seen).keys()


@cocotb.test
@each("last_write", ["store", "notify"])
async def ends_after_its_last_response(dut, last_write):
    """While a write response is held back, no earlier job's end passes for this one's."""
    async with TopBench(dut) as bench:
        await good_job(bench)
        program, inputs, _ = short_job(bench, "round_trip")
        if last_write == "notify":
            program = Program(replace(image_of(program), code=b""))
        [layout] = bench.place([(program, inputs)], notify=last_write == "notify")
        expected = bench.predict(layout.descriptor_address)
        await bench.registers.flag("irq_status", "done")
        for port in bench.ports:
            port.blocked.add("b")
        await bench.registers.queue(layout.descriptor_address)
        await bench.until(
            lambda: any(port.traffic.open["aw"] for port in bench.ports),
            "a write",
            cycles=bench.job_cycles,
        )
        await bench.cycles(1000)
        assert await bench.registers.read("jobs_ended") == 1 and not bench.pins.interrupt.get()
        for port in bench.ports:
            port.blocked.clear()
        await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=bench.job_cycles)
        bench.check_dram(expected)


@cocotb.test
async def read_waits_for_the_write_response(dut):
    """AXI does not order a read after a write, so a load that depends on a store must wait."""
    async with TopBench(dut, stalls=False) as bench:
        stream = [store(), after(Stage.LOAD, Stage.STORE), load(Buffer.INPUT)]
        [layout] = bench.place([(raw_program(bench, stream), {})])
        bench.move_region(layout, SPARE, shared := bench.dram.end - 8, 8)
        writes, reads = bench.port_of(Stage.STORE), bench.port_of(Stage.LOAD).traffic.bursts["ar"]
        writes.blocked.add("b")
        await bench.registers.queue(layout.descriptor_address)
        await bench.until(lambda: writes.traffic.whole_writes, "the write", cycles=2000)
        await bench.cycles(200)
        assert not any(shared in burst for burst in reads)
        writes.blocked.clear()
        await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=500)
        assert any(shared in burst for burst in reads)


@cocotb.test
@with_and_without_stalls
async def readies_wait_for_valids(dut, stalls):
    """A VALID that waited for its READY, or a WVALID for AWREADY, would hang here."""
    async with TopBench(dut, stalls=stalls) as bench:
        for port in (*bench.ports, bench.registers):
            port.wary = True
        await bench.cycles(5)
        readies = [
            getattr(port.bus, f"{c}ready") for port in bench.ports for c in ("ar", "aw", "w")
        ]
        readies += [bench.pins.s_axi_control.bready, bench.pins.s_axi_control.rready]
        assert not any(ready.get() for ready in readies)
        await good_job(bench, notify=True)
        await bench.cycles(5)
        assert not any(ready.get() for ready in readies)


@cocotb.test
@each("error", ["SLVERR", "DECERR"])
@each("beat", ["first", "middle", "last"])
async def error_on_one_beat(dut, error, beat):
    """The burst is taken to its end, and no later load retires."""
    async with TopBench(dut, stalls=False) as bench:
        size = min(bench.geometry.burst_bytes, 4 * bench.geometry.bus_bytes)
        stream = [load(Buffer.INPUT, size, remote=offset) for offset in (0, size, 0)]
        [layout] = bench.place([(raw_program(bench, stream), {})], spare_pages=1)
        bench.move_region(layout, SPARE, base := bench.dram.end - 2 * size, 2 * size)
        bench.dram.flaw = base + size + {"first": 0, "middle": size // 2, "last": size - 1}[beat]
        bench.dram.error = AxiResp[error]
        with pytest.raises(Fault) as fault:
            await bench.drive(layout.descriptor_address)
        assert fault.value.args == (Cause[error], Stage.LOAD, 1) and bench.idle()


def misfit(geometry):
    """Too many lanes where the field can hold that, which takes a wide array; else inputs."""
    lanes = geometry.lanewise_lanes + 1
    return alu(lanes=lanes) if lanes <= geometry.config.block_out else alu(valid=2)


def alu(**fields):
    places = {"input": Pattern(0, (0,) * 6), "dest": Pattern(0, (0, 0, 0)), "target": Target.RAW}
    task = Compute(opcode=Opcode.ALU, counts=(1, 1, 2, 1, 1, 1), lanes=1, valid=1, **places)
    return replace(task, **fields)


FAULTS = {
    "illegal": (None, Cause.ILLEGAL),
    "illegal_field": (misfit(Geometry(simulated_config())), Cause.ILLEGAL),
    "token": (Wait(queue=Stage.LOAD, other=Stage.STORE, count=10_000), Cause.TOKEN),
    "load_region": (load(Buffer.INPUT, remote=1), Cause.REGION),
    "store_region": (store(remote=1), Cause.REGION),
    "weights_buffer": (transfer(Opcode.FILL, Buffer.TABLE, 256, rows=17), Cause.BUFFER),
    "compute_buffer": (alu(dest=Pattern(0, (0, 0, -1))), Cause.BUFFER),
    "load_decerr": (load(Buffer.RESIDUAL), Cause.DECERR),
    "weights_slverr": (load(Buffer.WEIGHT), Cause.SLVERR),
    "store_slverr": (store(), Cause.SLVERR),
}
"""An instruction, or a zero word, and its fault if the spare region is 8 unmapped bytes."""


@cocotb.test
@each("case", FAULTS)
async def fault_then_good_job(dut, case):
    """A fault is named, makes no closing write, and leaves nothing behind."""
    async with TopBench(dut) as bench:
        program, inputs, _ = short_job(bench)
        image, (bad, cause) = image_of(program), FAULTS[case]
        tail = encoding_of(bench.config).encode([bad]) if bad else bytes(WORD_BYTES)
        spoilt = Program(replace(image, code=image.code + tail + image.code))
        [layout] = bench.place([(spoilt, inputs)], notify=True)
        bench.move_region(layout, SPARE, bench.dram.end, 8)
        bench.dram.error = AxiResp.SLVERR if cause is Cause.SLVERR else AxiResp.DECERR
        flag = bench.dram.span(bench.flags[0], WORD_BYTES)
        unwritten = flag.tobytes()

        stage, earlier = Stage.FETCH, image.instructions
        if cause not in (Cause.ILLEGAL, Cause.TOKEN):
            stage = bad.queue
            earlier = [i for i in earlier if i.queue is stage and not isinstance(i, Wait)]
        with pytest.raises(Fault) as fault:
            await bench.drive(layout.descriptor_address)
        assert fault.value.args == (cause, stage, len(earlier))
        assert flag.tobytes() == unwritten and bench.idle()
        await good_job(bench)


@cocotb.test
@each("during", ["ar", "aw"])
async def abort_then_good_job(dut, during):
    """The abort comes while bursts are open, and the job ends only after them."""
    async with TopBench(dut) as bench:
        registers, ports = bench.registers, bench.ports
        [layout] = bench.place([short_job(bench)[:2]])
        await registers.queue(layout.descriptor_address)
        if during == "ar":
            earlier = bench.random.randrange(4)

            def asked():
                return sum(len(port.traffic.bursts["ar"]) for port in ports) > earlier

            await bench.until(asked, "a read", cycles=bench.job_cycles)
        for port in ports:
            port.blocked.add("r" if during == "ar" else "w")
        await bench.until(
            lambda: any(port.traffic.open[during] for port in ports) and bench.cycle % 50 == 0,
            "an open burst",
            cycles=bench.job_cycles,
        )
        await registers.flag("command", "abort")
        await bench.cycles(100)
        assert await registers.read("jobs_ended") == 0
        for port in ports:
            port.blocked.clear()
        await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=10_000)
        assert bench.idle(), "the job ended with a burst open"
        assert (await registers.fields("fault"))["cause"] is Cause.ABORT
        await good_job(bench)
