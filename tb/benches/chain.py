"""The two exports of ``tb/pair_design.py`` as a chain, on one memory.

They run the files that ``gemmate chain`` writes for the digits CNN, and the host knows only those.
"""

import json
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import cocotb
import numpy as np
from cocotb.triggers import gather

import gemmate
from gemmate.cli.group import dispatch
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.config import config_to_dict
from gemmate_hw.spec.geometry import CONTROL_PORT, memory_port_name
from gemmate_hw.spec.registers import Cause
from tb import ROOT
from tb.bench import Bench, start_clock
from tb.memory import PAGE_BYTES
from tb.pair_design import LEFT, PAIR, RIGHT, RIGHT_CONTROL

MODEL = ROOT / "examples" / "digits.onnx"
BASE = 0x3_8000_0F40
"""Above 4 GiB, so that a wrong ``job_high`` is a fault."""
JOB_CYCLES = 40_000


@cache
def chain_files(slots):
    """The description and the memory image."""
    for prefix, config in PAIR.items():
        keys = (f"{key} = {json.dumps(value)}\n" for key, value in config_to_dict(config).items())
        Path(f"{prefix}.toml").write_text("".join(keys), encoding="utf-8")
    options = (
        f"-o chain --base {BASE} --second-control {RIGHT_CONTROL} --slots {slots} "
        f"--config {LEFT.module_prefix}.toml --second-config {RIGHT.module_prefix}.toml"
    )
    dispatch(["chain", str(MODEL), *options.split()])
    return json.loads(Path("chain/chain.json").read_bytes()), Path("chain/memory.bin").read_bytes()


@cache
def uncut():
    return gemmate.compile(MODEL, LEFT)


class Top(Bench):
    """One export, with monitors on its memory ports and on the host's side of its control port."""

    def __init__(self, dut, config, stalls):
        self._config = config
        super().__init__(dut, None, stalls=stalls)
        self.host_cycles, self.bus_cycles = [], []

    def instance(self):
        return self._config, f"{self._config.module_prefix}_"

    def attach(self, dram):
        self.dram = dram
        names = map(memory_port_name, range(self.config.memory_ports))
        self.ports = [self.memory_port(getattr(self.pins, name)) for name in names]
        self.registers = self.register_port(getattr(self.pins, CONTROL_PORT))
        self.add(self._monitor)

    def bursts(self, channel):
        return [burst for port in self.ports for burst in port.traffic.bursts[channel]]

    def _monitor(self):
        control = getattr(self.pins, CONTROL_PORT)
        if control.awvalid.raw() or control.wvalid.raw() or control.arvalid.raw():
            self.host_cycles.append(self.cycle)
        if any(any(port.traffic.open.values()) for port in self.ports):
            self.bus_cycles.append(self.cycle)


class Host:
    """Does what docs/chaining.md says. It reaches memory only through ``span``, which logs."""

    def __init__(self, first, second, slots):
        self.first, self.second, self.dram = first, second, first.dram
        self.facts, self._image = chain_files(slots)
        self.memory_cycles = []
        self._expected = {}

    def span(self, address, size_bytes):
        self.memory_cycles.append(self.first.cycle)
        return self.dram.span(address, size_bytes)

    async def set_up(self):
        self.span(self.facts["base"], len(self._image))[:] = np.frombuffer(self._image, np.uint8)
        for half, top in (("first", self.first), ("second", self.second)):
            assert await top.registers.read("fingerprint") == self.facts[half]["fingerprint"]
            await top.registers.write("job_high", self.facts[half]["job_high"])

    def busy(self, slot):
        return self.span(self.facts["busy_addresses"][slot], WORD_BYTES).view("<u4")

    def fill(self, slot):
        [port] = self.facts["inputs"]
        picture = self.first.rng.random(port["shape"], np.float32)
        with gemmate.open_device("golden", LEFT) as device:
            [self._expected[slot]] = device.run(uncut(), {port["name"]: picture}).outputs.values()
        levels = np.rint(picture.ravel() / np.float32(port["scale"])) + port["zero_point"]
        assert not self.busy(slot)
        self._tensor(port, slot)[_order(port)] = levels.clip(-128, 127)
        self.busy(slot)[:] = 1

    async def start(self, slot):
        await self.first.registers.write("job", self.facts["first"]["jobs"][slot])

    async def poll(self, slot):
        await self.first.until(lambda: not self.busy(slot), f"slot {slot}", cycles=JOB_CYCLES)

    def check(self, slot):
        [port] = self.facts["outputs"]
        assert not self.busy(slot)
        levels = self._tensor(port, slot)[_order(port)].astype(np.float32)
        logits = (levels - port["zero_point"]) * np.float32(port["scale"])
        np.testing.assert_array_equal(logits.reshape(port["shape"]), self._expected.pop(slot))

    def _tensor(self, port, slot):
        return self.span(port["addresses"][slot], port["size_bytes"]).view(port["device_dtype"])


