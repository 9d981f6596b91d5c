"""Deriving the tokens that make the cores' queues behave like one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES
from gemmate_hw.spec.isa import Instruction, Wait

from .checker import check
from .elements import elements_of
from .hazards import Task, User, accesses, queue_number, rivals
from .latest import Latest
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
    unseen: dict[tuple[User, User], Latest] = defaultdict(Latest)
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
