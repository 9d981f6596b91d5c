"""What fetch reads, and the regions that a descriptor may name."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Const, Mux, Signal, Value

from gemmate_hw.core.fetch import Fetch
from gemmate_hw.parts import fires
from gemmate_hw.spec.bitfields import WORD_BITS, WORD_BYTES
from gemmate_hw.spec.geometry import log2
from gemmate_hw.spec.isa import REGIONS
from gemmate_hw.spec.job import (
    DESCRIPTOR,
    DESCRIPTOR_WORDS,
    JOB_ALIGN_BYTES,
    REGION,
    fingerprint,
    pack_descriptor,
)
from gemmate_hw.spec.registers import Cause

from .contracts import beat_of, holds, legal_burst, legal_region, legal_span
from .harness import Harness, Inside, all_of, implies
from .order import in_queue, in_skid

_STATES = 5
_DESCRIPTOR_WORDS = Const(DESCRIPTOR_WORDS, WORD_BITS)


def fetch(h: Harness, *, core: int = 0) -> None:
    """For any job address, and anything that memory holds."""
    geometry = h.geometry
    inside = h.add_free(block := Fetch(geometry=geometry, lookups=1, core=core))
    reader, descriptor = inside.part("reader"), inside.part("descriptor")
    job = h.constant("steady_job", len(block.job))
    h.assume("job_is_steady", block.job == job)
    owed = _word_reader(h, reader)
    count = _descriptor(h, descriptor)

    state = inside["fsm_state"]

    def during(*names: str) -> Value:
        codes = {state.decoder(code).partition("/")[0]: code for code in range(_STATES)}
        return state.matches(*(codes[name] for name in names))

    i, head, loaded = reader.block.i, block.head, descriptor.block.loaded
    wanted = Mux(loaded, Cat(head.code_words, head.code_address), Cat(_DESCRIPTOR_WORDS, job))
    h.check(
        "reads_the_job",
        implies(i.valid, i.ready, Cat(i.payload.words, i.payload.address) == wanted),
    )
    held = in_skid(h, "words", reader.part("words")).count
    to_come = held + Mux(reader["giving"], reader["words_left"] + 1, 0)
    job_is_legal = legal_span(geometry, job, _DESCRIPTOR_WORDS)
    h.lemma("state", state < _STATES)
    h.lemma("before", implies(during("check", "start"), count == 0, to_come == 0))
    h.lemma("job_is_legal", implies(during("start") & ~inside["bad_job"], job_is_legal))
    h.lemma("meanwhile", implies(during("descriptor"), count + to_come == DESCRIPTOR_WORDS))
    h.lemma("afterwards", implies(during("code", "done"), loaded))
    h.cover("bad_job", inside["bad_job"])

    # A descriptor takes about 90 cycles, so the solver is told of one that will do.
    top = 1 << geometry.config.address_bits
    example = pack_descriptor(
        fingerprint=fingerprint(geometry.config),
        code_address=JOB_ALIGN_BYTES,
        code_bytes=WORD_BYTES,
        regions=[(top - 1, 1)],
    )
    word = Const(int.from_bytes(example, "little"), 8 * len(example)).word_select(count, WORD_BITS)
    words, memory = descriptor.block.i, block.memory
    prompt = all_of(job == 0, ~block.follows, memory.bursts.ready, memory.beats.valid == owed)
    strays = ~prompt | words.valid & (words.payload != word) | (block.fault.cause != Cause.NONE)
    on_course = ~h.past("strayed", strays, when=strays)
    h.cover("reads_code", on_course, loaded, fires(memory.bursts), block.regions[0].size_bytes)


def _word_reader(h: Harness, inside: Inside) -> Value:
    """Its bursts are legal, and cover the span once, in order. Gives whether a beat is owed."""
    geometry, block = h.geometry, inside.block
    span, bursts, beats = block.i.payload, block.memory.bursts, block.memory.beats
    word_bits = log2(geometry.bus_bytes // WORD_BYTES)
    legal = legal_span(geometry, span.address, span.words)
    h.check("span_is_legal", implies(block.i.valid, legal, span.words))

    first = beat_of(geometry, span.address)
    span_beats = (span.words - 1)[word_bits:WORD_BITS] + 1
    end = h.past("end", (first + span_beats)[: len(first) + 1], when=fires(block.i))

    def pointer(name: str, moves: Value, distance: Any = 1) -> Signal:
        """The first beat of the span that has not yet got so far."""
        beat = Signal.like(end, name=name)
        with h.m.If(fires(block.i)):
            h.m.d.sync += beat.eq(first)
        with h.m.Elif(moves):
            h.m.d.sync += beat.eq(beat + distance)
        return beat

    taken, held = inside.part("beats").block.o, in_queue(h, "beats", inside.part("beats"))
    asked = pointer("asked", fires(bursts), bursts.payload.len + 1)
    arrived, used_up = pointer("arrived", fires(beats)), pointer("used_up", fires(taken))
    inside.part("beats", "fifo", "storage").forget()
    after = h.wire("after", asked + bursts.payload.len + 1)
    h.assume("beats_were_asked_for", implies(beats.valid, arrived < asked))

    h.check("burst_is_legal", implies(bursts.valid, legal_burst(geometry, bursts.payload)))
    is_next = beat_of(geometry, bursts.payload.address) == asked
    h.check("burst_is_next_in_the_span", implies(bursts.valid, is_next, after <= end))
    asking, left = inside["asking"], inside["beats_left"]
    h.check("asks_for_all_of_it", asking == (asked != end))
    h.lemma("left", implies(asking, inside["next_beat"] == asked, asked + left + 1 == end))
    h.lemma("in_order", used_up + held.count == arrived, arrived <= asked, asked <= end)
    h.lemma("end", end <= 1 << len(first))
    giving, words_left, lane = inside["giving"], inside["words_left"], inside["lane"]
    h.check("ends_with_the_span", block.i.ready == (used_up == end))
    h.lemma("words_left", implies(giving, used_up + (words_left + lane)[word_bits:] + 1 == end))
    is_last = inside.part("words").block.i.payload.word.last
    h.lemma("last_word", Mux(giving, is_last == (words_left == 0), lane == 0))

    ends = fires(taken) & taken.payload.last
    open_bursts = h.count("open_bursts", len(inside["used"]), fires(bursts), down=ends)
    h.assume("only_open_bursts_end", implies(ends, open_bursts))
    h.lemma("used", inside["used"] == open_bursts)
    room_beats = inside.part("beats", "fifo").block.depth
    h.check("has_room_for_its_bursts", open_bursts * geometry.burst_beats <= room_beats)
    h.check("burst_holds", holds(h, "bursts", bursts))

    h.cover("cut_at_an_edge", fires(bursts), ~bursts.payload.len.all(), after != end)
    h.cover("up_to_the_last_address", fires(bursts), after == 1 << len(first))
    return arrived < asked


def _descriptor(h: Harness, inside: Inside) -> Value:
    """Once loaded, its regions and code are legal, and nothing changes. Gives its words so far."""
    geometry, block = h.geometry, inside.block
    [lookup], head, table = block.regions, block.head, inside.part("table")
    count = h.count("words", DESCRIPTOR_WORDS.bit_length(), block.i.valid)
    h.check("one_descriptor", implies(block.i.valid, count < DESCRIPTOR_WORDS))
    row = h.constant("row", log2(REGIONS))
    entry = h.wire("entry", table.word(h.m, row))
    base, size_bytes = entry[: len(lookup.base)], entry[len(lookup.base) :]

    watched = block.loaded & (lookup.index == row)
    found = Cat(lookup.base, lookup.size_bytes)
    h.check("region_is_legal", implies(watched, legal_region(geometry, base, size_bytes)))
    was_loaded, kept = h.past("was_loaded", block.loaded), Cat(entry, head)
    h.check("lookup_gives_the_row", implies(watched, found == entry))
    h.check("nothing_changes", implies(was_loaded, block.loaded, kept == h.past("kept", kept)))
    code = legal_span(geometry, head.code_address, head.code_words)
    h.check("code_is_legal", implies(block.loaded, code))
    team = head.followers < geometry.config.cores
    h.check("followers_exist", implies(block.loaded, team))
    h.check("loaded_or_fault", implies(block.loaded, block.fault == Cause.NONE))

    # A row is written in the cycle after its last word, and judged in the cycle after that.
    [port] = table.block.write_ports
    judges, healthy = inside["checked_line"], block.fault == Cause.NONE
    rows = h.wire("rows", Mux(count < DESCRIPTOR.words, 0, count - DESCRIPTOR.words).as_unsigned())
    whole, part = rows[log2(REGION.words) :], rows[: log2(REGION.words)]
    good = legal_region(geometry, base, size_bytes)
    h.lemma("words_so_far", inside["count"] == count, count <= DESCRIPTOR_WORDS)
    h.lemma("writes", implies(port.en, part == 0, port.addr + 1 == whole, ~judges))
    h.lemma("judges", implies(judges, part <= 1, whole))
    h.lemma("judged", implies(healthy & (row + (port.en | judges) < whole), good))
    h.lemma("on_trial", implies(judges & (row + 1 == whole) & ~inside["bad_region"], good))
    h.lemma("head_on_trial", implies(judges & ~inside["bad_head"], code, team))
    h.lemma("complete", implies(judges & inside["complete"], count == DESCRIPTOR_WORDS))
    h.lemma("at_rest", implies(block.loaded, count == DESCRIPTOR_WORDS, ~port.en, ~judges))
    h.cover("refused", block.fault == Cause.DESCRIPTOR, ~inside["bad_version"], ~inside["bad_head"])
    return count
