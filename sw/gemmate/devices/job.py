"""A program as the driver needs to know it, whatever hardware runs it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain

from gemmate.program.hazards import Task
from gemmate.program.marks import joint_marks, marking_cores
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.isa import Transfer

from .backend import Execution, Progress
from .driver import Driver, JobReport, Steps, unseen_bytes

# Each is several times the worst that a working board should show.
_START_CYCLES = 1 << 24
_TASK_CYCLES = 4096
_RUN_CYCLES = 512
_BYTE_CYCLES = 8


@dataclass(frozen=True)
class Job:
    """Working these out takes longer than a small model runs, so a board keeps them."""

    tasks: int
    cores: int
    marking: list[list[int]]
    """The cores that mark each layer's end."""
    unseen_bytes: int
    limit_cycles: int | None

    @staticmethod
    def of(program: Program, *, timed: bool = False) -> Job:
        """A ``timed`` job is stopped once it is far too late. A simulated memory can be slower."""
        image = image_of(program)
        return Job(
            len(image.tasks),
            image.cores,
            marking_cores(image),
            unseen_bytes(image.tasks),
            _START_CYCLES + sum(map(_slowest_cycles, image.tasks)) if timed else None,
        )

    def run(self, driver: Driver, descriptor_address: int, progress: Progress | None) -> JobReport:
        return driver.complete(self.steps(driver, descriptor_address, progress))

    def steps(self, driver: Driver, descriptor_address: int, progress: Progress | None) -> Steps:
        """On settled cores. The report has one mark for each layer that has any."""

        def on_poll(retired: int) -> None:
            if progress:
                progress(retired, self.tasks)

        counts = Counter(chain.from_iterable(self.marking))
        report = yield from driver.steps(
            descriptor_address,
            marks=counts[0],
            follower_marks=[counts[core] for core in range(1, self.cores)],
            on_poll=on_poll,
            unseen_bytes=self.unseen_bytes,
            limit_cycles=self.limit_cycles,
        )
        on_poll(self.tasks)
        marks = joint_marks(self.marking, [report.mark_cycles, *report.follower_marks])
        return JobReport(report.cycles, report.counters, tuple(marks))


def execution_of(report: JobReport, outputs: dict[str, Array]) -> Execution:
    return Execution(outputs, report.cycles, report.counters, report.mark_cycles)


def _slowest_cycles(task: Task) -> int:
    """With nothing overlapped, a slow memory, and an epilogue of one lane."""
    each = _RUN_CYCLES + _BYTE_CYCLES * task.length if isinstance(task, Transfer) else task.lanes
    return _TASK_CYCLES + math.prod(task.counts) * (each + 1)
