"""The control block on cocotb-bus's master, with a stand-in for the core."""

from collections import Counter

import cocotb
import pytest
from cocotb_bus.drivers.amba import AXIProtocolError

from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.encoding import TOKEN_BITS
from gemmate_hw.spec.geometry import QUEUES, Stage
from gemmate_hw.spec.job import fingerprint
from gemmate_hw.spec.registers import (
    CONTROL_ADDRESS_BITS,
    COUNTERS,
    DEFAULT_TIMEOUT_CYCLES,
    JOB_QUEUE_DEPTH,
    MAGIC,
    MARK_DEPTH,
    REGISTERS,
    Access,
    Cause,
)
from tb.bench import Bench, each, with_and_without_stalls
from tb.pins import set_each


class ControlBench(Bench):
    def __init__(self, dut, stalls=True):
        super().__init__(dut, "control", stalls=stalls)

    async def __aenter__(self):
        await super().__aenter__()
        self.registers, self.core = self.register_port(self.pins.bus), self.pins.core
        return self

    def running(self):
        return not self.pins.core_reset.raw()

    async def started(self, address):
        await self.until(self.running, "the job to start", cycles=20)
        assert (self.core.job.get(), self.core.halt.get()) == (address, 0)

    async def end_by(self, pin):
        """Hold ``pin`` high until the core's reset, which clears every output of a real core."""
        pin.set(1)
        await self.until(lambda: not self.running(), "the job to end", cycles=20)
        set_each([pin, self.core.fault], [0, 0])

    async def expect(self, **values):
        for name, value in values.items():
            self.scoreboard.check(name, await self.registers.read(name), value)

    async def expect_status(self, *flags):
        status = await self.registers.fields("status")
        self.scoreboard.check("status", {flag for flag, on in status.items() if on}, set(flags))


@cocotb.test
@with_and_without_stalls
async def register_map(dut, stalls):
    """Each register after reset. A wrong access is refused, and changes nothing."""
    async with ControlBench(dut, stalls) as bench:
        registers = bench.registers
        unmapped = [len(REGISTERS) * WORD_BYTES, 1 << CONTROL_ADDRESS_BITS - 1]
        unmapped.append(unmapped[-1] + REGISTERS["job"].offset)
        accesses = {name: register.access for name, register in REGISTERS.items()}
        for name in [*unmapped, *(name for name in accesses if accesses[name] is Access.READ)]:
            with pytest.raises(AXIProtocolError, match="SLVERR"):
                await registers.write(name, 0xFFFF_FFFF)
        for name in [*unmapped, *(name for name in accesses if accesses[name] is Access.WRITE)]:
            with pytest.raises(AXIProtocolError, match="SLVERR"):
                await registers.read(name)
        for name, strobes in [("job", 0b0111), ("irq_enable", 0b0001)]:
            with pytest.raises(AXIProtocolError, match="SLVERR"):
                await registers.write(name, 1, strobes=strobes)
        for name in ("job", "irq_enable", "magic"):
            await registers.write(name, 1, strobes=0)
        zeros = {name: 0 for name in accesses if accesses[name] is not Access.WRITE}
        fixed = {"magic": MAGIC, "fingerprint": fingerprint(bench.config)}
        await bench.expect(**zeros | fixed | {"timeout_cycles": DEFAULT_TIMEOUT_CYCLES})
        assert not bench.running() and not bench.pins.interrupt.get()


@cocotb.test
@with_and_without_stalls
async def overlapping_accesses(dut, stalls):
    """Requests come while earlier responses are held back, and reads beside writes."""
    async with ControlBench(dut, stalls) as bench:
        retired = [bench.random.getrandbits(TOKEN_BITS) for _ in QUEUES]
        set_each(bench.core.retired, retired)
        queues = bench.random.choices(QUEUES, k=12)
        addresses = [bench.random.getrandbits(32) for _ in range(JOB_QUEUE_DEPTH)]
        reads, writes = [], []
        for queue in queues:
            reads.append(cocotb.start_soon(bench.registers.read(f"{queue.name.lower()}_retired")))
        for address in addresses:
            writes.append(cocotb.start_soon(bench.registers.write("job", address)))
        assert [await read for read in reads] == [retired[queue] for queue in queues]
        for write in writes:
            await write
        for address in addresses:
            await bench.started(address)
            await bench.end_by(bench.core.done)


