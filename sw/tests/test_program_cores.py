"""Programs of several cores: their tokens, the checker, the golden device and the file."""

import json
import re
import tracemalloc
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import gemmate
from configs import THREE_CORES, TINY
from gemmate import Assembler, GemmateError
from gemmate.devices.backend import Fault
from gemmate.devices.layout import Layout
from gemmate.program.archive import read_members, write_members
from gemmate.program.checker import check
from gemmate.program.overwrites import overwrites
from gemmate.program.program import Program, Region, image_of
from gemmate.program.tokens import with_tokens
from gemmate.program.turns import encode_turns
from gemmate_hw.spec.geometry import QUEUES, Buffer, Stage
from gemmate_hw.spec.isa import Opcode, Pattern, Transfer, Wait
from gemmate_hw.spec.registers import Cause
from stream_random import random_stream
from stream_rigs import assert_same_dram, on_golden, out_of_order

SCRATCH_BYTES = 400
REGIONS = Region("constants", 0), Region("scratch", SCRATCH_BYTES)


def store(core, base=0, length=8, counts=(1, 1, 1), strides=(0, 0, 0), **fields):
    places = {"local": Pattern(0, (0, 0, 0)), "remote": Pattern(base, strides), "region": 1}
    task = Transfer(
        opcode=Opcode.STORE, buffer=Buffer.OUTPUT, length=length, counts=counts, **places
    )
    return replace(task, core=core, **fields)


def load(core, base=0):
    return store(core, base, opcode=Opcode.LOAD, buffer=Buffer.INPUT)


def token(core, peer, count=1, queue=Stage.LOAD, other=Stage.STORE):
    return Wait(queue=queue, other=other, count=count, peer=peer, core=core)


def random_store(rng, unit):
    """Its runs may go backwards, interleave, overlap or repeat."""
    counts, strides = (tuple(rng.integers(*x, 3).tolist()) for x in ((1, 4), (-12, 13)))
    strides = tuple(unit * stride for stride in strides)
    base = unit * int(rng.integers(20)) - Pattern(0, strides).bounds(counts)[0]
    return store(int(rng.integers(3)), base, unit * int(rng.integers(1, 4)), counts, strides)


def bytes_of(task):
    """Each that a store writes, as often as it does."""
    starts = [int(np.dot(at, task.remote.strides)) for at in product(*map(range, task.counts))]
    return [task.remote.base + start + n for start in starts for n in range(task.length)]


@pytest.mark.parametrize("unit", [1, 4])
def test_stores_are_ordered_just_where_a_model_of_each_byte_says(unit):
    """One with enough bytes to fill its span counts as filling it."""
    rng, ordered = np.random.default_rng(unit), 0
    for _ in range(150):
        stores, owners, due = [random_store(rng, unit) for _ in range(6)], {}, {}
        for position, task in enumerate(stores):
            written = bytes_of(task)
            span = range(min(written), max(written) + 1)
            written = span if len(written) >= len(span) else written
            earlier = sorted(owners[byte] for byte in written if byte in owners)
            due[position] = {stores[at].core: at for at in earlier if stores[at].core != task.core}
            owners |= dict.fromkeys(written, position)
        found = {position: set(earlier) for position, earlier in overwrites(stores).items()}
        assert found == {position: {*x.values()} for position, x in due.items() if x}
        ordered += len(found)
    assert 200 < ordered < 700


def test_interleaved_stores_need_no_token_until_they_share_a_byte():
    def shares(shift):
        return [store(core, core * shift, 4, (1, 1, 9), (0, 0, 12)) for core in range(3)]

    assert with_tokens(THREE_CORES, shares(4)) == shares(4)
    check(THREE_CORES, shares(4), REGIONS)
    first, second, third = shares(3)
    follows = [token(core, 2, queue=Stage.STORE) for core in (1, 2)]
    assert with_tokens(THREE_CORES, shares(3)) == [first, follows[0], second, follows[1], third]
    with pytest.raises(GemmateError, match=r"instruction 1 .*stores over instruction 0"):
        check(THREE_CORES, shares(3), REGIONS)


