"""Ways to hold a stream's items, and to cut its combinational paths."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import fifo, stream, wiring
from amaranth.lib.wiring import In, Out

from .parts import fires, register
from .spec.timing import LUT_RAM_DEPTH


def _ends(shape: Any) -> dict[str, Any]:
    return {"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))}


class Skid(wiring.Component):
    """Hold up to two items. One a cycle, a cycle later; every output is a flip-flop."""

    def __init__(self, shape: Any) -> None:
        super().__init__(_ends(shape))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        full = Signal()
        spare = register(m, self.i.payload, "spare", enable=fires(self.i))
        moves, offered = ~self.o.valid | self.o.ready, full | self.i.valid
        item = register(m, Mux(full, spare, self.i.payload), "item", enable=moves & offered)
        m.d.comb += [self.i.ready.eq(~full), self.o.payload.eq(item)]
        m.d.sync += [self.o.valid.eq(offered | ~moves), full.eq(offered & ~moves)]
        return m


class Queue(wiring.Component):
    """A first-in, first-out queue of at least ``depth`` items. No path crosses it in a cycle.

    One item a cycle, a cycle later. A queue deep enough to need block RAM takes three cycles, as
    that RAM's slow output goes through a register.
    """

    def __init__(self, shape: Any, *, depth: int) -> None:
        self._depth = depth
        super().__init__({**_ends(shape), "level": Out(range(depth + 3))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        width = len(Value.cast(self.i.payload))
        m.submodules.fifo = store = (
            fifo.SyncFIFO(width=width, depth=self._depth)
            if self._depth <= LUT_RAM_DEPTH
            else fifo.SyncFIFOBuffered(width=width, depth=self._depth + 1)
        )
        m.d.comb += [
            store.w_data.eq(self.i.payload),
            store.w_en.eq(self.i.valid),
            self.i.ready.eq(store.w_rdy),
        ]
        if self._depth <= LUT_RAM_DEPTH:
            m.d.comb += [
                self.o.payload.eq(store.r_data),
                self.o.valid.eq(store.r_rdy),
                store.r_en.eq(self.o.ready),
                self.level.eq(store.level),
            ]
            return m
        m.d.comb += [
            self.o.payload.eq(register(m, store.r_data, "item", enable=store.r_en & store.r_rdy)),
            store.r_en.eq(~self.o.valid | self.o.ready),
            self.level.eq(store.level + self.o.valid),
        ]
        with m.If(store.r_en):
            m.d.sync += self.o.valid.eq(store.r_rdy)
        return m
