"""A job of a few hundred cycles that keeps every stage busy, and reads only what it has loaded.

Each of its cores runs it on bytes of its own, and then works on a result of the core before.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from gemmate.program.program import Region
from gemmate.program.tokens import with_tokens
from gemmate_hw.spec.arithmetic import AluOp
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Buffer, Geometry
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Source, Target, Transfer

from .jobs import Job, Stream, place

_SOURCE, _RESULT = 0, 1
_ROW_BYTES = 150
_PITCH_BYTES = 1300


@cache
def errand(config: Config, cores: int | None = None) -> Stream:
    """By default, it takes all the cores."""
    geometry, cores = Geometry(config), cores or config.cores
    sum_bytes, lanes = geometry.sum_bytes, geometry.slice_lanes
    row_bytes = geometry.tile_row_bytes
    slots = iter(range(0, 1 << 20, _PITCH_BYTES))

    def move(
        opcode: Opcode, buffer: Buffer, length: int, rows: int = 1, pitch: int = 0, **fields: int
    ) -> Transfer:
        """Each has bytes of its own in DRAM, with a gap between its rows."""
        remote = Pattern(
            0 if opcode is Opcode.COPY else next(slots), (0, 0, (length + 3) * (rows > 1))
        )
        region = _RESULT if opcode is Opcode.STORE else _SOURCE
        local, counts = Pattern(0, (0, 0, pitch)), (1, 1, rows)
        return Transfer(
            opcode=opcode,
            buffer=buffer,
            length=length,
            counts=counts,
            local=local,
            remote=remote,
            region=region,
            **fields,
        )

    def compute(opcode: Opcode, steps: int, **fields: object) -> Compute:
        start = Pattern(0, (0, 0, 0, 0, 0, int(steps > 1)))
        return Compute(
            opcode=opcode,
            counts=(1, 1, 1, 1, 1, steps),
            input=start,
            dest=Pattern(0, (0, 0, 0)),
            lanes=lanes,
            **fields,
        )

    sums = {"valid": config.block_in, "source": Source.ACC}
    less = compute(Opcode.ALU, 1, valid=1, target=Target.RAW, op=AluOp.SUB, source=Source.RESIDUAL)
    shares = [
        [
            move(Opcode.FILL, Buffer.RESIDUAL, lanes * geometry.element_bytes, pattern=0x0303),
            move(Opcode.LOAD, Buffer.WEIGHT, row_bytes, lanes, geometry.weight_lane_bytes),
            move(Opcode.LOAD, Buffer.INPUT, _ROW_BYTES, 2, _ROW_BYTES),
            move(Opcode.LOAD, Buffer.ACC, lanes * sum_bytes),
            compute(Opcode.GEMM, 30, target=Target.ACC, **sums),
            move(Opcode.LOAD, Buffer.WEIGHT, row_bytes),
            compute(Opcode.GEMM, 5, target=Target.RAW, **sums),
            move(Opcode.STORE, Buffer.OUTPUT, lanes * sum_bytes, 3, mark=True),
            move(Opcode.COPY, Buffer.OUTPUT, lanes * sum_bytes),
            less,
            move(Opcode.STORE, Buffer.OUTPUT, lanes * sum_bytes - 3, 9, mark=True),
        ]
        for _ in range(cores)
    ]
    tasks = [replace(task, core=core) for core, share in enumerate(shares) for task in share]
    for core in range(cores) if cores > 1 else ():
        result = replace(shares[core - 1][-1], opcode=Opcode.LOAD, buffer=Buffer.INPUT, mark=False)
        relay = [result, less, move(Opcode.STORE, Buffer.OUTPUT, lanes * sum_bytes, mark=True)]
        tasks += [replace(task, core=core) for task in relay]
    regions = [Region(kind, next(slots)) for kind in ("constants", "scratch")]
    return Stream(config, with_tokens(config, tasks), regions, {}, cores)


@cache
def errand_job(config: Config, seed: int) -> Job:
    """Each seed has its own data, so what one job leaves in the buffers cannot help another."""
    return place(errand(config), np.random.default_rng(seed))
