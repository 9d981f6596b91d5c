"""Nothing that a job leaves, on the chip or in DRAM, reaches another tenant or another request."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings

import gemmate
from board_rigs import DIGITS, X, copier, golden, serving
from board_rigs import board as board
from configs import RTL_CONFIGS, TINY
from gemmate.api.backends import open_backend
from gemmate.compiler.network import compile_graph
from gemmate.devices import residue
from gemmate.devices.golden import GoldenCore
from gemmate.devices.golden_job import Job
from gemmate.devices.layout import Layout
from gemmate.devices.residue import reads_back, stale_buffers, wiping
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Target, Transfer
from random_graphs import graphs
from stream_random import StreamMaker, random_stream
from worker_rigs import working

CONFIGS = pytest.mark.parametrize("config", RTL_CONFIGS.values(), ids=RTL_CONFIGS)
VICTIM = random_stream(TINY, np.random.default_rng(0), 0)
"""It leaves its data all over every buffer."""


def claimed(maker, task, writes):
    """The bytes that the proof takes an instruction to read, or to write."""
    masks = {buffer: np.zeros(size, bool) for buffer, size in maker.sizes.items()}
    for runs in residue._on_chip(maker.elements, task):
        if runs.writes == writes:
            for steps in product(*(np.arange(count) * stride for count, stride in runs.loops)):
                masks[runs.space][runs.base + sum(steps) :][: runs.length] = True
    return masks


@CONFIGS
def test_what_an_instruction_writes_follows_from_what_it_is_taken_to_read(config):
    maker = StreamMaker(config, np.random.default_rng(1))
    maker.set_buffers()
    layout, cores = Layout(maker.program()), [GoldenCore(config), GoldenCore(config)]
    dram = layout.dram(maker.inputs)
    jobs = [Job(config, dram.copy(), 0, 0) for _ in cores]
    for _ in range(100):
        task = maker.task()
        reads, writes = claimed(maker, task, False), claimed(maker, task, True)
        for buffer, read in reads.items():
            data = np.frombuffer(maker.contents(buffer), np.uint8)
            cores[0].buffers[buffer][:] = data
            cores[1].buffers[buffer][:] = np.where(read, data, ~data)
        for core, job in zip(cores, jobs, strict=True):
            core.execute(task, job)
        for buffer, written in writes.items():
            assert np.array_equal(*(core.buffers[buffer][written] for core in cores)), task
        assert np.array_equal(*(job.dram for job in jobs)), task


def test_the_proof_is_exact_to_the_byte():
    maker = StreamMaker(TINY, rng := np.random.default_rng(2))
    maker.set_buffers()
    whole, verdicts = list(maker.tasks), []
    for _ in range(60):
        reads = claimed(maker, task := maker.task(), False)
        for buffer in (Buffer.WEIGHT, Buffer.SCALE, Buffer.TABLE, Buffer.RESIDUAL, Buffer.ACC):
            if (places := np.flatnonzero(reads[buffer])).size:
                hole = int(np.clip(rng.choice(places[[0, -1]]) + rng.integers(-1, 2), 1, None))
                load = next(x for x in whole if x.buffer is buffer)
                rest = Pattern(hole + 1, (0, 0, 0))
                if hole + 1 >= load.length:
                    continue
                parts = [
                    replace(load, length=hole),
                    replace(load, length=load.length - hole - 1, local=rest),
                ]
                maker.tasks = [*parts, *(x for x in whole if x is not load), task]
                verdicts.append(reads[buffer][hole])
                found = stale_buffers(image_of(maker.program()))
                assert found == ({buffer} if verdicts[-1] else set())
    assert len(set(verdicts)) == 2


@CONFIGS
def test_a_wipe_covers_every_byte(config):
    maker, core = StreamMaker(config, np.random.default_rng(0)), GoldenCore(config)
    maker.log(0, 1)
    layout = Layout(Program(wiping(image_of(maker.program()), set(Buffer))))
    for buffer in core.buffers.values():
        buffer[:] = 0xFF
    core.run(layout.dram(maker.inputs), 0)
    assert not any(buffer.any() for buffer in core.buffers.values())


@settings(max_examples=15)
@given(graphs())
def test_compiled_models_need_no_wipe(case):
    image = image_of(compile_graph(case[0], TINY))
    assert (stale_buffers(image), reads_back(image)) == (set(), False)


def test_a_proof_that_would_take_too_long_gives_way_to_a_wipe(monkeypatch):
    assert not stale_buffers(image := image_of(DIGITS))
    monkeypatch.setattr(residue, "MAX_SPAN_BYTES", 100)
    assert Buffer.WEIGHT in stale_buffers(image)


def thief(buffer):
    """It stores what it finds in one buffer."""
    maker = StreamMaker(TINY, np.random.default_rng(0))
    maker.constants = b"\0"
    still, along = Pattern(0, (0,) * 6), Pattern(0, (0, 0, 1))
    task = Compute(
        opcode=Opcode.ALU,
        counts=(1, 1, 32, 1, 1, 1),
        lanes=2,
        valid=0,
        input=still,
        dest=along,
        target=Target.EPILOGUE,
        low=-128,
        high=127,
    )
    if buffer is Buffer.WEIGHT:
        ones = {"length": 4, "counts": (1, 1, 1), "local": Pattern(0, (0, 0, 0)), "pattern": 0x101}
        maker.tasks.append(Transfer(opcode=Opcode.FILL, buffer=Buffer.INPUT, **ones))
        tiles = Pattern(0, (0, 0, 1, 0, 0, 0))
        maker.tasks.append(replace(task, opcode=Opcode.GEMM, valid=1, weight=tiles))
    elif buffer is Buffer.SCALE:
        maker.tasks.append(replace(task, scaled=True, scale=along))
    elif buffer is Buffer.TABLE:
        maker.tasks.append(replace(task, lookup=True))
    elif buffer is not Buffer.OUTPUT:
        maker._sweep(buffer, 0, 64)
    maker.log(0, 64)
    return maker.program(), maker.inputs


@pytest.fixture(scope="module")
def rtl():
    with working("verilator") as desk:
        yield desk


@pytest.mark.parametrize("buffer", Buffer, ids=lambda buffer: buffer.name.lower())
def test_no_buffer_of_the_rtl_keeps_a_tenants_data_for_the_next(rtl, buffer):
    program, inputs = thief(buffer)
    assert stale_buffers(image_of(program)) == {buffer}
    with gemmate.open_device("verilator", TINY) as unguarded:
        unguarded.run(*VICTIM)
        stolen = unguarded.run(program, inputs)
    assert stolen.outputs["log"].any()
    victim, model = rtl.loaded(VICTIM[0]), rtl.loaded(program)
    rtl.assert_exact(victim, VICTIM[1])
    ran = rtl.assert_exact(model, inputs)
    assert not ran.outputs[0]["log"].any()
    assert ran.cycles > stolen.cycles
    alone_cycles = rtl.worker.profile(model).runs[1].alone_s * TINY.clock_mhz * 1e6
    assert alone_cycles == pytest.approx(ran.cycles, rel=0.02)


def test_random_streams_run_in_the_rtl_as_if_nothing_had_run_before(rtl):
    victim = rtl.loaded(VICTIM[0])
    for seed in range(4):
        maker = StreamMaker(TINY, np.random.default_rng(seed))
        maker.constants = bytes(range(256))
        maker.tasks = [maker.task() for _ in range(30)]
        maker.log_buffers()
        rtl.assert_exact(victim, VICTIM[1])
        rtl.assert_exact(rtl.loaded(maker.program()), maker.inputs)


def hoarder(place):
    """It answers with the input of the run before, if that is still in ``place``."""
    asm = gemmate.Assembler(TINY)
    x, y = asm.input("x", 64, np.int8), asm.output("y", 64, np.int8)
    kept, out = asm.alloc("input", 64), asm.alloc("output", 64)
    store = asm.scratch(64, np.int8) if place == "scratch" else asm.output("z", 64, np.int8)
    asm.fill(kept[:1], 0)  # The assembler is content with one byte.
    if place != "chip":
        asm.alu(out, None, operand=0)
        asm.store(store[:1], out[:1])
        asm.load(kept, store)
    asm.alu(out, kept)
    asm.store(y, out)
    asm.load(kept, x)
    asm.alu(out, kept)
    asm.store(store, out)
    return asm.build()


@pytest.mark.parametrize("place", ["chip", "scratch", "output"])
def test_a_request_does_not_reach_the_next_even_if_the_file_has_a_graph(board, place):
    graph = replace(image_of(DIGITS).graph, host=None)
    Program(replace(image_of(hoarder(place)), graph=graph)).save("claims.gmx")
    program = gemmate.load("claims.gmx")
    with serving(open_backend("pynq", None)) as agent, working(agent.url) as desk:
        model = desk.loaded(program)
        for _ in range(2):
            assert not desk.assert_exact(model, X).outputs[0]["y"].any()
    if place != "chip":
        with gemmate.open_device("pynq") as device:
            for _ in range(2):
                assert not device.run(program, X).outputs["y"].any()


def test_memory_that_a_tenant_gave_back_is_wiped_for_the_next(board):
    asm = gemmate.Assembler(TINY)
    x, out = asm.alloc("input", 2048), asm.alloc("output", 2048)
    scratch = asm.scratch(2048, np.int8)
    asm.alu(out, None, operand=0)
    asm.store(scratch[:1], out[:1])
    asm.load(x, scratch)
    asm.alu(out, x)
    asm.store(asm.output("y", 4096, np.int8)[:2048], out)
    with serving(open_backend("pynq", None)) as agent, working(agent.url) as desk:
        desk.assert_exact(victim := desk.loaded(copier(8192)), X)
        first = board.in_use[0].offset
        desk.worker.evict(victim)
        assert not desk.assert_exact(desk.loaded(asm.build()), {}).outputs[0]["y"].any()
        assert board.in_use[0].offset == first


def test_a_descriptor_covers_only_its_models_own_memory(board):
    """Two tenants with one file do not share it."""
    program = copier()
    with serving(open_backend("pynq", None)) as agent, working(agent.url) as desk:
        used = []
        for model in [desk.loaded(program), desk.loaded(program)]:
            ran = desk.run(model, X)
            np.testing.assert_equal(ran.outputs, [golden(program, X)])
            sizes = [region.size_bytes for region in image_of(program).regions if region.size_bytes]
            assert [size for _, size in board.spans] == sizes
            for start, size in board.spans:
                assert any(x.holds(start) and x.holds(start + size - 1) for x in board.in_use)
            used.append(set(board.in_use))
        assert (len(used[0]), len(used[1]), used[0] & used[1]) == (3, 3, set())
