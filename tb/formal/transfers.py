"""The walker and the cutter: any instruction's pieces stay in its region and its buffer.

Each register that holds a run, the rest of one, or a piece is seen as a :class:`Span`, and the same
lemmas go for them all. One instruction, of the solver's choosing, is followed through.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Const, Mux, Signal, Value
from amaranth.lib import data

from gemmate_hw.core.pieces import piece_layout
from gemmate_hw.core.runs import buffers_of, run_layout
from gemmate_hw.parts import fires, select
from gemmate_hw.spec.encoding import OFFSET_BITS
from gemmate_hw.spec.geometry import Buffer, Geometry, Stage, log2
from gemmate_hw.spec.isa import REGIONS, Opcode
from gemmate_hw.spec.registers import Cause

from .contracts import legal_region
from .harness import Harness, Inside, all_of, implies
from .order import Follower, skid_slots

_MOST_INSTRUCTIONS = 14


@dataclass(frozen=True)
class Span:
    """``item`` has its first addresses and its flags. The ends are its last bytes, unwrapped.

    ``continues``: the next span starts in DRAM right after this one.
    """

    name: str
    valid: Value
    item: Any
    remote_end: Value
    local_end: Value
    continues: Value


def in_buffer(geometry: Geometry, queue: Stage, buffer: Any, address: Value) -> Value:
    """The buffer is one of the queue's, and has such an address."""
    return address < select(buffer, {own: geometry.size_bytes[own] for own in buffers_of(queue)})


