"""Streams that matter only for their timing."""

from dataclasses import replace

import numpy as np

from gemmate.program.program import Region
from gemmate.program.turns import encode_turns
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Source, Target, Transfer, Wait
from stream_random import SCRATCH, StreamMaker


class RawStream(StreamMaker):
    """Instructions with only the tokens that are given. Races change no cycle."""

    def regions(self):
        return Region("constants", 0), Region("scratch", 1 << 22)

    def of(self, instructions):
        self.tasks = [task for task in instructions if not isinstance(task, Wait)]
        return self.program(link=lambda config, *_: encode_turns(config, instructions))


def raw(config, instructions):
    return RawStream(config, np.random.default_rng(0)).of(instructions)


def move(buffer, length, runs=1, stride=None, *, start=0, rows=1, pitch=0, **fields):
    """``rows`` of ``runs``, which are adjacent in DRAM unless they have a ``stride``."""
    return Transfer(
        **{"opcode": Opcode.STORE if buffer is Buffer.OUTPUT else Opcode.LOAD} | fields,
        buffer=buffer,
        length=length,
        counts=(1, rows, runs),
        local=Pattern(0, (0, 0, 0)),
        remote=Pattern(start, (0, pitch, stride or length)),
        region=SCRATCH,
    )


def gemm(config, outputs, steps, target=Target.EPILOGUE, source=Source.IMMEDIATE):
    return Compute(
        opcode=Opcode.GEMM,
        counts=(1, 1, outputs, 1, 1, steps),
        lanes=config.block_out,
        valid=1,
        input=Pattern(0, (0,) * 6),
        dest=Pattern(0, (0,) * 3),
        target=target,
        source=source,
    )


def token(task, earlier, cores=1):
    """Makes a task wait for the last of some earlier ones, on a config of so many cores."""
    core, other = earlier[-1].core, earlier[-1].queue
    count = sum((x.core, x.queue) == (core, other) for x in earlier)
    peer = (core - task.core) % cores
    return Wait(queue=task.queue, other=other, count=count, peer=peer, core=task.core)


def in_turn(tasks, cores=1):
    """Each task waits for the one before."""
    for at, task in enumerate(tasks):
        if at and (tasks[at - 1].core, tasks[at - 1].queue) != (task.core, task.queue):
            yield token(task, tasks[:at], cores)
        yield task


STORE = move(Buffer.OUTPUT, 40, start=50, mark=True)
COPY = move(Buffer.OUTPUT, 200, rows=3, opcode=Opcode.COPY, mark=True)
FILL = move(Buffer.INPUT, 33, rows=9, opcode=Opcode.FILL)
EXACT = {
    "empty": lambda c: [],
    "one stage at a time": lambda c: list(
        in_turn([move(Buffer.INPUT, 70), move(Buffer.WEIGHT, 9), gemm(c, 3, 5), STORE, FILL, COPY])
    ),
    "hazards": lambda c: [
        gemm(c, 40, 1),
        gemm(c, 40, 1, Target.RAW),
        gemm(c, 40, 2, Target.ACC),
        gemm(c, 40, 2, Target.ACC, Source.ACC),
        gemm(c, 40, 1, Target.RAW, Source.ACC),
    ],
    "long rows": lambda c: [move(Buffer.WEIGHT, 700, 12, 801, start=7)],
    "narrow loads": lambda c: [move(Buffer.RESIDUAL, 16, 200, 72)],
    "narrow stores": lambda c: [move(Buffer.OUTPUT, 16, 200, 72, mark=True)],
    "table": lambda c: [move(Buffer.TABLE, 256, 3)],
    "fetch-bound": lambda c: [gemm(c, 1, 1)] * 60,
    "full queue": lambda c: [*[gemm(c, 9, 9)] * 60, STORE],
}
WEIGHTS = move(Buffer.WEIGHT, 576, 40)
CROWDED = {
    "pixels beside weights": lambda c: [move(Buffer.INPUT, 3, 224, rows=20, pitch=672), WEIGHTS],
    "bytes beside weights": lambda c: [
        move(Buffer.INPUT, 1, 5000),
        move(Buffer.WEIGHT, 8, 300, 64),
    ],
    "stores beside loads": lambda c: [
        WEIGHTS,
        move(Buffer.OUTPUT, 16, 150, 64, mark=True),
        move(Buffer.OUTPUT, 500, 20, mark=True),
        move(Buffer.INPUT, 64, 100, 256),
    ],
    "fills between loads": lambda c: [*[move(Buffer.INPUT, 300), replace(FILL, length=900)] * 8],
    "copies against loads": lambda c: [
        move(Buffer.OUTPUT, 512, rows=60, opcode=Opcode.COPY),
        move(Buffer.INPUT, 512, 60),
    ],
    "copies behind stores": lambda c: [
        move(Buffer.OUTPUT, 16, 200, 72),
        COPY,
        move(Buffer.INPUT, 512, 9),
    ],
    "sums against loads": lambda c: [gemm(c, 900, 4, Target.ACC), move(Buffer.ACC, 512, 60)],
    "short transfers": lambda c: [move(Buffer.INPUT, 5, 12, 9), move(Buffer.OUTPUT, 70)] * 120,
}
