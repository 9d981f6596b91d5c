"""The AXI4-Lite slave."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from ..parts import register, select
from ..spec.bitfields import WORD_BITS, WORD_BYTES
from ..spec.geometry import log2
from ..spec.registers import BANK_BYTES
from .signatures import AXI_LITE, Response

_LANE_BITS = log2(WORD_BYTES)
_BANK_BITS = log2(BANK_BYTES)


def _access(flow: Any) -> wiring.Signature:
    return wiring.Signature(
        {
            "strobe": Out(1),
            "index": Out(_BANK_BITS - _LANE_BITS),
            "data": flow(WORD_BITS),
            "ok": In(1),
        }
    )


BANK = wiring.Signature({"read": Out(_access(In)), "write": Out(_access(Out))})
"""Register accesses: ``data`` and ``ok`` are combinational, in the cycle of ``strobe``."""


class LiteSlave(wiring.Component):
    """Turn AXI4-Lite into accesses to banks of registers, one each way at a time.

    The response comes two cycles after the request, and AW and W may come in either order. An
    access that is not ``ok``, and a write of less than a whole word, get SLVERR. A write with no
    strobes does nothing: a width converter may make those of a wider beat.
    """

    def __init__(self, *, banks: int = 1) -> None:
        super().__init__({"bus": In(AXI_LITE), "banks": Out(BANK).array(banks)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus = self.bus

        def hold(channel: str, release: Any, *names: str) -> list[Any]:
            """Take one request, and keep it until ``release``. Gives its presence and fields."""
            valid, ready = getattr(bus, f"{channel}valid"), getattr(bus, f"{channel}ready")
            full = Signal(name=f"{channel}_full")
            m.d.comb += ready.eq(~full)
            m.d.sync += full.eq(Mux(full, ~release, valid))
            fields = [getattr(bus, channel + name) for name in names]
            return [full, *(register(m, f, f"{f.name}_held", enable=ready) for f in fields)]

        def route(way: str, strobe: Value, address: Value) -> Value:
            """Strobe the bank that an address lies in. Gives whether that finds it ``ok``."""
            verdicts = []
            for number, bank in enumerate(self.banks):
                access, chosen = getattr(bank, way), address[_BANK_BITS:] == number
                m.d.comb += [
                    access.strobe.eq(strobe & chosen),
                    access.index.eq(address[_LANE_BITS:_BANK_BITS]),
                ]
                verdicts.append(chosen & access.ok)
            return Cat(verdicts).any()

        writing = Signal()
        has_address, address = hold("aw", writing, "addr")
        has_data, word, strobes = hold("w", writing, "data", "strb")
        m.d.comb += writing.eq(has_address & has_data & ~bus.bvalid)
        m.d.comb += [bank.write.data.eq(word) for bank in self.banks]
        written = route("write", writing & strobes.all(), address)
        with m.If(writing):
            response = Mux(written & strobes.all() | ~strobes.any(), Response.OKAY, Response.SLVERR)
            m.d.sync += [bus.bvalid.eq(1), bus.bresp.eq(response)]
        with m.Elif(bus.bready):
            m.d.sync += bus.bvalid.eq(0)

        reading = Signal()
        asked, address = hold("ar", reading, "addr")
        m.d.comb += reading.eq(asked & ~bus.rvalid)
        found = route("read", reading, address)
        words = {number: bank.read.data for number, bank in enumerate(self.banks)}
        with m.If(reading):
            m.d.sync += [
                bus.rvalid.eq(1),
                bus.rdata.eq(select(address[_BANK_BITS:], words)),
                bus.rresp.eq(Mux(found, Response.OKAY, Response.SLVERR)),
            ]
        with m.Elif(bus.rready):
            m.d.sync += bus.rvalid.eq(0)
        return m
