"""The compute stage."""

from __future__ import annotations

from typing import Any

from amaranth import Module
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import delay, delay_valid, pass_through
from ..spec import timing
from ..spec.geometry import Buffer, Geometry
from ..streams import Queue
from .accumulators import Accumulators, Slicer
from .array import MacArray
from .buffers import buffer_read_port
from .runs import FAULT
from .sequencer import Sequencer, compute_layout
from .writeback import Writeback, writeback_ports


class Compute(wiring.Component):
    """Run ``GEMM``, ``DEPTHWISE`` and ``ALU`` instructions, one step a cycle.

    Only the sequencer waits. Behind it, every signal is delayed to meet its data, settings
    included, so the array does not drain between instructions. ``retire`` is high as an
    instruction's last slice leaves the epilogue. ``range_fault`` is the sequencer's.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "i": In(stream.Signature(compute_layout(geometry))),
                "retire": Out(1),
                "range_fault": Out(FAULT),
                "input": Out(buffer_read_port(geometry, Buffer.INPUT)),
                "weight": Out(buffer_read_port(geometry, Buffer.WEIGHT)),
                **writeback_ports(geometry),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry = self._geometry
        m.submodules.sequencer = sequencer = Sequencer(geometry=geometry)
        m.submodules.array = array = MacArray(geometry=geometry)
        m.submodules.accumulators = accumulators = Accumulators(geometry=geometry)
        m.submodules.slicer = slicer = Slicer(geometry=geometry)
        m.submodules.writeback = writeback = Writeback(geometry=geometry)
        wiring.connect(m, wiring.flipped(self.i), sequencer.i)
        wiring.connect(m, slicer.o, writeback.i)
        for name in writeback_ports(geometry):
            pass_through(m, getattr(writeback, name), getattr(self, name))

        # When a step's tile is asked for, its sums are ready, and its slices are announced.
        weight_cycles = timing.INPUT_CYCLES + timing.WEIGHT_DUE_CYCLES - timing.RAM_CYCLES
        sum_cycles = timing.step_sum_cycles(geometry)
        slicer_cycles = timing.slicer_cycles(geometry)

        m.submodules.results = results = Queue(sequencer.result.shape(), depth=slicer_cycles + 1)
        step, valid = sequencer.o.payload, sequencer.o.valid
        m.d.comb += [
            self.input.index.eq(step.input),
            self.weight.index.eq(delay(m, step.weight, weight_cycles, "weight")),
            array.x.eq(self.input.data),
            accumulators.valid.eq(delay_valid(m, valid, sum_cycles, "step")),
            results.i.valid.eq(valid & step.finish),
            results.i.payload.eq(sequencer.result),
            results.o.ready.eq(delay_valid(m, results.i.valid, slicer_cycles, "finish")),
            slicer.i.valid.eq(results.o.ready),
            slicer.i.payload.eq(results.o.payload),
            self.retire.eq(writeback.retire),
            self.range_fault.eq(sequencer.fault),
        ]
        for name in ("zero_point", "valid", "lanewise", "unweighted"):
            m.d.comb += getattr(array, name).eq(delay(m, step[name], timing.INPUT_CYCLES, name))
        for name in ("first", "finish", "reduce"):
            m.d.comb += getattr(accumulators, name).eq(delay(m, step[name], sum_cycles, name))
        for sinks, sources in (
            (array.w, self.weight.data),
            (accumulators.sums, array.sums),
            (writeback.values, accumulators.slice),
        ):
            m.d.comb += [sink.eq(source) for sink, source in zip(sinks, sources, strict=True)]
        return m
