"""One stream that takes every field to each of its limits, which random ones reach only in time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from gemmate.program.hazards import Task
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.isa import Compute, Transfer

from .bench import Hardware
from .jobs import Job, place, uses_dram
from .programs import ExtremeMaker, stream_around
from .usage import far_direction, in_use, patterns_of
from .weather import Weather

_TRIES = 300


def _tasks(maker: ExtremeMaker) -> Iterator[Task]:
    config = maker.config
    pool = [maker.task() for _ in range(_TRIES)]

    def first(kind: type, change: Callable[[Task], Task | None]) -> Iterator[Task]:
        """The first legal task that a change gives. Some configs have none."""
        for at in maker.rng.permutation(len(pool)):
            with suppress(GemmateError):
                if (
                    isinstance(pool[at], kind)
                    and (task := change(pool[at]))
                    and maker.is_legal(task)
                ):
                    yield task
                    return

    def using(name: str, value: int, task: Task) -> Task | None:
        return replace(task, **{name: value}) if name in in_use(task) else None

    def far(name: str, loop: int, sign: int, task: Task) -> Task | None:
        task = maker.widest(task, name, loop, sign) if name in in_use(task) else task
        return task if far_direction(config, task, name, loop) == sign else None

    def longest(loop: int, task: Task) -> Task | None:
        return None if uses_dram(task) else maker.longest(task, loop)

    for kind in (Transfer, Compute):
        layout, sample = encoding_of(config).formats[kind], next(first(kind, lambda task: task))
        for field in (field for field in layout.fields if field.kind is int):
            for at, value in product(range(field.repeat or 1), field.limits):
                if field.name.endswith(("_base", "_jumps")):
                    yield from first(kind, partial(maker.pushed, field=field, at=at, value=value))
                elif not field.repeat:
                    yield from first(kind, partial(using, field.name, value))
        for name in patterns_of(sample):
            for loop, sign in product(range(len(getattr(sample, name).strides)), (1, -1)):
                yield from first(kind, partial(far, name, loop, sign))
        for loop in range(len(sample.counts)):
            yield from first(kind, partial(longest, loop))


@cache
def extreme_job(config: Config) -> Job:
    return place(stream_around(config, 0, _tasks), np.random.default_rng(0))


def every_extreme(hardware: Hardware) -> None:
    with hardware.bench(Weather(1)) as bench:
        bench.run_exactly(extreme_job(hardware.config))
