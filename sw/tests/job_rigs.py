"""Programs for a config of several cores, and a queue that waits until it is told to go."""

from dataclasses import replace
from functools import cache

import numpy as np

import gemmate
from configs import THREE_CORES
from gemmate.program.program import Program, image_of

PATIENCE_SECONDS = 300
X = {"x": np.arange(64, dtype=np.int8)}


@cache
def adder(amount=1, *, times=1, cores=1, spare_bytes=64):
    """Each core adds a constant to its share of ``x``, which it reads so many times."""
    asm = gemmate.Assembler(THREE_CORES)
    x, y = asm.input("x", 64, np.int8), asm.output("y", 64, np.int8)
    constants = asm.constant(np.full(spare_bytes, amount, np.int8))
    for core in range(cores):
        share = slice(16 * core, 64 if core == cores - 1 else 16 * core + 16)
        size = share.stop - share.start
        with asm.core(core):
            near, other = asm.alloc("input", size), asm.alloc("residual", size)
            out = asm.alloc("output", size)
            asm.load(near, x[share])
            asm.load(other, constants[:size])
            asm.alu(out, near.broadcast_to(times, size), reduce="max", operand=other)
            asm.store(y[share], out)
    return asm.build()


@cache
def endless():
    """It would take the RTL an hour."""
    asm = gemmate.Assembler(THREE_CORES)
    x, out = asm.alloc("input", 64), asm.alloc("output", 64)
    asm.load(x, asm.input("x", 64, np.int8))
    asm.alu(out, x.broadcast_to(60_000, 5000, 64), reduce="max")
    asm.store(asm.output("y", 64, np.int8), out)
    return asm.build()


def faulty(cores=1):
    """One core loads from outside the constants. Of several, the last stores outside `y`."""
    image = image_of(adder(cores=cores))
    regions = list(image.regions)
    if cores == 1:
        regions[0] = replace(regions[0], size_bytes=1)
        return Program(replace(image, regions=tuple(regions), constants=b"\0"))
    regions[-1] = replace(regions[-1], size_bytes=63)
    return Program(replace(image, regions=tuple(regions)))


def held(device):
    """No job starts inside it."""
    return device._queue.exclusive()


def added(job):
    """What a job has added to ``X``."""
    [amount] = set((job.result(PATIENCE_SECONDS).outputs["y"] - X["x"]).tolist())
    return amount


def span(job):
    """On the simulator's clock."""
    cycles = job.result(PATIENCE_SECONDS).cycles
    return range(job._start_cycle, job._start_cycle + cycles)
