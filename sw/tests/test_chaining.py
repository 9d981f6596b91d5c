"""Cutting a network in two, and what ``gemmate chain`` writes. ``tb/test_chain.py`` has the RTL."""

import json
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import gemmate
from commands import files
from configs import THREE_CORES, TINY, WIDE
from gemmate.cli.bare import UsageError
from gemmate.cli.group import dispatch
from gemmate.compiler.pipeline import compile_pipeline
from gemmate.devices.driver import Driver
from gemmate.devices.golden import GoldenCore
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.simulator import Simulator
from gemmate.flows.chain.memory import Site, place
from gemmate.frontends import formats
from gemmate.graph import reference
from gemmate.graph.halves import cuts, halves
from gemmate.graph.rules import check_graph
from gemmate.program.program import MAX_PORTS
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.registers import REGISTERS
from random_graphs import GraphMaker, graphs
from text_models import IMAGE, conv, rounded, sample, saved

BASE, CONTROL = 0x1040, 0x20000
CHAIN = f"chain model.onnx --config tiny -o out --base {BASE:#x} --second-control {CONTROL:#x}"

# Both halves read `x`, and only the second `cut0`. `a` is an output that later layers read, and
# the host's last step reads both halves.
BRANCHES = (
    conv("x", "a")
    + conv("a", "b")
    + conv("b", "c")
    + "d_sum = Add(c, a)\n"
    + rounded("d_sum", "d")
    + "e_sum = Add(d, a_in)\n"
    + rounded("e_sum", "e")
    + rounded("cut0", "late")
    + "f_sum = Add(e, late)\n"
    + rounded("f_sum", "f")
    + "soft = Softmax(f)\ny = Mul(soft, b)"
)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(tmp_path, BRANCHES, f"{IMAGE}, float[1, 4, 3, 5] cut0", "y, a")


def assert_composes(graph, inputs, parts, run):
    """``run`` takes one of the two ``parts``, which are graphs or programs, and its inputs."""
    values = dict(inputs)
    for part in parts:
        ports = getattr(part, "interface", part).inputs
        values |= run(part, {name: values[name] for name in ports})
    for name, expected in reference.run(graph, inputs).items():
        np.testing.assert_array_equal(values[name], expected, strict=True)


def check_every_cut(graph, inputs):
    found = {cut.last: cut.ports for cut in cuts(graph)}
    for index in range(len(graph.nodes)):
        parts = halves(graph, index)
        assert (index in found) == all(part.outputs for part in parts)
        if index in found:
            assert found[index] == tuple(len(x.inputs) + len(x.outputs) for x in parts)
            for part in parts:
                check_graph(part)
            assert_composes(graph, inputs, parts, reference.run)
    return found


def on_golden(program, inputs):
    with gemmate.open_device("golden", program.config) as device:
        return device.run(program, inputs).outputs


@settings(max_examples=60)
@given(graphs())
def test_the_halves_of_any_cut_compose(case):
    check_every_cut(*case)


def test_ports_and_host_steps_go_to_either_half(model):
    graph = formats.read(model).graph
    assert graph.interface.host_ops
    assert len(check_every_cut(graph, sample(graph.interface.inputs))) >= 5


def test_a_constant_goes_to_each_half_that_reads_it():
    maker = GraphMaker()
    x = maker.input((1, 4, 4, 8))
    bias = maker.broadcast(maker.constant((1, 1, 1, 8)), (1, 4, 4, 8))
    graph = maker.graph(maker.add(maker.add(x, bias), bias))
    assert check_every_cut(graph, maker.inputs) == {2: (2, 2)}


def stack(layers):
    maker = GraphMaker()
    x = maker.input((1, 8, 8, 8))
    for _ in range(layers):
        x = maker.lookup(maker.conv(x, 8, (3, 3), pads=(1, 1, 1, 1)))
    return maker.graph(x), maker.inputs


