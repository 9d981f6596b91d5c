"""The compiler, on several cores."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gemmate
from compiled import SMALLEST, ULTRA96, check, check_forced, kinds
from configs import THREE_CORES
from gemmate.compiler.matmul import compile_matmul
from gemmate.compiler.network import compile_graph
from gemmate.compiler.tiling import Loop
from gemmate.flows.bench import networks
from gemmate.program import gmx
from gemmate.program.program import MODES, image_of
from gemmate_hw.spec.arithmetic import Reduce
from gemmate_hw.spec.isa import Wait
from random_graphs import GraphMaker, configs, graphs
from random_movements import random_movements

FOUR_CORES = replace(ULTRA96, cores=4, memory_ports=4, memory="zcu104")
PADS = {"pads": (1, 1, 1, 1)}


def plans(program):
    return [layer.plan for layer in image_of(program).layers]


def waits_for_others(program):
    return sum(isinstance(x, Wait) and x.peer > 0 for x in image_of(program).instructions)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(graphs(), configs(), st.integers(2, 4), st.sampled_from(MODES))
def test_random_graphs_equal_the_reference(case, config, cores, mode):
    check(*case, replace(config, cores=cores), mode=mode)


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(graphs(), st.sampled_from(MODES))
def test_random_graphs_equal_the_reference_in_rtl(case, mode):
    check(*case, THREE_CORES, "verilator", mode=mode)


def test_chains_of_movements_equal_the_reference():
    for seed in range(20):
        model, inputs, _ = random_movements(seed)
        check(model.graph, inputs, replace(SMALLEST, cores=4), mode=MODES[seed % 2])


@pytest.mark.parametrize(
    ("shape", "axis"), [((56, 16, 16, 3), "rows"), ((7, 256, 256, 3), "channels")]
)
def test_a_layer_is_split_where_that_is_fastest(shape, axis):
    graph = networks.convolution(*shape, 1)
    one, four = (compile_graph(graph, replace(FOUR_CORES, cores=n)) for n in (1, 4))
    assert plans(four)[0].startswith(f"4 cores by {axis}, the first")
    assert waits_for_others(four) == 0
    assert image_of(four).layers[0].macs == image_of(one).layers[0].macs
    assert gemmate.predict(one).cycles > 3 * gemmate.predict(four).cycles


def test_a_fused_pooling_is_split_with_its_halo():
    maker = GraphMaker()
    x = maker.conv(maker.input((1, 31, 12, 8)), 4, (3, 3), **PADS)
    graph = maker.graph(maker.pool(x, Reduce.MAX, (3, 3), strides=(2, 2), **PADS))
    program = check(graph, maker.inputs, THREE_CORES, "verilator")
    assert kinds(program) == ["Conv+MaxPool"] and "3 cores by rows" in plans(program)[0]


def test_cores_that_spill_do_not_wait_for_each_other():
    maker = GraphMaker()
    graph = maker.graph(maker.conv(maker.input((1, 40, 24, 24)), 4, (3, 3)))
    program = check_forced(graph, maker.inputs, THREE_CORES, spilling)
    assert "sums spilt" in plans(program)[0] and program.cores == 3
    assert waits_for_others(program) == 0


def spilling(t):
    return t.follow((Loop.REDUCTION, Loop.PIXELS, Loop.CHANNELS)) & (t.depth == 4)


@pytest.mark.parametrize(("batch", "cores"), [(1, 1), (2, 2), (7, 3)])
def test_apart_each_core_takes_its_own_images(batch, cores):
    maker = GraphMaker()
    x = maker.conv(maker.input((batch, 9, 9, 4)), 8, (3, 3))
    program = check(maker.graph(maker.conv(x, 8, (7, 7))), maker.inputs, THREE_CORES, mode="apart")
    assert program.cores == cores and waits_for_others(program) == 0
    assert all(("by images" in plan) == (cores > 1) for plan in plans(program))


@pytest.mark.parametrize(
    ("shape", "fastest"),
    [((1, 24, 24, 8), "together"), ((6, 3, 3, 8), "apart"), ((1, 1, 1, 4), "apart")],
)
def test_the_mode_with_fewer_predicted_cycles_is_chosen(shape, fastest):
    maker = GraphMaker()
    x = maker.input(shape)
    for _ in range(3):
        x = maker.conv(x, shape[3], (3, 3), **PADS)
    graph = maker.graph(x)
    programs = {mode: compile_graph(graph, THREE_CORES, mode=mode) for mode in (None, *MODES)}
    cycles = {mode: gemmate.predict(program).cycles for mode, program in programs.items()}
    assert image_of(programs[None]).mode == fastest
    assert cycles[None] == min(cycles.values())


def test_the_products_of_a_stack_are_dealt_out_whole():
    maker = GraphMaker()
    x = maker.input((2, 3, 20, 12))
    program = check(maker.graph(maker.matmul(x, x)), maker.inputs, THREE_CORES, mode="together")
    assert program.cores == 3 and plans(program)[0].startswith("6 parts, the first 1x")


@pytest.mark.parametrize(
    "shapes", [((90, 64), (64, 4)), ((2, 200), (200, 50)), ((5, 2, 3), (5, 3, 2))]
)
def test_a_matmul_takes_every_core(shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 256, shape, np.uint8) for shape in shapes)
    assert compile_matmul(a, b, THREE_CORES).program.cores == 3
    with gemmate.open_device("verilator", THREE_CORES) as device:
        np.testing.assert_array_equal(device.matmul(a, b), a.astype(int) @ b)


@pytest.mark.parametrize("mode", MODES)
def test_a_file_keeps_its_mode_when_it_is_compiled_again(tmp_path, monkeypatch, mode):
    program = gemmate.compile("examples/digits.onnx", THREE_CORES, mode=mode)
    program.save(tmp_path / "a.gmx")
    assert image_of(gemmate.load(tmp_path / "a.gmx")).streams == image_of(program).streams
    monkeypatch.setattr(gmx, "fingerprint", lambda _: 0)
    assert image_of(gemmate.load(tmp_path / "a.gmx")).streams == image_of(program).streams


@pytest.mark.parametrize("mode", ["both", 2, ["apart"], ""])
def test_an_unknown_mode_is_refused(mode):
    with pytest.raises(gemmate.GemmateError, match="must be together or apart"):
        gemmate.compile("examples/digits.onnx", THREE_CORES, mode=mode)


def test_tuning_says_that_it_leaves_several_cores_alone():
    with gemmate.open_device("golden", THREE_CORES) as device, pytest.warns(match="of 3 cores"):
        gemmate.compile("examples/digits.onnx", THREE_CORES, mode="together", tune=device)
