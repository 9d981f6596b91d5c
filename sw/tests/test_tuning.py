"""Tuning keeps the fastest plan that is exact, and remembers it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gemmate
from configs import TINY
from gemmate.api import tuning
from gemmate.compiler.network import compile_graph
from gemmate.devices.backend import Hang
from gemmate.graph import reference
from gemmate.program.program import image_of
from gemmate_hw.spec.arithmetic import Reduce
from random_graphs import GraphMaker

DIGITS = Path(__file__).parents[2] / "examples" / "digits.onnx"


@pytest.fixture
def device(tmp_path, monkeypatch):
    """The RTL with no plans cached. ``runs`` lists its jobs, and ``spoil`` may change results."""
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    with gemmate.open_device("verilator", TINY) as device:
        run, device.runs, device.spoil = device.run, [], lambda result: result

        def logged(program, inputs):
            result = run(program, inputs)
            device.runs.append((image_of(program).code, result.cycles))
            return device.spoil(result)

        device.run = logged
        yield device


def one_layer():
    maker = GraphMaker()
    return maker.graph(maker.conv(maker.input((1, 9, 9, 12)), 20, (3, 3), pads=(1, 1, 1, 1)))


def tuned_code(device):
    return image_of(tuning.compile_tuned(one_layer(), TINY, "gemmate", device)).code


def wrong(result):
    return replace(result, outputs={name: ~values for name, values in result.outputs.items()})


def hang(result):
    raise Hang("it hung")


def test_the_fastest_plan_is_kept_and_cached(device):
    code = tuned_code(device)
    timed = dict(device.runs)
    assert len(set(timed.values())) == tuning.PLANS_TIMED
    assert timed[code] == min(timed.values())
    device.runs.clear()
    assert (tuned_code(device), device.runs) == (code, [])


def test_another_memory_is_timed_anew(device, tmp_path):
    tuned_code(device)
    entries = set(tmp_path.glob("plans/*/fastest"))
    with gemmate.open_device("verilator", TINY, memory="ideal") as other:
        tuned_code(other)
    assert set(tmp_path.glob("plans/*/fastest")) > entries


def test_another_build_of_the_simulator_is_timed_anew(device):
    tuned_code(device)
    device.runs.clear()
    device._open_backend().identity += " edited"
    tuned_code(device)
    assert len(device.runs) >= tuning.PLANS_TIMED


@pytest.mark.parametrize(("spoil", "message"), [(wrong, "differs"), (hang, "it hung")])
def test_a_plan_that_is_not_exact_is_dropped_however_fast(
    device, tmp_path, monkeypatch, spoil, message
):
    fastest = tuned_code(device)
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path / "empty")
    device.spoil = lambda result: spoil(result) if device.runs[-1][0] == fastest else result
    with pytest.warns(RuntimeWarning, match=f"dropped a plan for .*{message}"):
        assert tuned_code(device) != fastest


def test_with_no_exact_plan_nothing_is_cached(device, tmp_path):
    device.spoil = wrong
    with pytest.raises(gemmate.GemmateError, match="no plan for node 'make t1' runs correctly"):
        tuned_code(device)
    assert not list(tmp_path.glob("plans/*/fastest"))


def test_a_corrupt_entry_is_named(device, tmp_path):
    tuned_code(device)
    for path in tmp_path.glob("plans/*/fastest"):
        path.write_bytes(b"\xff9")
    with pytest.raises(gemmate.GemmateError, match=r"entry .*plans.* is corrupt; delete it"):
        tuned_code(device)


def test_a_tuned_network_is_exact_and_no_slower(device):
    maker = GraphMaker()
    x = maker.conv(maker.input((1, 10, 10, 3)), 8, (3, 3), pads=(1, 1, 1, 1))
    y = maker.pool(maker.add(maker.conv(x, 8), x), Reduce.MAX, (2, 2), strides=(2, 2))
    y = maker.conv(maker.reshape(maker.transpose(maker.add(y, y)), (1, 1, 1, 200)), 10)
    graph = maker.graph(y)
    tuned = device.run(tuning.compile_tuned(graph, TINY, "gemmate", device), maker.inputs)
    np.testing.assert_array_equal(tuned.outputs[y], reference.run(graph, maker.inputs)[y])
    assert tuned.cycles <= device.run(compile_graph(graph, TINY), maker.inputs).cycles


def test_what_cannot_tune_is_refused(device):
    with pytest.raises(gemmate.GemmateError, match="tune = True: must be a device"):
        gemmate.compile(DIGITS, TINY, tune=True)
    with pytest.raises(gemmate.GemmateError, match=r"other hardware: block_in = 16"):
        gemmate.compile(DIGITS, "ultra96", tune=device)
    with gemmate.open_device("golden", TINY) as golden:
        with pytest.raises(gemmate.GemmateError, match="a device that counts cycles"):
            gemmate.compile(DIGITS, TINY, tune=golden)