def test_a_store_far_outside_its_region_is_refused_in_little_memory():
    stores = [store(1, 0, 1025, (1, 1, 1 << 13), (0, 0, 1025)), store(0)]
    tracemalloc.start()
    with pytest.raises(GemmateError, match=f"of region 1, which has {SCRATCH_BYTES}"):
        check(THREE_CORES, stores, REGIONS)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1 << 20


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ([store(0), load(1)], "races with instruction 0 for bytes 0 to 7 of region 1"),
        ([load(2), store(0, 7)], "races with instruction 0"),
        ([store(0), token(1, 1), load(1), load(2, 9)], "1 instructions of the store queue, but 0"),
        ([token(1, 2), store(0), load(1)], "but 0 come before it"),
        ([store(0), token(1, 2, queue=Stage.WEIGHTS), load(1)], "races with instruction 0"),
        ([store(0), token(1, 1, 0), load(1)], "peer 1, which is no core of this job"),
        ([token(2, 3, 0)], "peer 3, which is no core of this job"),
        ([store(3)], "core = 3"),
    ],
)
def test_the_checker_refuses(stream, message):
    with pytest.raises(GemmateError, match=message):
        check(THREE_CORES, stream, REGIONS)


def test_an_order_holds_through_a_third_core():
    tasks = [store(0), load(1), store(1, 100), load(2, 100), load(2)]
    stream = [tasks[0], token(1, 2), tasks[1], token(1, 0, 1, Stage.STORE, Stage.LOAD), tasks[2]]
    check(THREE_CORES, [*stream, token(2, 2), *tasks[3:]], REGIONS)


@pytest.fixture(scope="module", params=[2, 3])
def drawn(request):
    return random_stream(THREE_CORES, np.random.default_rng(request.param), 50, request.param)


def test_no_token_between_cores_can_be_dropped(drawn):
    image = image_of(drawn[0])
    stream = image.instructions
    between = [at for at, each in enumerate(stream) if isinstance(each, Wait) and each.peer]
    assert len(between) > 4
    for at in between:
        with pytest.raises(GemmateError, match="no token orders them"):
            check(THREE_CORES, stream[:at] + stream[at + 1 :], image.regions)


def test_any_order_that_the_tokens_allow_gives_the_sequence_s_result(drawn):
    (program, inputs), rng = drawn, np.random.default_rng(0)
    dram = Layout(program).dram(inputs)
    expected = on_golden(THREE_CORES, dram)
    for eager in range(Stage.STORE, program.cores * len(QUEUES), len(QUEUES)):
        assert_same_dram(program, out_of_order(THREE_CORES, dram, eager, rng), expected)


@pytest.mark.parametrize(
    ("stream", "ending", "text"),
    [
        ([load(2), load(2, 393)], (Cause.REGION, Stage.LOAD, 1, 2), "load instruction 1 of core 2"),
        ([load(1), token(1, 0)], (Cause.TOKEN, Stage.FETCH, 1, 1), "fetch instruction 1 of core 1"),
        ([token(0, 2, 0), load(1)], (Cause.TOKEN, Stage.FETCH, 0, 0), "fetch instruction 0: a"),
        (
            [token(0, 1), load(0), store(0), token(1, 2, other=Stage.LOAD), load(1)],
            (Cause.DEADLOCK, Stage.FETCH, 0, 0),
            "stopped: the job's cores all wait",
        ),
    ],
)
def test_the_golden_device_names_the_core_that_faults(stream, ending, text):
    image = image_of(Assembler(THREE_CORES).build())
    image = replace(image, regions=REGIONS, **encode_turns(THREE_CORES, stream))
    with pytest.raises(Fault, match=text) as caught:
        on_golden(THREE_CORES, Layout(Program(image)).dram({}))
    assert (*caught.value.args, caught.value.core) == ending


