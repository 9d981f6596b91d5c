"""The cycle model against the RTL."""

from dataclasses import replace

import numpy as np
import pytest

from configs import DEEP, RTL_CONFIGS, THREE_CORES, TINY
from gemmate import Config, open_device
from gemmate.compiler.cycles import bursts
from gemmate.compiler.cycles.model import predict
from gemmate.compiler.cycles.reads import ReadPort
from gemmate.compiler.cycles.store import Store
from gemmate.compiler.network import compile_graph
from gemmate_hw.spec.arithmetic import Reduce
from gemmate_hw.spec.geometry import Buffer, Stage
from gemmate_hw.spec.isa import Wait
from gemmate_hw.spec.memory import Memory
from random_graphs import GraphMaker
from stream_random import random_stream
from stream_teams import TEAM_CROWDED, TEAM_EXACT, on, on_each
from stream_timing import COPY, CROWDED, EXACT, FILL, STORE, WEIGHTS, gemm, move, raw

ULTRA96 = Config.load("ultra96")
CONFIGS = RTL_CONFIGS | {"ultra96": ULTRA96}
MEMORIES = ("ultra96", "zcu104", "ideal")


def assert_predicted(program, memory, error, config=None):
    """Bytes are exact. The job and each layer end on time, to within ``error`` of the job."""
    device_config = replace(config or program.config, memory=memory)
    inputs = {name: np.zeros(port.shape, port.dtype) for name, port in program.inputs.items()}
    with open_device("verilator", device_config) as device:
        result = device.run(program, inputs)
    predicted = predict(program, device_config)
    for kind in ("read_bytes", "write_bytes"):
        counted = sum(count for name, count in result.counters.items() if name.endswith(kind))
        assert getattr(predicted, kind) == counted
    found, expected = (
        [run.cycles, *np.cumsum([layer.cycles for layer in run.layers])]
        for run in (predicted, result)
    )
    assert found == pytest.approx(expected, abs=error * result.cycles)
    return predicted, result


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("key", CONFIGS)
def test_simple_streams_are_predicted_to_the_cycle(key, name):
    program = raw(CONFIGS[key], EXACT[name](CONFIGS[key]))
    for memory in ("ultra96", "ideal"):
        assert_predicted(program, memory, 0)


@pytest.mark.parametrize("name", CROWDED)
@pytest.mark.parametrize("key", CONFIGS)
def test_stages_that_compete(key, name):
    program = raw(CONFIGS[key], CROWDED[name](CONFIGS[key]))
    for memory in MEMORIES:
        assert_predicted(program, memory, 0.01)


@pytest.mark.parametrize("key", RTL_CONFIGS)
def test_random_streams(key):
    program, _ = random_stream(RTL_CONFIGS[key], np.random.default_rng(0))
    odd = Memory(
        bytes_per_cycle=3.3, credit_bytes=700, read_latency_cycles=9, write_latency_cycles=2
    )
    for memory in ("pynq-z2", odd):
        assert_predicted(program, memory, 0.005)


@pytest.mark.parametrize("name", TEAM_EXACT)
def test_simple_streams_of_several_cores_are_predicted_to_the_cycle(name):
    program = raw(THREE_CORES, TEAM_EXACT[name](THREE_CORES))
    for memory in ("ultra96", "ideal"):
        assert_predicted(program, memory, 0)


@pytest.mark.parametrize("name", TEAM_CROWDED)
def test_cores_that_compete(name):
    program = raw(THREE_CORES, TEAM_CROWDED[name](THREE_CORES))
    for memory in ("ultra96", "zcu104"):
        assert_predicted(program, memory, 0.02 if name.startswith("sums") else 0.01)


@pytest.mark.parametrize(("memory", "length"), [("ideal", 32), ("zcu104", 8)])
def test_a_store_that_restarts_late_loses_its_turn_at_a_shared_port(memory, length):
    narrow, wide = move(Buffer.OUTPUT, length, 60, 128, mark=True), move(Buffer.OUTPUT, 512, 30)
    assert_predicted(raw(THREE_CORES, [narrow, *on(2, [wide])]), memory, 0)


