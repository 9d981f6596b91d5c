"""``Skid`` and ``Queue``: nothing is lost, repeated or reordered."""

from __future__ import annotations

from typing import Any

from amaranth import Value

from gemmate_hw.parts import fires
from gemmate_hw.streams import Queue, Skid

from .contracts import holds
from .harness import Harness, implies
from .order import Follower, in_queue, in_skid

_FILLED_IN_A_COVER = 32


def skid(h: Harness, *, bits: int) -> None:
    inside = h.add_free(block := Skid(bits))
    items, _ = _in_order(h, block, least=2, most=2, latency_cycles=1)
    items.is_in(in_skid(h, "skid", inside))


def queue(h: Harness, *, bits: int, depth: int, block_ram: bool) -> None:
    inside = h.add_free(block := Queue(bits, depth=depth))
    most, latency_cycles = (depth + 2, 3) if block_ram else (depth, 1)
    items, recent = _in_order(h, block, least=depth, most=most, latency_cycles=latency_cycles)
    items.is_in(in_queue(h, "queue", inside))
    h.check("level", block.level == items.count)
    if block_ram:
        fifo = inside.part("fifo")
        stored, read = fifo["inner_level"], fifo.block.r_rdy
        h.lemma("reads_ahead", stored >= recent[0], read & block.o.valid | (stored == recent[0]))


def _in_order(
    h: Harness, block: Any, *, least: int, most: int, latency_cycles: int
) -> tuple[Follower, list[Value]]:
    """Gives the items, and whether one entered in each cycle too recent for it to be on offer."""
    i, o = block.i, block.o
    items = Follower(h, "items", enters=fires(i), item=i.payload, leaves=fires(o), capacity=most)
    items.leaves_as(o.payload)
    h.check("offer_holds", holds(h, "o", o))
    h.check("has_room", implies(items.count < least, i.ready))

    # An item that is old enough is on offer, so none is kept back and one can pass every cycle.
    entered = [fires(i)]
    for age in range(1, latency_cycles):
        entered.append(h.past(f"entered{age}", entered[-1]))
    young = sum(entered[1:])
    h.check("offers_in_time", o.valid == (items.count > young))
    h.lemma("young_are_inside", items.count >= young)

    h.cover("passes", items.due, fires(o), fires(i), o.payload.any())
    h.cover("waits_behind_another", items.armed, items.ahead != 0)
    if most <= _FILLED_IN_A_COVER:
        h.cover("full", ~i.ready)
    return items, entered[1:]
