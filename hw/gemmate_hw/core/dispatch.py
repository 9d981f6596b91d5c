"""Sorting a stream's words into the instruction queues."""

from __future__ import annotations

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import fires, layout_of, select
from ..spec.bitfields import WORD_BITS
from ..spec.encoding import TOKEN_BITS, WAIT, Encoding
from ..spec.geometry import QUEUES
from ..spec.isa import OPCODES, Opcode
from ..spec.registers import Cause
from .runs import FAULT
from .words import WORD


class Dispatcher(wiring.Component):
    """Send each instruction's words to the queue that its header names, one word a cycle.

    The latency is a cycle, and a full queue stalls the stream. It stops, and holds ``fault``, at an
    unknown opcode, one for another queue, an instruction cut short, or a token that does not point
    backwards. So a stream that passes cannot deadlock. ``done``: the last word has left.
    """

    def __init__(self, *, encoding: Encoding) -> None:
        self._encoding = encoding
        super().__init__(
            {
                "i": In(stream.Signature(WORD)),
                "o": Out(stream.Signature(WORD_BITS)).array(len(QUEUES)),
                "dispatched": Out(TOKEN_BITS).array(len(QUEUES)),
                "done": Out(1),
                "fault": Out(FAULT),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        words = {opcode: self._encoding.format_of(opcode).words for opcode in Opcode}
        header = layout_of(WAIT)(self.i.payload.data)
        left = Signal(range(max(words.values())))  # Words of this instruction still to come.
        is_header, is_token = left == 0, header.opcode == Opcode.WAIT
        then_left = Mux(
            is_header, select(header.opcode, {k: n - 1 for k, n in words.items()}), left - 1
        )

        known = Cat(
            (header.opcode == opcode) & header.queue.matches(*queues)
            for opcode, (queues, _) in OPCODES.items()
        ).any()
        illegal = is_header & ~known | self.i.payload.last & (then_left != 0)
        unmet = (header.count > Array(self.dispatched)[header.other]) | (header.core != 0)
        cause = Mux(illegal, Cause.ILLEGAL, Mux(is_header & is_token & unmet, Cause.TOKEN, 0))

        valid, last = Signal(), Signal()
        word, queue = Signal(WORD_BITS, reset_less=True), Signal.like(header.queue)
        for index, out in enumerate(self.o):
            m.d.comb += [out.valid.eq(valid & (queue == index)), out.payload.eq(word)]
        free = ~valid | Array(out.ready for out in self.o)[queue]
        m.d.comb += [
            self.i.ready.eq(free & (self.fault.cause == Cause.NONE)),
            self.done.eq(last & ~valid),
        ]
        with m.If(free):
            m.d.sync += valid.eq(0)
        with m.If(fires(self.i) & (cause != Cause.NONE)):
            m.d.sync += self.fault.cause.eq(cause)
        with m.Elif(fires(self.i)):
            m.d.sync += [
                valid.eq(1),
                word.eq(self.i.payload.data),
                last.eq(self.i.payload.last),
                left.eq(then_left),
                self.fault.index.eq(self.fault.index + (then_left == 0)),
            ]
            with m.If(is_header):
                m.d.sync += queue.eq(header.queue)
                for index, count in enumerate(self.dispatched):
                    with m.If(~is_token & (header.queue == index)):
                        m.d.sync += count.eq(count + 1)
        return m
