"""The instruction queue: an instruction is issued whole, and never before its tokens are met.

The words are watched as they leave the block's ``Queue``, which has a proof of its own.
"""

from __future__ import annotations

from typing import Any

from amaranth import Array, Cat, Mux, Signal, Value

from gemmate_hw.core.queues import InstructionQueue
from gemmate_hw.parts import fires, layout_of
from gemmate_hw.spec.bitfields import WORD_BITS
from gemmate_hw.spec.encoding import MAX_INSTRUCTIONS, TOKEN_BITS, WAIT, encoding_of
from gemmate_hw.spec.geometry import QUEUES
from gemmate_hw.spec.isa import Opcode

from .contracts import holds
from .harness import Harness, all_of, implies


def instruction_queue(h: Harness, *, kind: str, peers: int = 0) -> None:
    bits = getattr(encoding_of(h.geometry.config), kind)
    inside = h.add_free(block := InstructionQueue(bits=bits, peers=peers))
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

    def watch(name: str, progress: Value, names_it: Value, slot: int, holds_it: Any = 1) -> Any:
        """The tokens for one queue. Gives its progress a cycle ago, and the most that they need."""
        earlier = h.past(f"progress{name}_before", progress)
        h.assume(f"progress{name}_never_falls", progress >= earlier)
        raises = Signal(name=f"raises{name}")
        highest = h.past(f"highest{name}", token.count, when=raises)
        h.m.d.comb += raises.eq(fires(words) & is_token & names_it & (token.count > highest))
        h.check(f"tokens{name}_are_met", implies(block.o.valid, earlier >= highest))
        waiting, needed = inside["waiting"][slot] & holds_it, inside[f"needed{slot}"]
        h.lemma(f"waits{name}", (highest <= earlier) | waiting & (highest == needed))
        h.lemma(f"needed{name}", implies(waiting, needed <= highest))
        return earlier, highest

    all_met, own = [], token.peer == 0 if peers else 1
    for other, progress in enumerate(block.progress):
        earlier, highest = watch(str(other), progress, own & (token.other == other), other)
        all_met.append(earlier >= highest)
    if peers:  # What holds for one of their queues, of the solver's choosing, holds for all.
        slot, code = len(QUEUES), Cat(token.other, token.peer)
        chosen = h.constant("chosen", len(code))
        h.assume("a_peer_is_chosen", chosen >= slot, chosen < slot + len(block.peers))
        progress = h.wire("peer", Array([*block.progress, *block.peers])[chosen])
        holds_it, waiting = inside["peer_queue"] == chosen, inside["waiting"][slot]
        earlier, _ = watch("_of_a_peer", progress, code == chosen, slot, holds_it)
        seen_progress = inside["peer_progress"]
        h.lemma("peer_progress", implies(waiting & holds_it, seen_progress <= earlier))
        fresh = h.past("fresh", fires(words) & is_token & token.peer.any())
        h.check("peer_in_time", implies(waiting & holds_it & ~fresh, seen_progress == earlier))
        h.cover("peer_is_met", ~waiting, h.past("awaited", waiting & holds_it & earlier.any()))
        all_met.append(~waiting)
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
