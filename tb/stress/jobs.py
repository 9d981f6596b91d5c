"""Streams, and their places in a DRAM that is noise wherever they define nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gemmate.devices.backend import Fault
from gemmate.devices.golden import GoldenCore
from gemmate.program.program import Region
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import OFFSET_BITS, encoding_of
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES, Stage
from gemmate_hw.spec.isa import Instruction, Opcode, Pattern, Transfer, Wait
from gemmate_hw.spec.job import (
    DESCRIPTOR,
    DESCRIPTOR_BYTES,
    JOB_ALIGN_BYTES,
    fingerprint,
    pack_descriptor,
)
from gemmate_hw.spec.registers import Cause

_GUARD_BYTES = 100


@dataclass(frozen=True, eq=False)
class Stream:
    config: Config
    instructions: Sequence[Instruction]
    regions: Sequence[Region]
    contents: Mapping[int, bytes]
    """Of the regions that do not start as noise, by number."""
    cores: int = 1
    """How many its job takes. Any of them may have no instruction."""

    def of(self, core: int) -> list[Instruction]:
        return [each for each in self.instructions if each.core == core]


@dataclass(frozen=True, eq=False)
class Job:
    """``dram`` lies at ``base``. ``spans`` gives the addresses of each part of it, by name."""

    stream: Stream
    base: int
    dram: Array
    spans: Mapping[str, range]

    @property
    def descriptor(self) -> int:
        return self.spans["descriptor"].start

    @property
    def notifies(self) -> bool:
        head = self.part("descriptor", self.dram).tobytes()
        return bool(DESCRIPTOR.unpack(int.from_bytes(head, "little"))["notify"])

    def part(self, name: str, dram: Array) -> Array:
        span = self.spans[name]
        return dram[span.start - self.base : span.stop - self.base]

    def patched(self, name: str, offset: int, data: bytes) -> Job:
        dram = self.dram.copy()
        self.part(name, dram)[offset : offset + len(data)] = list(data)
        return replace(self, dram=dram)

    @cached_property
    def golden(self) -> Array | Fault:
        """The DRAM as the golden device leaves it, or its fault."""
        dram = self.dram.copy()
        try:
            GoldenCore(self.stream.config).run(dram, self.descriptor, self.base)
        except Fault as fault:
            return fault
        return dram

    def locate(self, index: int) -> str:
        """Where an element of ``dram`` lies."""
        for name, span in self.spans.items():
            if self.base + index in span:
                return f"byte {self.base + index - span.start} of {name}"
        return f"address {self.base + index:#x}, outside every region"


def region_name(number: int) -> str:
    return f"region {number}"


def code_name(core: int) -> str:
    return f"code of core {core}" if core else "code"


def tasks_of(queue: Stage, instructions: Iterable[Instruction], core: int = 0) -> int:
    """How many of them that queue retires."""
    return sum((i.core, i.queue) == (core, queue) and not isinstance(i, Wait) for i in instructions)


def ending(outcome: object) -> tuple[Cause, Stage, int, int] | None:
    """A fault's cause, stage, index and core. Anything else is a job that ended well."""
    return (*outcome.args, outcome.core) if isinstance(outcome, Fault) else None


def uses_dram(instruction: Instruction) -> bool:
    return instruction.opcode in (Opcode.LOAD, Opcode.STORE)


def place(
    stream: Stream,
    rng: np.random.Generator,
    *,
    code: Mapping[int, bytes] | None = None,
    far: bool = False,
    base: int | None = None,
) -> Job:
    """Regions start at any byte, anywhere in the address space. ``code`` replaces some cores'.

    With ``far``, the descriptor says that some start up to 4 GiB earlier, and the offsets make up
    for that. So a small DRAM tries the offsets' high bits.
    """
    config, encoding = stream.config, encoding_of(stream.config)

    def encoded() -> dict[str, bytes]:
        own = {core: encoding.encode(stream.of(core)) for core in range(stream.cores)}
        return {code_name(core): data for core, data in {**own, **(code or {})}.items()}

    codes = encoded()
    parts = {
        "descriptor": (DESCRIPTOR_BYTES, JOB_ALIGN_BYTES),
        **{name: (len(data), JOB_ALIGN_BYTES) for name, data in codes.items()},
        "notify": (WORD_BYTES, WORD_BYTES),
        **{region_name(at): (region.size_bytes, 1) for at, region in enumerate(stream.regions)},
    }
    offsets, end = {}, int(rng.integers(AXI_PAGE_BYTES))
    names = list(map(str, rng.permutation(list(parts))))
    lowest = min(map(names.index, codes))  # A follower's code lies above the first core's.
    names.insert(lowest, names.pop(names.index("code")))
    for name in names:
        size, align = parts[name]
        start = end + int(rng.integers(_GUARD_BYTES))
        offsets[name] = range(start := start + -start % align, end := start + size)
    end = max(end, start + 1)  # Even an empty part must start inside the address space.
    size = end + -end % AXI_PAGE_BYTES
    base = _base(config, size, rng) if base is None else base
    spans = {name: range(base + at.start, base + at.stop) for name, at in offsets.items()}

    own = [spans[region_name(number)] for number in range(len(stream.regions))]
    leads = [_lead(span, rng) if far else 0 for span in own]
    if far:
        stream = replace(stream, instructions=[_shifted(i, leads) for i in stream.instructions])
        codes = encoded()
    descriptor = pack_descriptor(
        fingerprint=fingerprint(config),
        code_address=spans["code"].start,
        code_bytes=len(spans["code"]),
        followers=[(spans[name].start, len(spans[name])) for name in list(codes)[1:]],
        regions=[(s.start - lead, len(s) + lead) for s, lead in zip(own, leads, strict=True)],
        notify=(spans["notify"].start, int(rng.integers(1 << 32))) if rng.random() < 0.7 else None,
    )
    job = Job(stream, base, rng.integers(0, 256, size, np.uint8), spans)
    contents = {region_name(number): data for number, data in stream.contents.items()}
    for name, data in {"descriptor": descriptor, **codes, **contents}.items():
        job.part(name, job.dram)[:] = np.frombuffer(data, np.uint8)
    return job


def side_by_side(streams: Iterable[Stream], rng: np.random.Generator) -> list[Job]:
    """Jobs whose DRAMs follow each other."""
    jobs, base = [], AXI_PAGE_BYTES
    for stream in streams:
        jobs.append(place(stream, rng, base=base))
        base += len(jobs[-1].dram)
    return jobs


def _base(config: Config, size: int, rng: np.random.Generator) -> int:
    """Either end of the address space, astride a carry into a high bit, or anywhere."""
    last = ((1 << config.address_bits) - size) // AXI_PAGE_BYTES
    carry = (1 << int(rng.integers(31, config.address_bits))) - size // 2
    pages = [0, last, carry // AXI_PAGE_BYTES, int(rng.integers(last)), int(rng.integers(last))]
    return pages[rng.integers(len(pages))] * AXI_PAGE_BYTES


def _lead(span: range, rng: np.random.Generator) -> int:
    most = min(span.start, (1 << OFFSET_BITS) - 1 - len(span))
    return [0, 0, most, int(rng.integers(most + 1))][rng.integers(4)]


def _shifted(instruction: Instruction, leads: Sequence[int]) -> Instruction:
    if not isinstance(instruction, Transfer) or not uses_dram(instruction):
        return instruction
    remote = instruction.remote
    moved = Pattern(remote.base + leads[instruction.region], remote.strides)
    return replace(instruction, remote=moved)
