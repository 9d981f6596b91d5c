"""Loop nests, and the addresses that follow them."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import fires, register, select


class Nest(wiring.Component):
    """Offer each instruction once for every point of its ``counts``, the last loop fastest.

    One point a cycle, from the cycle after ``i``, with no gap between instructions. ``at_end`` has
    a bit for each loop in its last trip. ``entered`` is 0 at the first point, and otherwise one
    more than the loop that has just stepped. ``i.ready`` depends combinationally on ``o.ready``.
    """

    def __init__(self, *, layout: data.StructLayout) -> None:
        self._loops = loops = layout.members["counts"].length
        point = data.StructLayout({"at_end": loops, "entered": range(loops + 1)})
        super().__init__(
            {
                "i": In(stream.Signature(layout)),
                "o": Out(stream.Signature(point)),
                "instruction": Out(layout),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        point = self.o.payload
        held = register(m, self.i.payload, "held", enable=fires(self.i))
        m.d.comb += [
            self.instruction.eq(held),
            self.i.ready.eq(~self.o.valid | (self.o.ready & point.at_end.all())),
        ]
        with m.If(self.i.ready):
            m.d.sync += [self.o.valid.eq(self.i.valid), point.entered.eq(0)]

        for loop in range(self._loops):
            count, at_end = held.counts[loop], point.at_end[loop]  # Counts are less one.
            next_trip = Signal(len(count), name=f"next_trip{loop}", reset_less=True)
            with m.If(self.i.ready):
                m.d.sync += [next_trip.eq(1), at_end.eq(self.i.payload.counts[loop] == 0)]
            with m.Elif(self.o.ready & point.at_end[loop + 1 :].all()):
                with m.If(at_end):
                    m.d.sync += [next_trip.eq(1), at_end.eq(count == 0)]
                with m.Else():
                    m.d.sync += [
                        next_trip.eq(next_trip + 1),
                        at_end.eq(next_trip == count),
                        point.entered.eq(loop + 1),
                    ]
        return m


def walk(m: Module, nest: Nest, name: str, *, bits: int, enable: Any = None) -> tuple[Value, Value]:
    """Follow the pattern ``name`` of the nest's instruction, modulo ``2**bits``.

    Gives what each point adds, one enabled cycle after the point fires, and its address, after two.
    """
    entered = nest.o.payload.entered
    base, jumps = nest.instruction[f"{name}_base"], list(nest.instruction[f"{name}_jumps"])
    choices = dict(enumerate([base, *(jump.as_unsigned()[:bits] for jump in jumps)]))
    # Loops inside those of the pattern add nothing.
    step = register(m, select(entered, choices), f"{name}_step", enable=enable)
    moves = register(m, fires(nest.o), f"{name}_moves", enable=enable)
    restarts = register(m, entered == 0, f"{name}_restarts", enable=enable)
    address = Signal(bits, name=f"{name}_address", reset_less=True)
    with m.If(moves if enable is None else moves & enable):
        m.d.sync += address.eq(Mux(restarts, 0, address) + step)
    return step, address
