"""Running jobs in the rig, through the product's driver, and judging how they end."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gemmate.devices.backend import Fault
from gemmate.devices.driver import Driver, JobReport, unseen_bytes
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.isa import Transfer, Wait
from gemmate_hw.spec.registers import REGISTERS, Cause

from .errand import errand_job
from .jobs import Job, region_name, tasks_of, uses_dram
from .rig import LEAST_CYCLES, Rig
from .weather import LONGEST_LATENCY_CYCLES, Weather

TIMEOUT_CYCLES = 8000
"""Longer than any weather's silence."""
_STALL_FACTOR = 16


@dataclass(frozen=True)
class Hardware:
    """A build of the rig. ``plusarg`` goes to each simulation of it."""

    config: Config
    library: Path
    plusarg: str = ""

    @contextmanager
    def bench(self, weather: Weather, waves: Path | None = None) -> Iterator[Bench]:
        rig = Rig(self.config, self.library, weather, plusarg=self.plusarg, waves=waves)
        try:
            yield Bench(self, rig)
        finally:
            self.close(rig)

    def close(self, rig: Rig) -> None:
        rig.close()

    def witness(self, job: Job, fault: Fault | None) -> None:
        """Hears of each job that has ended as it should."""


class Bench:
    def __init__(self, hardware: Hardware, rig: Rig) -> None:
        self._hardware, self.rig = hardware, rig
        self.open_driver()

    def open_driver(self, timeout_cycles: int = TIMEOUT_CYCLES) -> None:
        self.driver = Driver(self.rig, self._hardware.config, timeout_cycles=timeout_cycles)

    def read(self, name: str) -> int:
        return self.rig.read(REGISTERS[name].offset)

    def fields(self, name: str) -> dict[str, Any]:
        return REGISTERS[name].layout.unpack(self.read(name))

    def flag(self, name: str, flag: str) -> None:
        layout = REGISTERS[name].layout
        value = layout.pack({field.name: field.name == flag for field in layout.fields})
        self.rig.write(REGISTERS[name].offset, value)

    def load(self, job: Job) -> None:
        """Leave the hardware idle, on a copy of the job's DRAM."""
        self.rig.deadline = self.rig.report.now + _cycle_budget(job)
        self.driver.settle()
        self.dram = job.dram.copy()
        self.rig.attach(self.dram, job.base)

    def drive(self, job: Job) -> JobReport | Fault:
        """Run a job that is loaded."""
        try:
            return self.driver.run(
                job.descriptor,
                marks=_marks(job),
                on_poll=lambda _: None,
                unseen_bytes=unseen_bytes(job.stream.instructions),
            )
        except Fault as fault:
            return fault

    def await_interrupt(self) -> None:
        self.rig.pause(1)
        while not self.rig.report.interrupt:
            self.rig.pause(TIMEOUT_CYCLES)

    def run_exactly(self, job: Job) -> JobReport:
        """All of DRAM must equal the golden device's, and the counters what the ports moved."""
        self.load(job)
        before, start = self.rig.traffic(), self.rig.report.now
        report = self.drive(job)
        assert isinstance(report, JobReport), f"a good job faulted: {report}"
        self.check_exact(job)
        bus_bytes = Geometry(job.stream.config).bus_bytes
        for port, (old, new) in enumerate(zip(before, self.rig.traffic(), strict=True)):
            counted = [report.counters[f"port{port}_{way}_bytes"] for way in ("read", "write")]
            moved = [bus_bytes * (end - first) for end, first in zip(new[1:], old[1:], strict=True)]
            assert counted == moved, f"port {port} moved {moved} bytes, but counted {counted}"
        for stage in (stage.name.lower() for stage in Stage):
            spent = sum(report.counters[f"{stage}_{kind}_cycles"] for kind in ("busy", "stall"))
            assert spent <= report.cycles, f"{stage} was busy and stalled at once"
        times = [0, *report.mark_cycles, report.cycles, self.rig.report.now - start]
        assert len(report.mark_cycles) == _marks(job), "marks were lost or made up"
        assert times == sorted(times), f"the marks, the job's end and the clock disagree: {times}"
        return report

    def check_exact(self, job: Job) -> None:
        expected = job.golden
        assert not isinstance(expected, Fault), f"the golden device faults: {expected}"
        self._check_ended()
        if len(wrong := np.flatnonzero(self.dram != expected)):
            shown = slice(wrong[0], wrong[0] + 8)
            raise AssertionError(
                f"{len(wrong)} bytes differ from the golden device's, from "
                f"{job.locate(int(wrong[0]))}: found {self.dram[shown].tobytes().hex(' ')}, "
                f"expected {expected[shown].tobytes().hex(' ')}"
            )
        self._hardware.witness(job, None)

    def recover(self, job: Job, fault: Fault) -> None:
        """After a fault: no closing write, and none outside the regions that the job stores to.

        Then another job must be exact.
        """
        self._check_ended()
        changed = self.dram != job.dram
        stores = tasks_of(Stage.STORE, job.stream.instructions)
        if fault.args == (Cause.TIMEOUT, Stage.STORE, stores):  # The closing write itself was late.
            job.part("notify", changed)[:] = False
        for task in filter(uses_dram, job.stream.instructions):
            if task.queue is Stage.STORE and task.region < len(job.stream.regions):
                job.part(region_name(task.region), changed)[:] = False
        assert not changed.any(), (
            f"after '{fault}', {job.locate(int(changed.argmax()))} has changed"
        )
        self._hardware.witness(job, fault)
        self.run_exactly(errand_job(job.stream.config, 1))

    def _check_ended(self) -> None:
        report = self.rig.report
        assert report.idle and report.idle_at_interrupt, "the job ended with a burst open"


def _marks(job: Job) -> int:
    return sum(isinstance(task, Transfer) and task.mark for task in job.stream.instructions)


def _cycle_budget(job: Job) -> int:
    """More than the job takes in any weather."""
    work = 0
    for task in job.stream.instructions:
        if not isinstance(task, Wait):
            each = task.length if isinstance(task, Transfer) else task.lanes
            work += math.prod(task.counts) * (each + LONGEST_LATENCY_CYCLES * uses_dram(task))
    return LEAST_CYCLES + _STALL_FACTOR * work