@cocotb.test
async def job_queue(dut):
    """Jobs run in order. A full queue refuses one, and does not count it."""
    async with ControlBench(dut) as bench:
        bits = bench.config.address_bits
        addresses = [bench.random.getrandbits(bits) for _ in range(1 + JOB_QUEUE_DEPTH)]
        for count, address in enumerate(addresses):
            await bench.expect_status(*["busy"] * (count > 0))
            await bench.registers.queue(address)
        await bench.expect_status("busy", "full")
        with pytest.raises(AXIProtocolError, match="SLVERR"):
            await bench.registers.write("job", 0)
        await bench.expect_status("busy", "full", "refused")
        full = {"cause": Cause.FULL, "stage": Stage.FETCH, "core": 0}
        assert await bench.registers.fields("fault") == full
        await bench.registers.flag("command", "clear_refused")
        for ended, address in enumerate(addresses):
            await bench.started(address)
            await bench.expect(jobs_queued=len(addresses), jobs_ended=ended)
            await bench.end_by(bench.core.done)
        await bench.expect_status()
        await bench.expect(jobs_ended=len(addresses), fault=0)


@cocotb.test
async def refused_job(dut):
    """It stops no other job and raises no interrupt. A job's own fault is reported before it."""
    async with ControlBench(dut) as bench:
        registers, core = bench.registers, bench.core

        async def overfill():
            with pytest.raises(AXIProtocolError, match="SLVERR"):
                await registers.write("job", 0)

        for address in range(1 + JOB_QUEUE_DEPTH):
            await registers.write("job", address)
        await overfill()
        await bench.expect(irq_status=0, fault_index=0, jobs_queued=1 + JOB_QUEUE_DEPTH)
        await bench.end_by(core.done)
        await bench.started(1)
        await bench.expect_status("busy", "refused")
        assert (await registers.fields("fault"))["cause"] is Cause.FULL
        await registers.flag("command", "clear_refused")
        await bench.expect_status("busy")
        await bench.expect(fault=0)

        await registers.write("job", 0)
        await overfill()
        core.fault.set({"cause": Cause.REGION, "index": 3})
        await bench.end_by(core.quiet)
        await bench.expect_status("busy", "full", "fault", "refused")
        assert (await registers.fields("fault"))["cause"] is Cause.REGION
        await registers.flag("command", "clear_refused")
        await bench.expect_status("busy", "full", "fault")
        await registers.flag("command", "clear")
        await bench.started(2)
        await bench.expect_status("busy")


@cocotb.test
async def timeout_register(dut):
    """The core sees each value."""
    async with ControlBench(dut) as bench:
        assert bench.core.timeout_cycles.get() == DEFAULT_TIMEOUT_CYCLES
        for value in (0xFFFF_FFFF, bench.random.getrandbits(32), 1, 0):
            await bench.registers.write("timeout_cycles", value)
            await bench.expect(timeout_cycles=value, job_high=0)
            assert bench.core.timeout_cycles.get() == value


@cocotb.test
async def silent_ports(dut):
    """``status`` follows them. Each that falls silent raises ``timeout``, once."""
    async with ControlBench(dut) as bench:
        registers, silent = bench.registers, 0

        async def expect(*, raised, interrupt):
            assert (await registers.fields("status"))["silent"] == silent
            assert await registers.fields("irq_status") == {"done": False, "timeout": raised}
            assert bench.pins.interrupt.get() == interrupt

        for port in range(bench.config.memory_ports):
            await registers.flag("irq_enable", "done")
            bench.core.silent.set(silent := silent | 1 << port)
            await registers.flag("irq_status", "done")
            await expect(raised=True, interrupt=False)
            await registers.flag("irq_enable", "timeout")
            await expect(raised=True, interrupt=True)
            await registers.flag("irq_status", "timeout")
            await expect(raised=False, interrupt=False)
        bench.core.silent.set(silent := 0)
        await expect(raised=False, interrupt=False)


