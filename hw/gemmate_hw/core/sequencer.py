"""The compute stage's sequencer: from an instruction to steps of the array."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import copy_fields, delay, delay_valid, fires, layout_of, register
from ..spec.encoding import TOKEN_BITS, encoding_of
from ..spec.geometry import Geometry, log2
from ..spec.isa import OUTPUT_LOOPS, Opcode, Source, Target
from ..spec.registers import Cause
from ..spec.timing import ACC_HAZARD_CYCLES, ADDRESS_CYCLES, RAW_HAZARD_CYCLES
from .bounds import overruns
from .nest import Nest, walk
from .runs import FAULT

SLICE_PATTERNS = ("dest", "acc", "residual", "scale")
"""Patterns that count slices. They move only with the output loops."""


def compute_layout(geometry: Geometry) -> data.StructLayout:
    return layout_of(encoding_of(geometry.config).compute)


def step_layout(geometry: Geometry) -> data.StructLayout:
    """One cycle of the array. ``first`` and ``finish`` bracket a reduction."""
    fields = compute_layout(geometry).members
    return data.StructLayout(
        {
            "input": fields["input_base"],
            "weight": fields["weight_base"],
            **{name: fields[name] for name in ("valid", "zero_point", "reduce")},
            **dict.fromkeys(("lanewise", "unweighted", "first", "finish"), 1),
        }
    )


def settings_layout(geometry: Geometry) -> data.StructLayout:
    """What the ALU and the epilogue need of an instruction: its fields from ``op`` on."""
    fields = compute_layout(geometry).members
    names = list(fields)
    return data.StructLayout({name: fields[name] for name in names[names.index("op") :]})


def result_layout(geometry: Geometry) -> data.StructLayout:
    """Where a finished reduction goes. ``lanes`` is less one; ``last`` ends the instruction."""
    fields = compute_layout(geometry).members
    return data.StructLayout(
        {
            "settings": settings_layout(geometry),
            **{name: fields[f"{name}_base"] for name in SLICE_PATTERNS},
            "lanes": fields["lanes"],
            "last": 1,
        }
    )


class Sequencer(wiring.Component):
    """Issue one step a cycle, three cycles after the instruction, and no gap between instructions.

    This is the only place where compute waits. A reduction's last step is held until the slices
    of the one before have left, and for the hazard cycles of ``spec.timing`` where they apply.
    ``result`` is valid with a step that has ``finish``. Two cycles after a step that leaves a
    buffer, ``fault`` holds for good. The steps go on, so the ports must be halted before a store
    can carry that one's result out.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "i": In(stream.Signature(compute_layout(geometry))),
                "o": Out(stream.Signature(step_layout(geometry), always_ready=True)),
                "result": Out(result_layout(geometry)),
                "fault": Out(FAULT),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry = self._geometry
        m.submodules.nest = nest = Nest(layout=compute_layout(geometry))
        wiring.connect(m, wiring.flipped(self.i), nest.i)
        instruction, point = nest.instruction, nest.o.payload
        finish = point.at_end[OUTPUT_LOOPS:].all()

        more_slices = instruction.lanes[log2(geometry.slice_lanes) :]
        most_slices = geometry.config.block_out // geometry.slice_lanes

        def blocked(name: str, after: Any, cycles: int) -> Signal:
            """High from a finish with ``after``, until ``cycles`` past its last slice."""
            left = Signal(range(most_slices + cycles + 1), name=f"{name}_left")
            active = Signal(name=f"{name}_blocked")
            with m.If(fires(nest.o) & finish & after):
                m.d.sync += [left.eq(more_slices + cycles), active.eq(more_slices + cycles != 0)]
            with m.Elif(active):
                m.d.sync += [left.eq(left - 1), active.eq(left != 1)]
            return active

        target = instruction.target
        hazards = Cat(
            blocked("drain", 1, 0),
            blocked("acc", target == Target.ACC, ACC_HAZARD_CYCLES)
            & (instruction.source == Source.ACC),
            blocked("raw", target == Target.EPILOGUE, RAW_HAZARD_CYCLES) & (target == Target.RAW),
        )
        m.d.comb += nest.o.ready.eq(~(finish & hazards.any()))

        step = Signal.like(self.o.payload)
        result = Signal.like(self.result)
        lanewise = instruction.opcode != Opcode.GEMM
        m.d.comb += [
            *copy_fields(step, instruction, ("zero_point", "reduce")),
            step.valid.eq(
                Mux(lanewise | point.at_end[-1], instruction.valid, geometry.config.block_in)
            ),
            step.lanewise.eq(lanewise),
            step.unweighted.eq(instruction.opcode == Opcode.ALU),
            step.first.eq(point.entered <= OUTPUT_LOOPS),
            step.finish.eq(finish),
            *copy_fields(result.settings, instruction),
            result.lanes.eq(instruction.lanes),
            result.last.eq(point.at_end.all()),
        ]
        m.d.comb += [
            self.o.valid.eq(delay_valid(m, fires(nest.o), ADDRESS_CYCLES, "valid")),
            self.o.payload.eq(delay(m, step, ADDRESS_CYCLES, "step")),
            self.result.eq(delay(m, result, ADDRESS_CYCLES, "result")),
        ]
        addresses = {}
        for view, names in ((self.o.payload, ("input", "weight")), (self.result, SLICE_PATTERNS)):
            for name in names:
                _, addresses[name] = walk(m, nest, name, bits=len(view[name]) + 1)
                m.d.comb += view[name].eq(addresses[name])
        self._report(m, overruns(m, geometry, instruction, step.valid, addresses))
        return m

    def _report(self, m: Module, overrun: Value) -> None:
        """Count the instructions up to the first that overruns."""
        index = Signal(TOKEN_BITS)
        stopped = Signal()
        last = register(m, self.result.last, "checked_last")
        m.d.comb += [
            self.fault.cause.eq(Mux(stopped, Cause.BUFFER, Cause.NONE)),
            self.fault.index.eq(index),
        ]
        with m.If(delay_valid(m, self.o.valid, 1, "checked") & ~stopped):
            with m.If(overrun):
                m.d.sync += stopped.eq(1)
            with m.Elif(last):
                m.d.sync += index.eq(index + 1)
