"""Jobs on several cores at once, in one DRAM: a board's, or a simulated one that is like it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmate.program.program import Program
from gemmate_hw.spec.errors import GemmateError

from .backend import Execution
from .banks import Banks
from .driver import Driver, JobReport, Steps
from .engine import Ended, Engine, NoRoom, Order
from .job import execution_of
from .memory.ledger import Ledger
from .memory.pool import free
from .memory.resident import Frame, Resident


@dataclass
class _Flight:
    order: Order
    resident: Resident
    frame: Frame
    driver: Driver
    core: int
    steps: Steps
    pause_cycles: int = 0
    start_cycle: int | None = None


class BankEngine(Engine):
    """``settle`` leaves all the hardware idle, and gives its banks. ``now`` is its clock."""

    def __init__(
        self,
        cores: int,
        memory: Ledger,
        settle: Callable[[], Banks],
        now: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.places, self._memory, self._settle, self._now = cores, memory, settle, now
        self._banks: Banks
        self._flights: dict[int, _Flight] = {}
        self._kept: dict[int, Frame] = {}
        self._is_stuck = False

    def width(self, program: Program) -> int:
        return program.cores

    def start(self, order: Order, place: int) -> None:
        if not self._flights:
            self._banks, self._is_stuck = self._settle(), False
        elif self._is_stuck:
            raise NoRoom("a core cannot stop")
        resident, is_shared = self._memory.hold(order.program)
        frame, driver = resident.frame, self._banks.drivers[place]
        try:
            if is_shared or order.keep or order.links:
                links = {x: self._kept[job].address_of(y) for x, (job, y) in order.links.items()}
                frame = resident.new_frame(order.program, self._memory.allocate, links)
            else:
                resident.refresh()
            frame.write_inputs(order.arrays)
        except BaseException:
            free(frame.buffers)
            self._memory.let_go(resident)
            raise
        steps = resident.job.steps(driver, frame.descriptor_address, order.progress)
        flight = _Flight(order, resident, frame, driver, place, steps, start_cycle=self._now())
        try:
            flight.pause_cycles = next(steps)
        except BaseException:
            self._discard(flight)
            raise
        self._flights[order.number] = flight

    def poll(self) -> Ended:
        self._banks.port.pause(min(flight.pause_cycles for flight in self._flights.values()))
        ended: Ended = []
        for number, flight in list(self._flights.items()):
            try:
                try:
                    flight.pause_cycles = next(flight.steps)
                    continue
                except StopIteration as end:
                    ended.append((number, self._collect(flight, end.value)))
            except BaseException as error:
                self._discard(flight)
                ended.append((number, error))
            del self._flights[number]
        return ended

    def holds(self, job: int) -> bool:
        return job in self._kept

    def drop(self, job: int) -> None:
        if frame := self._kept.pop(job, None):
            free(frame.buffers)

    def close(self) -> None:
        while self._flights:
            _, flight = self._flights.popitem()
            flight.steps.close()
            self._discard(flight)
        for job in list(self._kept):
            self.drop(job)

    def _collect(self, flight: _Flight, report: JobReport) -> Execution:
        flight.driver.settle()  # Or its interrupt would cut short every pause.
        execution = execution_of(report, flight.frame.read_outputs())
        if flight.order.keep:
            flight.frame.keep_only_outputs()
            self._kept[flight.order.number] = flight.frame
        else:
            free(flight.frame.buffers)
        self._memory.let_go(flight.resident)
        return replace(execution, core=flight.core, start_cycle=flight.start_cycle)

    def _discard(self, flight: _Flight) -> None:
        """What a job that cannot stop may still write stays taken until the hardware settles."""
        with suppress(GemmateError):
            flight.driver.settle()
            free(flight.frame.buffers)
            return self._memory.let_go(flight.resident)
        self._is_stuck = True
        self._memory.quarantine(flight.resident, flight.frame.buffers)