@pytest.mark.parametrize(
    ("second", "nodes"), [(TINY, 6), (replace(TINY, clock_mhz=TINY.clock_mhz // 2), 8)]
)
def test_the_cut_evens_the_times_and_keeps_an_epilogue_whole(second, nodes):
    graph, _ = stack(6)
    pipeline = compile_pipeline(graph, TINY, second)
    assert pipeline.after == graph.nodes[nodes - 1].name
    named_alike = replace(graph, nodes=tuple(replace(x, name="") for x in graph.nodes))
    assert compile_pipeline(named_alike, TINY, second).first.prediction.cycles == (
        pipeline.first.prediction.cycles
    )


def test_compiling_the_halves_overrules_the_estimate():
    graph = formats.read(Path(__file__).parents[2] / "examples" / "digits.onnx").graph
    chosen = compile_pipeline(graph, TINY, WIDE)
    estimated = compile_pipeline(graph, TINY, WIDE, after="conv1")
    assert chosen.after == "pool"
    assert chosen.interval_microseconds < estimated.interval_microseconds
    with pytest.raises(GemmateError, match="nothing to do"):  # A reshape before it has its name.
        compile_pipeline(graph, TINY, WIDE, after="fc")


def test_a_slow_memory_bounds_the_interval():
    memory = {"bytes_per_cycle": 0.1, "credit_bytes": 64}
    slow = replace(TINY, memory=memory | {"read_latency_cycles": 1, "write_latency_cycles": 1})
    pipeline = compile_pipeline(stack(2)[0], slow, slow)
    assert pipeline.interval_microseconds > 1.5 * pipeline.first.microseconds


def test_cuts_that_cannot_be_made():
    maker = GraphMaker()
    x = maker.input((1, 2, 2, 4))
    with pytest.raises(GemmateError, match="cannot be cut"):
        compile_pipeline(maker.graph(maker.lookup(x)), TINY, TINY)
    parts = [maker.lookup(x) for _ in range(MAX_PORTS)]
    graph = maker.graph(maker.concat(parts, 3))
    with pytest.raises(GemmateError, match="15 inputs and outputs; the limit is 14"):
        compile_pipeline(graph, TINY, TINY, after=graph.nodes[-2].name)


def test_the_image_runs_each_slot_and_the_programs_compose(model, capsys):
    Path("wide.toml").write_text('base = "tiny"\nblock_out = 8\nbus_bits = 32\ncores = 2')
    dispatch(f"{CHAIN} --second-config wide.toml --after b_conv --json".split())
    facts = json.loads(Path("out/chain.json").read_text())
    assert json.loads(capsys.readouterr().out) == facts
    assert (len(facts["crossing"]), facts["slots"]) == (2, 3) and facts["host_after"]
    graph = formats.read(model).graph
    programs = [gemmate.load(f"out/{half}.gmx") for half in ("first", "second")]
    assert programs[1].config.block_out == 8
    assert_composes(graph, sample(graph.interface.inputs), programs, on_golden)

    # Plain memory stands in for the second's control port. All first jobs run before any second.
    dram = np.random.default_rng(0).integers(0, 256, CONTROL + 0x1000, np.uint8)
    image = np.fromfile("out/memory.bin", np.uint8)
    dram[BASE:][: len(image)] = image
    starts = [graph.interface.start(sample(graph.interface.inputs, seed)) for seed in range(3)]
    rung = []
    for slot, started in enumerate(starts):
        for port, values in zip(facts["inputs"], started.arrays.values(), strict=True):
            dram[port["addresses"][slot] :][: port["size_bytes"]] = values.ravel().view(np.uint8)
        assert not dram[facts["busy_addresses"][slot]]
        dram[facts["busy_addresses"][slot]] = 1
        GoldenCore(programs[0].config).run(dram, facts["first"]["jobs"][slot])
        rung += dram[CONTROL + REGISTERS["job"].offset :][:4].view("<u4").tolist()
    for slot, started in enumerate(starts):
        assert dram[facts["busy_addresses"][slot]]
        GoldenCore(programs[1].config).run(dram, rung[slot])
        assert not dram[facts["busy_addresses"][slot]]
        arrays = {
            name: dram[port["addresses"][slot] :][: port["size_bytes"]].view(np.int8)
            for name, port in zip(graph.outputs, facts["outputs"], strict=True)
        }
        expected = reference.run(graph, sample(graph.interface.inputs, slot))
        np.testing.assert_equal(graph.interface.finish(started, arrays), expected)


def test_halves_of_several_cores_run_back_to_back_in_the_rtl():
    """One top plays each in turn. A closing write must come after every core's stores."""
    graph, inputs = stack(2)
    pipeline = compile_pipeline(graph, THREE_CORES, THREE_CORES, after=graph.nodes[1].name)
    programs = [pipeline.first.program, pipeline.second.program]
    assert min(program.cores for program in programs) > 1
    placed = place(programs, Site(base=BASE, second_control=CONTROL, slots=2))
    dram = np.random.default_rng(0).integers(0, 256, CONTROL + 0x1000, np.uint8)
    dram[BASE:][: len(placed.image)] = np.frombuffer(placed.image, np.uint8)
    [(name, x)] = graph.interface.start(inputs).arrays.items()
    for slot, values in zip(placed.slots, (x, ~x), strict=True):
        dram[slot.tensors[name] :][: x.size] = values.ravel().view(np.uint8)
        dram[slot.busy_address] = 1
    expected = dram.copy()
    with closing(Simulator(THREE_CORES, harness_library(THREE_CORES))) as simulator:
        simulator.attach(dram)
        driver = Driver(simulator, THREE_CORES)
        simulator.write(REGISTERS["irq_enable"].offset, 0)  # Or it would cut each pause short.
        jobs = [(half, slot) for half in (0, 1) for slot in placed.slots]
        for half, slot in jobs:
            driver.start(slot.descriptors[half])
        for half, slot in jobs:
            at = slot.busy_address if half else CONTROL + REGISTERS["job"].offset
            GoldenCore(THREE_CORES).run(expected, slot.descriptors[half])
            for _ in range(100_000):
                if (dram[at:][:4] == expected[at:][:4]).all():
                    break
                simulator.pause(1)
            np.testing.assert_array_equal(dram, expected)
    [(name, y)] = reference.run(graph, inputs).items()
    found = dram[placed.slots[0].tensors[name] :][: y.size].view(np.int8)
    np.testing.assert_array_equal(graph.outputs[name].from_device(found), y)


def test_the_header_has_the_jsons_values(model, compile_cxx):
    dispatch(CHAIN.split())
    facts = json.loads(Path("out/chain.json").read_text())
    Path("main.cpp").write_text(
        '#include <cstdio>\n#include "out/chain.h"\n'
        "unsigned jobs[] = GEMMATE_CHAIN_FIRST_JOBS, at[] = GEMMATE_CHAIN_INPUT1_ADDRESSES;\n"
        "unsigned loops[][2] = GEMMATE_CHAIN_INPUT1_LOOPS;\n"
        'int main() { printf("[%u, %u, %u, %d, %.9g]", jobs[2], at[1], loops[0][0],\n'
        "GEMMATE_CHAIN_INPUT1_ZERO_POINT, GEMMATE_CHAIN_INPUT1_SCALE); }"
    )
    compile_cxx("main.cpp", "-o", "main")
    port = facts["inputs"][1]
    expected = facts["first"]["jobs"][2], port["addresses"][1], port["loops"][0][0]
    *integers, scale = json.loads(subprocess.check_output("./main"))
    assert integers == [*expected, port["zero_point"]]
    assert np.float32(scale) == np.float32(port["scale"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--base 12k", "must be an address"),
        ("--base 0x1010", "multiple of 0x40"),
        ("--second-control 0x20010", "multiple of 0x1000"),
        ("--second-control 0x100000000", "first accelerator has address_bits = 32"),
        ("--base 0xffffff00", "to 0x1000.*out of reach"),
        ("--base 0x1ff00", "overlaps second_control"),
        ("--base 0x20fc0", "overlaps second_control"),
        ("--base 0xffffff00 --config far.toml", "both sides of a multiple of 4 GiB"),
        ("--base 0x100000000 --config far.toml --second-config tiny", "the second accelerator"),
        ("--slots 9", "2<=x<=8"),
        ("--after b_con", "the nearest are 'b_conv'"),
        ("--after f_sum", "leaves one half nothing to do"),
    ],
)
def test_a_refusal_leaves_no_file(model, options, message):
    Path("far.toml").write_text('base = "tiny"\naddress_bits = 40')
    before = files()
    with pytest.raises((GemmateError, UsageError), match=message):
        dispatch(f"{CHAIN} {options}".split())
    assert files() == before