def relay(config=THREE_CORES):
    """The last core adds 1 to the input, and the first adds 2 to that."""
    asm = Assembler(config)
    places = [asm.input("x", 8, np.int8), asm.scratch(8, np.int8), asm.output("y", 8, np.int8)]
    with asm.layer("both"):
        for step, core in enumerate((config.cores - 1, 0), 1):
            with asm.core(core):
                tile, out = asm.alloc("input", 8), asm.alloc("output", 8, np.int8)
                asm.load(tile, places[step - 1])
                asm.alu(out, tile, operand=step)
                asm.store(places[step], out)
    return asm.build()


def assert_relays(program):
    with gemmate.open_device("golden", program.config) as device:
        x = np.arange(8, dtype=np.int8)
        np.testing.assert_array_equal(device.run(program, {"x": x}).outputs["y"], x + 3)
    assert program.cores == 3 and not image_of(program).streams[1]


def saved(tmp_path, **changes):
    relay().save(path := tmp_path / "relay.gmx")
    members = read_members(path)
    manifest = json.loads(members["program.json"])
    manifest |= {key: change(manifest[key]) for key, change in changes.items()}
    write_members(path, members | {"program.json": json.dumps(manifest).encode()})
    return path


@pytest.mark.parametrize("changes", [{}, {"fingerprint": lambda _: 0}], ids=["own", "older"])
def test_a_file_keeps_each_core_s_stream(tmp_path, changes):
    loaded = gemmate.load(saved(tmp_path, **changes))
    assert vars(replace(image_of(loaded))) == vars(replace(image_of(relay())))
    assert_relays(loaded)


BAD_TURNS = {
    "none": lambda _: [],
    "one short": lambda turns: turns[:-1],
    "empty": lambda turns: [*turns, [1, 0]],
    "inside an instruction": lambda x: [[x[0][0], x[0][1] - 4], [x[1][0], x[1][1] + 4]],
    "negative": lambda x: [[x[0][0], -4], [x[1][0], x[0][1] + x[1][1] + 4]],
    "no such core": lambda x: [[3, x[0][1]], x[1]],
    "another core": lambda x: [[1, x[0][1]], x[1]],
    "a word": lambda _: "turns",
    "a number": lambda _: 7,
    "null": lambda _: None,
    "three in a row": lambda x: [[*row, 0] for row in x],
}


@pytest.mark.parametrize("case", BAD_TURNS)
def test_a_file_with_wrong_turns_is_refused(tmp_path, case):
    path = saved(tmp_path, turns=BAD_TURNS[case])
    with pytest.raises(GemmateError, match=f"^{re.escape(str(path))}: "):
        gemmate.load(path)


@pytest.mark.parametrize(
    ("config", "index"), [(TINY, 1), *product([THREE_CORES], (3, -1, 1.0, "1", None))]
)
def test_the_assembler_refuses_a_core_that_the_config_lacks(config, index):
    with pytest.raises(GemmateError, match="core"), Assembler(config).core(index):
        pytest.fail("it was entered")


def test_a_tile_serves_only_its_own_core():
    asm = Assembler(THREE_CORES)
    y, tile = asm.output("y", 8, np.int8), asm.alloc("input", 8)
    asm.fill(tile, 1)
    with asm.core(2):
        out = asm.alloc("output", 8, np.int8)
        for call in (lambda: asm.fill(tile, 2), lambda: asm.alu(out, tile)):
            with pytest.raises(GemmateError, match="lies in core 0, and this is core 2"):
                call()
    with pytest.raises(GemmateError, match="lies in core 2, and this is core 0"):
        asm.store(y, out)
    asm.alu(own := asm.alloc("output", 8, np.int8), tile)
    asm.store(y, own)
    assert asm.build().cores == 1
