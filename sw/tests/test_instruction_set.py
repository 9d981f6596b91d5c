"""Every opcode and ALU operation has its golden meaning, its hazard ranges and its RTL.

The members come from the enums, and each is judged by what random instructions that use it do.
So a default branch that takes a new member for an old one does not pass. The golden device is
the judge of the other two, whose tests are skipped for a member that has no meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest

from configs import RTL_CONFIGS, TINY
from gemmate import Assembler, Config, GemmateError
from gemmate.devices.backend import Fault
from gemmate.devices.layout import Layout
from gemmate.program import hazards
from gemmate.program.checker import check, check_compute
from gemmate.program.hazards import Access, Task, space_name
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import ALU_OPS, AluOp, Array
from gemmate_hw.spec.encoding import encoding_of, instruction_class
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute, Instruction, Opcode, Wait
from stream_rigs import on_golden, on_rtl
from stream_samples import Member, Sampler, State, observed, using

MEMBERS: list[Member] = [*(opcode for opcode in Opcode if opcode is not Opcode.WAIT), *AluOp]
"""A token moves no data, so it has a test of its own."""
MEANING, RANGES, RTL = "its golden meaning", "its hazard ranges", "its RTL"
SAMPLES = 24
RTL_SAMPLES = 8


class Lacks(AssertionError):
    def __init__(self, member: Member, part: str, evidence: str) -> None:
        super().__init__(f"{name_of(member)} lacks {part}: {evidence}")


def name_of(member: Member) -> str:
    return f"{type(member).__name__}.{member.name}"


@contextmanager
def needing(member: Member, part: str, place: str) -> Iterator[None]:
    """Name the part when a table or a branch turns out to have no case for ``member``."""
    try:
        yield
    except (KeyError, NotImplementedError) as error:
        if error.args and error.args[0] is member:
            raise Lacks(member, part, f"there is no case for it in {place}") from None
        raise


def draw(member: Member, config: Config, count: int = SAMPLES) -> tuple[Sampler, list[Task]]:
    sampler = Sampler(config)
    with needing(member, "its queues", "`OPCODES`"):
        task = next(sampler.drafts(member))
    if isinstance(task, Compute):
        with needing(member, "its limits", "`compute_limits`"), suppress(GemmateError):
            check_compute(sampler.elements, task)
    with needing(member, MEANING, "the golden device" if type(member) is Opcode else "`ALU_OPS`"):
        return sampler, sampler.samples(member, count)


def disguises(member: Member, sampler: Sampler, tasks: list[Task]) -> Iterator[tuple[Member, Any]]:
    """Each older member, with those tasks that stay legal when they use it instead."""
    for older in MEMBERS:
        if type(older) is not type(member) or older >= member:
            continue
        if type(older) is Opcode and instruction_class(older) is not type(tasks[0]):
            continue
        if alike := [task for task in tasks if sampler.is_legal(using(task, older))]:
            yield older, alike


def equal(ours: State, theirs: State) -> bool:
    return all(np.array_equal(data, theirs[space]) for space, data in ours.items())


def check_meaning(member: Member) -> None:
    sampler, tasks = draw(member, TINY)

    def after(task: Task) -> State:
        return sampler.after(task, sampler.start)

    if all(equal(after(task), sampler.start) for task in tasks):
        raise Lacks(member, MEANING, "on the golden device it does nothing")
    for older, alike in disguises(member, sampler, tasks):
        if all(equal(after(task), after(using(task, older))) for task in alike):
            raise Lacks(member, MEANING, f"the golden device runs it as {name_of(older)}")


def outside(state: State, ranges: list[Access], writes: bool) -> State:
    """True at each byte that none of the ranges written, or else read, holds."""
    masks = {space: np.ones(data.shape, bool) for space, data in state.items()}
    for access in ranges:
        if access.writes == writes:
            masks[access.space][..., max(access.start, 0) : access.stop] = False
    return masks


def stray(sampler: Sampler, task: Task, ranges: list[Access]) -> str | None:
    """What the golden device does outside the ranges, if anything."""
    start, unread = sampler.start, outside(sampler.start, ranges, writes=False)
    end, unwritten = sampler.after(task, start), outside(start, ranges, writes=True)

    def disturb(spaces: list[Any]) -> tuple[State, State]:
        """The states before and after, with every bit of the spaces' unread bytes flipped."""
        before = start | {s: np.where(unread[s], ~start[s], start[s]) for s in spaces}
        return before, sampler.after(task, before)

    def matters(before: State, after: State) -> bool:
        """Whether the two runs disagree on a byte that either one changed."""
        return any(
            ((after[s] != end[s]) & ((after[s] != before[s]) | (end[s] != start[s]))).any()
            for s in start
        )

    before, after = disturb(list(start))
    for space, mask in unwritten.items():
        changed = mask & ((end[space] != start[space]) | (after[space] != before[space]))
        if changed.any():
            return f"writes byte {np.nonzero(changed)[-1][0]} of {space_name(space)}"
    if matters(before, after):
        read = [space_name(space) for space in start if matters(*disturb([space]))]
        return f"reads bytes of {' and '.join(read) or 'several buffers'}"
    return None


def check_ranges(member: Member, config: Config) -> None:
    sampler, tasks = draw(member, config)
    for task in tasks:
        with needing(member, RANGES, "`hazards.py`"):
            ranges = hazards.accesses(sampler.elements, task)
        if found := stray(sampler, task, ranges):
            raise Lacks(member, RANGES, f"it {found} outside {ranges}, in {task}")


