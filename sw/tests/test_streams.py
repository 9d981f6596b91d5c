"""Hand-written streams against numpy, and those and random streams in RTL against golden."""

from collections import defaultdict
from dataclasses import fields, replace
from enum import Enum

import numpy as np
import pytest

from configs import RTL_CONFIGS, TINY
from gemmate import Config, open_device
from gemmate.devices.layout import Layout
from gemmate.program.program import image_of
from gemmate_hw.spec.geometry import QUEUES
from gemmate_hw.spec.isa import OPCODES, Compute, Opcode, Pattern, Transfer, Wait
from stream_random import random_stream
from stream_rigs import assert_outputs, assert_same_dram, on_golden, on_rtl, out_of_order
from streams import STREAMS, streams_for

ULTRA96 = Config.load("ultra96")
GOLDEN_CONFIGS = RTL_CONFIGS | {
    "2x2": replace(TINY, block_in=2, block_out=2, bus_bits=32, epilogue_lanes=1),
    "4x16": replace(TINY, block_out=16, depthwise_taps=4),
    "16x4": replace(TINY, block_in=16, bus_bits=512, epilogue_lanes=4),
    "ultra96": ULTRA96,
    "16x32": Config.load("ultra96-512"),
    "64x64": replace(ULTRA96, block_in=64, block_out=64, epilogue_lanes=64),
    **{
        f"i{inputs}-w{weights}": replace(TINY, input_bits=inputs, weight_bits=weights)
        for inputs, weights in [(4, 4), (4, 8), (8, 4), (8, 16), (16, 8), (16, 16)]
    },
}


def cases(configs):
    return [(key, name) for key, config in configs.items() for name in streams_for(config)]


@pytest.mark.parametrize(("key", "name"), cases(GOLDEN_CONFIGS))
def test_stream_on_golden_equals_numpy(key, name):
    program, inputs, expected = STREAMS[name](GOLDEN_CONFIGS[key], np.random.default_rng(1))
    with open_device("golden", program.config) as device:
        assert_outputs(device.run(program, inputs).outputs, expected)


@pytest.mark.parametrize(("key", "name"), cases(RTL_CONFIGS))
def test_stream_in_rtl_equals_golden(key, name):
    config = RTL_CONFIGS[key]
    program, inputs, expected = STREAMS[name](config, np.random.default_rng(3))
    layout = Layout(program)
    dram = layout.dram(inputs)
    found = on_rtl(config, dram)
    assert_outputs(layout.read_outputs(found), expected)
    assert_same_dram(program, found, on_golden(config, dram))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("key", RTL_CONFIGS)
def test_random_stream_in_rtl_equals_golden(key, seed):
    config = RTL_CONFIGS[key]
    if seed % 2:
        config = replace(config, memory="ideal")
    program, inputs = random_stream(config, np.random.default_rng(seed))
    dram = Layout(program).dram(inputs)
    assert_same_dram(program, on_rtl(config, dram), on_golden(config, dram))


def assert_order_is_free(program, inputs, rng):
    dram = Layout(program).dram(inputs)
    expected = on_golden(program.config, dram)
    for eager in QUEUES:
        assert_same_dram(program, out_of_order(program.config, dram, eager, rng), expected)


@pytest.mark.parametrize("name", STREAMS)
def test_stream_gives_one_result_in_any_order_that_its_tokens_allow(name):
    rng = np.random.default_rng(2)
    assert_order_is_free(*STREAMS[name](TINY, rng)[:2], rng)


@pytest.mark.parametrize("key", RTL_CONFIGS)
def test_random_stream_gives_one_result_in_any_order_that_its_tokens_allow(key):
    rng = np.random.default_rng(4)
    assert_order_is_free(*random_stream(RTL_CONFIGS[key], rng, 150), rng)


def test_streams_use_every_opcode_code_and_field():
    programs = [build(TINY, np.random.default_rng(0))[0] for build in STREAMS.values()]
    stream = [instruction for program in programs for instruction in image_of(program).instructions]
    legal = {(opcode, queue) for opcode in Opcode for queue in OPCODES[opcode][0]}
    assert {(i.opcode, i.queue) for i in stream} == legal
    seen = defaultdict(set)
    for instruction in stream:
        for key in fields(instruction):
            value, place = getattr(instruction, key.name), (type(instruction), key.name)
            parts = (value.base, *value.strides) if isinstance(value, Pattern) else value
            for index, part in enumerate(parts if isinstance(parts, tuple) else [parts]):
                seen[(*place, index)].add(part)
    assert {kind for kind, _, _ in seen} == {Wait, Transfer, Compute}
    assert {name for (_, name, _), values in seen.items() if len(values) < 2} == {"core", "peer"}
    for (kind, name, _), values in seen.items():
        if kind is not Wait and name != "opcode" and isinstance(code := min(values), Enum):
            assert values == set(type(code)), name
