"""The listing, the check, the pictures, an export, a bundle and the self-test on several cores."""

import json
import re
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest

import gemmate
from board_rigs import bitstream
from board_rigs import board as board
from bundle_bench import BASE, Board, Model, Result, build
from configs import THREE_CORES, TINY
from digits_data import MODEL_PATH
from gemmate import Assembler, GemmateError
from gemmate.api.waves import Window
from gemmate.devices.check.report import explain
from gemmate.devices.golden import GoldenCore
from gemmate.devices.layout import Layout
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.replay import Replay
from gemmate.flows import selftest
from gemmate.flows.bundle.files import bundle
from gemmate.flows.export import export
from gemmate.flows.pnr import place_and_route
from gemmate.program.program import Program, image_of
from gemmate.program.turns import encode_turns
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import Opcode
from gemmate_hw.spec.job import DESCRIPTOR
from gemmate_hw.spec.registers import BANK_BYTES, REGISTERS, Cause
from pictures import Page, read_trace
from test_bundle_driver import run_main
from test_check import Faulty, named, only, spoil
from test_cli import cli as cli
from test_profile import QUEUES, cycles_in, number, state_cycles

X = {"x": np.random.default_rng(0).integers(-100, 100, (3, 64, 8), np.int8)}
MACS = 4096


def ring(cores, config=THREE_CORES):
    """Each core copies a part, the later ones more slowly, and then takes over its neighbour's."""
    asm = Assembler(config)
    x, y = asm.input("x", (3, 64, 8), np.int8), asm.output("y", (cores, 64, 8), np.int8)
    parts = [asm.scratch((64, 8), np.int8, f"part{core}") for core in range(cores)]

    def copy(core, dst, src):
        with asm.core(core):
            tile = asm.alloc("input", (64, 1, 8), name=f"{layer}{core}")
            out = asm.alloc("output", (64, 8))
            asm.load(tile[:, 0], src)
            asm.alu(out, tile.broadcast_to((64, 1 + 3 * core, 8)), "max")
            asm.store(dst, out)

    with asm.layer(layer := "first", MACS):
        for core in range(cores):
            copy(core, parts[core], x[core])
    with asm.layer(layer := "second", MACS):
        for core in range(cores):
            copy(core, y[core], parts[(core + 1) % cores])
    return asm.build()


def test_a_listing_gives_cores_only_if_the_job_has_several():
    lines = {" ".join(line.split()) for line in ring(3).disassemble().splitlines()}
    assert {
        "15 core0.load wait for 9 (core1.store#0) to write part1 ; region1 bytes 512..1023",
        "27 core2.load wait for 4 (core0.store#0) to write part0 ; region1 bytes 0..511",
        "28 core2.load#1 load second2 <- part0 ; 1 of 512 bytes, input@512 <- region1@0",
    } <= lines
    ours, single = (re.sub("0x\\w+", "", ring(1, c).disassemble()) for c in (THREE_CORES, TINY))
    assert ours == single and "core" not in ours


class FaultyCores(Faulty):
    def __init__(self, config, bug):
        super().__init__(config, bug)
        self.others = [Faulty(config, bug) for _ in range(1, config.cores)]

    def member(self, core):
        return [self, *self.others][core]

    def reset(self):
        for core in (super(), *self.others):
            core.reset()


def test_a_check_names_a_wrong_instruction_of_each_kind_on_each_core():
    program = gemmate.compile(MODEL_PATH, THREE_CORES, mode="together")
    image, layout = image_of(program), Layout(program)
    inputs = {"input": np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 1), np.int8)}
    GoldenCore(THREE_CORES).run(expected := layout.dram(inputs), 0)
    seen = set()
    for task in reversed(image.tasks):
        kind = task.core, task.queue
        rig = FaultyCores(THREE_CORES, only(task, 0x80, 1))
        if kind not in seen:
            rig.run(found := layout.dram(inputs), 0)
            if not np.array_equal(found, expected):
                message = explain(rig, THREE_CORES, program, layout, layout.dram(inputs))
                assert named(message) == image.instructions.index(task), message
                assert f"(core{task.core}.{task.queue.name.lower()}#" in message
                seen.add(kind)
    assert len(seen) == 3 * len(QUEUES)


def spoil_last_load(program, monkeypatch):
    """On the golden device, which needs no build. Gives its position."""
    guilty = [task for task in image_of(program).tasks if task.opcode is Opcode.LOAD][-1]
    execute = GoldenCore.execute

    def wrong_load(core, task, job):
        execute(core, task, job)
        if task == guilty:
            spoil(core, task, job, byte=9)

    monkeypatch.setattr(GoldenCore, "execute", wrong_load)
    return image_of(program).instructions.index(guilty)


