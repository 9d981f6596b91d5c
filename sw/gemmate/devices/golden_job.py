"""A job as the golden device finds it: what fetch would refuse, and an order to run it in."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from gemmate.program.hazards import Task
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.bitfields import WORD_BYTES, Format
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import HEADER, MAX_INSTRUCTIONS, compute_limits, encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import MAX_CORES, QUEUES, Geometry, Stage
from gemmate_hw.spec.isa import REGIONS, Compute, Instruction, Wait
from gemmate_hw.spec.job import (
    DESCRIPTOR,
    DESCRIPTOR_BYTES,
    DESCRIPTOR_VERSION,
    JOB_ALIGN_BYTES,
    REGION,
    fingerprint,
)
from gemmate_hw.spec.registers import Cause

from .backend import Fault


class Job:
    """A descriptor and its instructions, read from DRAM."""

    def __init__(self, config: Config, dram: Array, base: int, address: int) -> None:
        self.dram, self.base, self._geometry = dram, base, Geometry(config)
        _require_span(config, address, DESCRIPTOR_BYTES, JOB_ALIGN_BYTES)
        descriptor = self._span(address, DESCRIPTOR_BYTES).tobytes()
        self._head = head = _unpack(DESCRIPTOR, descriptor, 0)
        if head["version"] != DESCRIPTOR_VERSION:
            raise Fault(Cause.DESCRIPTOR, Stage.FETCH, 0)
        if head["fingerprint"] != fingerprint(config):
            raise Fault(Cause.FINGERPRINT, Stage.FETCH, 0)
        _require_span(
            config, head["code_address"], head["code_words"] * WORD_BYTES, JOB_ALIGN_BYTES
        )
        if head["notify"] > 1 or head["followers"] >= config.cores:
            raise Fault(Cause.DESCRIPTOR, Stage.FETCH, 0)
        if head["notify"]:
            _require_span(config, head["notify_address"], WORD_BYTES, WORD_BYTES)
        self.regions: list[tuple[int, int]] = []
        """The address and size of each."""
        for index in range(REGIONS):
            region = _unpack(REGION, descriptor, DESCRIPTOR.words + index * REGION.words)
            _require_span(config, region["base"], region["size_bytes"], 1)
            self.regions.append((region["base"], region["size_bytes"]))
        self.streams = [self._stream(core) for core in range(1 + head["followers"])]

    def tasks(self) -> Iterator[Task]:
        """Each core runs its stream in order, until a token makes it wait for another."""
        left = [deque(stream) for stream in self.streams]
        retired = Counter[tuple[int, Stage]]()
        while before := sum(map(len, left)):
            for stream in left:
                while stream:
                    first = stream[0]
                    if not isinstance(first, Wait):
                        yield first
                        retired[first.core, first.queue] += 1
                    elif (
                        first.count
                        > retired[self._geometry.peer_core(first.core, first.peer), first.other]
                    ):
                        break
                    stream.popleft()
            if sum(map(len, left)) == before:
                raise Fault(Cause.DEADLOCK, Stage.FETCH, 0)

    def notify(self, stores: int) -> None:
        """Make the closing write, if the descriptor asks for one. It counts as one more store."""
        head = self._head
        if head["notify"]:
            span = self._span(head["notify_address"], WORD_BYTES, Stage.STORE, stores)
            span[:] = list(head["notify_value"].to_bytes(WORD_BYTES, "little"))

    def _stream(self, core: int) -> list[Instruction]:
        head, config = self._head, self._geometry.config
        address = head["code_address"] + (0, *head["follower_offsets"])[core]
        size_bytes = (head["code_words"], *head["follower_words"])[core] * WORD_BYTES
        try:
            _require_span(config, address, size_bytes, JOB_ALIGN_BYTES)
            code = self._span(address, size_bytes).tobytes()
            return _decode(config, code, core, head["followers"])
        except Fault as fault:
            raise Fault(fault.cause, fault.stage, fault.index, core=core) from None

    def _span(
        self, address: int, size_bytes: int, stage: Stage = Stage.FETCH, index: int = 0
    ) -> Array:
        start = address - self.base
        if size_bytes and not 0 <= start <= len(self.dram) - size_bytes:
            raise Fault(Cause.DECERR, stage, index)
        return self.dram[start : start + size_bytes]


@lru_cache(maxsize=MAX_CORES)
def _decode(config: Config, code: bytes, core: int, followers: int) -> list[Instruction]:
    encoding, geometry = encoding_of(config), Geometry(config)
    instructions: list[Instruction] = []
    queued = dict.fromkeys(QUEUES, 0)
    peers = [n for n in range(config.cores) if geometry.peer_core(core, n) <= followers]
    start = 0
    while start < len(code):
        try:
            size = encoding.format_of(HEADER.unpack(code[start])["opcode"]).words * WORD_BYTES
            [instruction] = encoding.decode(code[start : start + size], core)
        except GemmateError:
            raise Fault(Cause.ILLEGAL, Stage.FETCH, len(instructions)) from None
        if isinstance(instruction, Compute):
            for name, (low, high) in compute_limits(geometry, instruction.opcode).items():
                if not low <= getattr(instruction, name) <= high:
                    raise Fault(Cause.ILLEGAL, Stage.FETCH, len(instructions))
        if not isinstance(instruction, Wait):
            queued[instruction.queue] += 1
            if queued[instruction.queue] > MAX_INSTRUCTIONS:
                raise Fault(Cause.ILLEGAL, Stage.FETCH, len(instructions))
        elif (
            instruction.peer not in peers
            if instruction.peer
            else instruction.count > queued[instruction.other]
        ):
            raise Fault(Cause.TOKEN, Stage.FETCH, len(instructions))
        instructions.append(instruction)
        start += size
    return instructions


def _unpack(layout: Format, data: bytes, word: int) -> dict[str, Any]:
    part = data[word * WORD_BYTES : (word + layout.words) * WORD_BYTES]
    return layout.unpack(int.from_bytes(part, "little"))


def _require_span(config: Config, address: int, size_bytes: int, align_bytes: int) -> None:
    if address % align_bytes or address + max(size_bytes, 1) > 1 << config.address_bits:
        raise Fault(Cause.DESCRIPTOR, Stage.FETCH, 0)
