"""The load and store stages: no instruction reaches outside its region or its buffer."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Const, Mux, Value

from gemmate_hw.core.load import Load
from gemmate_hw.core.pieces import piece_layout
from gemmate_hw.core.runs import buffers_of
from gemmate_hw.core.store import Store
from gemmate_hw.parts import fires
from gemmate_hw.spec.geometry import Stage, log2
from gemmate_hw.spec.timing import RAM_CYCLES

from .contracts import beat_of, beats_apart, holds, legal_burst, write_beats
from .harness import Harness, Inside, all_of, implies
from .order import skid_slots
from .transfers import Transfers, in_buffer


def load(h: Harness, *, queue: Stage) -> None:
    geometry = h.geometry
    inside = h.add_free(block := Load(geometry=geometry, queue=queue))
    cutter, counter = inside.part("cutter"), inside.part("counter")
    transfers = Transfers(h, cutter, queue, leaves=fires(cutter.block.o), later=[])

    # A burst is made as its last piece leaves the cutter, and then only passes a `Skid`.
    made, bursts = inside.part("bursts").block.i, block.memory.bursts
    first, lowest = beat_of(geometry, made.payload.address), beat_of(geometry, transfers.start)
    last_beat = Cat(Const(0, log2(geometry.bus_bytes)), first + made.payload.len)
    followed = made.valid & transfers.is_followed
    h.check("burst_in_its_region", implies(followed, first >= lowest, last_beat < transfers.end))
    h.check("no_burst_is_lost", implies(made.valid, made.ready))
    h.check("burst_is_legal", implies(bursts.valid, legal_burst(geometry, bursts.payload)))
    h.check("burst_holds", holds(h, "memory", bursts))
    _, (spare_valid, spare) = skid_slots(h, "bursts", inside.part("bursts"))
    h.lemma("spare_burst_is_legal", implies(spare_valid, legal_burst(geometry, spare)))
    earlier, before = counter["earlier"], transfers.before
    adjacent = beats_apart(geometry, counter["first"], earlier, beat_of(geometry, before.remote))
    h.lemma("gathering", implies(earlier, before.continues, ~before.on_chip, adjacent))
    begun = (earlier != 0) & transfers.is_followed
    h.lemma("gathering_in_its_region", implies(begun, counter["first"] >= lowest))
    h.cover("burst_of_several_beats", followed, made.payload.len > 1)
    _buffer_writes(h, inside, queue)


def _buffer_writes(h: Harness, inside: Inside, queue: Stage) -> None:
    """What is checked of each piece that enters the ``Queue`` is assumed of each that leaves it."""
    geometry, pieces = h.geometry, inside.part("pieces").block
    inside.part("pieces", "fifo", "storage").forget()

    def fits(piece: Any) -> Value:
        return in_buffer(geometry, queue, piece.buffer, piece.local + piece.length)

    h.check("queued_piece_fits", implies(pieces.i.valid, pieces.i.ready, fits(pieces.i.payload)))
    h.assume("queued_piece_still_fits", implies(pieces.o.valid, fits(pieces.o.payload)))
    s1_piece = pieces.o.payload.shape()(inside["s1_piece"])
    h.lemma("s1_piece_fits", implies(inside["s1_valid"], fits(s1_piece)))
    for buffer in buffers_of(queue):
        port = getattr(inside.block, name := buffer.name.lower())
        address, size_bytes = port.payload.address, geometry.size_bytes[buffer]
        bytes_inside = [
            implies(strobe, address + (lane - address)[: log2(geometry.bus_bytes)] < size_bytes)
            for lane, strobe in enumerate(port.payload.strobe)
        ]
        h.check(f"{name}_write_is_inside", implies(port.valid, *bytes_inside))
        h.cover(f"{name}_is_written", fires(port), address == size_bytes - 1)


def store(h: Harness) -> None:
    """The beats are watched as they enter the block's ``Queue``, which has a proof of its own."""
    geometry = h.geometry
    inside = h.add_free(block := Store(geometry=geometry))
    queue = inside.part("beats").block
    packed, beat = queue.i.valid, queue.i.payload
    turned, turns = piece_layout(geometry)(inside["turned"]), inside["turned_line"]
    reads = [(inside["read_line"][n], inside[f"read_d{n + 1}"]) for n in range(RAM_CYCLES)]
    later = [(turns, turned), *reversed(reads)]
    transfers = Transfers(h, inside.part("cutter"), Stage.STORE, leaves=turns, later=later)

    lane_bits, depth = log2(geometry.bus_bytes), inside.part("beats", "fifo").block.depth
    under_way = sum(valid for valid, _ in later) + packed
    h.check("no_beat_is_lost", implies(packed, queue.i.ready))
    h.lemma("has_room", queue.level + under_way <= depth)
    first_lane = turned.remote[:lane_bits]
    lanes = Cat(
        (lane >= first_lane) & (lane <= first_lane + turned.length)
        for lane in range(geometry.bus_bytes)
    )
    h.lemma("turned_lanes", implies(turns, inside["turned_lanes"] == lanes))

    contract, before, begun = write_beats(h, queue.i), transfers.before, inside["begun"]
    h.check("beats_are_legal", contract.legal)
    pending = contract.now.shape()(Mux(packed, contract.after, contract.now))
    next_beat = beat_of(geometry, before.remote)

    def goes_on(at: Value, on_chip: Value) -> Value:
        return all_of(before.continues, at == next_beat, on_chip == before.on_chip)

    h.lemma("burst_goes_on", implies(pending.open, goes_on(pending.beat, pending.on_chip)))
    address = beat_of(geometry, beat.address)
    h.lemma("beat_goes_on", implies(begun, ~packed, goes_on(address, beat.ending.on_chip)))

    # For a copy, the input buffer takes the region's place.
    def is_inside(lane: int) -> Value:
        byte = Cat(Const(lane, lane_bits), address)
        return (byte >= transfers.start) & (byte < transfers.end)

    bytes_inside = all_of(*(implies(on, is_inside(lane)) for lane, on in enumerate(beat.strobe)))
    followed = packed & h.past("was_followed", transfers.is_followed)
    h.check("strobes_in_its_region", implies(followed, bytes_inside))
    h.lemma("begun_in_its_region", implies(begun & transfers.is_followed, bytes_inside))
    h.check("no_empty_beat", implies(packed, beat.strobe))
    h.check("only_copies_reach_the_input", block.input.valid == (packed & beat.ending.on_chip))
    copied = block.input.payload
    same = (copied.address == beat.address, copied.strobe == beat.strobe)
    h.check("copy_is_the_beat", implies(block.input.valid & followed, *same))
    blank = [
        implies(~strobe, beat.data.word_select(lane, 8) == 0)
        for lane, strobe in enumerate(beat.strobe)
    ]
    h.check("no_stale_byte", implies(packed | begun, *blank))
    h.cover("burst_of_several_beats", followed, contract.now.open, beat.end, ~beat.strobe.all())
    h.cover("copies", followed, block.input.valid)
