"""Deriving the tokens that make the cores' queues behave like one."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES
from gemmate_hw.spec.isa import Instruction, Wait

from .checker import check
from .elements import elements_of
from .hazards import Task, User, accesses, queue_number, rivals
from .overwrites import overwrites
from .program import Region
from .turns import encode_turns


def link(config: Config, tasks: Sequence[Task], regions: Sequence[Region]) -> dict[str, Any]:
    """The checked code of some tasks and their tokens, as the fields of an ``Image``."""
    instructions = with_tokens(config, tasks)
    check(config, instructions, regions)
    return encode_turns(config, instructions)


def with_tokens(config: Config, tasks: Sequence[Task]) -> list[Instruction]:
    """``tasks``, with a token wherever one is needed and no earlier one implies it."""
    elements, queues = elements_of(config), config.cores * len(QUEUES)
    uses = [(queue_number(task.core, task.queue), accesses(elements, task)) for task in tasks]
    against, overwritten = rivals(uses), overwrites(tasks)
    unseen: dict[tuple[User, User], _Latest] = defaultdict(_Latest)
    known = [(0,) * queues] * queues
    clocks: list[tuple[int, ...]] = []
    """For each task, how many tasks of each queue have surely retired once it has."""
    stream: list[Instruction] = []
    for position, (queue, touched) in enumerate(uses):
        needed = set(overwritten.get(position, ()))
        for space, writes, start, stop in touched:
            user = space, queue, writes
            for rival in against[user]:
                if (earlier := unseen[rival, user].take(start, stop)) is not None:
                    needed.add(earlier)
                unseen[user, rival].put(start, stop, position)
        clock, task = known[queue], tasks[position]
        # Latest first, since waiting for a task may imply earlier ones but never later ones.
        for earlier in sorted(needed, reverse=True):
            other, awaited = uses[earlier][0], tasks[earlier]
            if (count := clocks[earlier][other]) > clock[other]:
                peer = (awaited.core - task.core) % config.cores
                stream.append(
                    Wait(
                        queue=task.queue,
                        other=awaited.queue,
                        count=count,
                        peer=peer,
                        core=task.core,
                    )
                )
                clock = tuple(map(max, clock, clocks[earlier]))
        known[queue] = (*clock[:queue], clock[queue] + 1, *clock[queue + 1 :])
        clocks.append(known[queue])
        stream.append(task)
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
