"""The instruction queue: an instruction is issued whole, and never before its tokens are met.

The words are watched as they leave the block's ``Queue``, which has a proof of its own.
"""

from __future__ import annotations

from amaranth import Cat, Mux, Signal

from gemmate_hw.core.queues import InstructionQueue
from gemmate_hw.parts import fires, layout_of
from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.encoding import MAX_INSTRUCTIONS, TOKEN_BITS, WAIT, encoding_of
from gemmate_hw.spec.isa import Opcode

from .contracts import holds
from .harness import Harness, all_of, implies


def instruction_queue(h: Harness, *, kind: str) -> None:
    bits = getattr(encoding_of(h.geometry.config), kind)
    inside = h.add_free(block := InstructionQueue(bits=bits))
    inside.part("words", "fifo", "storage").forget()
    words = inside.part("words").block.o

    seen = Signal(range(bits.words + 1))
    token, whole = layout_of(WAIT)(words.payload), seen == bits.words
    is_token = (seen == 0) & (token.opcode == Opcode.WAIT)
    with h.m.If(fires(block.o)):
        h.m.d.sync += seen.eq(0)
    with h.m.Elif(fires(words) & ~is_token):
        h.m.d.sync += seen.eq(seen + 1)
    expected = Cat(
        h.past(f"word{index}", words.payload, when=fires(words) & (seen == index))
        for index in range(bits.words)
    )
    payload = block.o.payload.as_value()
    h.check("is_whole", implies(block.o.valid, whole, payload == expected[: len(payload)]))
    h.check("no_word_is_lost", implies(whole, ~words.ready))
    h.check("offer_holds", holds(h, "o", block.o))
    h.lemma("count", inside["whole"] == whole, inside["count"] == Mux(whole, 0, seen))
    h.lemma("seen", seen <= bits.words)
    for count in range(1, bits.words + 1):
        width = count * WORD_BITS
        same = inside["gathered"][-width:] == expected[:width]
        h.lemma(f"gathered{count}", implies(seen == count, same))

    all_met = []
    for other, progress in enumerate(block.progress):
        earlier = h.past(f"progress{other}_before", progress)
        h.assume(f"progress{other}_never_falls", progress >= earlier)
        raises = Signal(name=f"raises{other}")
        highest = h.past(f"highest{other}", token.count, when=raises)
        names_it = fires(words) & is_token & (token.other == other)
        h.m.d.comb += raises.eq(names_it & (token.count > highest))
        h.check(f"tokens{other}_are_met", implies(block.o.valid, earlier >= highest))
        waiting, needed = inside["waiting"][other], inside[f"needed{other}"]
        h.lemma(f"waits{other}", (highest <= earlier) | waiting & (highest == needed))
        h.lemma(f"needed{other}", implies(waiting, needed <= highest))
        all_met.append(earlier >= highest)
    h.check("issues_in_time", implies(whole & all_of(*all_met), block.o.valid))

    issued = h.count("issued", TOKEN_BITS, fires(block.o))
    retired = h.count("retired", TOKEN_BITS, block.retire)
    h.assume("only_issued_ones_retire", implies(block.retire, retired != issued))
    h.assume("job_is_not_too_long", implies(issued == MAX_INSTRUCTIONS, ~block.o.ready))
    h.lemma("issued", inside["issued"] == issued, retired <= issued)
    h.check("retired", block.retired == retired)
    h.check("retired_never_falls", block.retired >= h.past("retired_before", block.retired))
    h.check("busy", block.busy == (issued != retired))
    h.check("stalled", implies(block.stalled, ~block.busy, ~block.o.valid))
    h.check("stalled_by_a_token", implies(~block.busy & ~all_of(*all_met), block.stalled))

    h.cover("issues_after_a_wait", fires(block.o), h.past("held", whole & ~block.o.valid))
    h.cover("two_tokens_for_one_queue", words.valid, is_token, ~words.ready)
    h.cover("retires", block.retired)
