"""The checker and the derived tokens."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from configs import TINY
from gemmate import Assembler, GemmateError
from gemmate.program.checker import check
from gemmate.program.elements import elements_of
from gemmate.program.hazards import accesses
from gemmate.program.program import Region, image_of
from gemmate_hw.spec.arithmetic import Reduce
from gemmate_hw.spec.geometry import QUEUES, Buffer, Stage
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Source, Target, Transfer, Wait
from stream_random import StreamMaker, random_stream
from streams import STREAMS


def assert_every_token_is_needed(program):
    image = image_of(program)
    stream = image.instructions
    check(TINY, stream, image.regions)
    tokens = [(at, token) for at, token in enumerate(stream) if isinstance(token, Wait)]
    assert tokens
    for at, token in tokens:
        for stand_in in ([], [replace(token, count=token.count - 1)]):
            with pytest.raises(GemmateError, match=r"races with instruction \d+ .*no token"):
                check(TINY, [*stream[:at], *stand_in, *stream[at + 1 :]], image.regions)


@pytest.mark.parametrize(
    "name", ["matmul", "spilled_sums", "lookup_table", "matmul_of_activations", "two_consumers"]
)
def test_a_removed_or_weakened_token_is_caught(name):
    assert_every_token_is_needed(STREAMS[name](TINY, np.random.default_rng(0))[0])


def test_a_removed_or_weakened_token_is_caught_in_a_random_stream():
    assert_every_token_is_needed(random_stream(TINY, np.random.default_rng(0), 40)[0])


def has_race(stream):
    """By brute force: two tasks that conflict, with no path from one to the other."""
    before, tasks = {}, {queue: [] for queue in QUEUES}
    known = {queue: set() for queue in QUEUES}
    for at, instruction in enumerate(stream):
        if isinstance(instruction, Wait):
            for earlier in tasks[instruction.other][: instruction.count]:
                known[instruction.queue] |= before[earlier]
        else:
            known[instruction.queue].add(at)
            before[at] = set(known[instruction.queue])
            tasks[instruction.queue].append(at)
    touched = {at: accesses(elements_of(TINY), stream[at]) for at in before}
    return any(
        a.space == b.space and (a.writes or b.writes) and a.start < b.stop and b.start < a.stop
        for first, second in combinations(before, 2)
        if first not in before[second]
        for a in touched[first]
        for b in touched[second]
    )


def test_the_checker_agrees_with_brute_force_on_random_tokens():
    rng = np.random.default_rng(0)
    maker, verdicts = StreamMaker(TINY, rng), []
    pool = [maker.task() for _ in range(60)]
    for _ in range(300):
        stream, counts = [], dict.fromkeys(QUEUES, 0)
        for task in rng.choice(pool, 7):
            for other in QUEUES:
                if other is not task.queue and rng.random() < 0.6:
                    count = max(counts[other] - (rng.random() < 0.2), 0)
                    stream.append(Wait(queue=task.queue, other=other, count=count))
            stream.append(task)
            counts[task.queue] += 1
        verdicts.append(has_race(stream))
        if verdicts[-1]:
            with pytest.raises(GemmateError, match="races with"):
                check(TINY, stream, maker.regions())
        else:
            check(TINY, stream, maker.regions())
    assert 60 < sum(verdicts) < 240


def test_tiles_that_do_not_meet_wait_only_for_their_own_data():
    asm = Assembler(TINY)
    source, result = asm.input("x", (3, 4), np.int8), asm.output("y", (3, 4), np.int8)
    for row in range(3):
        x, out = asm.alloc("input", 4), asm.alloc("output", 4)
        asm.load(x, source[row])
        asm.alu(out, x)
        asm.store(result[row], out)
        asm.free(x)
        asm.free(out)
    assert [i for i in image_of(asm.build()).instructions if isinstance(i, Wait)] == [
        Wait(queue=queue, other=other, count=count)
        for count in (1, 2, 3)
        for queue, other in ((Stage.COMPUTE, Stage.LOAD), (Stage.STORE, Stage.COMPUTE))
    ]


def at(base, *strides, loops=3):
    return Pattern(base, (0,) * (loops - len(strides)) + strides)


REGIONS = (Region("constants", 64), Region("scratch", 64))
LOAD = Transfer(opcode=Opcode.LOAD, buffer=Buffer.INPUT, length=8, counts=(1, 1, 2), local=at(0, 8))
STORE = replace(LOAD, opcode=Opcode.STORE, buffer=Buffer.OUTPUT, region=1)
COPY = replace(STORE, opcode=Opcode.COPY)
GEMM = Compute(
    opcode=Opcode.GEMM,
    counts=(1, 1, 2, 1, 1, 1),
    lanes=4,
    valid=3,
    input=at(0, loops=6),
    dest=at(0, 2),
    target=Target.ACC,
)
ALU = replace(GEMM, opcode=Opcode.ALU, valid=1)
DEPTHWISE = replace(GEMM, opcode=Opcode.DEPTHWISE, valid=2)
FINISH = replace(GEMM, target=Target.EPILOGUE, scaled=True, add=True)
FROM_ACC = replace(GEMM, source=Source.ACC)


@pytest.mark.parametrize(
    ("task", "field", "last_legal", "first_illegal", "message"),
    [
        (LOAD, "remote", at(48, 8), at(49, 8), "bytes 49 to 64 of region 0, which has 64"),
        (LOAD, "remote", at(8, -8), at(7, -8), "bytes -1 to 14 of region 0"),
        (LOAD, "local", at(4080, 8), at(4081, 8), "4096 of the input buffer, which has 4096"),
        (replace(LOAD, buffer=Buffer.WEIGHT), "local", at(4088), at(4089), "the weight buffer"),
        (LOAD, "region", 1, 2, "there is no region 2"),
        (LOAD, "buffer", Buffer.TABLE, Buffer.OUTPUT, "the store queue cannot run it"),
        (LOAD, "mark", False, True, "only a store or a copy can be marked"),
        (STORE, "region", 1, 0, "it stores to region 0, constants"),
        (STORE, "remote", at(56), at(57), "64 of region 1"),
        (STORE, "local", at(2040), at(2041), "2048 of the output buffer"),
        (COPY, "remote", at(4088), at(4089), "4096 of the input buffer"),
        (GEMM, "input", at(4093, loops=6), at(4094, loops=6), "4096 of the input buffer"),
        (DEPTHWISE, "input", at(4088, loops=6), at(4089, loops=6), "4096 of the input buffer"),
        (ALU, "input", at(4092, loops=6), at(4093, loops=6), "4096 of the input buffer"),
        (GEMM, "weight", at(254, 1, 0, 0, 0, loops=6), at(255, 1, 0, 0, 0, loops=6), "weight"),
        (GEMM, "dest", at(254), at(255), "of the acc buffer"),
        (FINISH, "dest", at(1022), at(1023), "of the output buffer"),
        (FINISH, "scale", at(62), at(63), "of the scale buffer"),
        (FINISH, "residual", at(510), at(511), "of the residual buffer"),
        (FROM_ACC, "acc", at(254), at(255), "of the acc buffer"),
        (FROM_ACC, "acc", at(4, 2), at(3, 2), "overlaps its destination without equalling it"),
        (GEMM, "valid", 1, 0, "valid = 0: must be from 1 to 4"),
        (DEPTHWISE, "valid", 2, 3, "valid = 3: must be from 1 to 2"),
        (ALU, "valid", 0, 2, "valid = 2: must be from 0 to 1"),
        (ALU, "lanes", 4, 5, "lanes = 5: must be from 1 to 4"),
        (GEMM, "reduce", Reduce.SUM, Reduce.MAX, "it can only sum"),
    ],
)
def test_limits(task, field, last_legal, first_illegal, message):
    check(TINY, [replace(task, **{field: last_legal})], REGIONS)
    with pytest.raises(GemmateError, match=rf"^instruction 0 \(\w+\): .*{message}"):
        check(TINY, [replace(task, **{field: first_illegal})], REGIONS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 2}, "waits for 2 instructions of the load queue, but 1 come before it"),
        ({"peer": 1}, "peer 1, which is no core of this job"),
        ({"other": Stage.COMPUTE}, "it must wait for another queue"),
    ],
)
def test_a_token_must_point_back_to_another_queue(change, message):
    token = Wait(queue=Stage.COMPUTE, other=Stage.LOAD, count=1)
    check(TINY, [LOAD, token, GEMM], REGIONS)
    with pytest.raises(GemmateError, match=message):
        check(TINY, [LOAD, replace(token, **change), GEMM], REGIONS)
