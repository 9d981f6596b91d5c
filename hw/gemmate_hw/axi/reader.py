"""The read half of a memory port."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from ..parts import fires, next_in_turn
from ..spec.geometry import Geometry
from ..spec.memory import PORT_BURSTS
from ..streams import Queue, Skid
from .signatures import axi_read, burst_attributes, read_beat, read_client


class Reader(wiring.Component):
    """Share one port's read channels among clients, a burst at a time, round-robin.

    Every burst has ID 0, so beats return in order and a queue of owners steers them. One burst
    and one beat pass a cycle, each with a cycle's latency. A client that holds back a beat holds
    back the others' too. With ``halt``, no burst starts and beats are dropped; ``quiet`` then says
    that the bus has nothing open. ``waiting`` has the bit of the oldest open burst's client, in
    each cycle in which the slave neither takes an address nor offers a beat.
    """

    def __init__(self, *, geometry: Geometry, clients: int) -> None:
        if clients < 1:
            raise ValueError(f"a reader needs a client, not {clients}")
        self._bus_bytes = geometry.bus_bytes
        super().__init__(
            {
                "clients": In(read_client(geometry)).array(clients),
                "bus": Out(axi_read(geometry)),
                "halt": In(1),
                "quiet": Out(1),
                "waiting": Out(clients),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus, count = self.bus, len(self.clients)
        owner = range(max(count, 2))
        m.submodules.owners = owners = Queue(owner, depth=PORT_BURSTS)
        m.submodules.beats = beats = Skid(
            data.StructLayout({"beat": read_beat(self._bus_bytes), "owner": count})
        )

        previous = Signal(owner)
        asking = [client.bursts.valid for client in self.clients]
        chosen = next_in_turn(m, previous, asking, "chosen")

        room = (~bus.arvalid | bus.arready) & owners.i.ready & ~self.halt
        asked = Cat(asking).any()
        m.d.comb += burst_attributes(bus, "ar", self._bus_bytes)
        m.d.comb += [owners.i.valid.eq(room & asked), owners.i.payload.eq(chosen)]
        with m.If(bus.arready):
            m.d.sync += bus.arvalid.eq(0)
        for index, client in enumerate(self.clients):
            m.d.comb += client.bursts.ready.eq(room & (chosen == index))
            with m.If(fires(client.bursts)):
                m.d.sync += [
                    bus.arvalid.eq(1),
                    bus.araddr.eq(client.bursts.payload.address),
                    bus.arlen.eq(client.bursts.payload.len),
                    previous.eq(index),
                ]

        # A beat carries its owner as a bit for each client.
        arrived, held = beats.i.payload, beats.o.payload
        m.d.comb += [
            beats.i.valid.eq(bus.rvalid),
            arrived.beat.eq(Cat(bus.rdata, bus.rresp, bus.rlast)),
            arrived.owner.eq(1 << owners.o.payload if count > 1 else 1),
            bus.rready.eq(beats.i.ready),
            owners.o.ready.eq(fires(beats.i) & bus.rlast),
            self.quiet.eq(~owners.o.valid),
        ]
        with m.If(owners.o.valid & ~bus.rvalid & ~(bus.arvalid & bus.arready)):
            m.d.comb += self.waiting.eq(arrived.owner)
        for client, owns in zip(self.clients, held.owner, strict=True):
            m.d.comb += [
                client.beats.valid.eq(beats.o.valid & owns & ~self.halt),
                client.beats.payload.eq(held.beat),
            ]
        taken = (Cat(client.beats.ready for client in self.clients) & held.owner).any()
        m.d.comb += beats.o.ready.eq(taken | self.halt)
        return m
