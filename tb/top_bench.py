"""The whole accelerator on its memory, run by the product's driver beside the golden device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cocotb.task import bridge, resume

from gemmate.devices.backend import Execution
from gemmate.devices.check.report import explain
from gemmate.devices.driver import Driver, JobReport
from gemmate.devices.golden import GoldenCore
from gemmate.devices.job import Job
from gemmate.devices.layout import Layout
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.errors import LIST_BREAK
from gemmate_hw.spec.geometry import CONTROL_PORT, Stage, memory_port_name
from gemmate_hw.spec.job import DESCRIPTOR, JOB_ALIGN_BYTES, REGION
from gemmate_hw.spec.registers import DEFAULT_TIMEOUT_CYCLES

from .bench import Bench
from .memory import PAGE_BYTES, MemoryPort

Inputs = Mapping[str, Array]

_LEAST_JOB_CYCLES = 100_000
_JOB_CYCLES_PER_BYTE = 4


class TopBench(Bench):
    def __init__(
        self, dut: Any, *, stalls: bool = True, timeout_cycles: int = DEFAULT_TIMEOUT_CYCLES
    ) -> None:
        super().__init__(dut, None, stalls=stalls)
        self._timeout_cycles = timeout_cycles
        self._golden = GoldenCore(self.config)

    async def __aenter__(self) -> Any:
        await super().__aenter__()
        names = map(memory_port_name, range(self.config.memory_ports))
        self.ports = [self.memory_port(getattr(self.pins, name)) for name in names]
        self.registers = self.register_port(getattr(self.pins, CONTROL_PORT))
        self._port = _BlockingPort(self)
        self._driver = await bridge(Driver)(
            self._port, self.config, timeout_cycles=self._timeout_cycles
        )
        return self

    def port_of(self, stage: Stage, core: int = 0) -> MemoryPort:
        return self.ports[self.geometry.port_of(stage, core)]

    def idle(self) -> bool:
        """Whether every memory port is at rest."""
        return all(port.idle for port in self.ports)

    @property
    def job_cycles(self) -> int:
        """Longer than any job in the DRAM should take."""
        return _LEAST_JOB_CYCLES + _JOB_CYCLES_PER_BYTE * len(self.dram.bytes)

    def place(
        self,
        jobs: Sequence[tuple[Program, Inputs]],
        *,
        notify: bool = False,
        topmost: bool = False,
        spare_pages: int = 0,
    ) -> list[Layout]:
        """Map a new DRAM, with each job at a random place in its own pages.

        Outputs start at zero; all else that a job does not define is random. With ``notify``, job
        ``n`` ends by writing ``n + 1`` to the address ``self.flags[n]``. Each job's pages end
        with ``spare_pages`` that it does not use.
        """
        sizes = [Layout(program).size_bytes for program, _ in jobs]
        rooms = [size + -size % PAGE_BYTES + (2 + spare_pages) * PAGE_BYTES for size in sizes]
        self.dram.map(sum(rooms), self.rng, start=self.dram.size - sum(rooms) if topmost else None)
        layouts, self.flags, start = [], [], self.dram.start
        for (program, inputs), size, room in zip(jobs, sizes, rooms, strict=True):
            base = start + self.random.randrange(JOB_ALIGN_BYTES, PAGE_BYTES, JOB_ALIGN_BYTES)
            base = start + room - size if topmost else base
            self.flags.append(start + self.random.randrange(0, JOB_ALIGN_BYTES, 4))
            closing = (self.flags[-1], len(self.flags)) if notify else None
            layout = Layout(program, base, notify=closing)
            layout.write_program(self.dram.span(base, size))
            layout.write_inputs(self.dram.span(base, size), inputs)
            regions = image_of(program).regions
            for address, region in zip(layout.region_addresses, regions, strict=True):
                if region.kind == "output":
                    self.dram.span(address, region.size_bytes)[:] = 0
            layouts.append(layout)
            start += room
        return layouts

    def move_region(self, layout: Layout, index: int, base: int, size_bytes: int) -> None:
        """Change one entry of a placed job's descriptor."""
        entry = REGION.pack({"base": base, "size_bytes": size_bytes, "reserved": 0})
        address = layout.descriptor_address + (DESCRIPTOR.words + index * REGION.words) * WORD_BYTES
        self.dram.put(address, entry.to_bytes(REGION.words * WORD_BYTES, "little"))

    def predict(self, *descriptors: int) -> bytes:
        """All of DRAM, as the golden device leaves it after these jobs."""
        dram = self.dram.bytes.copy()
        for address in descriptors:
            self._golden.run(dram, address, self.dram.start)
        return dram.tobytes()

    def check_dram(self, expected: bytes) -> None:
        """After a job has ended: the ports are at rest, and every byte is as predicted."""
        assert self.idle(), "the job ended with a burst open"
        self.scoreboard.check("DRAM", self.dram.bytes.tobytes(), expected)

    async def drive(self, descriptor: int) -> JobReport:
        """Run one job as the product's driver does. It raises the job's ``Fault``, if any."""
        await self._settle()
        return await bridge(self._driver.run)(descriptor, marks=0, on_poll=lambda _: None)

    async def execute(self, program: Program, inputs: Inputs, **placing: bool) -> Execution:
        """Run a program, and check DRAM against the golden device and counters against the bus."""
        await self._settle()  # An earlier job may still have bursts open.
        [layout] = self.place([(program, inputs)], **placing)
        expected = self.predict(layout.descriptor_address)
        marks = sum(layer.marks for layer in image_of(program).layers)
        before, start = self._traffic(), self.cycle
        job = self.dram.span(layout.base, layout.size_bytes).copy()
        report = await bridge(Job.of(program).run)(self._driver, layout.descriptor_address, None)
        try:
            self.check_dram(expected)
        except AssertionError as error:
            if self.dram.bytes.tobytes() == expected:
                raise
            where = await bridge(explain)(
                _Rig(self, self._port, self._driver),
                self.config,
                program,
                layout,
                job,
                spare_cycles=0,
            )
            raise AssertionError(f"{error}{LIST_BREAK}{where}") from None
        for name, total in self._traffic().items():
            self.scoreboard.check(name, report.counters[name], total - before[name])
        self.scoreboard.check("marks", len(report.mark_cycles), marks)
        times = [0, *report.mark_cycles, report.cycles, self.cycle - start]
        assert times == sorted(times), f"the marks, the job's end and the clock disagree: {times}"
        outputs = layout.read_outputs(self.dram.span(layout.base, layout.size_bytes))
        return Execution(outputs, report.cycles, report.counters, report.mark_cycles)

    async def _settle(self) -> None:
        self._port.deadline = self.cycle + self.job_cycles
        await bridge(self._driver.settle)()

    def _traffic(self) -> dict[str, int]:
        return {
            f"port{index}_{direction}_bytes": total
            for index, port in enumerate(self.ports)
            for direction, total in port.traffic.beat_bytes.items()
        }