def _order(port):
    return sum(np.ix_(*(np.arange(count) * stride for count, stride in port["loops"]))).ravel()


@asynccontextmanager
async def chain(dut, *, slots=2, stalls=False):
    """Gives the host, set up. At the end, no byte around the chain's memory may have changed."""
    start_clock(dut)
    tops = first, second = Top(dut, LEFT, stalls), Top(dut, RIGHT, stalls)
    await gather(*(top.__aenter__() for top in tops))
    host = Host(first, second, slots)
    dram, size_bytes = first.dram, host.facts["memory_bytes"]
    dram.map(size_bytes + 2 * PAGE_BYTES, first.rng, start=BASE - BASE % PAGE_BYTES)
    for top in tops:
        top.attach(dram)
    around = dram.bytes.copy()
    await host.set_up()
    yield host
    await gather(*(top.__aexit__(None) for top in tops))
    around[BASE - dram.start :][:size_bytes] = dram.span(BASE, size_bytes)
    assert dram.bytes.tobytes() == around.tobytes()


@cocotb.test
async def no_host_access_between_the_jobs(dut):
    async with chain(dut) as host:
        first, second, dram = host.first, host.second, host.dram
        await second.registers.flag("irq_enable", "done")
        host.fill(0)
        await host.start(0)
        untouched = dram.bytes.copy()
        await second.until(second.pins.interrupt.raw, "the second job's end", cycles=JOB_CYCLES)
        end, changed = second.cycle, np.flatnonzero(dram.bytes != untouched) + dram.start
        await second.cycles(1)
        host.check(0)
        assert [await top.registers.read("jobs_ended") for top in (first, second)] == [1, 1]

        start = first.bus_cycles[0]
        assert start < first.bus_cycles[-1] < second.bus_cycles[0] < end
        for accesses in (first.host_cycles, second.host_cycles, host.memory_cycles):
            assert accesses[0] < start and end < accesses[-1], "a monitor is blind"
            assert [cycle for cycle in accesses if start <= cycle <= end] == []
        # Nor has anything changed memory behind the log's back, and the data crossed in memory.
        written = [{at for burst in top.bursts("aw") for at in burst} for top in (first, second)]
        assert set(changed) <= written[0] | written[1]
        [shape] = host.facts["crossing"].values()
        read = {at for burst in second.bursts("ar") for at in burst}
        assert len(written[0] & read) == np.prod(shape)


@cocotb.test
async def frames_overlap_and_reuse_slots(dut):
    slots, frames = 2, 4
    async with chain(dut, slots=slots, stalls=True) as host:
        first, second = host.first, host.second
        set_up_cycles = list(second.host_cycles)
        for frame in range(frames + slots):
            slot = frame % slots
            await host.poll(slot)
            if frame >= slots:
                host.check(slot)
            if frame < frames:
                host.fill(slot)
                await host.start(slot)
        assert second.host_cycles == set_up_cycles
        together = set(first.bus_cycles) & set(second.bus_cycles)
        assert len(together) > len(second.bus_cycles) / frames / 4, "the jobs did not overlap"
        assert await second.registers.read("jobs_queued") == frames
        assert await second.registers.read("job_high") == host.facts["second"]["job_high"] != 0


@cocotb.test
async def a_fault_keeps_the_slot_until_it_is_started_again(dut):
    async with chain(dut) as host:
        host.fill(0)
        for top, side, rung in ((host.first, "inputs", 0), (host.second, "outputs", 1)):
            await top.registers.flag("irq_enable", "done")
            host.dram.flaw = host.facts[side][0]["addresses"][0]
            await host.start(0)
            await top.until(top.pins.interrupt.raw, "the fault", cycles=JOB_CYCLES)
            assert (await top.registers.fields("fault"))["cause"] == Cause.DECERR
            assert host.busy(0)
            assert await host.second.registers.read("jobs_queued") == rung
            await top.registers.flag("command", "clear")
        host.dram.flaw = None
        await host.start(0)
        await host.poll(0)
        host.check(0)
