"""Job control, against the RTL. The streams are raw, so that they can be wrong."""

from dataclasses import replace

import numpy as np
import pytest

from gemmate.devices.backend import Fault
from gemmate.devices.driver import Driver
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.simulator import Simulator
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import Opcode, Pattern, Transfer
from gemmate_hw.spec.job import DESCRIPTOR_BYTES, fingerprint, pack_descriptor
from gemmate_hw.spec.memory import MEMORIES
from gemmate_hw.spec.registers import MARK_DEPTH, REGISTERS, STATUS, Cause

TINY = Config.load("tiny")
REGION_BYTES = 1024
CODE_ADDRESS = DESCRIPTOR_BYTES + REGION_BYTES


def transfer(opcode, *, offset=0, length=64, times=1, region=0):
    start = Pattern(0, (0, 0, 0))
    return Transfer(
        opcode=opcode,
        buffer=Buffer.INPUT if opcode is Opcode.LOAD else Buffer.OUTPUT,
        length=length,
        counts=(1, 1, times),
        local=start,
        remote=replace(start, base=offset),
        region=region,
        mark=opcode is Opcode.STORE,
    )


def load(**fields):
    return transfer(Opcode.LOAD, **fields)


def store(**fields):
    return transfer(Opcode.STORE, **fields)


class Rig:
    """Region 0 is in the DRAM, and region 1 is past its end."""

    def __init__(self, memory="ultra96", port=lambda simulator: simulator, **options):
        self.simulator = Simulator(replace(TINY, memory=memory), harness_library(TINY))
        self.driver = Driver(port(self.simulator), TINY, **options)

    def run(self, stream, on_poll=lambda retired: None):
        code = encoding_of(TINY).encode(stream)
        descriptor = pack_descriptor(
            fingerprint=fingerprint(TINY),
            code_address=CODE_ADDRESS,
            code_bytes=len(code),
            regions=[(DESCRIPTOR_BYTES, REGION_BYTES), (1 << 30, REGION_BYTES)],
        )
        contents = descriptor.ljust(CODE_ADDRESS, b"\0") + code + bytes(64)
        self.driver.settle()
        with self.simulator.attached(np.frombuffer(contents, np.uint8).copy()):
            return self.driver.run(0, marks=sum(task.mark for task in stream), on_poll=on_poll)

    def is_idle(self):
        return not any(STATUS.unpack(self.simulator.read(REGISTERS["status"].offset)).values())


MIXED = [load(length=512, times=20), store(length=256, times=30), load(), store()]


def test_counters_and_marks():
    report = Rig().run(MIXED)
    assert report.counters["port1_read_bytes"] == 512 * 20 + 64
    assert report.counters["port2_write_bytes"] == 256 * 30 + 64
    first, second = report.mark_cycles
    assert 256 * 30 // 8 < first < second <= report.cycles


def test_cycles_depend_on_the_memory_and_not_on_earlier_jobs():
    starved = replace(MEMORIES["ultra96"], bytes_per_cycle=0.3, credit_bytes=4096)
    rig = Rig(starved)
    first = rig.run(MIXED)
    rig.run([store(length=3), load(length=1)])
    assert rig.run(MIXED) == first
    assert first.cycles > (512 * 20 + 256 * 30 - 4096) / 0.3
    assert Rig("ideal").run(MIXED).cycles < Rig().run(MIXED).cycles < first.cycles


def test_more_marks_than_the_hardware_keeps():
    marks = Rig("ideal").run([store(length=1)] * (5 * MARK_DEPTH)).mark_cycles
    assert len(marks) == 5 * MARK_DEPTH
    assert (np.diff(marks) > 0).all()


def test_figures_past_32_bits_are_unwrapped():
    scale = 1 << 18

    class Scaled:
        """Every cycle counts as many."""

        def __init__(self, simulator):
            self.simulator, self.write, self.pause = simulator, simulator.write, simulator.pause

        def read(self, offset):
            [name] = [r.name for r in REGISTERS.values() if r.offset == offset]
            if name == "cycles_high":
                return self.simulator.read(REGISTERS["cycles_low"].offset) * scale >> 32
            value = self.simulator.read(offset)
            return value * scale % 2**32 if name == "mark" or "cycles" in name else value

    stream = [store(length=1024, times=200)] * 4
    plain, scaled = Rig().run(stream), Rig(port=Scaled).run(stream)
    assert scaled.cycles == plain.cycles * scale > 2**34
    assert scaled.mark_cycles == tuple(mark * scale for mark in plain.mark_cycles)
    assert scaled.counters["store_busy_cycles"] == plain.counters["store_busy_cycles"] * scale


@pytest.mark.parametrize(
    ("stream", "cause", "stage", "index"),
    [
        ([load(), store(), load(), load(offset=REGION_BYTES - 63)], Cause.REGION, Stage.LOAD, 2),
        ([load(), load(region=1)], Cause.DECERR, Stage.LOAD, 1),
        ([load(), store(region=1)], Cause.DECERR, Stage.STORE, 0),
    ],
)
def test_a_fault_is_reported_and_the_next_job_is_clean(stream, cause, stage, index):
    rig = Rig()
    clean = rig.run(MIXED)
    with pytest.raises(Fault) as caught:
        rig.run(stream)
    assert (caught.value.cause, caught.value.stage, caught.value.index) == (cause, stage, index)
    assert rig.is_idle()
    assert rig.run(MIXED) == clean


def test_ctrl_c_aborts_the_job():
    def interrupt(retired):
        raise KeyboardInterrupt

    rig = Rig()
    clean = rig.run(MIXED)
    with pytest.raises(KeyboardInterrupt):
        rig.run([load(length=1024, times=60_000), store(length=1024, times=60_000)], interrupt)
    assert rig.is_idle()
    assert rig.run(MIXED) == clean


@pytest.mark.parametrize(
    ("latency", "message"),
    [
        ("read_latency_cycles", r"fetch instruction 0: .* \(m_axi_0\)"),
        ("write_latency_cycles", r"store instruction 0: .* \(m_axi_2\)"),
    ],
)
def test_a_silent_port_is_named(latency, message):
    rig = Rig(replace(MEMORIES["ideal"], **{latency: 10_000}), timeout_cycles=1000)
    with pytest.raises(Fault, match=f"the job stopped at {message}$"):
        rig.run([load(), store()])


def test_the_slowest_memory_is_not_taken_for_silent():
    slowest = {"bytes_per_cycle": 0.1, "credit_bytes": 64}
    slowest |= {"read_latency_cycles": 10_000, "write_latency_cycles": 10_000}
    assert Rig(slowest).run(MIXED).cycles > (512 * 20 + 256 * 30) / 0.1


def test_other_hardware_is_refused():
    simulator = Simulator(TINY, harness_library(TINY))
    with pytest.raises(GemmateError, match=f"its fingerprint is {fingerprint(TINY):#010x}"):
        Driver(simulator, replace(TINY, block_in=8))
    simulator.read = lambda offset: 0
    with pytest.raises(GemmateError, match="no Gemmate accelerator"):
        Driver(simulator, TINY)


def test_a_refused_access_is_an_error():
    with pytest.raises(GemmateError, match="refused a write at offset 0x0"):
        Simulator(TINY, harness_library(TINY)).write(REGISTERS["magic"].offset, 0)
