"""The store stage on the AXI writer, against the golden device."""

from dataclasses import replace
from itertools import accumulate

import cocotb
from cocotbext.axi import AxiResp

from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import Opcode
from gemmate_hw.spec.memory import PORT_BURSTS
from gemmate_hw.spec.registers import Cause
from tb import stimuli
from tb.bench import Bench, each, with_and_without_stalls
from tb.follower import Follower, moved_bytes
from tb.handshakes import fires
from tb.memory import PAGE_BYTES


def store(length, opcode=Opcode.STORE, **fields):
    return stimuli.transfer(opcode, Buffer.OUTPUT, length, **fields)


class Run:
    """``tasks`` must run as on the golden device. None of the ``doomed`` may retire."""

    def __init__(self, bench, regions, tasks, *, doomed=()):
        self.bench, pins = bench, bench.pins
        self.job = stimuli.golden_job(bench, regions)
        self.follower = Follower(bench, stimuli.primed_core(bench), tasks, self.job)
        self.port = bench.memory_port(pins.bus)
        stimuli.serve_regions(pins.region, regions)
        bench.source(pins.i, stimuli.payloads(bench, [*tasks, *doomed]))
        bench.add(self.follower.models[Buffer.OUTPUT].reader(pins.output))
        self.follower.take_writes(pins.input, Buffer.INPUT, stalls=False)
        self._owed = [*accumulate(moved_bytes(t) * (t.opcode is Opcode.STORE) for t in tasks)]
        self._marks = [task.mark for task in tasks]
        self._cycles = 1000 + 20 * sum(map(moved_bytes, tasks))
        self.follower.watch(pins.retire)
        bench.add(self._check_retirement)

    def _check_retirement(self):
        pins, index = self.bench.pins, self.follower.retired - 1
        if pins.retire.raw():
            answered = self.port.traffic.answered_bytes
            assert answered >= self._owed[index], f"store {index} retired before its response"
            self.bench.scoreboard.check(f"mark {index}", pins.mark.raw(), self._marks[index])
        else:
            assert not pins.mark.raw(), "a mark with no instruction retiring"

    async def finish(self):
        bench = self.bench
        await bench.until(self.follower.finished, "the last instruction", cycles=self._cycles)
        await bench.cycles(200)
        bench.scoreboard.check("DRAM", bench.dram.bytes.tobytes(), self.job.dram.tobytes())


@cocotb.test
@with_and_without_stalls
async def random_patterns(dut, stalls):
    async with Bench(dut, "store", stalls=stalls) as bench:
        tasks, sizes = stimuli.random_tasks(bench, 40, lambda task: task.queue is Stage.STORE)
        await Run(bench, stimuli.map_regions(bench, sizes), tasks).finish()


@cocotb.test
async def page_edges(dut):
    async with Bench(dut, "store") as bench:
        tasks = []
        for offset, length in stimuli.near_page_edges(bench):
            local = bench.random.randint(0, bench.geometry.size_bytes[Buffer.OUTPUT] - length)
            tasks.append(store(length, local=local, remote=offset, mark=length % 2 == 0))
        regions = stimuli.map_regions(bench, [offset + length], aligned=True)
        await Run(bench, regions, tasks).finish()


