"""A short job that shows the C++ compiler which parts of the model are usually idle."""

from __future__ import annotations

import ctypes
from contextlib import closing
from pathlib import Path

import numpy as np

from gemmate.graph.ports import INT8_MAX, INT8_MIN
from gemmate.program.assembler import Assembler
from gemmate.program.handles import Handle
from gemmate.program.program import Program
from gemmate_hw.spec.config import Config

from .backend import VerilatorBackend

_TILES = 64
_PIXELS = 4  # The least buffers that a config may have hold this many.
_STEPS = 128


def record_profile(config: Config, library: Path) -> None:
    """Run the job on a library that was built to count its branches, and write the counts."""
    with closing(VerilatorBackend(config, library)) as backend:
        backend.execute(training_job(config), {})
    ctypes.CDLL(str(library)).harness_write_profile()


def training_job(config: Config) -> Program:
    """Like a network, it keeps every core's array busy while the other stages mostly wait."""
    asm, rng = Assembler(config), np.random.default_rng(0)
    result = asm.output("result", (config.cores, _TILES, _PIXELS, config.block_out), np.int8)
    for core, tile in np.ndindex(config.cores, _TILES):
        with asm.core(core):
            _multiply(asm, config, result[core, tile], rng)
    return asm.build()


def _multiply(asm: Assembler, config: Config, result: Handle, rng: np.random.Generator) -> None:
    inputs, outputs = config.block_in, config.block_out
    x, w = asm.alloc("input", (_PIXELS, 1, inputs)), asm.alloc("weight", (outputs, 1, inputs))
    out = asm.alloc("output", (_PIXELS, outputs))
    for operand in (x, w):
        values = rng.integers(INT8_MIN, INT8_MAX + 1, operand.shape, np.int8)
        asm.load(operand, asm.constant(values))
    asm.gemm(
        out, x.broadcast_to((_PIXELS, _STEPS, inputs)), w.broadcast_to((outputs, _STEPS, inputs))
    )
    asm.store(result, out)
    for used in (x, w, out):
        asm.free(used)
