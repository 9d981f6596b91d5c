"""The watchdog: a wait of the limit is always allowed, and one of twice that never."""

from __future__ import annotations

from amaranth import Const, Mux, Signal

from gemmate_hw.axi.watchdog import Watchdog
from gemmate_hw.spec.bitfields import WORD_BITS

from .harness import Harness, implies


def watchdog(h: Harness, *, bits: int) -> None:
    inside = h.add_free(block := Watchdog(bits=bits))
    limit, running = h.constant("limit", WORD_BITS), h.past("running", Const(1))
    h.assume("limit_is_steady", block.limit_cycles == limit)
    h.assume("no_wait_straight_after_reset", running | (block.waiting == 0))

    left, tick = inside["left"], inside["tick"]
    h.lemma("timer", left <= limit, (left != 0) == (running & (limit != 0)))
    h.lemma("tick_reloads", implies(tick, left == limit, left != 0))
    since_tick = h.wire("since_tick", Mux(tick, limit, limit - left)[:WORD_BITS])

    # The solver chooses the bit to watch. `silent` is two cycles behind `waiting`.
    chosen = h.constant("chosen", bits)
    h.assume("one_is_chosen", chosen, chosen & (chosen - 1) == 0)
    waiting, silent, still, suspect = (
        (flags & chosen).any()
        for flags in (block.waiting, block.silent, inside["still_waiting"], inside["suspect"])
    )
    was_waiting = h.past("was_waiting", waiting)
    waited = Signal(WORD_BITS + 2)
    h.m.d.sync += waited.eq(Mux(was_waiting, waited + ~waited[-1], 0))
    h.check("limit_is_allowed", implies(silent, waited > limit, limit != 0))
    h.check("twice_is_not", implies((waited >= limit << 1) & (limit != 0), silent))

    timed = (limit != 0) & (since_tick != 0) & running
    h.lemma("still_waiting", Mux(running, still == was_waiting, ~was_waiting))
    h.lemma("nothing_before_the_timer", implies((limit != 0) & ~timed, waited == 0, ~was_waiting))
    h.lemma("one_tick", suspect == (timed & (waited >= since_tick)))
    h.lemma("two_ticks", silent == (timed & (waited >= since_tick + limit)))
    h.cover("soonest", silent, limit == 3, waited == limit + 1)
    h.cover("latest", ~silent, limit == 3, waited == (limit << 1) - 1)
    h.cover("recovers", h.past("was_silent", silent), ~silent)