@pytest.mark.parametrize("cores", [1, 2, 3])
def test_a_check_of_the_rtl_names_the_core_and_the_cycles(cli, monkeypatch, cores):
    program, last = ring(cores), cores - 1
    program.save("ring.gmx")
    np.save("x.npy", X["x"])
    cli("run ring.gmx --input x.npy --check --trace t.json")
    guilty = spoil_last_load(program, monkeypatch)
    message = cli("run ring.gmx --input x.npy --check", 1).err
    assert named(message) == guilty
    assert f"the input buffer{f' of core {last}' * (cores > 1)}, second{last}[1,0,1]:" in message
    assert "known contents" not in message  # That core's buffers can be read.
    start, stop = map(int, re.search(r"--cycles (\d+):(\d+)", message).groups())
    load = read_trace("t.json").tracks[f"core{last} load"][-1]["args"]
    assert load["cycle"] - 200 < start <= load["cycle"]
    assert 0 <= stop - load["cycle"] - load["cycles"] < 32


def test_a_check_on_a_board_names_the_core(board, monkeypatch):
    bitstream("gemmate.bit", THREE_CORES)
    guilty = spoil_last_load(program := ring(3), monkeypatch)
    with gemmate.open_device("pynq", THREE_CORES) as device:
        with pytest.raises(GemmateError, match=rf"instruction {guilty} \(core2\.load#1\)"):
            device.run(program, X, check=True)


def test_the_waves_of_a_failed_layer_end_with_its_slowest_core():
    program = ring(3)
    with gemmate.open_device("verilator", THREE_CORES) as device:
        result = device.run(program, X)
    replay = Replay(THREE_CORES, harness_library(THREE_CORES), Layout(program).dram(X))
    window = Window(program, "second", None)
    found, expected = window.of_failure(replay, result.cycles), window.of_result(result)
    np.testing.assert_allclose([found.start, found.stop], [expected.start, expected.stop], atol=32)


@pytest.mark.parametrize("cores", [1, 2, 3])
def test_the_pictures_count_every_core_and_port(cli, cores):
    ring(cores).save("ring.gmx")
    np.save("x.npy", X["x"])
    run = json.loads(cli("run ring.gmx --input x.npy --trace t.json --report r.html --json").out)
    (tracks, samples), counters, page = read_trace("t.json"), run["counters"], Page("r.html")
    for stage, (suffix, kind) in product(("fetch", *QUEUES), [("", "busy"), (" waits", "stall")]):
        shown = [cycles_in(tracks[f"core{core} {stage}{suffix}"]) for core in range(cores)]
        assert sum(shown) == counters[f"{stage}_{kind}_cycles"]
    assert f"core{cores} load" not in tracks
    for port, (name, *_, read, write) in enumerate(page.tables["ports"][1:]):
        counted = [counters[f"port{port}_{way}_bytes"] for way in ("read", "write")]
        assert [*name, number(read), number(write)] == [f"m_axi_{port}", *counted]
    rates = samples["port0 read (core0 core2 fetch, load, weights)"]
    moved = sum((end - begin) * rate for (begin, rate), (end, _) in pairwise(rates))
    assert moved * TINY.clock_mhz == pytest.approx(counters["port0_read_bytes"], rel=0.01)

    states = state_cycles(page)
    assert sum(states.values()) == 3 * run["cycles"]
    assert states["unused"] == (3 - cores) * run["cycles"]
    assert states["busy"] == sum(2 * 128 * (1 + 3 * core) for core in range(cores))
    assert bool(states["cores"]) == (cores > 1)
    assert run["utilization"] == 2 * MACS / (run["cycles"] * 48)
    assert f"{run['utilization']:.1%}" in page.texts
    assert "Roof: 9.6 bytes and 48 MACs a cycle" in page.texts
    if cores > 1:  # The first core is the faster, so it waits for its neighbour's store.
        [wait] = tracks["core0 load waits"]
        store = tracks["core1 store"][0]["args"]
        assert wait["name"] == "wait for core1 store" and "core1.store#0" in wait["args"]["token"]
        assert (
            0
            < wait["args"]["cycle"] + wait["args"]["cycles"] - store["cycle"] - store["cycles"]
            < 5
        )
        assert "wait for cores" in {event["name"] for event in tracks["core0 array waits"]}


def test_an_export_gives_the_banks_and_the_descriptor(tmp_path):
    export(THREE_CORES, tmp_path)
    described = json.loads((tmp_path / "registers.json").read_text())
    assert [(core["bank_offset"], *core["ports"]) for core in described["cores"]] == [
        (0, "m_axi_0"),
        (BANK_BYTES, "m_axi_1"),
        (2 * BANK_BYTES, "m_axi_0"),
    ]
    bits = sum(field["bits"] * field.get("repeat", 1) for field in described["descriptor"])
    assert bits == 32 * DESCRIPTOR.words
    assert "| 2 | 0x800 | `m_axi_0` (" in (tmp_path / "registers.md").read_text()
    assert "#define GEMMATE_CONFIG_CORES 3\n" in (tmp_path / "gemmate.h").read_text()


