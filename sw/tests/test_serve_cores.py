"""A server on a device of several cores."""

from dataclasses import replace

import numpy as np
import pytest

import gemmate
from board_rigs import bitstream, golden, serving
from board_rigs import board as board
from configs import THREE_CORES
from gemmate import GemmateError
from gemmate.api.backends import open_backend
from gemmate.program.program import Program, image_of
from gemmate.serving.agent import handler
from gemmate.serving.control.contract import Ran, Served
from gemmate.serving.control.controller import Controller
from gemmate.serving.http import server
from gemmate.serving.http.limits import Limits
from gemmate.serving.workers.profiles import Profiler
from job_rigs import X, adder, endless
from serve_rigs import serving as site_of
from test_agent import wait_until
from worker_rigs import working

HZ = THREE_CORES.clock_mhz * 1e6


@pytest.fixture
def agent(board, monkeypatch):
    monkeypatch.setattr(handler, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr("pynq_stand_in.ACCESS_CYCLES", 10)
    bitstream("gemmate.bit", THREE_CORES)
    with serving(open_backend("pynq", None)) as agent:
        yield agent


@pytest.fixture
def desk(agent):
    with working(agent.url, config=None, apart=True) as desk:
        yield desk


def hoarder(cores):
    """Each core answers with the input of the job before it."""
    asm = gemmate.Assembler(THREE_CORES)
    x, y = asm.input("x", 64, np.int8), asm.output("y", (cores, 64), np.int8)
    for core in range(cores):
        with asm.core(core):
            kept, out = asm.alloc("input", 64), asm.alloc("output", 64)
            asm.fill(kept[:1], 0)
            asm.alu(out, kept)
            asm.store(y[core], out)
            asm.load(kept, x)
    return asm.build()


def load_all(desk, program):
    model = desk.model(program)
    assert [desk.act(worker.load, model) for worker in desk.workers] == [None] * 3
    return model


def test_a_program_of_several_cores_is_wiped_on_each_and_predicted(agent):
    program, other = hoarder(3), gemmate.open_device(agent.url)
    with working(agent.url, config=None) as desk:
        model = desk.loaded(program)
        assert [other.run(program, X) for _ in range(2)][1].outputs["y"].any(axis=1).all()
        ran = desk.assert_exact(model, X)
        assert not ran.outputs[0]["y"].any()
        timing = desk.worker.profile(model).runs[1]
        assert timing.alone_s * HZ == pytest.approx(ran.cycles, rel=0.02)
        assert (len(desk.workers), ran.spared_s) == (1, 0)


def test_a_job_is_wiped_and_bounded_on_whichever_core_it_lands(desk, board):
    model, blocker = load_all(desk, hoarder(1)), load_all(desk, endless())
    assert len(board.allocations) == 2 * 3 * 3
    for busy, worker in enumerate(desk.workers):
        wait_until(lambda: len(board.jobs) == busy)  # noqa: B023
        for _ in range(2):
            ran = desk.act(worker.run, model, 1, [X])
            assert isinstance(ran, Ran) and not ran.outputs[0]["y"].any()
            assert ran.spared_s > 0
            assert ran.cycles / HZ + ran.spared_s == pytest.approx(
                worker.profile(model).runs[1].worst_s
            )
        desk.start(worker.run, blocker, 1, [X])
    wait_until(lambda: all(map(board.is_busy, range(3))))
    with pytest.raises(GemmateError, match=r"it takes 2 cores.*--mode together"):
        desk.model(adder(cores=2))


def test_the_controller_uses_every_core_and_allows_for_the_others(desk, monkeypatch):
    program, answers = adder(times=20), []
    controller = Controller(desk.loop, desk.workers)
    controller.add(model := desk.model(program))
    monkeypatch.setattr(desk.workers[0]._device._link, "gauge", gauge := Slow(desk))
    # Two cores may take a whole wave while the third is still loading the model.
    while len({answer.worker for answer in answers}) < 3:
        assert len(answers) < 240
        for _ in range(12):
            controller.submit("model", X, deadline=None, priority=0, done=answers.append)
        desk.until(lambda: not controller.snapshot().queued)
        assert all(isinstance(answer, Served) for answer in answers), answers
    np.testing.assert_equal([x.outputs for x in answers], [golden(program, X)] * len(answers))
    worst_s = desk.worker.profile(model).runs[1].worst_s
    spared_s = (worst_s - max(answer.cycles for answer in answers) / HZ) * gauge.slowness
    assert spared_s > 1000
    soon = desk.loop.time() + spared_s / 2
    controller.submit("model", X, deadline=soon, priority=0, done=answers.append)
    assert answers[-1].verdict.name == "DEADLINE"


class Slow:
    """The gauge of a device on which a cycle takes far longer than any test."""

    slowness = 1e12

    def __init__(self, desk):
        self.profile = desk.workers[0]._device._link.gauge.profile


def test_the_cores_are_lost_together_and_one_connection_revives_them(desk, agent, board):
    blocker, losses = load_all(desk, endless()), []
    for worker in desk.workers:
        worker.watch(lambda _, name=worker.name: losses.append(name))
    first, *others = desk.workers
    desk.start(first.run, blocker, 1, [X])
    wait_until(board.is_busy)
    assert desk.act(first.revive) is None
    lease = agent.station.lease
    assert (losses, board.is_busy()) == ([worker.name for worker in others], False)
    assert [desk.act(worker.revive) for worker in others] == [None, None]
    assert agent.station.lease is lease
    losses.clear()
    lease.end()
    desk.until(lambda: len(losses) == 3)
    revivals = [desk.start(worker.revive) for worker in desk.workers]
    assert list(map(desk.wait, revivals)) == [None] * 3
    desk.assert_exact(load_all(desk, adder()), X)


def test_the_same_code_on_other_cores_is_studied_anew():
    def cores(program, _):
        return program.cores

    profiler, image = Profiler(), image_of(hoarder(2))
    programs = Program(image), Program(replace(image, turns=()))
    assert [profiler.once(cores, program, THREE_CORES) for program in programs] == [2, 1]
    profiler.close()


@pytest.mark.parametrize(("kind", "count"), [("pynq", 3), ("golden", 1)])
def test_cores_with_uneven_ports_are_split_if_they_run_jobs_at_once(kind, count):
    with serving(open_backend("golden", replace(THREE_CORES, memory_ports=4))) as agent:
        agent.station.kind = kind
        with working(agent.url, config=None, apart=True) as desk:
            assert len(desk.workers) == count


def test_an_exclusive_server_keeps_its_cores_together(tmp_path):
    settings = server.Settings(folder=tmp_path, devices=(), host="", port=0, limits=Limits())
    assert settings.is_apart([adder()])
    assert not replace(settings, exclusive=True).is_apart([adder()])
    with pytest.raises(GemmateError, match="--exclusive needs --mode together"):
        replace(settings, exclusive=True, mode="apart")


@pytest.mark.parametrize(("cores", "apart"), [((1, 1), True), ((1, 2), False), ((), False)])
def test_the_folder_decides_the_mode(tmp_path, monkeypatch, cores, apart):
    modes, start = [], server.Server._start

    async def spied(self, announce):
        opener = server.open_workers
        with monkeypatch.context() as patch:
            patch.setattr(
                server, "open_workers", lambda *_, apart, **__: (modes.append(apart), opener())[1]
            )
            await start(self, announce)

    monkeypatch.setattr(server.Server, "_start", spied)
    with site_of(tmp_path, {f"m{at}": adder(cores=count) for at, count in enumerate(cores)}):
        assert modes == [apart]