def check_rtl(member: Member, rtl: Callable[[Config, Array], Array] = on_rtl) -> None:
    sampler, tasks = draw(member, TINY, RTL_SAMPLES)

    def results(run: Callable[[Config, Array], Array], stream: list[Task]) -> bytes:
        """The regions after a job. Its code lies before them."""
        program, dram = observed(TINY, stream)
        return run(TINY, dram)[Layout(program).region_addresses[0] :].tobytes()

    try:
        found = {task: results(rtl, [task]) for task in tasks}
    except GemmateError as error:
        raise Lacks(member, RTL, str(error)) from None
    wrong = next((task for task in tasks if found[task] != results(on_golden, [task])), None)
    if wrong is None:
        idle = results(on_golden, [])
        assert set(found.values()) != {idle}, f"`observed` shows nothing of {name_of(member)}"
        return
    for older, alike in disguises(member, sampler, tasks):
        if all(found[task] == results(on_golden, [using(task, older)]) for task in alike):
            raise Lacks(member, RTL, f"the hardware runs it as {name_of(older)}")
    raise Lacks(member, RTL, f"the hardware and the golden device differ on {wrong}")


def skip_without_a_meaning(member: Member) -> None:
    if reason := lack_of_meaning(member):
        pytest.skip(reason)


@lru_cache(typed=True)  # Members of two enums can be equal.
def lack_of_meaning(member: Member) -> str | None:
    try:
        check_meaning(member)
    except Lacks as lack:
        return str(lack)
    return None


@pytest.mark.parametrize("member", MEMBERS, ids=name_of)
def test_golden_meaning(member: Member) -> None:
    check_meaning(member)


@pytest.mark.parametrize("member", MEMBERS, ids=name_of)
def test_hazard_ranges(member: Member) -> None:
    """Only an opcode's ranges depend on the array's shape and the operands' widths."""
    skip_without_a_meaning(member)
    for config in RTL_CONFIGS.values() if type(member) is Opcode else [TINY]:
        check_ranges(member, config)


@pytest.mark.parametrize("member", MEMBERS, ids=name_of)
def test_rtl(member: Member) -> None:
    skip_without_a_meaning(member)
    check_rtl(member)


def test_a_token() -> None:
    """Without its tokens, a copy through the chip is refused, and goes wrong in RTL."""
    asm, data = Assembler(TINY), np.random.default_rng(0).integers(-128, 128, 1024, np.int8)
    x, out = asm.alloc("input", data.shape), asm.alloc("output", data.shape)
    asm.fill(x, 0)
    asm.load(x, asm.constant(data))
    asm.alu(out, x)
    asm.store(asm.output("y", data.shape, np.int8), out)
    image = image_of(asm.build())

    def copies(run: Callable[[Config, Array], Array], stream: list[Instruction]) -> bool:
        layout = Layout(Program(replace(image, code=encoding_of(TINY).encode(stream))))
        return np.array_equal(layout.read_outputs(run(TINY, layout.dram({})))["y"], data)

    def counting(more: int) -> list[Instruction]:
        stream = image.instructions
        return [replace(i, count=i.count + more) if isinstance(i, Wait) else i for i in stream]

    assert copies(on_golden, image.instructions), f"Opcode.WAIT lacks {MEANING}"
    with pytest.raises(Fault, match="a token that can never be met"):
        copies(on_golden, counting(1))
    with pytest.raises(GemmateError, match="no token orders them"):
        check(TINY, counting(-1), image.regions)
    assert not copies(on_rtl, counting(-1))
    assert copies(on_rtl, image.instructions), f"Opcode.WAIT lacks {RTL}"


# The checks above, on a product from which a part has been taken.


@patch.dict(ALU_OPS, {AluOp.MUL: ALU_OPS[AluOp.SUB]})
def test_a_missing_or_borrowed_meaning_is_named() -> None:
    with pytest.raises(Lacks, match=r"AluOp.MUL lacks its golden meaning: .* as AluOp.SUB"):
        check_meaning(AluOp.MUL)
    del ALU_OPS[AluOp.MUL]
    with pytest.raises(Lacks, match=r"AluOp.MUL lacks its golden meaning: there is no case"):
        check_meaning(AluOp.MUL)


@pytest.mark.parametrize("buffer", Buffer, ids=lambda buffer: buffer.name)
def test_a_missing_range_is_named(monkeypatch: pytest.MonkeyPatch, buffer: Buffer) -> None:
    whole = hazards.ACCESSES[Opcode.GEMM]
    monkeypatch.setitem(
        hazards.ACCESSES, Opcode.GEMM, lambda *a: [x for x in whole(*a) if x.space is not buffer]
    )
    with pytest.raises(Lacks, match=f"GEMM lacks its hazard ranges: .* of {space_name(buffer)}"):
        check_ranges(Opcode.GEMM, TINY)


@pytest.mark.parametrize("writes", [False, True])
def test_a_range_one_byte_short_is_named(monkeypatch: pytest.MonkeyPatch, writes: bool) -> None:
    whole = hazards.ACCESSES[Opcode.COPY]

    def short(*arguments: Any) -> list[Access]:
        return [x._replace(stop=x.stop - (x.writes == writes)) for x in whole(*arguments)]

    monkeypatch.setitem(hazards.ACCESSES, Opcode.COPY, short)
    with pytest.raises(Lacks, match=f"ranges: it {'writes' if writes else 'reads'} byte"):
        check_ranges(Opcode.COPY, TINY)


def test_hardware_that_takes_one_operation_for_another_is_named() -> None:
    def confused(config: Config, dram: Array) -> Array:
        with patch.dict(ALU_OPS, {AluOp.SUB: ALU_OPS[AluOp.ADD]}):
            return on_golden(config, dram)

    with pytest.raises(Lacks, match=r"AluOp.SUB lacks its RTL: .* runs it as AluOp.ADD"):
        check_rtl(AluOp.SUB, confused)