@cocotb.test
async def adjacent_runs_share_bursts(dut):
    async with Bench(dut, "store") as bench:
        size = bench.geometry.burst_bytes
        tasks = [store(length, rows=size // length) for length in (1, 2, size // 4)]
        run = Run(bench, stimuli.map_regions(bench, [size], aligned=True), tasks)
        await run.finish()
        assert len(run.port.traffic.bursts["aw"]) == len(tasks)
        assert run.port.traffic.beat_bytes["write"] == len(tasks) * size


@cocotb.test
@each("channel", ["aw", "w", "b"])
async def one_channel_blocked(dut, channel):
    """Everything behind the channel fills up, and nothing is lost. No channel waits for another."""
    async with Bench(dut, "store", stalls=False) as bench:
        size = bench.geometry.burst_bytes
        tasks = [store(size, remote=index * size) for index in range(3 * PORT_BURSTS)]
        run = Run(bench, stimuli.map_regions(bench, [len(tasks) * size], aligned=True), tasks)
        run.port.blocked.add(channel)
        await bench.cycles(600)
        traffic = run.port.traffic
        assert not run.follower.retired and bench.pins.waiting.get()
        assert traffic.bursts["aw"] or channel == "aw"
        assert traffic.beat_bytes["write"] or channel == "w"
        assert traffic.open["aw"] == PORT_BURSTS or channel != "b"
        run.port.blocked.clear()
        await run.finish()


@cocotb.test
async def waiting(dut):
    """It is high in each cycle in which a burst is open and the slave does nothing."""
    async with Bench(dut, "store") as bench:
        tasks = [store(40, remote=50 * index) for index in range(12)]
        run = Run(bench, stimuli.map_regions(bench, [50 * len(tasks)]), tasks)
        bus, seen = bench.pins.bus, set()

        @bench.add
        def check():
            heard = fires(bus, "aw") or fires(bus, "w") or bus.bvalid.raw()
            seen.add(waits := bench.pins.waiting.get())
            assert waits == (not run.port.idle and not heard)

        await run.finish()
        assert seen == {0, 1}


@cocotb.test
@cocotb.parametrize(attempt=range(4))
async def halt(dut, attempt):
    """Open bursts end, and no other starts. Without the halt, the stores go on."""
    async with Bench(dut, "store") as bench:
        tasks = [store(100, local=index, remote=101 * index) for index in range(24)]
        run = Run(bench, stimuli.map_regions(bench, [101 * len(tasks)]), tasks)
        traffic = run.port.traffic
        await bench.until(lambda: len(traffic.bursts["aw"]) > attempt, "a burst", cycles=2000)
        bench.pins.halt.set(1)
        await bench.cycles(1)
        bursts = traffic.offered_bursts("aw")
        await bench.until(bench.pins.quiet.raw, "`quiet`", cycles=5000)
        assert run.port.idle
        await bench.cycles(100)
        assert run.port.idle and len(traffic.bursts["aw"]) == bursts and not run.follower.finished()
        bench.pins.halt.set(0)
        await run.finish()


@cocotb.test
@each("case", ["past_region", "past_buffer", "copy_past_input"])
async def range_fault(dut, case):
    """A run that just fits passes. One byte on, the stage stops and writes nothing."""
    async with Bench(dut, "store") as bench:
        sizes = bench.geometry.size_bytes
        local, inner = sizes[Buffer.OUTPUT] - 9, sizes[Buffer.INPUT] - 9
        fitting = [store(9, local=local, remote=300), store(9, Opcode.COPY, remote=inner)]
        doomed, cause = {
            "past_region": (store(9, remote=301), Cause.REGION),
            "past_buffer": (store(9, local=local + 1), Cause.BUFFER),
            "copy_past_input": (store(9, Opcode.COPY, remote=inner + 1), Cause.BUFFER),
        }[case]
        regions = stimuli.map_regions(bench, [309])
        await Run(bench, regions, fitting, doomed=[doomed, store(9)]).finish()
        fault = bench.pins.range_fault.get()
        assert (fault.cause, fault.index) == (cause, len(fitting))


@cocotb.test
@each("error", ["SLVERR", "DECERR"])
async def bus_fault(dut, error):
    """Neither the refused store retires, nor a good one after it."""
    async with Bench(dut, "store") as bench:
        bench.dram.map(PAGE_BYTES, bench.rng)
        bench.dram.error = AxiResp[error]
        good = store(50, remote=PAGE_BYTES - 50)
        doomed = [store(50, remote=PAGE_BYTES), replace(good, mark=True)]
        await Run(bench, [(bench.dram.start, 2 * PAGE_BYTES)], [good], doomed=doomed).finish()
        await bench.until(bench.pins.quiet.raw, "`quiet`", cycles=1000)
        assert bench.pins.fault.get() == Cause[error]
