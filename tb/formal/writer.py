"""The burst writer.

Bursts for the bus are numbered as they enter, and a beat's *place* is its burst's number and its
index in that burst. It must leave at the same place, as counted on the W channel.
"""

from __future__ import annotations

from typing import Any

from amaranth import Array, Cat, Mux, Value

from gemmate_hw.axi.signatures import Response
from gemmate_hw.axi.writer import Writer
from gemmate_hw.parts import fires, select
from gemmate_hw.spec.geometry import log2
from gemmate_hw.spec.memory import PORT_BURSTS
from gemmate_hw.spec.registers import Cause

from .contracts import axi_rules, beat_of, beats_apart, legal_burst, write_beats
from .harness import Harness, all_of, implies
from .order import Follower, Held, Slot, in_register, tagged

_MOST_BURSTS = 2 * PORT_BURSTS
_NUMBER_BITS = 6
"""Enough that no two beats inside the writer share a place, for bursts of up to 16 beats."""


def writer(h: Harness) -> None:
    proof = _Writer(h)
    whole, endings = proof.bursts()
    proof.beats(whole)
    proof.answers(endings)
    proof.progress()


def _since(number: Value, earlier: Value) -> Value:
    return (number - earlier)[:_NUMBER_BITS]


def _next_place(place: Value, end: Value) -> Value:
    number, index = place[:_NUMBER_BITS], place[_NUMBER_BITS:]
    return Mux(end, (number + 1)[:_NUMBER_BITS], Cat(number, index + 1))[: len(place)]