class Transfers:
    """Statements on a ``Cutter``, for any instructions and any table of legal regions.

    Its pieces may pass through ``later`` registers, given oldest first with whether each is in
    use. ``leaves`` says that the oldest piece of all moves on, and the checks are on that piece.
    ``is_followed``: it belongs to the followed instruction. ``before`` tells of the one before it.
    """

    def __init__(
        self,
        h: Harness,
        cutter: Inside,
        queue: Stage,
        *,
        leaves: Value,
        later: list[tuple[Value, Any]],
    ) -> None:
        self._h, self._queue, self._geometry = h, queue, h.geometry
        self._walker = cutter.part("walker")
        pieces = [*later, *skid_slots(h, "pieces", cutter.part("pieces"))]
        runs = skid_slots(h, "runs", cutter.part("runs"))
        spans = [
            *(self._piece(f"piece{index}", *slot) for index, slot in enumerate(pieces)),
            self._rest(cutter),
            *(self._run(f"run{index}", *slot) for index, slot in enumerate(runs)),
        ]
        oldest, i = spans[0], cutter.block.i

        on_chip = i.payload.opcode == (Opcode.COPY if queue is Stage.STORE else Opcode.FILL)
        self._instructions = instructions = Follower(
            h,
            "instructions",
            enters=fires(i),
            item=Cat(i.payload.region, on_chip),
            leaves=leaves & oldest.item.last,
            capacity=_MOST_INSTRUCTIONS,
        )
        self._region, self._on_chip = instructions.item[:-1], instructions.item[-1]
        self.is_followed = instructions.due
        self._regions(cutter.block.region)

        self.before = h.past("before", self._after(oldest), when=leaves)
        state, ahead = self.before, Const(0)
        for span in spans:
            self._bound(span, self._is_followed(ahead), h.check if span is oldest else h.lemma)
            h.lemma(f"{span.name}_follows", implies(span.valid, self._follows(state, span.item)))
            state = self._state(span.name, Mux(span.valid, self._after(span), state))
            ahead = h.wire(f"{span.name}_ahead", ahead + (span.valid & span.item.last))
        h.lemma("before", implies(self.before.continues, self.before.unfinished))
        self._pipeline(state, ahead)

        fault = cutter.block.fault.cause
        h.check("fault_stays", implies(h.past("faulted", fault != Cause.NONE), fault != Cause.NONE))
        h.cover("region_fault", fault == Cause.REGION)
        h.cover("buffer_fault", fault == Cause.BUFFER)
        moves = leaves & self.is_followed & ~self._on_chip
        h.cover("last_byte_of_a_region", moves, oldest.remote_end + 1 == self.end, self.start)
        h.cover("last_address", moves, oldest.remote_end[: len(oldest.item.remote)].all())
        h.cover("on_chip", leaves, self.is_followed, self._on_chip)
        h.cover("joined_runs", runs[0][0], runs[0][1].joined, runs[1][0])

    def _regions(self, lookup: Any) -> None:
        """The table, and the followed instruction's bytes: from ``start`` to before ``end``."""
        h, address_bits = self._h, len(lookup.base)
        entry_bits = address_bits + OFFSET_BITS
        table = h.constant("regions", REGIONS * entry_bits)
        found = Cat(lookup.base, lookup.size_bytes)
        h.assume("regions_are_steady", found == table.word_select(lookup.index, entry_bits))
        h.assume("region_is_legal", legal_region(self._geometry, lookup.base, lookup.size_bytes))
        entry = h.wire("its_region", table.word_select(self._region, entry_bits))
        base, size_bytes = entry[:address_bits], entry[address_bits:]
        input_bytes = self._geometry.size_bytes[Buffer.INPUT]
        self.start = h.wire("start", Mux(self._on_chip, 0, base))
        self._size_bytes = h.wire("size_bytes", Mux(self._on_chip, input_bytes, size_bytes))
        self.end = h.wire("end", self.start + self._size_bytes)

    def _is_followed(self, ahead: Value) -> Value:
        return self._instructions.armed & (self._instructions.ahead == ahead)

    def _fills(self, item: Any) -> Value:
        """A fill has no remote side."""
        return item.on_chip & (self._queue is not Stage.STORE)

    def _view(self, name: str, layout: data.Layout, value: Value) -> Any:
        view = Signal(layout, name=name)
        self._h.m.d.comb += view.eq(value)
        return view

    def _state(self, name: str, value: Value) -> Any:
        """What a span asks of the next."""
        address_bits = self._geometry.config.address_bits
        members = {"unfinished": 1, "continues": 1, "on_chip": 1, "remote": address_bits}
        return self._view(f"{name}_state", data.StructLayout(members), value)

    def _after(self, span: Span) -> Any:
        continues = span.continues & ~self._fills(span.item)
        fields = Cat(~span.item.last, continues, span.item.on_chip, span.remote_end + 1)
        return self._state(f"{span.name}_own", fields)

    def _follows(self, state: Any, item: Any) -> Value:
        return all_of(
            implies(state.unfinished, item.on_chip == state.on_chip),
            implies(state.continues, item.remote == state.remote),
        )

    def _bound(self, span: Span, followed: Value, state: Any) -> None:
        item, name = span.item, span.name
        inside = in_buffer(self._geometry, self._queue, item.buffer, span.local_end)
        state(f"{name}_in_its_buffer", implies(span.valid, inside))
        state(f"{name}_ends_if_last", implies(span.valid & item.last, ~span.continues))
        followed = self._h.wire(f"{name}_followed", span.valid & followed)
        state(f"{name}_of_its_kind", implies(followed, item.on_chip == self._on_chip))
        bounded = followed & ~self._fills(item)
        state(f"{name}_not_below_its_region", implies(bounded, item.remote >= self.start))
        state(f"{name}_not_past_its_region", implies(bounded, span.remote_end < self.end))
        top = 1 << len(item.remote)
        state(f"{name}_does_not_wrap", implies(bounded, span.remote_end < top))

    def _run(self, name: str, valid: Value, run: Any) -> Span:
        remote_end = self._h.wire(f"{name}_remote_end", run.remote + run.length)
        return Span(name, valid, run, remote_end, run.local + run.length, run.joined)

    def _piece(self, name: str, valid: Value, value: Any) -> Span:
        geometry = self._geometry
        piece = self._view(name, piece_layout(geometry), value)
        lane_bits = log2(geometry.bus_bytes)
        last_lane = piece.remote[:lane_bits] + piece.length
        fills_beat = last_lane == geometry.bus_bytes - 1
        at_edge = fills_beat & piece.remote[lane_bits : log2(geometry.burst_bytes)].all()
        flags = (
            piece.beat_end == (fills_beat | piece.burst_end),
            implies(at_edge, piece.burst_end),
        )
        self._h.lemma(f"{name}_in_one_beat", implies(valid, last_lane < geometry.bus_bytes, *flags))
        remote_end = Cat(last_lane[:lane_bits], piece.remote[lane_bits:])
        return Span(name, valid, piece, remote_end, piece.local + piece.length, ~piece.burst_end)

    def _rest(self, cutter: Inside) -> Span:
        """What the cutter has left of a run."""
        h, fields = self._h, run_layout(self._geometry).members
        layout = data.StructLayout({key: it for key, it in fields.items() if key != "length"})
        rest, valid = (
            self._view("rest", layout, cutter["rest"]),
            cutter.part("pieces").block.i.valid,
        )
        room, last_lane, beats = cutter["room"], cutter["last_lane"], cutter["beats"]
        lane, beat = rest.remote[: len(room)], rest.remote[len(room) :]
        in_this_beat = lane + room == Mux(beats == 0, last_lane, self._geometry.bus_bytes - 1)
        h.lemma("rest_adds_up", implies(valid, cutter["last_beat"] == (beats == 0), in_this_beat))
        remote_end = h.wire("rest_remote_end", Cat(last_lane, beat + beats))
        local_end = rest.local + (Cat(last_lane, beats) - lane).as_unsigned()
        return Span("rest", valid, rest, remote_end, local_end, rest.joined)

    def _pipeline(self, state: Any, ahead: Value) -> None:
        """The walker's stages, from the last to the first. They have no gap in an instruction."""
        h, walker, geometry = self._h, self._walker, self._geometry
        nest, valid = walker.part("nest").block, walker["valid"]
        layout = run_layout(geometry)
        s1, s2, s3, s4 = (self._view(f"s{n}", layout, walker[f"s{n}_run"]) for n in range(1, 5))
        followed = {}
        for stage, run in {4: s4, 3: s3, 2: s2, 1: s1}.items():
            followed[stage] = h.wire(f"s{stage}_is_it", valid[stage - 1] & self._is_followed(ahead))
            ahead = h.wire(f"s{stage}_ahead", ahead + (valid[stage - 1] & run.last))
        h.lemma("all_instructions", self._instructions.count == ahead + nest.o.valid)

        checked = self._run("s4", valid[3] & ~walker["s4_bad"], s4)
        self._bound(checked, followed[4], h.lemma)
        h.lemma("s4_follows", implies(state.unfinished, valid[3], self._follows(state, s4)))
        base, size_bytes = walker["s3_base"], walker["s3_remote_size"]
        placed = self._view("s3_placed", layout, s3)
        h.m.d.comb += placed.remote.eq(base + s3.remote)
        after = self._after(checked)
        h.lemma("s3_is_there", implies(valid[3] & ~s4.last, valid[2]))
        h.lemma("s3_follows", implies(checked.valid, self._follows(after, placed)))

        # Stage 3 has dropped the spare bits of its addresses, but they show in its ends.
        remote_end, local_end = walker["s3_remote_end"], walker["s3_local_end"]
        near, local_near = remote_end[OFFSET_BITS:] == 0, local_end <= 1 << len(s3.local)
        sizes = {own: geometry.size_bytes[own] for own in buffers_of(self._queue)}
        s3_facts = {
            "remote_end": implies(near, remote_end == s3.remote + s3.length + 1),
            "local_end": implies(local_near, local_end == s3.local + s3.length + 1),
            "buffer": walker["s3_local_size"] == select(s3.buffer, sizes),
            "region": legal_region(geometry, base, size_bytes),
            "join": implies(
                s3.joined, ~s3.last, implies(near, walker["remote_address"] == remote_end)
            ),
        }
        for name, fact in s3_facts.items():
            h.lemma(f"s3_{name}", implies(valid[2], fact))
        its_own = (s3.on_chip == self._on_chip, base == self.start, size_bytes == self._size_bytes)
        h.lemma("s3_of_its_kind", implies(followed[3], *its_own))
        same_base = base == Mux(s2.on_chip, 0, walker.block.region.base)
        h.lemma(
            "s2_follows",
            implies(valid[2] & ~s3.last, valid[1], s2.on_chip == s3.on_chip, same_base),
        )

        held = nest.instruction
        kinds = {
            2: Cat(walker["s2_region"], s2.on_chip),
            1: Cat(walker["s1_region"], s1.on_chip),
            0: Cat(held.region, layout(walker["run"]).on_chip),
        }
        followed[0] = nest.o.valid & self._is_followed(ahead)
        for stage, kind in kinds.items():
            h.lemma(
                f"s{stage}_of_its_kind", implies(followed[stage], kind == self._instructions.item)
            )
        h.lemma("s2_bytes", implies(valid[1], walker["s2_bytes"] == s2.length + 1))
        steps = ~walker["remote_restarts"]
        h.lemma("s1_follows", implies(valid[1] & ~s2.last, valid[0], steps, kinds[1] == kinds[2]))
        h.lemma("s1_moves", implies(valid[0], walker["remote_moves"]))
        goes_on = (nest.o.valid, nest.o.payload.entered, kinds[0] == kinds[1])
        h.lemma("s0_follows", implies(valid[0] & ~s1.last, *goes_on))