@cocotb.test
async def interrupt(dut):
    """It is a level: high while a job's end is both enabled and not yet cleared."""
    async with ControlBench(dut) as bench:
        enabled = raised = False
        for action in bench.random.choices(["end", "enable", "disable", "clear", "zero"], k=60):
            if action == "end":
                await bench.registers.write("job", 0)
                await bench.started(0)
                await bench.expect(irq_status=raised)
                await bench.end_by(bench.core.done)
            else:
                register = "irq_enable" if action.endswith("able") else "irq_status"
                await bench.registers.flag(register, *["done"] * (action in ("enable", "clear")))
            enabled = {"enable": True, "disable": False}.get(action, enabled)
            raised = {"end": True, "clear": False}.get(action, raised)
            await bench.expect(irq_enable=enabled, irq_status=raised)
            assert bench.pins.interrupt.get() == (enabled and raised)


@cocotb.test
async def clear_races_a_job_end(dut):
    """A clear takes away an earlier end, but not one that comes in its own cycle or later."""
    async with ControlBench(dut, stalls=False) as bench:
        pins, leads = bench.pins, set()
        lead = answered = 0  # `lead` is the cycles by which the end comes first.

        @bench.add
        def time_both():
            """Each shows a cycle late: the end as the core's reset, the clear as its response."""
            nonlocal lead, answered
            answered |= pins.bus.bvalid.raw()
            lead += pins.core_reset.raw() - answered

        for delay in range(1, 8):
            await bench.registers.write("job", 0)
            await bench.started(0)
            lead = answered = 0
            clearing = cocotb.start_soon(bench.registers.flag("irq_status", "done"))
            await bench.cycles(delay)
            await bench.end_by(bench.core.done)
            await clearing
            leads.add(lead)
            await bench.expect(irq_status=lead <= 0)
        assert {-1, 0, 1} <= leads, "the sweep missed the race"


@cocotb.test
@each("by", ["fault", "abort"])
async def stopped_job(dut, by):
    """It ends only when the ports are quiet, and the next waits until the fault is cleared."""
    async with ControlBench(dut) as bench:
        registers, core = bench.registers, bench.core
        await registers.flag("command", "abort")  # With no job, this must not linger.
        for address in (64, 128):
            await registers.write("job", address)
        await bench.started(64)
        if by == "fault":
            cause, stage, index = Cause.DECERR, Stage.FETCH, bench.random.getrandbits(32)
            core.fault.set({"cause": cause, "index": index})
            core.fault_stage.set(stage)
        else:
            cause, stage, index = Cause.ABORT, Stage.COMPUTE, bench.random.getrandbits(TOKEN_BITS)
            core.retired[Stage.COMPUTE].set(index)
            await registers.flag("command", "abort")
        await bench.until(core.halt.raw, "`halt`", cycles=10)
        core.fault.set({"cause": Cause.REGION, "index": 0})  # Only the first fault is kept.
        await registers.flag("command", "clear")  # Too early to count.
        await bench.expect_status("busy")
        await bench.expect(jobs_ended=0, irq_status=0)
        assert bench.running() and core.halt.get()
        await bench.end_by(core.quiet)
        assert core.halt.get(), "the halt must last until the reset has taken hold"
        await bench.expect_status("busy", "fault")
        await bench.expect(jobs_ended=1, irq_status=1, fault_index=index)
        assert await registers.fields("fault") == {"cause": cause, "stage": stage, "core": 0}
        assert not bench.running()
        await registers.flag("command", "clear")
        await bench.started(128)
        await bench.end_by(core.done)
        await bench.expect_status()
        await bench.expect(jobs_ended=2, fault=0, fault_index=0)


class ShortJobs:
    """A core whose jobs work, close and are done, on ports that are always quiet."""

    WORK_CYCLES, CLOSING_CYCLES = 16, 4

    def __init__(self, bench):
        self.bench, self.age, self.endings, self.at_response = bench, 0, [], None
        bench.core.quiet.set(1)

    def __call__(self):
        bench, core = self.bench, self.bench.core
        if self.age and not bench.running():
            self.endings.append("aborted" if core.halt.raw() else "done")
        if bench.pins.bus.bvalid.raw():  # A command takes hold as its response appears.
            phase = "gap" if not bench.running() else "closing" if core.closing.raw() else "work"
            self.at_response = len(self.endings), phase
        self.age = self.age + 1 if bench.running() else 0
        core.closing.set(self.age >= self.WORK_CYCLES)
        core.done.set(self.age >= self.WORK_CYCLES + self.CLOSING_CYCLES)