class _Rig:
    """The bench, as the search for a wrong instruction uses it from the thread of a ``bridge``."""

    def __init__(self, bench: TopBench, port: _BlockingPort, driver: Driver) -> None:
        self._bench, self._port, self._driver = bench, port, driver

    def reset(self) -> None:
        """The buffers cannot be cleared."""

    def run(self, dram: Array, base: int) -> int:
        bench, offset = self._bench, base % PAGE_BYTES
        bench.dram.map(offset + len(dram), bench.rng, start=base - offset)
        window = bench.dram.span(base, len(dram))
        window[:] = dram
        self._port.deadline = bench.cycle + bench.job_cycles
        self._driver.settle()
        report = self._driver.run(base, marks=0, on_poll=lambda _: None)
        dram[:] = window
        return report.cycles


class _BlockingPort:
    """The driver's ``ControlPort``, for use from the thread of a ``bridge``."""

    def __init__(self, bench: TopBench) -> None:
        self._bench = bench
        self._failure: BaseException | None = None
        self.deadline = _LEAST_JOB_CYCLES

    def read(self, offset: int) -> int:
        return int(self._call(self._bench.registers.read, offset))

    def write(self, offset: int, value: int) -> None:
        self._call(self._bench.registers.write, offset, value)

    def pause(self, cycles: int) -> None:
        self._call(self._pause, cycles)

    async def _pause(self, cycles: int) -> None:
        bench = self._bench
        assert bench.cycle < self.deadline, f"the job did not end in {bench.job_cycles:,} cycles"
        await bench.cycles(cycles, unless=bench.pins.interrupt.raw)

    def _call(self, function: Callable[..., Any], *arguments: int) -> Any:
        # The driver meets an error by stopping the job, but a failed test may not go on.
        if self._failure is not None:
            raise self._failure
        try:
            return resume(function)(*arguments)
        except BaseException as error:
            self._failure = error
            raise
