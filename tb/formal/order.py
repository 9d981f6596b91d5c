"""That a block keeps its items in order, and views of the items that it holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from amaranth import Array, Cat, Mux, Signal, Value

from gemmate_hw.parts import fires

from .harness import Harness, Inside, implies


@dataclass(frozen=True)
class Held:
    """``count`` items, of which ``at(0)`` leaves first."""

    count: Value
    at: Callable[[Value], Value]

    def then(self, later: Held) -> Held:
        def at(place: Value) -> Value:
            beyond = (place - self.count)[: len(place)]
            return Mux(place < self.count, self.at(place), later.at(beyond))

        return Held(self.count + later.count, at)


def in_register(valid: Value, item: Any) -> Held:
    return Held(valid, lambda _: Value.cast(item))


def skid_slots(h: Harness, name: str, skid: Inside) -> list[tuple[Value, Any]]:
    """Whether each of a ``Skid``'s registers is in use, and its item. The older is first."""
    o, spare = skid.block.o, Signal.like(skid.block.o.payload, name=f"{name}_spare")
    h.m.d.comb += spare.eq(skid["spare"])
    h.lemma(f"{name}_fills_in_order", implies(skid["full"], o.valid))
    return [(o.valid, o.payload), (skid["full"], spare)]


def in_skid(h: Harness, name: str, skid: Inside) -> Held:
    first, second = (in_register(*slot) for slot in skid_slots(h, name, skid))
    return first.then(second)


def in_queue(h: Harness, name: str, queue: Inside) -> Held:
    """The items of a ``Queue``, in either kind of RAM."""
    fifo = queue.part("fifo")
    storage, produce, consume = fifo.part("storage"), fifo["produce"], fifo["consume"]
    depth = storage.block.depth
    buffered = depth != fifo.block.depth
    level = fifo["inner_level"] if buffered else fifo.block.level

    def slot(place: Value) -> Value:
        return Mux(consume + place >= depth, consume + place - depth, consume + place)

    h.lemma(f"{name}_pointers", level <= depth, consume < depth, produce == slot(level))
    stored = Held(level, lambda place: storage.word(h.m, slot(place)))
    if not buffered:
        return stored
    output = in_register(queue.block.o.valid, queue.block.o.payload)
    return output.then(in_register(fifo.block.r_rdy, fifo.block.r_data).then(stored))


@dataclass(frozen=True)
class Slot:
    """A word of a queue's RAM. If it is ``live``, ``younger`` items have entered since its own."""

    live: Value
    younger: Value
    item: Any
    tag: Value


def tagged(
    h: Harness,
    name: str,
    queue: Inside,
    *,
    entering: Value,
    leaving: Value,
    step: Callable[[Value, Any], Value],
) -> tuple[list[Slot], Held]:
    """Tag each item of a shallow ``Queue`` with the value that ``entering`` had as it entered.

    The lemmas: ``step(tag, item)`` is the next item's tag, and ``leaving`` is the oldest's. So a
    sum over the queue becomes a fact about neighbours, which a solver finds far easier. Gives the
    slots, and each item with its tag above it.
    """
    fifo, items = queue.part("fifo"), in_queue(h, name, queue)
    storage, produce, consume = fifo.part("storage"), fifo["produce"], fifo["consume"]
    slots = []
    for index in range(storage.block.depth):
        item = Signal.like(queue.block.i.payload, name=f"{name}{index}")
        h.m.d.comb += item.eq(storage.word(h.m, index))
        written = fires(queue.block.i) & (produce == index)
        live = h.wire(f"{name}{index}_live", (index - consume)[: len(consume)] < items.count)
        tag = h.past(f"{name}{index}_tag", entering, when=written)
        slots.append(Slot(live, (produce - index - 1)[: len(produce)], item, tag))
    links = []
    for index, slot in enumerate(slots):
        after = (index + 1) % len(slots)
        next_tag = Mux(produce == after, entering, slots[after].tag)
        links.append(implies(slot.live, step(slot.tag, slot.item)[: len(entering)] == next_tag))
    h.lemma(f"{name}_tags_follow", *links)

    def tag_at(place: Any) -> Value:
        return Array(slot.tag for slot in slots)[(consume + place)[: len(consume)]]

    h.lemma(f"{name}_oldest_tag", leaving == Mux(items.count == 0, entering, tag_at(0)))
    return slots, Held(items.count, lambda place: Cat(items.at(place), tag_at(place)))


class Follower:
    """Count the items that are inside, and follow one of the solver's choosing through.

    What holds for that one therefore holds for all. While ``armed``, it is ``item``, and ``ahead``
    others leave before it. ``due``: it is the next to leave. ``picks``: it enters now.
    """

    def __init__(
        self, h: Harness, name: str, *, enters: Value, item: Any, leaves: Value, capacity: int
    ) -> None:
        self._h, self._name, self._leaves = h, name, leaves
        bits = (capacity + 1).bit_length()
        self.count = h.count(f"{name}_count", bits, enters, down=leaves)
        self.armed = Signal(name=f"{name}_armed")
        self.ahead = Signal(bits, name=f"{name}_ahead")
        self.picks = h.wire(f"{name}_picks", enters & ~self.armed & h.free(f"{name}_pick"))
        self.item = h.past(f"{name}_item", item, when=self.picks)
        self.due = h.wire(f"{name}_due", self.armed & (self.ahead == 0))
        with h.m.If(self.picks):
            h.m.d.sync += [self.armed.eq(1), self.ahead.eq(self.count - leaves)]
        with h.m.Elif(leaves & self.armed):
            h.m.d.sync += [self.armed.eq(~self.due), self.ahead.eq(self.ahead - 1)]
        h.check(f"{name}_none_invented", implies(leaves, self.count != 0))
        h.check(f"{name}_within_capacity", self.count <= capacity)
        h.lemma(f"{name}_is_inside", implies(self.armed, self.ahead < self.count))

    def leaves_as(self, item: Any) -> None:
        """Each item leaves in its turn, unchanged."""
        same = Value.cast(item) == Value.cast(self.item)
        self._h.check(f"{self._name}_in_order", implies(self._leaves & self.due, same))

    def is_in(self, held: Held, *, unless: Any = 0) -> None:
        """The lemmas of where the items are meanwhile."""
        h, there = self._h, held.at(self.ahead) == Value.cast(self.item)
        h.lemma(f"{self._name}_all_held", unless | (self.count == held.count))
        h.lemma(f"{self._name}_is_held", unless | implies(self.armed, there))
