"""Noticing a memory that does not answer."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from ..parts import register
from ..spec.bitfields import WORD_BITS


class Watchdog(wiring.Component):
    """Set a bit of ``silent`` while its bit of ``waiting`` has been high for too long.

    One timer ticks every ``limit_cycles`` for all the bits, and a wait that spans two ticks is too
    long. So a wait of ``limit_cycles`` is always allowed, and one of twice that never. A limit of 0
    allows any. A new limit takes hold at the next tick.
    """

    def __init__(self, *, bits: int) -> None:
        super().__init__({"limit_cycles": In(WORD_BITS), "waiting": In(bits), "silent": Out(bits)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        left = Signal(WORD_BITS)
        tick = Signal()
        m.d.sync += [left.eq(left - 1), tick.eq(left == 1)]
        with m.If(left[1:] == 0):
            m.d.sync += left.eq(self.limit_cycles)

        waiting = register(m, self.waiting, "still_waiting")
        suspect = Signal.like(self.silent)
        ticks = tick.replicate(len(suspect))
        m.d.sync += [
            suspect.eq(waiting & (suspect | ticks)),
            self.silent.eq(waiting & (self.silent | suspect & ticks)),
        ]
        return m
