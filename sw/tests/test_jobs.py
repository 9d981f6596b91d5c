"""The job queue: futures, cores at once, and outputs that stay on the device."""

import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import gemmate
from board_rigs import IDLE, bitstream, serving
from board_rigs import board as board
from configs import THREE_CORES
from gemmate import GemmateError
from gemmate.api import device as device_module
from gemmate.api.backends import open_backend
from gemmate.api.device import run_together
from gemmate.devices import job_queue
from gemmate.devices.backend import Fault
from gemmate.devices.pynq import backend as pynq_backend
from gemmate.serving.agent import handler
from gemmate_hw.spec.registers import STATUS
from job_rigs import PATIENCE_SECONDS, X, added, adder, endless, faulty, held, span
from onnx_models import QdqModel, Tensor
from pynq_stand_in import PAGE
from test_agent import wait_until
from worker_rigs import uncollected

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

LONG = 200


@pytest.fixture
def opened(board, monkeypatch):
    """It opens a device by name. The agent serves the board."""
    monkeypatch.setattr(handler, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr("pynq_stand_in.ACCESS_CYCLES", 10)
    bitstream("gemmate.bit", THREE_CORES)
    with ExitStack() as stack:

        def open_one(name, **options):
            if name == "agent":
                open_one.agent = stack.enter_context(serving(open_backend("pynq", None)))
                name = open_one.agent.url
            device = gemmate.open_device(name, THREE_CORES, **options)
            stack.callback(device.close, cancel=True)
            return device

        yield open_one
    assert not board.allocations


@pytest.fixture
def golden():
    with gemmate.open_device("golden", THREE_CORES) as device:
        yield device


@pytest.mark.parametrize("name", ["golden", "verilator", "pynq", "agent"])
def test_a_graph_of_jobs_on_every_device(opened, name):
    device = opened(name)
    first = device.submit(adder(1), X)
    y = {"x": first.output("y", on_device=True)}
    left, right = device.submit(adder(2, cores=3), y), device.submit(adder(1), y)
    assert device.run(adder(7), X).outputs["y"][0] == 7
    assert left.done() and right.done()
    last = device.submit(adder(4, cores=2), {"x": left.output("y")})
    jobs = [first, left, right, last]
    assert list(map(added, jobs)) == [1, 3, 2, 7]
    assert [job.result().on_device for job in jobs] == [(), ("x",), ("x",), ("x",)]


def test_jobs_of_one_core_overlap_and_one_alone_keeps_its_cycles(opened):
    device, program = opened("verilator"), adder(times=LONG)
    for each in (program, adder(cores=3)):
        expected, found = device.run(each, X), device.submit(each, X).result()
        assert (found.cycles, found.counters) == (expected.cycles, expected.counters)
    alone_cycles = device.run(program, X).cycles
    inputs = [{"x": X["x"] + np.int8(at)} for at in range(3)]
    results, cycles = run_together(device, [(program, x) for x in inputs])
    assert [result.outputs["y"][0] for result in results] == [1, 2, 3]
    assert [result.core for result in results] == [0, 1, 2]
    assert alone_cycles < cycles < 1.1 * alone_cycles
    assert run_together(opened("verilator"), [(program, x) for x in inputs])[1] == cycles
    assert device.submit(program, X).result().cycles == alone_cycles


def test_a_job_of_several_cores_reserves_them_and_later_jobs_use_the_rest(opened):
    device = opened("verilator")
    with held(device):
        long = device.submit(adder(times=LONG), X)
        pair = device.submit(adder(cores=2), X)
        later = [device.submit(adder(), X) for _ in range(2)]
        whole = device.submit(adder(cores=3), X)
        last = device.submit(adder(), X)
    assert [job.result().core for job in later] == [2, 2]
    assert span(later[1]).stop < span(long).stop <= span(pair).start
    assert span(pair).stop <= span(whole).start < span(whole).stop <= span(last).start


@pytest.mark.parametrize("name", ["pynq", "agent"])
def test_on_a_board_cores_work_at_once_and_a_linked_input_is_never_written(opened, board, name):
    device = opened(name)
    first = device.submit(adder(), X)
    assert added(first) == 1
    output = board.spans[-1]
    second, written = {"x": first.output("y")}, []
    for inputs in (X, second):
        board.counts.clear()
        device.submit(adder(), inputs).result()
        written.append(board.counts["bytes written"])
    assert (written[0] - written[1], board.spans[-2]) == (64, output)
    assert added(first) == 1
    for _ in range(3):
        device.submit(endless(), X)
    wait_until(lambda: len(board.jobs) == 3 and all(map(board.is_busy, range(3))))
    device.close(cancel=True)
    wait_until(lambda: not board.is_busy())


@pytest.mark.parametrize("name", ["pynq", "agent"])
def test_outputs_are_freed_with_their_future_or_when_they_are_old(opened, board, monkeypatch, name):
    monkeypatch.setattr(device_module, "MAX_KEPT", 2)
    device, resident = opened(name), 3
    with uncollected():
        jobs = [device.submit(adder(), X)]
        for _ in range(3):
            jobs.append(device.submit(adder(), {"x": jobs[-1].output("y", on_device=True)}))
        assert added(jobs[-1]) == 4
        wait_until(lambda: len(board.allocations) == resident + 2)
        with pytest.raises(GemmateError, match="'x' is no longer on the device"):
            device.submit(adder(), {"x": jobs[0].output("y", on_device=True)}).result()
        jobs.append(device.submit(adder(), {"x": jobs[0].output("y")}))
        assert (added(jobs[-1]), jobs[-1].result().on_device) == (2, ())
        jobs.clear()
        wait_until(lambda: len(board.allocations) == resident)


def test_jobs_wait_for_memory_and_only_one_that_cannot_fit_fails(opened, board):
    board.dram = board.dram[: 16 * PAGE]
    device = opened("pynq")
    programs = [adder(amount, spare_bytes=9 * PAGE) for amount in (1, 2, 3)]
    with held(device):
        jobs = [device.submit(program, X) for program in programs * 2]
        large = device.submit(adder(spare_bytes=16 * PAGE), X)
    assert list(map(added, jobs)) == [1, 2, 3] * 2
    assert "contiguous memory" in str(large.exception(PATIENCE_SECONDS))
    assert added(device.submit(programs[0], X)) == 1


def test_a_job_may_take_the_room_of_outputs_that_have_only_just_ended(opened, board):
    asm = gemmate.Assembler(THREE_CORES)
    near, out = asm.alloc("input", 64), asm.alloc("output", 64)
    asm.load(near, asm.input("x", 64, np.int8))
    asm.alu(out, near, operand=1)
    asm.store(asm.output("y", 8 * PAGE, np.int8)[:64], out)
    board.dram = board.dram[: 26 * PAGE]  # For the program, and one job.
    device, program = opened("pynq"), asm.build()
    with held(device):
        jobs = [device.submit(program, X) for _ in range(3)]
    assert [job.result(PATIENCE_SECONDS).outputs["y"][5] for job in jobs] == [6] * 3


@pytest.mark.parametrize("name", ["golden", "verilator", "pynq"])
def test_a_failure_reaches_the_jobs_that_need_it_and_no_other(opened, name):
    device = opened(name)
    with held(device):
        beside = device.submit(adder(times=LONG), X)
        bad, cancelled = device.submit(faulty(), X), device.submit(adder(), X)
        child = device.submit(adder(), {"x": bad.output("y")})
        grandchild = device.submit(adder(), {"x": child.output("y")})
        orphan = device.submit(adder(), {"x": cancelled.output("y")})
        assert cancelled.cancel()
    assert not wait([cancelled, grandchild, orphan], PATIENCE_SECONDS).not_done
    assert isinstance(fault := bad.exception(), Fault)
    assert child.exception().__cause__ is grandchild.exception().__cause__ is fault
    assert str(grandchild.exception()) == f"input 'x' needs a job that did not end well: {fault}"
    assert "it was cancelled" in str(orphan.exception())
    assert (added(beside), added(device.submit(adder(cores=3), X))) == (1, 1)


def test_a_faults_core_crosses_the_wire(opened, monkeypatch):
    device = opened("agent")
    device.run(adder(cores=3), X)
    monkeypatch.setattr(opened.agent.station, "program", lambda _: faulty(cores=3))
    fault = device.submit(adder(cores=3), X).exception(PATIENCE_SECONDS)
    assert (type(fault), fault.core) == (Fault, 2)


def test_an_agent_that_stops_fails_every_job_with_a_cause(opened, board):
    device = opened("agent")
    jobs = [device.submit(endless(), X) for _ in range(4)]
    station = opened.agent.station
    wait_until(lambda: len(board.jobs) == 3 and len(station._queue._pending) == 4)
    opened.agent.turns.submit(lambda _: station.close())
    causes = sorted(str(job.exception(PATIENCE_SECONDS)) for job in jobs)
    assert causes == ["the agent is stopping", *["the device was closed before the job ended"] * 3]
    assert not board.is_busy()


def test_a_core_that_cannot_stop_keeps_its_memory(opened, board, monkeypatch):
    def jam(*_):
        silent = STATUS.pack(IDLE | {"busy": 1, "silent": 1})
        board.tamper = lambda name, value: silent if name == "status" else value
        raise GemmateError("stop")

    monkeypatch.setattr(pynq_backend, "_ABANDONED", [])
    device = opened("pynq", progress=jam)
    jobs = [device.submit(adder(times=50 * LONG), X)]
    assert str(jobs[0].exception(PATIENCE_SECONDS)) == "stop"
    assert "does not answer" in str(device.submit(adder(), X).exception(PATIENCE_SECONDS))
    assert len(board.allocations) == 6
    board.tamper = None


def test_an_agent_that_has_lost_an_output_or_has_no_room_is_fed_by_the_host(opened):
    device = opened("agent")
    sessions, first = opened.agent.station.sessions, device.submit(adder(), X)
    first.result()
    sessions.end()
    wait_until(lambda: not device._queue._engine._is_connected())
    for limit_bytes, linked in [(1 << 20, [(), ("x",)]), (0, [("x",), ()])]:
        sessions._limit_bytes = limit_bytes
        second = device.submit(adder(), {"x": first.output("y")})
        third = device.submit(adder(), {"x": second.output("y")})
        assert added(third) == added(first) + 2
        assert [second.result().on_device, third.result().on_device] == linked
        first = third


def model(folder, *, scale=0.05, flat=False, softmax=None):
    net = QdqModel()
    x = net.input((1, 4, 2, 2), "x", scale=scale, zero_point=3)
    if softmax == "first":
        net.output(net.layer("Softmax", Tensor("x", net.inputs["x"]), quantized=False), "z")
    y = net.conv(x, 4, scale=0.05, zero_point=3)
    if flat:
        y = net.layer("Transpose", y, perm=[0, 2, 3, 1], scale=0.05, zero_point=3)
        y = net.reshape(y, (1, 4, 2, 2), scale=0.05, zero_point=3)
    net.output(net.layer("Softmax", y, quantized=False) if softmax == "last" else y, "y")
    return gemmate.compile(net.save(folder / "model.onnx"), THREE_CORES), net.inputs


@pytest.mark.parametrize(
    ("first", "second", "obstacle"),
    [
        ({}, {}, None),
        ({}, {"scale": 0.04}, "written with scale 0.05.* and read with 0.03999"),
        ({"flat": True}, {}, "in another order"),
        ({"softmax": "last"}, {}, "the host computes the output 'y'"),
        ({}, {"softmax": "first"}, "a step on the host reads it"),
    ],
)
def test_two_models_give_the_same_result_wherever_the_tensor_goes(
    golden, tmp_path, first, second, obstacle
):
    (first, inputs), (second, _) = model(tmp_path, **first), model(tmp_path, **second)
    a = golden.submit(first, inputs)
    b = golden.submit(second, {"x": a.output("y")}).result()
    np.testing.assert_equal(b.outputs, golden.run(second, {"x": a.result().outputs["y"]}).outputs)
    assert b.on_device == (() if obstacle else ("x",))
    if obstacle:
        with pytest.raises(GemmateError, match=f"'x' cannot stay on the device: .*{obstacle}"):
            golden.submit(second, {"x": a.output("y", on_device=True)})


def test_another_devices_output_goes_through_the_host(golden):
    with gemmate.open_device("golden", THREE_CORES) as other, held(other):
        first = other.submit(adder(), X)
        second = golden.submit(adder(), {"x": first.output("y")})
        assert added(golden.submit(adder(5), X)) == 5
        with pytest.raises(GemmateError, match="it comes from another device"):
            golden.submit(adder(), {"x": first.output("y", on_device=True)})
    assert (added(second), second.result().on_device) == (2, ())


def test_bad_input_is_refused_at_once(golden, tmp_path):
    job = golden.submit(adder(), X)
    cases = {
        "has shape .63.": lambda: golden.submit(adder(), {"x": X["x"][1:]}),
        "inputs are a list": lambda: golden.submit(adder(), [1]),
        "no output 'z'; it has .'y'.": lambda: job.output("z"),
        "got the inputs .'z'.": lambda: golden.submit(adder(), {"z": job.output("y")}),
        "has shape .64.": lambda: golden.submit(model(tmp_path)[0], {"x": job.output("y")}),
        "it is a future; give": lambda: golden.submit(adder(), {"x": job}),
        "only `submit` takes": lambda: golden.run(adder(), {"x": job.output("y")}),
        "only jobs on `verilator`": lambda: run_together(golden, [(adder(), X)]),
    }
    for message, call in cases.items():
        with pytest.raises(GemmateError, match=message):
            call()


def test_one_output_feeds_two_inputs_and_a_third_comes_from_the_host(opened):
    asm = gemmate.Assembler(THREE_CORES)
    y = asm.output("y", (3, 64), np.int8)
    for core, name in enumerate("abc"):
        with asm.core(core):
            near, out = asm.alloc("input", 64), asm.alloc("output", 64)
            asm.load(near, asm.input(name, 64, np.int8))
            asm.alu(out, near, operand=core)
            asm.store(y[core], out)
    program = asm.build()
    for name in ("golden", "verilator", "agent"):
        device = opened(name)
        fed = device.submit(adder(10), X).output("y", on_device=True)
        result = device.submit(program, {"c": fed, "b": X["x"], "a": fed}).result(PATIENCE_SECONDS)
        np.testing.assert_equal(result.outputs["y"], X["x"] + [[10], [1], [12]])
        assert sorted(result.on_device) == ["a", "c"]


def test_a_future_adds_one_public_name_and_an_output_has_none(golden):
    job = golden.submit(adder(), X)
    added_names = [set(dir(job)) - set(dir(Future())), dir(job.output("y"))]
    assert [[x for x in names if x[0] != "_"] for names in added_names] == [["output"], []]


def test_the_caller_may_reuse_its_array(golden):
    x = X["x"].copy()
    with held(golden):
        job = golden.submit(adder(), {"x": x})
        x[:] = 0
    assert added(job) == 1


def test_submit_waits_at_the_limit_and_threads_each_get_their_own(golden, monkeypatch):
    monkeypatch.setattr(job_queue, "MAX_PENDING", 2)

    def client(amount):
        first = golden.submit(adder(amount), X)
        assert golden.run(adder(amount), X).outputs["y"][0] == amount
        return added(golden.submit(adder(amount), {"x": first.output("y")}))

    with ThreadPoolExecutor(4) as threads:
        with held(golden):
            calls = [threads.submit(golden.submit, adder(), X) for _ in range(3)]
            wait_until(lambda: sum(call.done() for call in calls) >= 2)
            assert len(wait(calls, 0.05).not_done) == 1
        assert [added(call.result()) for call in calls] == [1] * 3
        assert list(threads.map(client, range(12))) == list(range(0, 24, 2))


def test_a_callback_may_submit_but_not_wait_for_the_device(golden, monkeypatch):
    monkeypatch.setattr(job_queue, "MAX_PENDING", 1)
    seen = []

    def callback(job):
        for call in (lambda: golden.run(adder(), X), golden.close):
            with pytest.raises(GemmateError, match="a callback of a job cannot"):
                call()
        seen.append(golden.submit(adder(), {"x": job.output("y")}))
        sys.exit()

    with held(golden):
        golden.submit(adder(), X).add_done_callback(callback)
    wait_until(lambda: seen)
    assert added(seen[0]) == 2


def test_run_needs_no_thread_and_closing_waits_for_the_jobs(monkeypatch):
    with gemmate.open_device("golden", THREE_CORES) as device:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", None)
            device.run(adder(), X)
        jobs = [device.submit(adder(amount), X) for amount in range(5)]
        device.close(cancel=None)
    assert [job.result(0).outputs["y"][0] for job in jobs] == list(range(5))
    with pytest.raises(GemmateError, match="the device is closed"):
        device.submit(adder(), X)


def test_a_device_that_is_dropped_ends_its_jobs_and_its_thread():
    device = gemmate.open_device("golden", THREE_CORES)
    job, thread = device.submit(adder(), X), device._queue._thread
    del device
    thread.join(PATIENCE_SECONDS)
    assert (added(job), thread.is_alive()) == (1, False)


@pytest.mark.parametrize("where", ["in the block", "in close"])
def test_ctrl_c_stops_the_running_jobs_and_cancels_the_rest(opened, board, monkeypatch, where):
    device = opened("pynq")
    wait_for = device._queue._changed.wait_for

    def interrupted(_):
        monkeypatch.setattr(device._queue._changed, "wait_for", wait_for)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), device:
        jobs = [device.submit(endless(), X) for _ in range(4)]
        wait_until(lambda: len(board.jobs) == 3)
        if where == "in the block":
            raise KeyboardInterrupt
        monkeypatch.setattr(device._queue._changed, "wait_for", interrupted)
    assert all("closed before the job ended" in str(job.exception(0)) for job in jobs[:3])
    assert (jobs[3].cancelled(), board.is_busy(), board.allocations) == (True, False, [])


def test_a_process_that_exits_stops_its_jobs():
    code = """
import gemmate
from job_rigs import THREE_CORES, X, endless
job = gemmate.open_device("verilator", THREE_CORES).submit(endless(), X)
job.add_done_callback(lambda job: print("ended"))
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "ended\n", "")
