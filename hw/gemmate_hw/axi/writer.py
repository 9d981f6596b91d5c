"""The write half of a memory port."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import fires
from ..spec.geometry import Geometry
from ..spec.memory import PORT_BURSTS
from ..spec.registers import Cause
from ..spec.timing import writer_beats
from ..streams import Queue
from .bursts import BurstCounter
from .signatures import axi_write, burst_attributes, burst_layout, cause_of

ENDING = data.StructLayout({"retire": 1, "mark": 1, "on_chip": 1})
"""What to report once a burst is answered. An ``on_chip`` one only keeps its place in line."""


def write_beat(geometry: Geometry) -> data.StructLayout:
    """One beat. Those of a burst are adjacent, and its last has ``end``."""
    return data.StructLayout(
        {
            "data": geometry.config.bus_bits,
            "strobe": geometry.bus_bytes,
            "address": geometry.config.address_bits,
            "end": 1,
            "ending": ENDING,
        }
    )


class Writer(wiring.Component):
    """Write beats in bursts, one beat a cycle.

    A burst starts only when all its beats are here, so it never holds the bus idle and can always
    be finished. W is offered a cycle after AW, whether or not that is taken. ``retire`` and
    ``mark`` pulse a cycle after the response; an error sets ``fault`` for good instead. With
    ``halt``, no burst starts; ``quiet`` then says that the bus has nothing open. ``waiting``: a
    burst is open, and in this cycle the slave neither takes anything nor answers.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "i": In(stream.Signature(write_beat(geometry))),
                "bus": Out(axi_write(geometry)),
                "retire": Out(1),
                "mark": Out(1),
                "fault": Out(range(len(Cause))),
                "halt": In(1),
                "quiet": Out(1),
                "waiting": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry, bus, beat = self._geometry, self.bus, self.i.payload
        whole = data.StructLayout({"burst": burst_layout(geometry), "ending": ENDING})
        m.submodules.counter = counter = BurstCounter(geometry=geometry)
        m.submodules.beats = beats = Queue(
            len(bus.wdata) + len(bus.wstrb) + 1, depth=writer_beats(geometry)
        )
        m.submodules.bursts = bursts = Queue(whole, depth=PORT_BURSTS)
        m.submodules.endings = endings = Queue(ENDING, depth=PORT_BURSTS)

        m.d.comb += [
            self.i.ready.eq(beats.i.ready & bursts.i.ready),
            counter.step.eq(fires(self.i)),
            counter.address.eq(beat.address),
            counter.end.eq(beat.end),
            beats.i.valid.eq(fires(self.i) & ~beat.ending.on_chip),
            beats.i.payload.eq(Cat(beat.data, beat.strobe, beat.end)),
            bursts.i.valid.eq(fires(self.i) & beat.end),
            bursts.i.payload.burst.eq(counter.burst),
            bursts.i.payload.ending.eq(beat.ending),
        ]

        # Bursts whose address has been offered and whose last beat has not.
        owed = Signal(range(PORT_BURSTS + 1))
        head = bursts.o.payload
        start = fires(bursts.o) & ~head.ending.on_chip
        m.d.comb += burst_attributes(bus, "aw", geometry.bus_bytes)
        m.d.comb += [
            bursts.o.ready.eq((~bus.awvalid | bus.awready) & endings.i.ready & ~self.halt),
            endings.i.valid.eq(fires(bursts.o)),
            endings.i.payload.eq(head.ending),
            beats.o.ready.eq((~bus.wvalid | bus.wready) & (owed != 0)),
        ]
        m.d.sync += owed.eq(owed + start - (fires(beats.o) & beats.o.payload[-1]))
        with m.If(start):
            m.d.sync += [
                bus.awvalid.eq(1),
                bus.awaddr.eq(head.burst.address),
                bus.awlen.eq(head.burst.len),
            ]
        with m.Elif(bus.awready):
            m.d.sync += bus.awvalid.eq(0)
        with m.If(fires(beats.o)):
            m.d.sync += [bus.wvalid.eq(1), Cat(bus.wdata, bus.wstrb, bus.wlast).eq(beats.o.payload)]
        with m.Elif(bus.wready):
            m.d.sync += bus.wvalid.eq(0)

        oldest = endings.o.payload
        heard = bus.awvalid & bus.awready | bus.wvalid & bus.wready | bus.bvalid
        m.d.comb += [
            self.waiting.eq(bus.bready & ~heard),
            bus.bready.eq(endings.o.valid & ~oldest.on_chip),
            endings.o.ready.eq(oldest.on_chip | bus.bvalid),
            self.quiet.eq(~endings.o.valid),
        ]
        m.d.sync += [self.retire.eq(0), self.mark.eq(0)]
        with m.If(fires(endings.o) & (self.fault == Cause.NONE)):
            with m.If(~oldest.on_chip & (cause_of(bus.bresp) != Cause.NONE)):
                m.d.sync += self.fault.eq(cause_of(bus.bresp))
            with m.Else():
                m.d.sync += [self.retire.eq(oldest.retire), self.mark.eq(oldest.mark)]
        return m
