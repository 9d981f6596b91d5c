"""Several cores of the exported Verilog: in one job, in jobs of their own, and when one fails.

The stress rig tries the same in every cycle, and on other configs.
"""

from dataclasses import replace

import cocotb
import numpy as np
import pytest
from cocotbext.axi import AxiResp

import gemmate
from gemmate.api.result import result_of
from gemmate.devices.backend import Fault
from gemmate.graph import reference
from gemmate.program.program import APART, MODES, image_of
from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import Wait
from gemmate_hw.spec.registers import QOS, Cause
from stream_rigs import assert_outputs
from tb.bench import each
from tb.handshakes import fires
from tb.jobs import store
from tb.registers import offset_of
from tb.settings import simulated_config
from tb.stimuli import transfer
from tb.stress.banks import hogging
from tb.stress.errand import errand
from tb.stress.jobs import code_name, ending, region_name, side_by_side, tasks_of
from tb.stress.teams import awaiting, slowed
from tb.top_bench import TopBench

TIMEOUT_CYCLES = 100


class CoresBench(TopBench):
    def __init__(self, dut, **options):
        if simulated_config().cores == 1:
            pytest.skip("it needs a config with several cores")
        super().__init__(dut, **options)
        self.last = self.config.cores - 1

    def lay_out(self, *streams):
        """Map a DRAM with a job for each."""
        jobs = side_by_side(streams, self.rng)
        whole = np.concatenate([job.dram for job in jobs])
        self.dram.map(len(whole), self.rng, start=jobs[0].base)
        self.dram.bytes[:] = whole
        return jobs

    async def end_of(self, bank):
        """Wait until the bank has no job that can run. Gives its fault, if any, and clears it."""
        deadline = self.cycle + self.job_cycles
        while (status := await self.registers.fields("status", bank))["busy"] > status["fault"]:
            assert self.cycle < deadline, f"bank {bank} is still busy"
            await self.cycles(50)
        if not status["fault"]:
            return None
        index = await self.registers.read(offset_of("fault_index", bank))
        fault = Fault(**await self.registers.fields("fault", bank), index=index)
        await self.registers.flag("command", "clear", bank=bank)
        return ending(fault)

    async def ends_exactly(self, bank, job):
        assert await self.end_of(bank) is None
        found = self.dram.span(job.base, len(job.dram))
        self.scoreboard.check(f"DRAM of bank {bank}", found.tobytes(), job.golden.tobytes())

    async def good_job(self):
        """Of all the cores."""
        assert self.idle(), "the job before ended with a burst open"
        [job] = self.lay_out(errand(self.config))
        await self.registers.queue(job.descriptor)
        await self.ends_exactly(0, job)


@cocotb.test
@each("mode", MODES)
async def network(dut, mode):
    """The digits CNN on all the cores, in a batch that lets each have an image."""
    import digits_data  # scikit-learn is slow to import.

    async with CoresBench(dut) as bench:
        cores = bench.config.cores
        inputs = {"input": digits_data.held_out()[0][: cores if mode == APART else 1]}
        shapes = {name: array.shape for name, array in inputs.items()}
        program = gemmate.compile(digits_data.MODEL_PATH, bench.config, shapes=shapes, mode=mode)
        image = image_of(program)
        assert image.cores == cores
        started = image.interface.start(inputs)
        execution = await bench.execute(program, started.arrays)
        outputs = result_of(program, started, execution).outputs
        assert_outputs(outputs, reference.run(image.graph, inputs))


@cocotb.test
async def queued_jobs_of_each_size(dut):
    """Every READY waits for its VALID. Only the first bank tells of a job's end."""
    async with CoresBench(dut) as bench:
        for port in bench.ports:
            port.wary = True
        sizes = range(bench.config.cores, 0, -1)
        jobs = bench.lay_out(*(errand(bench.config, cores) for cores in sizes))
        for job in jobs:
            await bench.registers.queue(job.descriptor)
        for job in jobs:
            await bench.ends_exactly(0, job)
        for name in ("status", "irq_status", "jobs_ended"):
            assert not await bench.registers.read(offset_of(name, 1))


@cocotb.test
async def own_jobs_and_a_loan(dut):
    """Each bank has a job, and a job of all the cores follows. Each has its own bank's QoS.

    Core 1 is on a fault throughout, so its second job runs last.
    """
    async with CoresBench(dut) as bench:
        config, registers, banks = bench.config, bench.registers, range(bench.config.cores)
        *own, team = jobs = bench.lay_out(*[errand(config, 1)] * len(banks), errand(config))
        levels = {job: set() for job in jobs}

        @bench.add
        def watch_addresses():
            for port in bench.ports:
                for channel in (x for x in ("ar", "aw") if fires(port.bus, x)):
                    address, qos = (getattr(port.bus, channel + x).raw() for x in ("addr", "qos"))
                    levels[max((j for j in jobs if j.base <= address), key=jobs.index)].add(qos)

        await registers.queue(team.descriptor + 1, 1)
        for bank in banks:
            value = QOS.pack(dict.fromkeys((field.name for field in QOS.fields), 5 + bank))
            await registers.write(offset_of("qos", bank), value)
        for bank in banks:
            await registers.queue(own[bank].descriptor, bank)
        await registers.queue(team.descriptor)
        await bench.ends_exactly(0, team)
        assert not levels[own[1]]
        assert await bench.end_of(1) == (Cause.DESCRIPTOR, Stage.FETCH, 0, 0)
        for bank in banks:
            await bench.ends_exactly(bank, own[bank])
        assert list(levels.values()) == [*({5 + bank} for bank in banks), {5}]