@pytest.mark.parametrize(("mode", "batch"), [("together", 1), ("apart", 3)])
def test_a_network_on_several_cores(mode, batch):
    maker = GraphMaker()
    x = maker.conv(maker.input((batch, 12, 12, 3)), 8, (3, 3), pads=(1, 1, 1, 1))
    y = maker.conv(x, 16, (3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    graph = maker.graph(maker.add(y, maker.conv(x, 16, strides=(2, 2))))
    program = compile_graph(graph, THREE_CORES, mode=mode)
    assert program.cores == 3
    for memory in MEMORIES:
        assert_predicted(program, memory, 0.01)


@pytest.fixture(scope="module")
def network():
    maker = GraphMaker()
    x = maker.conv(maker.input((1, 40, 40, 3)), 32, (7, 7), strides=(2, 2), pads=(3, 3, 3, 3))
    x = maker.pool(x, Reduce.MAX, (3, 3), scaled=False, strides=(2, 2), pads=(1, 1, 1, 1))
    y = maker.conv(x, 96, (3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    x = maker.add(maker.conv(y, 96, (3, 3), pads=(1, 1, 1, 1)), maker.conv(x, 96, strides=(2, 2)))
    return compile_graph(maker.graph(maker.conv(maker.pool(x, Reduce.SUM, (5, 5)), 1000)), ULTRA96)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_network_and_each_of_its_layers(network, memory):
    predicted, result = assert_predicted(network, memory, 0.002)
    for found, expected in zip(predicted.layers, result.layers, strict=True):
        assert found.cycles == pytest.approx(expected.cycles, rel=0.01, abs=100)


def test_the_device_decides_the_bursts():
    program = raw(replace(DEEP, burst_beats=16), [WEIGHTS])
    predicted, _ = assert_predicted(program, "zcu104", 0, DEEP)
    assert predict(program, replace(program.config, memory="zcu104")).cycles < predicted.cycles


def test_a_layer_counts_the_whole_beats_of_its_own_transfers():
    first = [move(Buffer.INPUT, 3, 10), FILL, move(Buffer.WEIGHT, 2, 5, 16, start=7), STORE]
    layers = predict(raw(TINY, [*first, move(Buffer.ACC, 800), COPY])).layers
    assert [(x.read_bytes, x.write_bytes) for x in layers] == [(32 + 5 * 16, 48), (800, 0)]


def test_a_transfer_may_be_cut_in_batches(monkeypatch):
    loads = [move(Buffer.RESIDUAL, 3, 224, rows=9, pitch=700), move(Buffer.WEIGHT, 999, 9)]
    program = raw(TINY, [*loads, move(Buffer.OUTPUT, 21, 500, mark=True)])
    whole = predict(program)
    monkeypatch.setattr(bursts, "_BATCH_BEATS", 300)
    assert predict(program) == whole


@pytest.fixture
def lines_stepped(monkeypatch):
    cycles = []
    for kind in (ReadPort, Store):

        def move_line(self, cycle, original=kind.move_line):
            cycles.append(cycle)
            original(self, cycle)

        monkeypatch.setattr(kind, "move_line", move_line)
    return cycles


NARROW = move(Buffer.INPUT, 8, 40_000, 64)
HUGE = {
    "side by side": [NARROW, move(Buffer.OUTPUT, 8, 30_000, 64, mark=True)],
    "joined late": [
        NARROW,
        gemm(TINY, 1000, 200),
        Wait(queue=Stage.WEIGHTS, other=Stage.COMPUTE, count=1),
        move(Buffer.WEIGHT, 8, 3000, 64),
        Wait(queue=Stage.STORE, other=Stage.WEIGHTS, count=1),
        STORE,
    ],
}


@pytest.mark.parametrize("name", HUGE)
def test_the_middle_of_a_huge_transfer_is_skipped(name, lines_stepped):
    assert_predicted(raw(TINY, HUGE[name]), "ultra96", 0.002)
    assert 0 < len(lines_stepped) < NARROW.counts[-1] / 2


TEAM_HUGE = {
    "side by side": on_each(THREE_CORES, [move(Buffer.INPUT, 8, 12_000, 64)])
    + on(2, [move(Buffer.OUTPUT, 8, 12_000, 64, mark=True)]),
    "joined late on the port": [
        move(Buffer.OUTPUT, 8, 24_000, 64),
        *on(1, [move(Buffer.INPUT, 8, 24_000, 64)]),
        *on(
            2, [gemm(TINY, 800, 200), Wait(queue=Stage.STORE, other=Stage.COMPUTE, count=1), STORE]
        ),
    ],
}


@pytest.mark.parametrize("name", TEAM_HUGE)
def test_the_huge_transfers_of_several_cores_are_skipped_together(name, lines_stepped):
    assert_predicted(raw(THREE_CORES, TEAM_HUGE[name]), "ultra96", 0.002)
    assert 0 < len(lines_stepped) < 24_000


def test_bursts_of_another_size_are_not_skipped_at_the_same_pace():
    """The second row's runs each touch two lines."""
    assert_predicted(
        raw(TINY, [move(Buffer.INPUT, 16, 8000, 256, rows=2, pitch=56)]), "ultra96", 0.002
    )
