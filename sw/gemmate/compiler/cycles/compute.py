"""The compute stage."""

from __future__ import annotations

import math

from gemmate_hw.spec import timing
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.isa import OUTPUT_LOOPS, Compute, Source, Target

from .events import Events, Log
from .rivals import Rival


class Sequencer:
    """Times an instruction in closed form: its reductions finish at a fixed interval."""

    def __init__(self, events: Events, geometry: Geometry, sums: Rival) -> None:
        self.retired, self.freed = Log(events), Log(events)
        self._sums = sums
        self._slice_lanes = geometry.slice_lanes
        self._sum_cycles = timing.ADDRESS_CYCLES + timing.step_sum_cycles(geometry)
        self._sum_cycles += timing.ACCUMULATE_CYCLES + timing.ALU_CYCLES
        # The first cycles in which any reduction, one that reads sums, and a raw one can finish.
        self._drained = self._sums_landed = self._epilogue_clear = 0

    def issue(self, task: Compute, cycle: int) -> None:
        outputs = math.prod(task.counts[:OUTPUT_LOOPS])
        steps = math.prod(task.counts[OUTPUT_LOOPS:])
        slices = -(-task.lanes // self._slice_lanes)
        first, interval = max(cycle + steps, self._drained), max(steps, slices)
        if task.source is Source.ACC:
            first = max(first, self._sums_landed)
            if task.target is Target.ACC:
                interval = max(steps, slices + timing.ACC_HAZARD_CYCLES)
        if task.target is Target.RAW:
            first = max(first, self._epilogue_clear)

        last = first + (outputs - 1) * interval
        self._drained = last + slices
        summed = self._drained - 1 + self._sum_cycles
        if task.target is Target.ACC:
            self._sums_landed = self._drained + timing.ACC_HAZARD_CYCLES
            until = summed - timing.LOAD_WRITE_CYCLES
            self._sums.add(until - (outputs - 1) * interval - slices, until, outputs * slices)
        elif task.target is Target.EPILOGUE:
            self._epilogue_clear = self._drained + timing.RAW_HAZARD_CYCLES
        self.retired.add(summed + timing.EPILOGUE_CYCLES + 1)
        self.freed.add(last)
