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
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.isa import Transfer, Wait
from gemmate_hw.spec.registers import BANK_BYTES, REGISTERS, Cause

from .errand import errand_job
from .jobs import Job, ending, region_name, tasks_of, uses_dram
from .rig import LEAST_CYCLES, Rig
from .weather import LONGEST_LATENCY_CYCLES, Weather

TIMEOUT_CYCLES = 8000
"""Longer than any weather's silence."""
_STALL_FACTOR = 16
_POLL_CYCLES = 200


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
        """One for each bank. ``driver`` is the first."""
        config = self._hardware.config
        self.drivers = [
            Driver(self.rig, config, core=core, timeout_cycles=timeout_cycles)
            for core in range(config.cores)
        ]
        self.driver = self.drivers[0]

    def read(self, name: str, bank: int = 0) -> int:
        return self.rig.read(bank * BANK_BYTES + REGISTERS[name].offset)

    def fields(self, name: str, bank: int = 0) -> dict[str, Any]:
        return REGISTERS[name].layout.unpack(self.read(name, bank))

    def flag(self, name: str, flag: str, bank: int = 0) -> None:
        layout = REGISTERS[name].layout
        value = layout.pack({field.name: field.name == flag for field in layout.fields})
        self.rig.write(bank * BANK_BYTES + REGISTERS[name].offset, value)

    def load(self, *jobs: Job) -> None:
        """Leave the hardware idle, on a copy of a job's DRAM, or of some ``side_by_side``."""
        self.rig.deadline = self.rig.report.now + sum(map(_cycle_budget, jobs))
        for driver in self.drivers:
            driver.settle()
        self.dram, self._base = np.concatenate([job.dram for job in jobs]), jobs[0].base
        self.rig.attach(self.dram, self._base)

    def dram_of(self, job: Job) -> Array:
        return self.dram[job.base - self._base :][: len(job.dram)]

    def drive(self, job: Job) -> JobReport | Fault:
        """Run a job that is loaded."""
        marks, *follower_marks = _marks(job)
        try:
            return self.driver.run(
                job.descriptor,
                marks=marks,
                follower_marks=follower_marks,
                on_poll=lambda _: None,
                unseen_bytes=unseen_bytes(job.stream.instructions),
            )
        except Fault as fault:
            return fault

    def await_interrupt(self) -> None:
        self.rig.pause(1)
        while not self.rig.report.interrupt:
            self.rig.pause(TIMEOUT_CYCLES)

    def await_end(self, bank: int) -> Fault | None:
        """Until a bank has no job that can run. Gives its fault, if any."""
        while (status := self.fields("status", bank))["busy"] and not status["fault"]:
            self.rig.step(_POLL_CYCLES)
        return self.drivers[bank].fault() if status["fault"] else None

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
            assert spent <= report.cycles * job.stream.cores, f"{stage} was busy and stalled"
        marks = report.mark_cycles, *report.follower_marks
        assert list(map(len, marks)) == _marks(job), "marks were lost or made up"
        for own in marks:
            times = [0, *own, report.cycles, self.rig.report.now - start]
            assert times == sorted(times), f"the marks, the end and the clock disagree: {times}"
        return report

    def check_exact(self, job: Job) -> None:
        self._check_ended()
        self.check_dram(job)

    def check_dram(self, job: Job) -> None:
        """The job's own part of it. Others may still be running."""
        found, expected = self.dram_of(job), job.golden
        assert not isinstance(expected, Fault), f"the golden device faults: {expected}"
        if len(wrong := np.flatnonzero(found != expected)):
            shown = slice(wrong[0], wrong[0] + 8)
            raise AssertionError(
                f"{len(wrong)} bytes differ from the golden device's, from "
                f"{job.locate(int(wrong[0]))}: found {found[shown].tobytes().hex(' ')}, "
                f"expected {expected[shown].tobytes().hex(' ')}"
            )
        self._hardware.witness(job, None)

    def recover(self, job: Job, fault: Fault) -> None:
        """After a fault: no closing write, and none outside the regions that the job stores to.

        Then another job must be exact.
        """
        self._check_ended()
        changed = self.dram_of(job) != job.dram
        stores = tasks_of(Stage.STORE, job.stream.instructions)
        if ending(fault) == (Cause.TIMEOUT, Stage.STORE, stores, 0):  # The closing write was late.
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


def _marks(job: Job) -> list[int]:
    """How many each of its cores makes."""
    streams = map(job.stream.of, range(job.stream.cores))
    return [sum(isinstance(task, Transfer) and task.mark for task in own) for own in streams]


def _cycle_budget(job: Job) -> int:
    """More than the job takes in any weather."""
    work = 0
    for task in job.stream.instructions:
        if not isinstance(task, Wait):
            each = task.length if isinstance(task, Transfer) else task.lanes
            work += math.prod(task.counts) * (each + LONGEST_LATENCY_CYCLES * uses_dram(task))
    return LEAST_CYCLES + _STALL_FACTOR * work
