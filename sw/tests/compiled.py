"""Compiling a graph, checking it against the reference, and looking at its instructions."""

from dataclasses import replace

import numpy as np

import gemmate
from configs import TINY
from gemmate.compiler.network import compile_graph
from gemmate.graph import reference
from gemmate.program.program import image_of
from gemmate_hw.spec.isa import Opcode

BUFFERS = ("input_kib", "weight_kib", "acc_kib", "output_kib", "residual_kib")
SMALLEST = replace(TINY, block_in=2, block_out=2, **dict.fromkeys(BUFFERS, 1))
ULTRA96 = gemmate.Config.load("ultra96")


def check(graph, inputs, config, device_name="golden", planner="gemmate"):
    program = compile_graph(graph, config, planner)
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
