"""Instruction queues, and the tokens that order them."""

from __future__ import annotations

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import fires, layout_of, register
from ..spec.bitfields import WORD_BITS, Format
from ..spec.encoding import QUEUE_WORDS, TOKEN_BITS, WAIT
from ..spec.geometry import QUEUES
from ..spec.isa import Opcode
from ..streams import Queue


class InstructionQueue(wiring.Component):
    """Buffer one stage's words, gather them into instructions, and hold each for its tokens.

    One word a cycle, and one more cycle an instruction. The next instruction is gathered while
    its tokens are still open, and is offered a cycle after ``progress`` meets the last of them.
    ``busy``: the stage has an instruction that has not retired. ``stalled``: it has none, and a
    token holds the next. ``peers`` is the progress of the cores after this one. A queue awaits
    only one of their queues at a time, and sees it a cycle later.
    """

    def __init__(self, *, bits: Format, peers: int = 0) -> None:
        self._words = bits.words
        super().__init__(
            {
                "i": In(stream.Signature(WORD_BITS)),
                "o": Out(stream.Signature(layout_of(bits))),
                "progress": In(TOKEN_BITS).array(len(QUEUES)),
                "peers": In(TOKEN_BITS).array(peers * len(QUEUES)),
                "retire": In(1),
                "retired": Out(TOKEN_BITS),
                "busy": Out(1),
                "stalled": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.words = words = Queue(WORD_BITS, depth=QUEUE_WORDS)
        wiring.connect(m, wiring.flipped(self.i), words.i)

        gathered = Signal(self._words * WORD_BITS, reset_less=True)
        count = Signal(range(self._words))
        whole = Signal()
        waiting = Signal(len(QUEUES) + bool(self.peers))
        token = layout_of(WAIT)(words.o.payload)
        is_token = (count == 0) & (token.opcode == Opcode.WAIT)
        slot = Mux(token.peer.any(), len(QUEUES), token.other) if self.peers else token.other
        m.d.comb += [
            words.o.ready.eq(~whole & ~(is_token & waiting.bit_select(slot, 1))),
            self.o.valid.eq(whole & ~waiting.any()),
            self.o.payload.eq(gathered),
        ]
        # Tokens enter too, which keeps this wide enable simple. The instruction pushes them out.
        with m.If(words.o.valid & ~whole):
            m.d.sync += gathered.eq(Cat(gathered[WORD_BITS:], words.o.payload))
            with m.If(count == self._words - 1):
                m.d.sync += [count.eq(0), whole.eq(1)]
            with m.Elif(~is_token):
                m.d.sync += count.eq(count + 1)

        takes_token = fires(words.o) & is_token
        watched = [self._watch_peer(m, token, takes_token)] if self.peers else []
        for other, progress in enumerate([*self.progress, *watched]):
            needed = Signal(TOKEN_BITS, name=f"needed{other}", reset_less=True)
            with m.If(takes_token & (slot == other)):
                m.d.sync += [needed.eq(token.count), waiting[other].eq(1)]
            with m.Elif(progress >= needed):
                m.d.sync += waiting[other].eq(0)

        issued = Signal(TOKEN_BITS)
        with m.If(fires(self.o)):
            m.d.sync += [whole.eq(0), issued.eq(issued + 1)]
        with m.If(self.retire):
            m.d.sync += self.retired.eq(self.retired + 1)
        m.d.comb += [
            self.busy.eq(issued != self.retired),
            self.stalled.eq(~self.busy & waiting.any()),
        ]
        return m

    def _watch_peer(self, m: Module, token: Any, takes_token: Value) -> Value:
        """The progress of the queue that the latest token for another core named; at first, 0."""
        turns = takes_token & token.peer.any()
        named = register(m, Cat(token.other, token.peer), "peer_queue", enable=turns)
        queues = Array([*[0] * len(QUEUES), *self.peers])
        return register(m, Mux(turns, 0, queues[named]), "peer_progress")
