"""Random streams that go to the limits: of each field, of each loop and of each buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gemmate.program.checker import check
from gemmate.program.hazards import Task, accesses
from gemmate.program.tokens import with_tokens
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import MAX_COUNT, encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import QUEUES, Buffer
from gemmate_hw.spec.isa import REGIONS, Compute, Instruction, Pattern, Source, Target, Wait
from stream_random import CONSTANTS, DATA, StreamMaker

from .jobs import Stream, tasks_of, uses_dram

_PUSHES = 3


def stream_of(config: Config, seed: int, steps: Sequence[int]) -> Stream:
    """One random task for each step, between those that set the buffers and those that show them.

    A task depends on its step and the seed alone, so leaving out a step changes no other.
    """
    maker = ExtremeMaker(config, np.random.default_rng(seed))
    maker.set_buffers()
    for step in steps:
        maker.rng = np.random.default_rng([seed, step])
        maker.tasks.append(task := maker.extreme_task())
        if isinstance(task, Compute) and task.target is not Target.ACC and maker.rng.random() < 0.6:
            [written] = [access for access in accesses(maker.elements, task) if access.writes]
            maker.log(written.start, written.stop)
    maker.log_buffers()
    instructions: list[Instruction] = list(with_tokens(config, maker.tasks))
    rng = np.random.default_rng(seed)
    for share in (0, 1):  # Needless tokens, which may join any two queues.
        queue, other = (QUEUES[at] for at in rng.permutation(len(QUEUES))[:2])
        at = rng.integers(len(instructions))
        count = share * tasks_of(other, instructions[:at])
        instructions.insert(at, Wait(queue=queue, other=other, count=count))
    check(config, instructions, maker.regions())
    contents = {CONSTANTS: maker.constants, DATA: maker.inputs["data"].tobytes()}
    return Stream(config, instructions, maker.regions(), contents)


def patterns_of(task: Task) -> list[str]:
    return [name for name, value in vars(task).items() if isinstance(value, Pattern)]


class ExtremeMaker(StreamMaker):
    def __init__(self, config: Config, rng: np.random.Generator) -> None:
        super().__init__(config, rng)
        spaces = [*Buffer, *(f"region {number}" for number in range(REGIONS))]
        self._hot = {space: rng.random() for space in spaces}

    def extreme_task(self) -> Task:
        task, luck = self.task(), self.rng.random()
        name = self._pick(patterns_of(task))
        if luck < 0.02:
            task = self._longest(task)
        elif luck < 0.12:
            task = self.highest(task, name)
        elif luck < 0.22:
            task = self.widest(task, name, self._pick([1, -1]))
        for _ in range(_PUSHES):
            with suppress(GemmateError):
                task = pushed if self.is_legal(pushed := self._pushed(task)) else task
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

    def widest(self, task: Task, name: str, sign: int) -> Task:
        """With two points, as far apart in one pattern as they can be, upward or downward."""
        loop = self.rng.integers(len(getattr(task, name).strides))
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

    def _longest(self, task: Task) -> Task:
        """With the most trips in one loop, where that takes only a few cycles each."""
        if uses_dram(task):
            return task
        task = _one_loop(task, self.rng.integers(len(task.counts)), MAX_COUNT)
        if not isinstance(task, Compute):
            return replace(task, length=1)
        return replace(task, source=Source.IMMEDIATE) if self.is_legal(task) else self.task()

    def _pushed(self, task: Task) -> Task:
        """With one value of its encoding at an extreme."""
        encoding = encoding_of(self.config)
        layout = encoding.formats[type(task)]
        values = layout.unpack(int.from_bytes(encoding.encode([task]), "little"))
        plain = [field for field in layout.fields if field.kind is int and field.name != "counts"]
        field, at = self._pick([(f, at) for f in plain for at in range(f.repeat or 1)])
        extreme, old = self._pick(field.limits), values[field.name]
        values[field.name] = (*old[:at], extreme, *old[at + 1 :]) if field.repeat else extreme
        [pushed] = encoding.decode(
            layout.pack(values).to_bytes(layout.words * WORD_BYTES, "little")
        )
        return pushed


def _one_loop(task: Task, loop: int, trips: int) -> Task:
    """With one loop, in which no pattern moves."""
    counts = tuple(trips if at == loop else 1 for at in range(len(task.counts)))
    patterns = {name: getattr(task, name) for name in patterns_of(task)}
    still = {name: Pattern(p.base, (0,) * len(p.strides)) for name, p in patterns.items()}
    return replace(task, counts=counts, **still)
