"""Sorting a stream's words into the instruction queues."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from amaranth import Array, Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from ..parts import fires, layout_of, register, select
from ..spec.bitfields import WORD_BITS
from ..spec.encoding import TOKEN_BITS, WAIT, compute_limits, encoding_of
from ..spec.geometry import QUEUES, Geometry, Stage
from ..spec.isa import OPCODES, Opcode
from ..spec.registers import Cause
from .runs import FAULT, buffers_of, transfer_layout
from .words import WORD


class Dispatcher(wiring.Component):
    """Send each instruction's words to the queue that its header names, one word a cycle.

    The latency is two cycles, and a full queue stalls the stream. It stops, and holds ``fault``, at
    an unknown opcode, an opcode or a buffer of another queue, a field with an illegal value, an
    instruction cut short, one more than a token can count, a token that does not point backwards,
    or one for a core whose bit in ``peers`` is clear. So a core cannot deadlock alone, and a bad
    instruction never reaches its queue whole. ``done``: all words have left.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self._geometry, self._encoding = geometry, encoding_of(geometry.config)
        super().__init__(
            {
                "i": In(stream.Signature(WORD)),
                "peers": In(geometry.config.cores - 1),
                "o": Out(stream.Signature(WORD_BITS)).array(len(QUEUES)),
                "dispatched": Out(TOKEN_BITS).array(len(QUEUES)),
                "empty": Out(1),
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

        advance = Signal()
        s1_valid = Signal()
        s2_valid = Signal()
        m.d.comb += [self.i.ready.eq(advance), self.empty.eq(~s1_valid & ~s2_valid)]
        with m.If(advance):
            m.d.sync += [s1_valid.eq(self.i.valid), s2_valid.eq(s1_valid)]
        with m.If(fires(self.i)):
            m.d.sync += left.eq(then_left)

        # Stage 1: the header, decoded.
        def decoded(value: Any, name: str) -> Any:
            return register(m, value, name, enable=fires(self.i))

        s1_word = decoded(self.i.payload, "s1_word")
        s1_illegal, s1_ends = decoded(illegal, "s1_illegal"), decoded(then_left == 0, "s1_ends")
        s1_token = decoded(is_header & is_token, "s1_token")
        s1_task = decoded(is_header & ~is_token, "s1_task")
        s1_earlier = decoded(Array(self.dispatched)[header.other], "s1_earlier")
        spent = Array(count.all() for count in self.dispatched)[header.queue]
        s1_spent = decoded(spent, "s1_spent")
        s1_queue = register(m, header.queue, "s1_queue", enable=fires(self.i) & is_header)
        s1_opcode = register(m, header.opcode, "s1_opcode", enable=fires(self.i) & is_header)

        # Stage 2: the verdict. A task has several words, so it is counted before the next header.
        moves, token = advance & s1_valid, layout_of(WAIT)(s1_word.data)
        sound = Cat(token.count <= s1_earlier, self.peers).bit_select(token.peer, 1)
        unmet = s1_token & ~sound
        s2_word = register(m, s1_word, "s2_word", enable=moves)
        s2_ends = register(m, s1_ends, "s2_ends", enable=moves)
        s2_queue = register(m, s1_queue, "s2_queue", enable=moves)
        s2_bad = Signal()
        misfit = s1_task & (s1_spent | self._foreign_buffer(s1_word.data))
        misfit |= self._bad_field(s1_opcode, left, Cat(s2_word.data, s1_word.data))
        with m.If(moves):
            m.d.sync += s2_bad.eq(s1_illegal | misfit | unmet)
        s2_token = register(m, s1_token & ~s1_illegal, "s2_token", enable=moves)

        for index, (out, count) in enumerate(zip(self.o, self.dispatched, strict=True)):
            m.d.comb += [
                out.valid.eq(s2_valid & ~s2_bad & (s2_queue == index)),
                out.payload.eq(s2_word.data),
            ]
            with m.If(moves & s1_task & (s1_queue == index)):
                m.d.sync += count.eq(count + 1)
        taken = ~s2_bad & Array(out.ready for out in self.o)[s2_queue]
        m.d.comb += advance.eq(~s2_valid | taken)
        with m.If(s2_valid & taken):
            m.d.sync += self.done.eq(s2_word.last)
            with m.If(s2_ends):
                m.d.sync += self.fault.index.eq(self.fault.index + 1)
        with m.If(s2_bad):
            m.d.sync += self.fault.cause.eq(Mux(s2_token, Cause.TOKEN, Cause.ILLEGAL))
        return m

    def _foreign_buffer(self, word: Value) -> Value:
        """Whether a task's first word is a transfer's, and names a buffer that its queue lacks."""
        layout = transfer_layout(self._geometry)
        transfer = layout(Cat(word, Const(0, layout.size - WORD_BITS)))
        return Cat(
            (transfer.queue == queue) & ~transfer.buffer.matches(*buffers)
            for queue in QUEUES
            if (buffers := buffers_of(queue))
        ).any()

    def _bad_field(self, opcode: Value, left: Value, pair: Value) -> Value:
        """Whether a bad value ends in the later of a ``pair`` of words, which ``left`` follow."""
        bits = self._encoding.compute
        users = defaultdict(list)
        for code in (code for code, (queues, _) in OPCODES.items() if queues == (Stage.COMPUTE,)):
            for limit in compute_limits(self._geometry, code).items():
                users[limit].append(code)
        offsets = {field.name: offset for offset, field in bits.offsets()}
        verdicts = []
        for (name, (low, high)), codes in users.items():
            field = bits[name]
            word = (offsets[name] + field.bits - 1) // WORD_BITS
            value = pair[offsets[name] - (word - 1) * WORD_BITS :][: field.bits]
            least, greatest = field.limits
            tests = [value < low - field.bias] * (low > least)
            tests += [value > high - field.bias] * (high < greatest)
            if tests:
                here = opcode.matches(*codes) & (left == bits.words - 1 - word)
                verdicts.append(here & Cat(tests).any())
        return Cat(verdicts).any()