@cocotb.test
@cocotb.parametrize(jobs=[1, 2])
async def abort_around_a_job_end(dut, jobs):
    """In whichever cycle it comes, it stops the oldest job with work left, and no other.

    A job that is closing has none. With no such job, it does not linger for a later one.
    """
    async with ControlBench(dut, stalls=False) as bench:
        registers, core, moments = bench.registers, bench.add(ShortJobs(bench)), set()
        job_cycles = core.WORK_CYCLES + core.CLOSING_CYCLES + 10
        for delay in range(core.WORK_CYCLES + core.CLOSING_CYCLES + 2):
            core.endings.clear()
            for _ in range(jobs):
                await registers.write("job", 0)
            await bench.cycles(1 + delay)
            await registers.flag("command", "abort")
            ended, phase = core.at_response
            moments.add((ended, phase))
            victim = ended + (phase == "closing")
            await bench.cycles(job_cycles)
            cause = (await registers.fields("fault"))["cause"]
            assert cause is (Cause.ABORT if victim < jobs else Cause.NONE), (ended, phase)
            await registers.flag("command", "clear")
            await registers.write("job", 0)
            await bench.until(lambda: len(core.endings) > jobs, "the rest", cycles=2 * job_cycles)
            due = ["aborted" if job == victim else "done" for job in range(jobs)]
            assert core.endings == [*due, "done"], (ended, phase)
        last = (1, "work" if jobs > 1 else "gap")
        assert {(0, "work"), (0, "closing"), (1, "gap"), last} <= moments, "the sweep is too short"


@cocotb.test
async def counters(dut):
    """Each counts its own event, only while a job runs, and starts afresh with the next."""
    async with ControlBench(dut) as bench:
        pins, core, counted = bench.pins, bench.core, Counter()
        stages = [stage.name.lower() for stage in Stage]
        ports = [f"port{index}" for index in range(bench.config.memory_ports)]
        events = [
            (core.busy, [f"{stage}_busy_cycles" for stage in stages], 1),
            (core.stalled, [f"{stage}_stall_cycles" for stage in stages], 1),
            (pins.read_beats, [f"{p}_read_bytes" for p in ports], bench.geometry.bus_bytes),
            (pins.write_beats, [f"{p}_write_bytes" for p in ports], bench.geometry.bus_bytes),
        ]

        @bench.add
        def count():
            running = bench.running()
            counted["cycles_low"] += running
            for pin, names, worth in events:
                bits = pin.raw() * running
                counted.update({name: worth * (bits >> at & 1) for at, name in enumerate(names)})
                pin.set(bench.random.getrandbits(pin.bits))

        for cycles in (700, 90):
            counted.clear()
            await bench.registers.write("job", 0)
            await bench.started(0)
            await bench.cycles(cycles)
            await bench.end_by(core.done)
            await bench.expect(**{n: counted[n] for n in (*COUNTERS, "cycles_low", "cycles_high")})


@cocotb.test
async def marks(dut):
    """They keep their order and their spacing, to the full depth, and go with their job."""
    async with ControlBench(dut, stalls=False) as bench:
        await bench.registers.write("job", 0)
        await bench.started(0)
        start, times = bench.cycle, []
        while len(times) < MARK_DEPTH:
            bench.core.mark.set(marked := bench.random.random() < 0.7)
            await bench.cycles(1)
            times += [bench.cycle - start] * marked
        bench.core.mark.set(0)
        await bench.end_by(bench.core.done)
        await bench.expect(marks=MARK_DEPTH)
        found = [await bench.registers.read("mark") for _ in times[:-1]]
        assert abs(found[0] - times[0]) <= 1  # The counter runs a cycle behind the job.
        assert [time - found[0] for time in found] == [time - times[0] for time in times[:-1]]
        await bench.expect(marks=1)
        await bench.registers.write("job", 0)
        await bench.started(0)
        await bench.expect(marks=0, mark=0)
