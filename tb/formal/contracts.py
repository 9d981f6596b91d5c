"""What blocks promise each other. One proof checks a promise, and another assumes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from amaranth import Signal, Value
from amaranth.lib import data

from gemmate_hw.parts import fires
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.geometry import Geometry, log2

from ..axi_rules import RULES, AxiRules, mask_of
from .harness import Harness, Inside, Kind, all_of, implies


def axi_rules(h: Harness, bus: Any, *, side: str) -> Inside:
    """Check the rules of the block's side of a bus, and assume those of the other."""
    rules = AxiRules(bus.signature, h.geometry)
    h.m.d.comb += rules.watch(bus)
    inside = h.add("rules", rules)
    for bit, name in enumerate(RULES):
        kind = Kind.CHECK if mask_of(side) >> bit & 1 else Kind.ASSUME
        h.state(kind, f"axi_{name}", ~rules.broken[bit])
    return inside


def holds(h: Harness, name: str, link: Any) -> Value:
    """A stream's offer stays put until it is taken."""
    stalled = h.past(f"{name}_stalled", link.valid & ~link.ready)
    payload = Value.cast(link.payload)
    return implies(stalled, link.valid, payload == h.past(f"{name}_offer", payload))


def beat_of(geometry: Geometry, address: Value) -> Value:
    return address[log2(geometry.bus_bytes) :]


def place_in_burst(geometry: Geometry, beat: Value) -> Value:
    """Beats since the last multiple of ``burst_beats``."""
    return beat[: log2(geometry.burst_beats)]


def beats_apart(geometry: Geometry, first: Value, distance: Value, beat: Value) -> Value:
    """``beat`` is ``first + distance``, with no multiple of ``burst_beats`` after ``first``."""
    bits = log2(geometry.burst_beats)
    return (first[bits:] == beat[bits:]) & (first[:bits] + distance == beat[:bits])


def legal_burst(geometry: Geometry, burst: Any) -> Value:
    """It starts at a whole beat, and crosses no multiple of ``burst_bytes``."""
    place = place_in_burst(geometry, beat_of(geometry, burst.address))
    aligned = burst.address[: log2(geometry.bus_bytes)] == 0
    return aligned & (place + burst.len < geometry.burst_beats)


def legal_region(geometry: Geometry, base: Value, size_bytes: Value) -> Value:
    """It does not reach past the last address."""
    return base + size_bytes <= 1 << geometry.config.address_bits


def legal_span(geometry: Geometry, address: Value, words: Value) -> Value:
    """Words for fetch to read, from a whole beat."""
    aligned = address[: log2(geometry.bus_bytes)] == 0
    return aligned & legal_region(geometry, address, words.shift_left(log2(WORD_BYTES)))


@dataclass(frozen=True)
class WriteBeats:
    """``legal``: the beat on offer keeps the rules. ``now`` says what it must be to do so.

    If ``now.open``, a burst has begun, and goes on at ``now.beat``. ``after`` is what ``now`` will
    be once the offer is taken.
    """

    legal: Value
    now: Any
    after: Any


def write_beats(h: Harness, link: Any) -> WriteBeats:
    """A burst's beats are adjacent and of one kind, and it ends by a multiple of its limit."""
    geometry, offer = h.geometry, link.payload
    beat = beat_of(geometry, offer.address)
    after = Signal(data.StructLayout({"open": 1, "beat": len(beat), "on_chip": 1}))
    h.m.d.comb += [
        after.open.eq(~offer.end),
        after.beat.eq(beat + 1),
        after.on_chip.eq(offer.ending.on_chip),
    ]
    now = h.past("gathering", after, when=fires(link))
    legal = all_of(
        implies(now.open, beat == now.beat, offer.ending.on_chip == now.on_chip),
        implies(place_in_burst(geometry, beat).all(), offer.end),
    )
    return WriteBeats(implies(link.valid, legal), now, after)
