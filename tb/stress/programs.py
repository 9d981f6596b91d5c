"""Random streams that go to the limits: of each field, of each loop and of each buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from gemmate.program.checker import check
from gemmate.program.hazards import Task, accesses
from gemmate.program.tokens import with_tokens
from gemmate_hw.spec.bitfields import WORD_BYTES, Field
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import MAX_COUNT, encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import QUEUES, Buffer
from gemmate_hw.spec.isa import REGIONS, Compute, Instruction, Pattern, Source, Target, Wait
from stream_random import CONSTANTS, DATA, StreamMaker

from .jobs import Stream, tasks_of, uses_dram
from .usage import patterns_of

_PUSHES = 2


def stream_of(config: Config, seed: int, steps: Sequence[int], cores: int | None = None) -> Stream:
    """One random task for each step. Each depends on its step and the seed alone, so leaving out a
    step changes no other. Unless told, most seeds take all the cores.
    """

    def tasks(maker: ExtremeMaker) -> Iterator[Task]:
        for step in steps:
            maker.rng = np.random.default_rng([seed, step])
            yield maker.extreme_task(cores)

    cores = cores or min(2 + seed % (2 * config.cores), config.cores)
    return stream_around(config, seed, tasks, cores)


def stream_around(
    config: Config, seed: int, tasks: Callable[[ExtremeMaker], Iterator[Task]], cores: int = 1
) -> Stream:
    """Some tasks, between those that set every buffer and those that show them in DRAM."""
    maker = ExtremeMaker(config, np.random.default_rng(seed))
    maker.on_each(cores, maker.set_buffers)
    for task in tasks(maker):
        maker.tasks.append(task)
        if isinstance(task, Compute) and task.target is not Target.ACC and maker.rng.random() < 0.6:
            [written] = [access for access in accesses(maker.elements, task) if access.writes]
            maker.log(written.start, written.stop, task.core)
    maker.on_each(cores, maker.log_buffers)
    instructions: list[Instruction] = list(with_tokens(config, maker.tasks))
    rng = np.random.default_rng(seed)
    for share in (0, 1):  # Needless tokens, which may join any two queues.
        queue, other = (QUEUES[at] for at in rng.permutation(len(QUEUES))[:2])
        at = rng.integers(len(instructions))
        core, awaited = (int(rng.integers(cores)) for _ in range(2))
        count, peer = share * tasks_of(other, instructions[:at], awaited), awaited - core
        token = Wait(queue=queue, other=other, count=count, peer=peer % config.cores, core=core)
        instructions.insert(at, token)
    check(config, instructions, maker.regions())
    contents = {CONSTANTS: maker.constants, DATA: maker.inputs["data"].tobytes()}
    return Stream(config, instructions, maker.regions(), contents, cores)


class ExtremeMaker(StreamMaker):
    def __init__(self, config: Config, rng: np.random.Generator) -> None:
        super().__init__(config, rng)
        spaces = [*Buffer, *(f"region {number}" for number in range(REGIONS))]
        self._hot = {space: rng.random() for space in spaces}

    def extreme_task(self, cores: int) -> Task:
        """A random task, with any of a few random changes that leave it legal."""
        task, luck = self.task(cores), self.rng.random()
        name = self._pick(patterns_of(task))
        loop = self.rng.integers(len(getattr(task, name).strides))
        changes: list[Callable[[Task], Task]] = []
        if luck < 0.01 and not uses_dram(task):
            changes.append(partial(self.longest, loop=loop))
        elif luck < 0.1:
            changes.append(partial(self.highest, name=name))
        elif luck < 0.2:
            changes.append(partial(self.widest, name=name, loop=loop, sign=self._pick([1, -1])))
        fields = encoding_of(self.config).formats[type(task)].fields
        plain = [field for field in fields if field.kind is int and field.name != "counts"]
        for field in (self._pick(plain) for _ in range(_PUSHES)):
            at, value = self.rng.integers(field.repeat or 1), self._pick(field.limits)
            changes.append(partial(self.pushed, field=field, at=at, value=value))
        for change in changes:
            with suppress(GemmateError):
                task = changed if self.is_legal(changed := change(task)) else task
        return task

    def is_legal(self, task: Task) -> bool:
        try:
            encoding_of(self.config).encode([task])
            check(self.config, [task], self.regions())
        except GemmateError:
            return False
        return True

    def highest(self, task: Task, name: str) -> Task:
        """With one pattern as high in its space as it can go."""
        pattern = getattr(task, name)
        return self._utmost(task, name, lambda more: replace(pattern, base=pattern.base + more))

    def widest(self, task: Task, name: str, loop: int, sign: int) -> Task:
        """With two points, as far apart in one pattern as they can be, upward or downward."""
        task = _one_loop(task, loop, 2)

        def spread(span: int) -> Pattern:
            strides = [sign * span * (at == loop) for at in range(len(getattr(task, name).strides))]
            return Pattern(span * (sign < 0), tuple(map(int, strides)))

        return self._utmost(task, name, spread)

    def _utmost(self, task: Task, name: str, pattern_at: Callable[[int], Pattern]) -> Task:
        """The task with the last legal pattern of a series, found by halving."""
        good, bad = 0, 1 << encoding_of(self.config).formats[type(task)][f"{name}_base"].bits
        while bad - good > 1:
            middle = (good + bad) // 2
            legal = self.is_legal(replace(task, **{name: pattern_at(middle)}))
            good, bad = (middle, bad) if legal else (good, middle)
        utmost = replace(task, **{name: pattern_at(good)})
        return utmost if self.is_legal(utmost) else task

    def longest(self, task: Task, loop: int) -> Task:
        """With the most trips in one loop, each of a few cycles. It must not use DRAM."""
        task = _one_loop(task, loop, MAX_COUNT)
        changes = {"source": Source.IMMEDIATE} if isinstance(task, Compute) else {"length": 1}
        return replace(task, **changes)

    def pushed(self, task: Task, *, field: Field, at: int, value: int) -> Task:
        """With one value of its encoding replaced."""
        encoding = encoding_of(self.config)
        layout = encoding.formats[type(task)]
        values = layout.unpack(int.from_bytes(encoding.encode([task]), "little"))
        old = values[field.name]
        values[field.name] = (*old[:at], value, *old[at + 1 :]) if field.repeat else value
        [pushed] = encoding.decode(
            layout.pack(values).to_bytes(layout.words * WORD_BYTES, "little"), task.core
        )
        return pushed


def _one_loop(task: Task, loop: int, trips: int) -> Task:
    """With one loop, in which no pattern moves."""
    counts = tuple(trips if at == loop else 1 for at in range(len(task.counts)))
    patterns = {name: getattr(task, name) for name in patterns_of(task)}
    still = {name: Pattern(p.base, (0,) * len(p.strides)) for name, p in patterns.items()}
    return replace(task, counts=counts, **still)