def test_routing_refuses_cores_that_fit_only_one_at_a_time():
    with pytest.raises(GemmateError, match=r"at least 192 multipliers.* use fewer cores or"):
        place_and_route(replace(THREE_CORES, block_in=8, block_out=8), seed=1)
    with pytest.raises(GemmateError, match="block RAMs"):
        place_and_route(replace(THREE_CORES, input_kib=256), seed=1)


@pytest.fixture(scope="module")
def firmware(tmp_path_factory, compile_cxx):
    """With a model for each number of cores, and the self-test program of the last."""
    folder = tmp_path_factory.mktemp("rings")
    for cores in (1, 2, 3):
        bundle(ring(cores), THREE_CORES, f"ring{cores}").write(folder)
    return build(compile_cxx, folder, without="linux|xilinx|selftest_ring[12]"), folder


@pytest.fixture
def bench(firmware):
    return Board(firmware[0], THREE_CORES)


def test_a_bundle_runs_on_one_two_and_three_cores(firmware, bench):
    for cores in (3, 1, 2):
        model = Model(bench, firmware[1], f"ring{cores}")
        assert (model.load(), model.self_test()) == (Result.OK, Result.OK)
        assert model.macro("CORES") == str(cores)
        expected = np.roll(X["x"][:cores], -1, axis=0)
        np.testing.assert_array_equal(model.infer(X["x"])[0], expected.ravel())


def test_a_bundle_names_the_core_that_faults(firmware, bench, capfd):
    assert "PASS" in run_main(bench.firmware, capfd)[1]
    stream, write = image_of(ring(3)).addresses().streams[2], bench.write

    def spoiling(offset, value):
        if offset == REGISTERS["job"].offset:
            bench.dram[stream] = 0
        write(offset, value)

    bench.write = spoiling
    status, printed = run_main(bench.firmware, capfd)
    assert status == 1 and printed.endswith("ILLEGAL at FETCH instruction 0 of core 2\n")
    bench.write, model = write, Model(bench, firmware[1], "ring3")
    assert (model.load(), model.self_test(), model.job.core) == (Result.OK, Result.OK, 0)


def test_a_bundle_stops_every_core(firmware, bench):
    def statuses():
        return [bench.read(core * BANK_BYTES + REGISTERS["status"].offset) for core in range(3)]

    model = Model(bench, firmware[1], "ring3")
    assert model.load() is Result.OK
    usual, model.job.timeout_microseconds = model.job.timeout_microseconds, 1
    assert model.self_test() is Result.TIMEOUT
    bench.wait(0)
    assert statuses() == [0, 0, 0]
    model.job.timeout_microseconds = usual

    # What an earlier process left on another core would keep `interrupt` high, or hold the core.
    for name, value in {"irq_enable": 1, "job": BASE}.items():
        bench.write(2 * BANK_BYTES + REGISTERS[name].offset, value)
    bench.wait(0)
    fault = REGISTERS["fault"].layout.unpack(bench.read(2 * BANK_BYTES + REGISTERS["fault"].offset))
    assert (fault["cause"], fault["stage"]) == (Cause.DESCRIPTOR, Stage.FETCH)
    bench.wait = lambda _: bench.rtl.pause(1 << 20) or 1
    model.job.timeout_microseconds = 1
    assert (model.self_test(), statuses()) == (Result.OK, [0, 0, 0])


def test_the_self_test_works_every_core_alone_and_all_together():
    takes = {
        name: {task.core for task in image_of(program).tasks}
        for name, (program, _) in selftest._cases(THREE_CORES)
    }
    alone = [name for name, _ in selftest._cases(TINY)]
    shared = {name: {0, 1, 2} for name in ("tokens", "shared matmul", "shared network")}
    own = {f"core {core} {name}": {core} for core in range(3) for name in alone}
    assert takes == own | shared | {"job queues": {0}}
    with gemmate.open_device("verilator", THREE_CORES) as device:
        assert [step.failure for step in selftest.self_test(device)] == [None] * len(takes)


def test_the_self_test_fails_if_tokens_between_cores_do_nothing():
    program, [inputs, *_] = selftest._tokens(THREE_CORES)
    image = image_of(program)
    with gemmate.open_device("verilator", THREE_CORES) as device:
        right = device.run(program, inputs).outputs["y"]
        for core, peer in product(range(3), (1, 2)):
            kept = [
                x for x in image.instructions if (x.core, getattr(x, "peer", 0)) != (core, peer)
            ]
            racing = Program(replace(image, **encode_turns(THREE_CORES, kept)))
            assert (device.run(racing, inputs).outputs["y"] != right).any()
