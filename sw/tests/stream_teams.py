"""Streams of several cores that matter only for their timing."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import Opcode, Target, Wait
from stream_timing import COPY, CROWDED, EXACT, FILL, STORE, gemm, in_turn, move, token


def on(core, instructions):
    return [replace(x, core=core) for x in instructions]


def on_each(config, instructions):
    return [x for core in range(config.cores) for x in on(core, instructions)]


def relay(config, tasks):
    """Each task waits for the one before, which another core has."""
    dealt = [replace(task, core=-at % config.cores) for at, task in enumerate(tasks)]
    return list(in_turn(dealt, config.cores))


def barrier(config):
    """Each core's load has a token for every other core's store, and all were met long ago."""
    store = Wait(queue=Stage.LOAD, other=Stage.STORE, count=1)
    tokens = [replace(store, peer=peer) for peer in range(1, config.cores)]
    late = [Wait(queue=Stage.LOAD, other=Stage.COMPUTE, count=1), FILL, FILL]
    first = on_each(config, [STORE, gemm(config, 100, 9)])
    return first + on_each(config, [*late, *(tokens * 9), replace(tokens[0], count=0), FILL])


TEAM_EXACT = {
    "the last core alone": lambda c: on(c.cores - 1, EXACT["one stage at a time"](c)),
    "the first core ends last": lambda c: [*on(1, [FILL]), gemm(c, 99, 9)],
    "fetch ends last": lambda c: on(1, [Wait(queue=Stage.LOAD, other=Stage.STORE, count=0)] * 9),
    "relay": lambda c: relay(c, [move(Buffer.INPUT, 70), gemm(c, 3, 5), STORE, FILL, COPY] * 3),
    "barrier": barrier,
    **{
        f"{name} on each": lambda c, name=name: on_each(c, EXACT[name](c))
        for name in ("long rows", "narrow loads", "narrow stores", "table", "fetch-bound")
    },
}
TEAM_CROWDED = {
    **{name: lambda c, name=name: on_each(c, CROWDED[name](c)) for name in CROWDED},
    "unlike cores": lambda c: [
        x
        for core, own in zip(range(c.cores), CROWDED.values(), strict=False)
        for x in on(core, own(c))
    ],
}


def closed(instructions):
    """One core's stream, whose only mark comes when all of it has retired."""
    tasks = [x for x in instructions if not isinstance(x, Wait)]
    counts = Counter(task.queue for task in tasks if task.queue is not Stage.STORE)
    return [
        *(replace(x, mark=False) if getattr(x, "mark", False) else x for x in instructions),
        *(Wait(queue=Stage.STORE, other=other, count=count) for other, count in counts.items()),
        STORE,
    ]


def restless(length, stride, runs):
    """A neighbour that keeps every stage's port busy."""
    buffers = Buffer.INPUT, Buffer.WEIGHT, Buffer.OUTPUT
    return [
        move(x, length, runs, stride, start=start)
        for x, start in zip(buffers, (3, 0, 0), strict=True)
    ]


def among(config, core, instructions, neighbour):
    """One job that stands for several: the other cores each run ``neighbour``."""
    others = (on(other, neighbour) for other in range(config.cores) if other != core)
    return [*chain(*others), *on(core, instructions)]


def random_task(config, rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    length, runs = pick(1, 3, 16, 64, 100, 512), pick(1, 1, 2, 9, 40)
    shape = length, runs, pick(None, None, length + 5, 640)
    start = pick(0, 0, 60, 7)
    return pick(
        move(Buffer.INPUT, *shape, start=start),
        move(Buffer.WEIGHT, *shape, start=start),
        move(pick(Buffer.ACC, Buffer.RESIDUAL), *shape, start=start),
        move(Buffer.OUTPUT, *shape, start=start, mark=pick(False, False, True)),
        move(Buffer.OUTPUT, *shape, start=start),
        move(Buffer.OUTPUT, length, rows=runs, opcode=Opcode.COPY),
        move(Buffer.INPUT, length, rows=runs, opcode=Opcode.FILL),
        gemm(config, runs * 5, pick(1, 4, 9), pick(Target.ACC, Target.EPILOGUE)),
    )


def random_team(config, rng, length=40, cores=None):
    """Tasks on any of the first ``cores``. None, some or most await one of the few before."""
    tasks, stream, share = [], [], rng.choice([0, 0.3, 0.8])
    for _ in range(length):
        task = replace(random_task(config, rng), core=int(rng.integers(cores or config.cores)))
        while tasks and rng.random() < share / 2:
            earlier = tasks[: max(len(tasks) - rng.integers(8), 1)]
            if (earlier[-1].core, earlier[-1].queue) != (task.core, task.queue):
                stream.append(token(task, earlier, config.cores))
        tasks.append(task)
        stream.append(task)
    return stream
