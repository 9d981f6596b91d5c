"""Functional bins that are read from a job: its instructions, its addresses and how it ended.

A bin is named ``group: case``. The test plan in ``docs/verification.md`` cites the groups.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations, product

from gemmate.devices.backend import Fault
from gemmate.program.elements import elements_of
from gemmate.program.hazards import Dram, Task, accesses
from gemmate_hw.spec.arithmetic import AluOp, Reduce, Rounding
from gemmate_hw.spec.bitfields import Field, Format
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import OFFSET_BITS, compute_limits, encoding_of, instruction_class
from gemmate_hw.spec.geometry import (
    BUFFER_QUEUE,
    QUEUES,
    SCALE_PITCH_BYTES,
    Buffer,
    Geometry,
    Stage,
)
from gemmate_hw.spec.isa import OPCODES, REGIONS, Compute, Opcode, Source, Target, Transfer, Wait
from gemmate_hw.spec.registers import Cause

from ..stress.jobs import Job, uses_dram
from ..stress.usage import far_direction, in_use, patterns_of

_COMPUTES = [opcode for opcode in Opcode if instruction_class(opcode) is Compute]
_BUS_FAULTS = (Cause.SLVERR, Cause.DECERR, Cause.TIMEOUT)
_TRANSFER_FAULTS = (Cause.REGION, Cause.BUFFER, *_BUS_FAULTS)
_FAULTS = {
    **dict.fromkeys((Stage.LOAD, Stage.WEIGHTS, Stage.STORE), _TRANSFER_FAULTS),
    Stage.COMPUTE: (Cause.BUFFER, Cause.ABORT),
    Stage.FETCH: (
        Cause.DESCRIPTOR,
        Cause.FINGERPRINT,
        Cause.ILLEGAL,
        Cause.TOKEN,
        Cause.FULL,
        *_BUS_FAULTS,
    ),
}
_ADDRESSES = ("offset of 2 GiB or more", "memory at address 0", "memory at the top")
_ENDS = ("first", "last")


def _bin(group: str, *parts: object) -> str:
    words = (getattr(part, "name", part) for part in parts)
    return f"{group}: {' '.join(map(str, words)).lower()}"


def _numbers(layout: Format) -> Iterator[tuple[Field, int]]:
    for field in layout.fields:
        if field.kind in (int, bool) and field.name not in ("valid", "lanes"):
            yield from product([field], range(field.repeat or 1))


def _group(field: Field) -> str:
    """Most of a pattern's limits lie outside its buffer, so they are legal only while ignored."""
    return "encoding" if field.name.endswith(("_base", "_jumps")) else "field"


def job_bins(config: Config) -> set[str]:
    """All that there are."""
    geometry, bins = Geometry(config), set()
    for opcode, buffer in product(Opcode, Buffer):
        if instruction_class(opcode) is Transfer and BUFFER_QUEUE[buffer] in OPCODES[opcode][0]:
            bins.add(_bin("transfer", opcode, buffer))
    bins |= {_bin("region", number) for number in range(REGIONS)}
    bins |= {_bin("address", case) for case in _ADDRESSES}
    bins |= {_bin("token", queue, "for", other) for queue, other in permutations(QUEUES, 2)}
    bins |= {_bin("mode", *case) for case in product(_COMPUTES, Source, Target)}
    bins |= {_bin("alu", *case) for case in [*product(AluOp, Source), *product(["reduce"], Reduce)]}
    bins |= {
        _bin("epilogue", *case)
        for case in product([*Rounding, "unscaled"], ("add", "plain"), ("lookup", "plain"))
    }
    for kind in (Transfer, Compute):
        for field, at in _numbers(encoding_of(config).formats[kind]):
            bins |= {_bin(_group(field), kind.__name__, field.name, at, x) for x in field.limits}
            if field.name.endswith("_jumps"):
                bins |= {_bin("stride", field.name.removesuffix("_jumps"), at, s) for s in (1, -1)}
    for opcode, name in product(_COMPUTES, ("valid", "lanes")):
        bins |= {_bin("field", opcode, name, x) for x in compute_limits(geometry, opcode)[name]}
    bins |= {_bin("edge", *case) for case in product(("transfer", "compute"), Buffer, _ENDS)}
    return bins | {_bin("fault", stage, cause) for stage in Stage for cause in _FAULTS[stage]}


def hit_by_fault(fault: Fault) -> set[str]:
    return {_bin("fault", fault.stage, fault.cause)}


@lru_cache(maxsize=8)
def hit_by(job: Job) -> set[str]:
    """For a job that was exact. Some may be no bin at all."""
    config, bins = job.stream.config, set()
    if job.base == 0:
        bins.add(_bin("address", _ADDRESSES[1]))
    if job.base + len(job.dram) == 1 << config.address_bits:
        bins.add(_bin("address", _ADDRESSES[2]))
    for instruction in job.stream.instructions:
        if isinstance(instruction, Wait):
            bins.add(_bin("token", instruction.queue, "for", instruction.other))
        else:
            bins |= {
                *_kinds(instruction),
                *_fields(config, instruction),
                *_edges(config, instruction),
            }
    return bins


def _kinds(task: Task) -> Iterator[str]:
    if isinstance(task, Transfer):
        yield _bin("transfer", task.opcode, task.buffer)
        if uses_dram(task):
            yield _bin("region", task.region)
            if task.remote.base >> OFFSET_BITS - 1:
                yield _bin("address", _ADDRESSES[0])
        return
    yield _bin("mode", task.opcode, task.source, task.target)
    yield _bin("alu", task.op, task.source)
    if task.opcode is Opcode.ALU and task.valid:
        yield _bin("alu", "reduce", task.reduce)
    if task.target is Target.EPILOGUE:
        steps = [name if getattr(task, name) else "plain" for name in ("add", "lookup")]
        yield _bin("epilogue", task.rounding if task.scaled else "unscaled", *steps)
    for name in ("valid", "lanes"):
        yield _bin("field", task.opcode, name, getattr(task, name))


def _fields(config: Config, task: Task) -> Iterator[str]:
    encoding, used = encoding_of(config), in_use(task)
    layout = encoding.formats[type(task)]
    values = layout.unpack(int.from_bytes(encoding.encode([task]), "little"))
    for field, at in _numbers(layout):
        value = values[field.name][at] if field.repeat else values[field.name]
        if value in field.limits and (_group(field) == "encoding" or field.name in used):
            yield _bin(_group(field), type(task).__name__, field.name, at, int(value))
    for name in patterns_of(task):
        for loop in range(len(getattr(task, name).strides)):
            yield _bin("stride", name, loop, far_direction(config, task, name, loop))


def _edges(config: Config, task: Task) -> Iterator[str]:
    elements = elements_of(config)
    for space, _, start, stop in accesses(elements, task):
        if not isinstance(space, Dram):
            gap = SCALE_PITCH_BYTES // 2 if space is Buffer.SCALE else 0  # It has no bytes there.
            reached = start == 0, stop >= elements.capacity_bytes(space) - gap
            for end in (end for end, there in zip(_ENDS, reached, strict=True) if there):
                yield _bin("edge", type(task).__name__, space, end)
