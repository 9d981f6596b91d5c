"""One core of a job, at its worst."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from gemmate.program.program import Image
from gemmate_hw.spec.geometry import QUEUES, Buffer, Geometry, Stage
from gemmate_hw.spec.isa import OUTPUT_LOOPS, Compute, Target, Transfer
from gemmate_hw.spec.memory import Memory

from ..bursts import Cutter
from ..compute import Sequencer
from ..events import Events
from ..queues import InstructionQueue, Unit
from ..rivals import Rival
from .burden import Burdens, totals
from .crowd import Users, full_burst, tally
from .fetching import FetchPort
from .movers import Mover
from .overlaps import Overlaps


class Work:
    """One stream of a job, whichever core runs it and whoever else is there."""

    def __init__(self, image: Image, geometry: Geometry, cutter: Cutter, stream: int) -> None:
        self.geometry = geometry
        instructions = (x for x in image.instructions if x.core == stream)
        self.overlaps = Overlaps(instructions, geometry.config)
        self.tallies = {
            stage: [tally(cutter, x) for x in self.overlaps.tasks[stage] if isinstance(x, Transfer)]
            for stage in QUEUES
            if stage is not Stage.COMPUTE
        }
        self.kinds = {
            stage: {burst for kinds in set(tallies) for burst, _ in kinds if burst[2]}
            for stage, tallies in self.tallies.items()
        }
        """Of each stage's bursts in DRAM."""
        self.kinds[Stage.FETCH] = {full_burst(geometry)}


class Core:
    """Its stages, and the delays that their times leave out."""

    def __init__(
        self,
        events: Events,
        queues: Mapping[Stage, InstructionQueue],
        core: int,
        work: Work,
        memory: Memory,
        users: Users,
    ) -> None:
        self._work, geometry = work, work.geometry
        self._shares_port = len(geometry.port_cores[geometry.port_of(Stage.FETCH, core)]) > 1
        burdens = {x: Burdens(geometry, memory, users, core, x) for x in work.kinds}
        self._turn_cycles = burdens[Stage.FETCH].turn_cycles
        self.units: dict[Stage, Unit] = {Stage.COMPUTE: Sequencer(events, geometry, Rival())}
        self._movers: dict[Stage, Mover] = {
            x: Mover(events, x, queues[x], burdens[x], work.overlaps, own, self.units)
            for x, own in work.tallies.items()
        }
        self.units |= self._movers
        self._port = FetchPort(events, burdens[Stage.FETCH], list(self._movers.values()))
        self.fetch = self._port.fetch

    def own_charge_cycles(self) -> float:
        return self._port.charge_cycles + self._rival_writes()

    def others_charge_cycles(self, restless: Container[Stage]) -> float:
        """What it can cost the job's other cores, which allow already for ``restless`` stages."""
        cycles = 0.0
        if self._shares_port:
            cycles += self._rival_writes() + sum(
                mover.fills[-1] for stage, mover in self._movers.items() if stage is not Stage.STORE
            )
        moved = {stage: (x.lines[-1], x.held[-1]) for stage, x in self._movers.items()}
        moved[Stage.FETCH] = self._port.lines, self._port.held_cycles
        for stage, (lines, held) in moved.items():
            if stage not in restless:
                cycles += lines * self._turn_cycles + held * self._shares_port
        return cycles

    def _rival_writes(self) -> float:
        """The writes of copies and of sums that can hold up a load at their buffer's write port."""
        overlaps, slice_lanes = self._work.overlaps, self._work.geometry.slice_lanes
        loads = [task for task in overlaps.tasks[Stage.LOAD] if isinstance(task, Transfer)]
        into = {x: totals(task.buffer is x for task in loads) for x in (Buffer.INPUT, Buffer.ACC)}

        def meets_load(queue: Stage, index: int, buffer: Buffer) -> bool:
            beside = overlaps.beside(queue, index, Stage.LOAD)
            return into[buffer][beside.stop] > into[buffer][beside.start]

        writes = 0.0
        for index, burden in enumerate(self._movers[Stage.STORE].burdens):
            if not burden.lines and meets_load(Stage.STORE, index, Buffer.INPUT):
                writes += burden.body_cycles
        for index, task in enumerate(overlaps.tasks[Stage.COMPUTE]):
            if not isinstance(task, Compute) or task.target is not Target.ACC:
                continue
            if meets_load(Stage.COMPUTE, index, Buffer.ACC):
                writes += math.prod(task.counts[:OUTPUT_LOOPS]) * -(-task.lanes // slice_lanes)
        return writes
