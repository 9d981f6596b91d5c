"""Gathering beats into bursts."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from ..parts import register
from ..spec.geometry import ADDRESS_BITS, log2
from .signatures import BURST


class BurstCounter(wiring.Component):
    """Watch adjacent beats go by, and describe the burst that they make.

    ``burst`` is combinational: it covers the beats since the last ``end``, the present one too.
    """

    def __init__(self, *, bus_bytes: int) -> None:
        self._lane_bits = log2(bus_bytes)
        super().__init__(
            {"step": In(1), "address": In(ADDRESS_BITS), "end": In(1), "burst": Out(BURST)}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        earlier = Signal.like(self.burst.len)
        beat = self.address[self._lane_bits :]
        first = register(m, beat, "first", enable=earlier == 0)
        m.d.comb += [
            self.burst.address[self._lane_bits :].eq(Mux(earlier == 0, beat, first)),
            self.burst.len.eq(earlier),
        ]
        with m.If(self.step):
            m.d.sync += earlier.eq(Mux(self.end, 0, earlier + 1))
        return m
