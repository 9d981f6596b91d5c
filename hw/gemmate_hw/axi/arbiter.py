"""One memory port for several cores."""

from __future__ import annotations

from typing import Any

from amaranth import Array, Cat, Module, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from ..parts import next_in_turn
from ..spec.geometry import Geometry
from ..spec.memory import PORT_BURSTS
from ..streams import Queue
from .signatures import axi, burst_attributes

HEARD = data.StructLayout({"reads": 1, "writes": 1})


class Arbiter(wiring.Component):
    """Share a bus among masters, a burst at a time, round-robin in each direction.

    An address takes a cycle, and data and responses none. Every burst has ID 0, so they come in
    the order of the addresses, and a master that holds back a beat holds back the others' too.
    ``heard``: in this cycle the slave takes or offers something, for whichever master.
    """

    def __init__(self, *, geometry: Geometry, masters: int) -> None:
        if masters < 2:
            raise ValueError(f"an arbiter needs at least 2 masters, not {masters}")
        self._bus_bytes = geometry.bus_bytes
        bus = axi(geometry)
        super().__init__({"masters": In(bus).array(masters), "bus": Out(bus), "heard": Out(HEARD)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, owner = self.bus, range(len(self.masters))
        m.submodules.readers = readers = Queue(owner, depth=PORT_BURSTS)
        m.submodules.writers = writers = Queue(owner, depth=PORT_BURSTS)
        m.submodules.answers = answers = Queue(owner, depth=PORT_BURSTS)
        self._address(m, "ar", readers.i)
        self._address(m, "aw", answers.i)
        self._respond(m, "r", readers.o, bus.rlast, "data", "resp", "last")
        self._respond(m, "b", answers.o, 1, "resp")
        m.d.comb += [
            self.heard.reads.eq(bus.arvalid & bus.arready | bus.rvalid),
            self.heard.writes.eq(bus.awvalid & bus.awready | bus.wvalid & bus.wready | bus.bvalid),
        ]

        # A burst's beats go before its response, so `writers` is never fuller than `answers`.
        m.d.comb += [
            writers.i.valid.eq(answers.i.valid & answers.i.ready),
            writers.i.payload.eq(answers.i.payload),
            bus.wvalid.eq(writers.o.valid & self._of(writers.o.payload, "wvalid")),
            writers.o.ready.eq(bus.wvalid & bus.wready & bus.wlast),
        ]
        for name in ("wdata", "wstrb", "wlast"):
            m.d.comb += getattr(bus, name).eq(self._of(writers.o.payload, name))
        for index, master in enumerate(self.masters):
            m.d.comb += master.wready.eq(
                bus.wready & writers.o.valid & (writers.o.payload == index)
            )
        return m

    def _of(self, master: Value, name: str) -> Any:
        return Array(getattr(each, name) for each in self.masters)[master]

    def _address(self, m: Module, channel: str, owners: Any) -> None:
        def pin(bus: Any, name: str) -> Any:
            return getattr(bus, channel + name)

        bus, asking = self.bus, [pin(master, "valid") for master in self.masters]
        previous = Signal.like(owners.payload, name=f"{channel}_previous")
        chosen = next_in_turn(m, previous, asking, f"{channel}_chosen")
        free = ~pin(bus, "valid") | pin(bus, "ready")
        m.d.comb += burst_attributes(bus, channel, self._bus_bytes)
        m.d.comb += [owners.valid.eq(free & Cat(asking).any()), owners.payload.eq(chosen)]
        takes = owners.valid & owners.ready
        for index, master in enumerate(self.masters):
            m.d.comb += pin(master, "ready").eq(takes & (chosen == index))
        with m.If(free):
            m.d.sync += pin(bus, "valid").eq(takes)
        with m.If(takes):
            m.d.sync += previous.eq(chosen)
            for name in ("addr", "len", "qos"):
                m.d.sync += pin(bus, name).eq(self._of(chosen, channel + name))

    def _respond(self, m: Module, channel: str, owners: Any, last: Any, *names: str) -> None:
        valid, ready = (getattr(self.bus, channel + name) for name in ("valid", "ready"))
        m.d.comb += [
            ready.eq(owners.valid & self._of(owners.payload, f"{channel}ready")),
            owners.ready.eq(valid & ready & last),
        ]
        for index, master in enumerate(self.masters):
            owns = owners.valid & (owners.payload == index)
            m.d.comb += getattr(master, f"{channel}valid").eq(valid & owns)
            for name in names:
                m.d.comb += getattr(master, channel + name).eq(getattr(self.bus, channel + name))
