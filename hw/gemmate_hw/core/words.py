"""Reading DRAM as a stream of 32-bit words."""

from __future__ import annotations

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from ..axi.signatures import cause_of, read_beat, read_client
from ..parts import fires
from ..spec.bitfields import WORD_BITS, WORD_BYTES
from ..spec.geometry import Geometry, log2
from ..spec.registers import Cause
from ..spec.timing import fetch_bursts
from ..streams import Queue, Skid

WORD = data.StructLayout({"data": WORD_BITS, "last": 1})


class WordReader(wiring.Component):
    """Read one span at a time, and give its words, one a cycle.

    A span is at least one word, from a multiple of the bus width.
    It asks only for bursts that it has room for, so a full instruction queue never blocks a port
    that others share. It stops at a beat with an error, and holds ``fault``.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry = geometry
        span = data.StructLayout({"address": geometry.config.address_bits, "words": WORD_BITS})
        super().__init__(
            {
                "i": In(stream.Signature(span)),
                "o": Out(stream.Signature(WORD)),
                "memory": Out(read_client(geometry)),
                "fault": Out(range(len(Cause))),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus_bytes, burst_beats = self._geometry.bus_bytes, self._geometry.burst_beats
        lane_bits, word_bits = log2(bus_bytes), log2(bus_bytes // WORD_BYTES)
        slots = fetch_bursts(self._geometry)
        m.submodules.beats = beats = Queue(read_beat(bus_bytes), depth=slots * burst_beats)
        m.submodules.words = words = Skid(
            data.StructLayout({"word": WORD, "cause": range(len(Cause))})
        )
        wiring.connect(m, wiring.flipped(self.memory.beats), beats.i)
        beat, word = beats.o.payload, words.i.payload.word

        # Beats to ask for, and words to give, both less one.
        asking = Signal()
        giving = Signal()
        next_beat = Signal(len(self.i.payload.address) - lane_bits, reset_less=True)
        beats_left = Signal(WORD_BITS - word_bits, reset_less=True)
        words_left = Signal(WORD_BITS, reset_less=True)
        m.d.comb += self.i.ready.eq(~giving)
        with m.If(fires(self.i)):
            last_word = self.i.payload.words - 1
            m.d.sync += [
                asking.eq(1),
                giving.eq(1),
                next_beat.eq(self.i.payload.address[lane_bits:]),
                beats_left.eq(last_word[word_bits:]),
                words_left.eq(last_word),
                word.last.eq(self.i.payload.words == 1),
            ]

        bursts = self.memory.bursts
        used = Signal(range(slots + 1))
        room = ~next_beat[: log2(burst_beats)]
        m.d.comb += [
            bursts.valid.eq(asking & (used != slots)),
            bursts.payload.address[lane_bits:].eq(next_beat),
            bursts.payload.len.eq(Mux(beats_left <= room, beats_left, room)),
        ]
        m.d.sync += used.eq(used + fires(bursts) - (fires(beats.o) & beats.o.payload.last))
        with m.If(fires(bursts)):
            m.d.sync += [
                asking.eq(beats_left > room),
                next_beat.eq((next_beat | burst_beats - 1) + 1),
                beats_left.eq(beats_left - room - 1),
            ]

        lane = Signal(word_bits)
        good = words.o.payload.cause == Cause.NONE
        m.d.comb += [
            words.i.valid.eq(beats.o.valid),
            words.i.payload.cause.eq(cause_of(beat.response)),
            word.data.eq(beat.data.word_select(lane, WORD_BITS)),
            beats.o.ready.eq(fires(words.i) & (lane.all() | word.last)),
            self.o.valid.eq(words.o.valid & good),
            self.o.payload.eq(words.o.payload.word),
            words.o.ready.eq(self.o.ready & good),
            self.fault.eq(Mux(words.o.valid, words.o.payload.cause, Cause.NONE)),
        ]
        with m.If(fires(words.i)):
            m.d.sync += [
                lane.eq(Mux(word.last, 0, lane + 1)),
                words_left.eq(words_left - 1),
                word.last.eq(words_left == 1),
                giving.eq(~word.last),
            ]
        return m
