"""Proof that a stream is legal, stays in bounds, and has no race, wherever its tokens came from."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import MAX_INSTRUCTIONS, compute_limits
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage
from gemmate_hw.spec.isa import (
    OPCODES,
    Compute,
    Instruction,
    Source,
    Target,
    Transfer,
    Wait,
)

from .arguments import integer
from .elements import Elements, elements_of
from .hazards import Access, Dram, Space, Task, User, accesses, queue_number, rivals, space_name
from .loops import footprint
from .overwrites import overwrites
from .program import Region


def check(config: Config, instructions: Sequence[Instruction], regions: Sequence[Region]) -> None:
    """Refuse a stream that, under some timing, could differ from its sequential execution."""
    elements = elements_of(config)
    touched = [[] if isinstance(i, Wait) else accesses(elements, i) for i in instructions]
    cores = 1 + integer(
        "core", max((i.core for i in instructions), default=0), (0, config.cores - 1)
    )
    queues = [queue_number(i.core, i.queue) for i in instructions]
    against = rivals(zip(queues, touched, strict=True))
    overwritten = overwrites(instructions, [region.size_bytes for region in regions])
    order = _Order(elements.geometry, cores, against, overwritten)
    for position, instruction in enumerate(instructions):
        try:
            if instruction.queue not in OPCODES[instruction.opcode][0]:
                raise GemmateError(f"the {instruction.queue.name.lower()} queue cannot run it")
            if isinstance(instruction, Wait):
                order.wait(instruction)
                continue
            _check_bounds(elements, regions, instruction, touched[position])
            if isinstance(instruction, Compute):
                check_compute(elements, instruction)
            elif instruction.mark and instruction.queue is not Stage.STORE:
                raise GemmateError("only a store or a copy can be marked")
            order.run(position, queues[position], touched[position])
        except GemmateError as error:
            name = instruction.opcode.name.lower()
            raise GemmateError(f"instruction {position} ({name}): {error}") from None


def _check_bounds(
    elements: Elements, regions: Sequence[Region], task: Task, touched: list[Access]
) -> None:
    spans: list[tuple[Space, int, int, int]] = []
    if isinstance(task, Transfer):
        low, high = task.local.bounds(task.counts)
        size = elements.geometry.size_bytes[task.buffer]
        spans.append((task.buffer, low, high + task.length, size))
    for space, writes, start, stop in touched:
        if not isinstance(space, Dram):
            size = elements.capacity_bytes(space)
        elif space.region >= len(regions):
            raise GemmateError(f"there is no {space_name(space)}")
        elif writes and not regions[space.region].writable:
            raise GemmateError(f"it stores to {space_name(space)}, {regions[space.region].label}")
        else:
            size = regions[space.region].size_bytes
        spans.append((space, start, stop, size))
    for space, start, stop, size in spans:
        if start < 0 or stop > size:
            raise GemmateError(
                f"it touches bytes {start} to {stop - 1} of {space_name(space)}, which has {size}"
            )


def check_compute(elements: Elements, task: Compute) -> None:
    """Refuse fields that the hardware gives no meaning."""
    geometry = elements.geometry
    limits = compute_limits(geometry, task.opcode)
    integer("valid", task.valid, limits["valid"])
    integer("lanes", task.lanes, limits["lanes"])
    if task.reduce > limits["reduce"][1]:
        raise GemmateError(f"reduce = {task.reduce.name.lower()}: it can only sum")
    if task.source is Source.ACC and task.target is Target.ACC and task.acc != task.dest:
        slices = -(-task.lanes // geometry.slice_lanes)
        acc, dest = (
            footprint(p.base, task.counts, p.strides, slices) for p in (task.acc, task.dest)
        )
        if acc & dest:
            raise GemmateError("its acc operand overlaps its destination without equalling it")


class _Order:
    """Vector clocks: how many tasks of each queue are known to have retired."""

    def __init__(
        self,
        geometry: Geometry,
        cores: int,
        against: dict[User, list[User]],
        overwritten: dict[int, list[int]],
    ) -> None:
        self._geometry, self._cores = geometry, cores
        self._against, self._overwritten = against, overwritten
        queues = range(cores * len(QUEUES))
        self._clocks = [[0] * len(queues) for _ in queues]
        self._history = [[(0,) * len(queues)] for _ in queues]
        """Each queue's clock after each number of its tasks."""
        awaited = chain.from_iterable(overwritten.values())
        self._places = dict.fromkeys(awaited, (0, 0))
        """Of each store that is overwritten: its queue, and its count there."""
        self._windows: dict[tuple[User, User], _Window] = defaultdict(_Window)

    def wait(self, token: Wait) -> None:
        core = self._geometry.peer_core(token.core, token.peer)
        if token.peer >= self._geometry.config.cores or core >= self._cores:
            raise GemmateError(f"it waits for peer {token.peer}, which is no core of this job")
        if token.other not in QUEUES or (token.other is token.queue and not token.peer):
            raise GemmateError("it must wait for another queue")
        history = self._history[queue_number(core, token.other)]
        if not 0 <= token.count < len(history):
            raise GemmateError(
                f"it waits for {token.count} instructions of the {token.other.name.lower()} "
                f"queue, but {len(history) - 1} come before it"
            )
        clock = self._clocks[queue_number(token.core, token.queue)]
        clock[:] = map(max, clock, history[token.count])

    def run(self, position: int, queue: int, touched: list[Access]) -> None:
        clock = self._clocks[queue]
        clock[queue] += 1
        if clock[queue] > MAX_INSTRUCTIONS:
            raise GemmateError(f"a queue takes at most {MAX_INSTRUCTIONS} instructions")
        self._history[queue].append(tuple(clock))
        if position in self._places:
            self._places[position] = queue, clock[queue]
        for earlier in self._overwritten.get(position, ()):
            its_queue, count = self._places[earlier]
            if clock[its_queue] < count:
                raise GemmateError(f"it stores over instruction {earlier}: no token orders them")
        for space, writes, start, stop in touched:
            user = space, queue, writes
            for rival in self._against[user]:
                running = self._windows[rival, user]
                running.retire(clock[rival[1]])
                if (other := running.overlapping(start, stop)) is not None:
                    raise GemmateError(
                        f"it races with instruction {other} for bytes {start} to {stop - 1} of "
                        f"{space_name(space)}: no token orders them"
                    )
                self._windows[user, rival].add(clock[queue], position, start, stop)


class _Window:
    """One queue's accesses that, as far as another queue knows, may still be running."""

    def __init__(self) -> None:
        self._entries: deque[tuple[int, int, int, int]] = deque()
        self._starts: list[int] = []
        self._stops: list[int] = []

    def add(self, count: int, position: int, start: int, stop: int) -> None:
        self._entries.append((count, position, start, stop))
        insort(self._starts, start)
        insort(self._stops, stop)

    def retire(self, count: int) -> None:
        while self._entries and self._entries[0][0] <= count:
            _, _, start, stop = self._entries.popleft()
            del self._starts[bisect_right(self._starts, start) - 1]
            del self._stops[bisect_right(self._stops, stop) - 1]

    def overlapping(self, start: int, stop: int) -> int | None:
        """The position of an access that overlaps a range."""
        # Those that begin before the range's end overlap it, unless they end before its start.
        if bisect_left(self._starts, stop) == bisect_right(self._stops, start):
            return None
        return max(at for _, at, low, high in self._entries if low < stop and high > start)
