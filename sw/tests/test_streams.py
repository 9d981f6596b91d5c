"""The hand-written streams, on the golden device."""

from dataclasses import replace

import numpy as np
import pytest
from streams import STREAMS

from gemmate.devices.golden import GoldenBackend, GoldenCore, Job
from gemmate.devices.layout import Layout
from gemmate.program.program import image_of
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES
from gemmate_hw.spec.isa import Opcode, Wait

TINY, ULTRA96 = Config.load("tiny"), Config.load("ultra96")
CONFIGS = {
    "tiny": TINY,
    "2x2": replace(TINY, block_in=2, block_out=2, bus_bits=32, epilogue_lanes=1),
    "4x16": replace(TINY, block_out=16, depthwise_taps=4),
    "16x4": replace(TINY, block_in=16, bus_bits=512, epilogue_lanes=4),
    "ultra96": ULTRA96,
    "16x32": Config.load("ultra96-512"),
    "64x64": replace(ULTRA96, block_in=64, block_out=64, epilogue_lanes=64),
}


def assert_outputs(outputs, expected):
    assert list(outputs) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, err_msg=name, strict=True)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", STREAMS)
def test_stream_equals_numpy(name, config):
    program, inputs, expected = STREAMS[name](CONFIGS[config], np.random.default_rng(1))
    assert_outputs(GoldenBackend(program.config).execute(program, inputs).outputs, expected)


@pytest.mark.parametrize("name", STREAMS)
def test_any_order_that_the_tokens_allow_is_right_on_dirty_buffers(name):
    """The hazard ranges cover what instructions really touch. Each queue in turn runs ahead."""
    rng = np.random.default_rng(2)
    program, inputs, expected = STREAMS[name](TINY, rng)
    layout = Layout(program)
    for first in QUEUES:
        core, dram = GoldenCore(TINY), layout.dram(inputs)
        for buffer in core.buffers.values():
            buffer[:] = rng.integers(0, 256, len(buffer))
        job = Job(TINY, dram, 0, layout.descriptor_address)
        queues = {queue: [i for i in job.instructions if i.queue is queue] for queue in QUEUES}
        retired = dict.fromkeys(QUEUES, 0)
        while any(queues.values()):
            heads = [queues[queue][0] for queue in (first, *rng.permutation(4)) if queues[queue]]
            head = next(i for i in heads if not isinstance(i, Wait) or retired[i.other] >= i.count)
            del queues[head.queue][0]
            if not isinstance(head, Wait):
                core.execute(head, job)
                retired[head.queue] += 1
        assert_outputs(layout.read_outputs(dram), expected)


def test_streams_use_every_opcode():
    programs = [build(TINY, np.random.default_rng(0))[0] for build in STREAMS.values()]
    assert {i.opcode for p in programs for i in image_of(p).instructions} == set(Opcode)
