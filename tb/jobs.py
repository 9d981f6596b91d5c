"""Short jobs for the benches of the top."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmate.program.assembler import Assembler
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import REGIONS, Instruction, Opcode, Transfer, Wait
from stream_rigs import assert_outputs
from streams import STREAMS

from .stimuli import transfer
from .top_bench import TopBench

SPARE = REGIONS - 1
"""A region that these jobs leave unused, for a test to aim with ``move_region``."""


def short_job(bench: TopBench, name: str = "add_and_look_up") -> Any:
    """A stream that suits any config: its program, inputs and outputs."""
    return STREAMS[name](bench.config, bench.rng)


async def good_job(bench: TopBench, **placing: bool) -> None:
    """Run one, which must be exact."""
    program, inputs, expected = short_job(bench)
    assert_outputs((await bench.execute(program, inputs, **placing)).outputs, expected)


def raw_program(bench: TopBench, stream: Sequence[Instruction]) -> Program:
    """These instructions, unchecked, with no region of their own."""
    image = image_of(Assembler(bench.config).build())
    return Program(replace(image, code=encoding_of(bench.config).encode(stream)))


def load(buffer: Buffer, length: int = 8, **fields: Any) -> Transfer:
    return transfer(Opcode.LOAD, buffer, length, region=SPARE, **fields)


def store(length: int = 8, **fields: Any) -> Transfer:
    return transfer(Opcode.STORE, Buffer.OUTPUT, length, region=SPARE, **fields)


def after(queue: Stage, other: Stage) -> Wait:
    """The token that holds ``queue`` until the first instruction of ``other`` has retired."""
    return Wait(queue=queue, other=other, count=1)
