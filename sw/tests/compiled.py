"""Compiling a graph, checking it against the reference, and looking at its instructions."""

import math
from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np

import gemmate
from configs import TINY
from gemmate.compiler.network import compile_graph
from gemmate.compiler.planners import PLANNERS
from gemmate.compiler.tiling import ORDERS
from gemmate.graph import reference
from gemmate.program.program import SCRATCH_REGION, image_of
from gemmate_hw.spec.isa import Opcode

BUFFERS = ("input_kib", "weight_kib", "acc_kib", "output_kib", "residual_kib")
SMALLEST = replace(TINY, block_in=2, block_out=2, **dict.fromkeys(BUFFERS, 1))
ULTRA96 = gemmate.Config.load("ultra96")
_names = count()


def check(graph, inputs, config, device_name="golden", planner="gemmate", mode=None):
    program = compile_graph(graph, config, planner, mode=mode)
    with gemmate.open_device(device_name, config) as device:
        outputs = device.run(program, inputs).outputs
    for name, expected in reference.run(graph, inputs).items():
        np.testing.assert_array_equal(outputs[name], expected)
    return program


def loaded_bytes(program, buffer):
    return sum(
        task.length * int(np.prod(task.counts))
        for task in image_of(program).instructions
        if task.opcode is Opcode.LOAD and task.buffer is buffer
    )


def kinds(program):
    return [layer.kind for layer in image_of(program).layers]


def check_forced(graph, inputs, config, allow, device_name="golden"):
    """With only the tilings that ``allow`` picks. Plans are cached by the planner's name."""
    name = f"forced {next(_names)}"
    with patch.dict(PLANNERS, {name: allow}):
        return check(graph, inputs, config, device_name, name)


def only(order=ORDERS[0], skips=False, **sizes):
    """One convolution's tiling. Other layers get their smallest, so a pooling is cheaper fused."""

    def allow(t):
        if not t.work.depth or t.work.joined_row:
            return np.arange(len(t)) == t.pixels.argmin()
        found = {"rows": t.rows.outputs, "columns": t.columns.outputs}
        found |= {"channels": t.channels, "depth": t.depth}
        wanted = t.follow(order) & ~t.stacked & (t.rows.skips == skips)
        wanted &= (t.columns.skips == skips) & (
            t.rows.taps * t.columns.taps == math.prod(t.work.whole[4:6])
        )
        for name, size in sizes.items():
            wanted &= found[name] == size
        assert wanted.any()
        return wanted

    return allow


def steps(program, opcode=Opcode.GEMM):
    tasks = image_of(program).tasks
    return sum(math.prod(task.counts) for task in tasks if task.opcode is opcode)


def scratch_bytes(program):
    return image_of(program).regions[SCRATCH_REGION].size_bytes
