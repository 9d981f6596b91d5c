# amaranth: UnusedElaboratable=no
"""What joins two chained accelerators: a decoder, a width converter and an arbiter, for writes."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from gemmate_hw.axi.signatures import AXI_LITE, axi_write
from gemmate_hw.spec.bitfields import WORD_BITS, WORD_BYTES
from gemmate_hw.spec.geometry import Geometry, log2
from gemmate_hw.spec.registers import CONTROL_ADDRESS_BITS

_LITE_WRITE = wiring.Signature(
    {name: member for name, member in AXI_LITE.members.items() if not name.startswith(("ar", "r"))}
)


class Interconnect(wiring.Component):
    """Join ``store`` to ``memory`` and ``host`` to ``control``, with no delay.

    But a write of ``store`` to the page at ``control_address`` goes to ``control``, once the host
    has none open. Each word of the beat becomes a write with its own strobes, even if it has none,
    and the errors of all are merged. That write must be like a closing write: one beat, with no
    other write open.
    """

    def __init__(self, *, geometry: Geometry, control_address: int) -> None:
        self._words = geometry.bus_bytes // WORD_BYTES
        self._page = control_address >> CONTROL_ADDRESS_BITS
        bus = axi_write(geometry)
        super().__init__(
            {"store": In(bus), "memory": Out(bus), "host": In(_LITE_WRITE)}
            | {"control": Out(_LITE_WRITE)}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        store, memory, host, control = self.store, self.memory, self.host, self.control
        wiring.connect(m, wiring.flipped(store), wiring.flipped(memory))
        rings = store.awvalid & (store.awaddr[CONTROL_ADDRESS_BITS:] == self._page)
        with m.If(rings):
            m.d.comb += Cat(memory.awvalid, memory.wvalid, store.awready, store.wready).eq(0)

        host_open = Signal()
        address_due = Signal()
        data_due = Signal()
        word = Signal(range(self._words))
        response = Signal.like(store.bresp, name="response")
        with m.FSM():
            with m.State("host"):
                wiring.connect(m, wiring.flipped(host), wiring.flipped(control))
                hosting = host_open | host.awvalid | host.wvalid
                m.d.sync += host_open.eq(hosting & ~(host.bvalid & host.bready))
                with m.If(rings & store.wvalid & ~hosting):
                    m.d.sync += [Cat(word, response).eq(0), address_due.eq(1), data_due.eq(1)]
                    m.next = "convert"
            with m.State("convert"):
                m.d.comb += [
                    control.awaddr.eq(store.awaddr + word.shift_left(log2(WORD_BYTES))),
                    control.awvalid.eq(address_due),
                    control.wdata.eq(store.wdata.word_select(word, WORD_BITS)),
                    control.wstrb.eq(store.wstrb.word_select(word, WORD_BYTES)),
                    control.wvalid.eq(data_due),
                    control.bready.eq(1),
                ]
                more = control.bvalid & (word != self._words - 1)
                m.d.sync += [
                    address_due.eq(more | address_due & ~control.awready),
                    data_due.eq(more | data_due & ~control.wready),
                ]
                with m.If(control.bvalid):
                    m.d.sync += [word.eq(word + 1), response.eq(response | control.bresp)]
                    with m.If(~more):
                        m.d.comb += [store.awready.eq(1), store.wready.eq(1)]
                        m.next = "answer"
            with m.State("answer"):
                m.d.comb += [store.bvalid.eq(1), store.bresp.eq(response), store.bid.eq(0)]
                with m.If(store.bready):
                    m.next = "host"
        return m