class _Writer:
    """The counts are of bursts for the bus, at each step of their way."""

    def __init__(self, h: Harness) -> None:
        self.h, self.block = h, Writer(geometry=h.geometry)
        self.inside = h.add_free(self.block)
        i, bus, index_bits = self.block.i, self.block.bus, log2(h.geometry.burst_beats)
        self.rules, self.contract = axi_rules(h, bus, side="master"), write_beats(h, i)
        h.assume("beats_are_legal", self.contract.legal)

        self.enters = h.wire("enters", fires(i) & ~i.payload.ending.on_chip)
        self.offers = h.wire("offers", bus.awvalid & ~self.rules["aw_stalled"])
        self.writes = h.wire("writes", bus.wvalid & bus.wready)
        self.answer = h.wire("answer", bus.bvalid & bus.bready)
        ends, last = self.enters & i.payload.end, self.writes & bus.wlast
        self.gathered = h.count("gathered", _NUMBER_BITS, ends)
        self.offered = h.count("offered", _NUMBER_BITS, self.offers)
        self.started = h.wire("started", (self.offered + self.offers)[:_NUMBER_BITS])
        self.written = h.count("written", _NUMBER_BITS, last)
        self.answered = h.count("answered", _NUMBER_BITS, self.answer)
        self.index_in = h.count("index_in", index_bits, self.enters, clear=ends)
        self.index_out = h.count("index_out", index_bits, self.writes, clear=last)

    def bursts(self) -> tuple[list[Slot], Held]:
        """Lemmas on the counts. Gives the bursts that wait to start, and every ending inside."""
        h, bus, rules, now = self.h, self.block.bus, self.rules, self.contract.now
        counter = self.inside.part("counter")
        earlier, first = counter["earlier"], counter["first"]
        h.lemma(
            "gathering",
            now.open == (earlier != 0),
            implies(now.open, beats_apart(h.geometry, first, earlier, now.beat)),
            self.index_in == Mux(now.on_chip, 0, earlier),
        )
        whole, waiting = tagged(
            h,
            "whole",
            self.inside.part("bursts"),
            entering=self.gathered,
            leaving=self.started,
            step=lambda number, item: number + ~item.ending.on_chip,
        )
        _, endings = tagged(
            h,
            "ending",
            self.inside.part("endings"),
            entering=self.started,
            leaving=self.answered,
            step=lambda number, ending: number + ~ending.on_chip,
        )
        legal = [implies(slot.live, legal_burst(h.geometry, slot.item.burst)) for slot in whole]
        h.lemma("whole_are_legal", *legal)
        unanswered = _since(self.started, self.answered)
        h.lemma("few_wait", _since(self.gathered, self.started) <= waiting.count)
        h.lemma("few_are_open", unanswered <= endings.count)
        h.lemma("written_were_offered", _since(self.written, self.answered) <= unanswered)
        h.lemma(
            "rules_agree",
            rules["open_writes"] + bus.awvalid == unanswered,
            rules["whole_writes"] == _since(self.written, self.answered),
            rules["owed_writes"] == _since(self.offered, self.written),
            rules["w_newest"] == self.offered[: len(rules["w_newest"])],
            rules["w_oldest"] == self.written[: len(rules["w_oldest"])],
            rules["w_beats"] == self.index_out,
            rules["late"] <= bus.wvalid,
        )
        h.check("no_burst_invented", _since(self.gathered, self.offered) >= self.offers)

        bits = len(self.block.i.payload.ending.as_value())
        start = len(whole[0].item.burst.as_value())
        first_part = Held(endings.count, lambda place: endings.at(place)[:bits])
        second_part = Held(waiting.count, lambda place: waiting.at(place)[start : start + bits])
        return whole, first_part.then(second_part)

    def beats(self, whole: list[Slot]) -> None:
        """Each beat goes out once, in order, at its address."""
        h, bus, beat = self.h, self.block.bus, self.block.i.payload
        place_in = h.wire("place_in", Cat(self.gathered, self.index_in))
        place_out = h.wire("place_out", Cat(self.written, self.index_out))
        queued = h.wire("queued", Mux(bus.wvalid, _next_place(place_out, bus.wlast), place_out))
        slots, held = tagged(
            h,
            "beat",
            self.inside.part("beats"),
            entering=place_in,
            leaving=queued,
            step=lambda place, item: _next_place(place, item[-1]),
        )
        owed = self.inside["owed"]
        h.lemma("owed", owed == _since(self.started, queued[:_NUMBER_BITS]), owed <= PORT_BURSTS)
        h.lemma("begun_is_owed", implies(queued[_NUMBER_BITS:], owed, bus.wvalid))
        h.lemma("offered_fits", implies(bus.wvalid, self._fits(place_out, bus.wlast, whole)))
        for index, slot in enumerate(slots):
            fits = self._fits(slot.tag, slot.item[-1], whole)
            h.lemma(f"beat{index}_fits", implies(slot.live, fits))
            recent = _since(self.gathered, slot.tag) <= slot.younger + 1
            h.lemma(f"beat{index}_is_recent", implies(slot.live, recent))

        item = Cat(beat.data, beat.strobe, beat.end, place_in)
        most = len(slots) + 1
        beats = Follower(
            h, "beats", enters=self.enters, item=item, leaves=self.writes, capacity=most
        )
        on_bus = Cat(bus.wdata, bus.wstrb, bus.wlast, place_out)
        beats.leaves_as(on_bus)
        beats.is_in(in_register(bus.wvalid, on_bus).then(held))

        address = h.past("its_address", beat_of(h.geometry, beat.address), when=beats.picks)
        place = beats.item[-len(place_in) :]

        def locates(number: Value, first: Value) -> Value:
            there = beats_apart(h.geometry, first, place[_NUMBER_BITS:], address)
            return implies(beats.armed & (place[:_NUMBER_BITS] == number), there)

        offered = locates(self.offered, beat_of(h.geometry, bus.awaddr))
        h.check("beat_has_its_address", implies(self.offers, offered))
        h.lemma("gathering_address", locates(self.gathered, self.inside.part("counter")["first"]))
        for index, slot in enumerate(whole):
            located = locates(slot.tag, beat_of(h.geometry, slot.item.burst.address))
            h.lemma(
                f"whole{index}_address", implies(slot.live & ~slot.item.ending.on_chip, located)
            )
        h.cover("later_beat_goes_out", beats.due, self.writes, self.index_out != 0, self.written)

    def _fits(self, place: Value, end: Value, whole: list[Slot]) -> Value:
        """A beat agrees with its burst's length, wherever that is kept."""
        number, index = place[:_NUMBER_BITS], place[_NUMBER_BITS:]

        def fits(length: Value) -> Value:
            return (index <= length) & (end == (index == length))

        slots = 1 << len(self.rules["w_oldest"])
        lengths = Array(self.rules[f"w_length{slot}"] for slot in range(slots))
        behind = _since(number, self.written)
        return all_of(
            implies(number == self.gathered, ~end, index < self.index_in),
            implies(self.offers & (number == self.offered), fits(self.block.bus.awlen)),
            implies(
                behind < _since(self.offered, self.written), fits(lengths[number[: log2(slots)]])
            ),
            *(
                implies(s.live & ~s.item.ending.on_chip & (s.tag == number), fits(s.item.burst.len))
                for s in whole
            ),
        )

    def answers(self, held: Held) -> None:
        """Bursts settle in order: one for the bus with its response, and no other way."""
        h, block, i = self.h, self.block, self.block.i
        settles = h.wire("settles", fires(self.inside.part("endings").block.o))
        endings = Follower(
            h,
            "endings",
            enters=fires(i) & i.payload.end,
            item=i.payload.ending,
            leaves=settles,
            capacity=_MOST_BURSTS,
        )
        endings.is_in(held)
        ending: Any = endings.item
        h.check("each_response_settles", implies(self.answer, settles))
        h.check(
            "settles_on_response", implies(settles & endings.due, self.answer != ending.on_chip)
        )

        errors = {Response.SLVERR: Cause.SLVERR, Response.DECERR: Cause.DECERR}
        error = Mux(self.answer, select(block.bus.bresp, errors, Cause.NONE), Cause.NONE)
        healthy = block.fault == Cause.NONE
        fault = h.wire("fault_after", Mux(healthy, error, block.fault))
        h.check("first_error_stays", block.fault == h.past("expected_fault", fault))
        good = settles & (fault == Cause.NONE)
        pulses = Cat(block.retire, block.mark)
        asked = h.past("asked", Cat(ending.retire, ending.mark))
        h.check("no_pulse_unless_settled", implies(pulses, h.past("went_well", good)))
        h.check("pulses_as_asked", implies(h.past("its_turn", good & endings.due), pulses == asked))

        idle, bus = self.rules.block.idle, block.bus
        heard = bus.awvalid & bus.awready | self.writes | bus.bvalid
        h.check("quiet_is_idle", implies(block.quiet, idle))
        h.check("idle_becomes_quiet", implies(idle & ~block.quiet, settles))
        h.check("takes_responses", implies(bus.bvalid, settles))
        h.check("waiting", block.waiting == (~idle & ~heard & ~settles))
        h.cover("retires", block.retire, block.mark, self.answered)
        h.cover("retires_on_chip", block.retire, self.gathered == 0)
        h.cover("error", block.fault == Cause.DECERR)
        h.cover("halted_with_work_left", block.halt, block.quiet, endings.count, self.answered)

    def progress(self) -> None:
        """Neither channel waits for the other's READY. The rule ``w_late`` says so for W."""
        h, block, bus = self.h, self.block, self.block.bus
        whole, endings = self.inside.part("bursts").block.o, self.inside.part("endings").block
        free = (~bus.awvalid | bus.awready) & (endings.level < PORT_BURSTS) & ~block.halt
        h.check("starts_when_it_can", implies(whole.valid & free, whole.ready))
        due = h.past("start_due", whole.valid & free & ~whole.payload.ending.on_chip)
        h.check("address_waits_for_nothing", implies(due, self.offers))
        h.check("halt_starts_nothing", implies(h.past("was_halted", block.halt), ~self.offers))
        h.check("takes_beats", implies(block.quiet & ~whole.valid, block.i.ready))

        def never(name: str, pin: Value) -> Value:
            return ~h.past(f"{name}_seen", pin, when=pin)

        h.cover("data_before_any_awready", self.written, never("awready", bus.awready))
        open_bursts = self.rules["open_writes"]
        h.cover("addresses_before_any_wready", open_bursts > 1, never("wready", bus.wready))
        h.cover("all_bursts_open", open_bursts == PORT_BURSTS)