def faulty(config, case):
    """The first instructions of a job in which a follower goes wrong, or all wait."""
    last, fill = config.cores - 1, errand(config).instructions[0]
    return {
        "token": [Wait(queue=Stage.LOAD, other=Stage.STORE, count=1, core=1)],
        "region": [store(core=last)],
        "buffer": [transfer(fill.opcode, Buffer.TABLE, 256, rows=17, core=1)],
        "deadlock": [
            awaiting(config, core, Stage.LOAD, last - core, Stage.LOAD, 1) for core in (0, last)
        ],
    }[case]


@cocotb.test
@each("case", ["token", "region", "buffer", "deadlock"])
async def fault_as_on_golden(dut, case):
    async with CoresBench(dut) as bench:
        stream = errand(bench.config)
        first = faulty(bench.config, case)
        [job] = bench.lay_out(replace(stream, instructions=[*first, *stream.instructions]))
        await bench.registers.queue(job.descriptor)
        found = await bench.end_of(0)
        assert found == ending(job.golden)
        assert (found[0], found[-1]) == (Cause[case.upper()], first[0].core)
        await bench.good_job()


@cocotb.test
@each("stage", ["FETCH", "STORE"])
async def error_in_a_follower(dut, stage):
    """It is on the first beat of its code, or on the job's very last store."""
    async with CoresBench(dut) as bench:
        [job] = bench.lay_out(stream := errand(bench.config))
        bench.dram.flaw, index = job.spans[code_name(bench.last)].start, 0
        if stage == "STORE":
            last = stream.instructions[-1]
            bench.dram.flaw = job.spans[region_name(last.region)].start + last.remote.base
            index = tasks_of(Stage.STORE, stream.instructions, bench.last) - 1
        bench.dram.error = AxiResp.SLVERR
        await bench.registers.queue(job.descriptor)
        assert await bench.end_of(0) == (Cause.SLVERR, Stage[stage], index, bench.last)
        flag = job.spans["notify"]
        assert np.array_equal(bench.dram.span(flag.start, len(flag)), job.part("notify", job.dram))
        bench.dram.flaw = None
        await bench.good_job()


@cocotb.test
async def silent_port_of_a_follower(dut):
    """The first bank's timeout holds, and that bank names the port. The job waits for it."""
    async with CoresBench(dut, stalls=False, timeout_cycles=TIMEOUT_CYCLES) as bench:
        alone = [replace(each, core=1) for each in errand(bench.config, 1).instructions]
        [job] = bench.lay_out(replace(errand(bench.config, 2), instructions=alone))
        port = bench.port_of(Stage.STORE, 1)
        port.blocked.add("b")
        await bench.registers.queue(job.descriptor)
        await bench.until(bench.pins.interrupt.raw, "the interrupt", cycles=2000)
        status = await bench.registers.fields("status")
        assert status["busy"] and status["silent"] == 1 << bench.ports.index(port)
        lent = await bench.registers.fields("status", 1)
        assert lent.pop("lent") and not any(lent.values())
        port.blocked.clear()
        assert await bench.end_of(0) == (Cause.TIMEOUT, Stage.STORE, 0, 1)
        await bench.good_job()


@cocotb.test
async def abort_spares_an_own_job(dut):
    """It comes while one follower works on a job of its own, and any others are lent."""
    async with CoresBench(dut) as bench:
        config, registers = bench.config, bench.registers
        own, team = bench.lay_out(slowed(errand(config, 1), 0, 3000), errand(config))
        await registers.queue(own.descriptor, bench.last)
        await registers.queue(team.descriptor)
        await bench.cycles(1000)
        await registers.flag("command", "abort")
        cause, _, _, core = await bench.end_of(0)
        assert (cause, core) == (Cause.ABORT, 0)
        assert (await registers.fields("status", bench.last))["busy"]
        await bench.ends_exactly(bench.last, own)
        await bench.good_job()


@cocotb.test
async def busy_neighbour(dut):
    """A core that holds up a shared port for many timeouts makes no other time out."""
    async with CoresBench(dut, stalls=False, timeout_cycles=TIMEOUT_CYCLES) as bench:
        sharers = bench.geometry.port_cores[0]
        if len(sharers) == 1:
            pytest.skip("it needs cores that share a port")
        hog, job = bench.lay_out(hogging(bench.config, 8 * TIMEOUT_CYCLES), errand(bench.config, 1))
        await bench.registers.queue(hog.descriptor, sharers[1])
        bus = bench.ports[0].bus
        await bench.until(lambda: bus.rvalid.raw() > bus.rready.raw(), "a held beat", cycles=500)
        await bench.registers.queue(job.descriptor)
        await bench.cycles(4 * TIMEOUT_CYCLES)
        assert not await bench.registers.read("port0_read_bytes"), "it was not held"
        await bench.ends_exactly(0, job)
