"""Deriving the tokens that make four queues behave like one."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import QUEUES, Stage
from gemmate_hw.spec.isa import Instruction, Wait

from .checker import check
from .elements import elements_of
from .hazards import Task, User, accesses, rivals
from .program import Region


def link(config: Config, tasks: Sequence[Task], regions: Sequence[Region]) -> bytes:
    """The checked code of some tasks and their tokens."""
    instructions = with_tokens(config, tasks)
    check(config, instructions, regions)
    return encoding_of(config).encode(instructions)


def with_tokens(config: Config, tasks: Sequence[Task]) -> list[Instruction]:
    """``tasks``, with a token wherever one is needed and no earlier one implies it."""
    elements = elements_of(config)
    uses = [(task.queue, accesses(elements, task)) for task in tasks]
    against = rivals(uses)
    unseen: dict[tuple[User, User], _Latest] = defaultdict(_Latest)
    known = {queue: (0,) * len(QUEUES) for queue in QUEUES}
    clocks: list[tuple[int, ...]] = []
    """For each task, how many tasks of each queue have surely retired once it has."""
    stream: list[Instruction] = []
    for position, (queue, touched) in enumerate(uses):
        needed: dict[int, Stage] = {}
        for space, writes, start, stop in touched:
            user = space, queue, writes
            for rival in against[user]:
                if (earlier := unseen[rival, user].take(start, stop)) is not None:
                    needed[earlier] = rival[1]
                unseen[user, rival].put(start, stop, position)
        clock = known[queue]
        # Latest first, since waiting for a task may imply earlier ones but never later ones.
        for earlier in sorted(needed, reverse=True):
            other = needed[earlier]
            if (count := clocks[earlier][other]) > clock[other]:
                stream.append(Wait(queue=queue, other=other, count=count))
                clock = tuple(map(max, clock, clocks[earlier]))
        known[queue] = (*clock[:queue], clock[queue] + 1, *clock[queue + 1 :])
        clocks.append(known[queue])
        stream.append(tasks[position])
    return stream


class _Latest:
    """Disjoint intervals, each with the position of the latest task that touched it."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._positions: list[int] = []

    def put(self, start: int, stop: int, position: int) -> None:
        first, last = self._overlapping(start, stop)
        pieces = [(start, stop, position)]
        if first < last and self._starts[first] < start:
            pieces.insert(0, (self._starts[first], start, self._positions[first]))
        if first < last and self._stops[last - 1] > stop:
            pieces.append((stop, self._stops[last - 1], self._positions[last - 1]))
        span = slice(first, last)
        self._starts[span], self._stops[span], self._positions[span] = zip(*pieces, strict=True)

    def take(self, start: int, stop: int) -> int | None:
        """The latest position in a range. The asker will wait for it, so the range is forgotten."""
        span = slice(*self._overlapping(start, stop))
        latest = max(self._positions[span], default=None)
        del self._starts[span], self._stops[span], self._positions[span]
        return latest

    def _overlapping(self, start: int, stop: int) -> tuple[int, int]:
        return bisect_right(self._stops, start), bisect_left(self._starts, stop)
