"""Jobs with one thing wrong, or only just right. The golden device says how each must end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from gemmate.program.hazards import Task
from gemmate_hw.spec.bitfields import WORD_BITS, WORD_BYTES, Format
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import HEADER, WAIT, compute_limits, encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import QUEUES, Geometry
from gemmate_hw.spec.isa import (
    OPCODES,
    REGIONS,
    Compute,
    Instruction,
    Opcode,
    Pattern,
    Transfer,
    Wait,
)
from gemmate_hw.spec.job import DESCRIPTOR, JOB_ALIGN_BYTES, REGION

from .errand import errand, errand_job
from .jobs import Job, Stream, place, tasks_of
from .programs import ExtremeMaker
from .usage import patterns_of


def with_field(layout: Format, packed: bytes, name: str, raw: int) -> bytes:
    """The words of a format, with any bits at all in one field."""
    [offset] = [offset for offset, field in layout.offsets() if field.name == name]
    mask = (1 << layout[name].bits) - 1 << offset
    whole = int.from_bytes(packed, "little") & ~mask | raw << offset
    return whole.to_bytes(len(packed), "little")


def _spliced(config: Config, words: bytes, rng: np.random.Generator, *, last: bool = False) -> Job:
    """The errand, with some words between two instructions of one of its cores."""
    stream, encode = errand(config), encoding_of(config).encode
    own = stream.of(core := int(rng.integers(config.cores)))
    at = len(own) if last else rng.integers(len(own) + 1)
    return place(stream, rng, code={core: encode(own[:at]) + words + encode(own[at:])})


def illegal_instructions(config: Config, rng: np.random.Generator) -> Iterator[Job]:
    """Every bad header, buffer and field value, and each kind of instruction cut at each word."""
    encoding, geometry = encoding_of(config), Geometry(config)
    tasks = {task.opcode: task for task in errand(config).instructions}
    tasks[Opcode.DEPTHWISE] = replace(tasks[Opcode.ALU], opcode=Opcode.DEPTHWISE)
    for code, queue in product(range(1 << HEADER["opcode"].bits), QUEUES):
        if code not in OPCODES or queue not in OPCODES[Opcode(code)][0]:
            words = encoding.encode([tasks.get(code, tasks[Opcode.LOAD])])
            words = with_field(HEADER, with_field(HEADER, words, "opcode", code), "queue", queue)
            yield _spliced(config, words, rng)
    transfers = {t.queue: t for t in errand(config).instructions if isinstance(t, Transfer)}
    for task, code in product(transfers.values(), range(1 << encoding.transfer["buffer"].bits)):
        words = with_field(encoding.transfer, encoding.encode([task]), "buffer", code)
        try:
            encoding.decode(words)
        except GemmateError:
            yield _spliced(config, words, rng)
    for task in (task for task in tasks.values() if isinstance(task, Compute)):
        for name, (low, high) in compute_limits(geometry, task.opcode).items():
            field = encoding.compute[name]
            least, greatest = field.limits
            for value in sorted({least, low - 1, high + 1, greatest}):
                if least <= value <= greatest and not low <= value <= high:
                    words = with_field(
                        encoding.compute, encoding.encode([task]), name, value - field.bias
                    )
                    yield _spliced(config, words, rng)
    for opcode in (Opcode.STORE, Opcode.GEMM):
        words = encoding.encode([tasks[opcode]])
        for size in range(WORD_BYTES, len(words), WORD_BYTES):
            yield _spliced(config, words[:size], rng, last=True)


def unmet_tokens(config: Config, rng: np.random.Generator) -> Iterator[Job]:
    """For each pair of queues: one instruction too many, the most, another core, and just right."""
    stream = errand(config)
    for queue, other in product(QUEUES, QUEUES):
        at = int(rng.integers(len(stream.instructions) + 1))
        core = int(rng.integers(config.cores))
        before = tasks_of(other, stream.instructions[:at], core)
        foreign = int(rng.integers(1, WAIT["peer"].limits[1] + 1))
        for count, peer in (
            (before + 1, 0),
            (WAIT["count"].limits[1], 0),
            (0, foreign),
            (before, 0),
        ):
            token = Wait(queue=queue, other=other, count=count, peer=peer, core=core)
            instructions = [*stream.instructions[:at], token, *stream.instructions[at:]]
            yield place(replace(stream, instructions=instructions), rng)
    serial: list[Instruction] = []  # Each instruction waits for all before it in its own queue.
    for instruction in stream.instructions:
        queue, core = instruction.queue, instruction.core
        token = Wait(queue=queue, other=queue, count=tasks_of(queue, serial, core), core=core)
        serial += [token, instruction]
    yield place(replace(stream, instructions=serial), rng)


def bad_descriptors(config: Config, rng: np.random.Generator) -> Iterator[Job]:
    """Each field wrong in turn. Spans go one past the last address, or have a bit above it."""
    job, top = errand_job(config, 0), 1 << config.address_bits
    head = job.part("descriptor", job.dram)[: DESCRIPTOR.words * WORD_BYTES].tobytes()
    head = with_field(DESCRIPTOR, head, "notify", 1)
    head = with_field(DESCRIPTOR, head, "notify_address", job.spans["notify"].start)
    values = DESCRIPTOR.unpack(int.from_bytes(head, "little"))
    code, notify = values["code_address"], values["notify_address"]
    flipped = [
        (name, values[name] ^ 1 << int(rng.integers(WORD_BITS)))
        for name in ("version", "fingerprint")
    ]
    for name, value in [
        *flipped,
        *(("code_address", a) for a in (code + JOB_ALIGN_BYTES // 2, code + 1, code + top)),
        ("code_address", top - JOB_ALIGN_BYTES),
        ("notify", 2),
        *(("followers", count) for count in (config.cores, 1 << WORD_BITS - 1)),
        *(("notify_address", address) for address in (notify + 1, notify + 2, notify + top)),
    ]:
        if value <= DESCRIPTOR[name].limits[1]:
            yield job.patched("descriptor", 0, with_field(DESCRIPTOR, head, name, value))
    unused = with_field(DESCRIPTOR, with_field(DESCRIPTOR, head, "notify", 0), "notify_address", 1)
    yield job.patched("descriptor", 0, unused)
    for number, (base, size) in product((2, REGIONS - 1), ((top - 8, 9), (top - 8, 8), (top, 0))):
        if base <= REGION["base"].limits[1]:
            entry = REGION.pack({"base": base, "size_bytes": size, "reserved": 0})
            offset = (DESCRIPTOR.words + number * REGION.words) * WORD_BYTES
            yield job.patched(
                "descriptor", offset, entry.to_bytes(REGION.words * WORD_BYTES, "little")
            )
    for step in (1, JOB_ALIGN_BYTES // 2, top):
        if (start := job.descriptor + step) < 1 << 2 * WORD_BITS:
            yield replace(job, spans={**job.spans, "descriptor": range(start, start)})


def edges(config: Config, rng: np.random.Generator, count: int) -> Iterator[Job]:
    """Random tasks, with each pattern at either end of its space, and then one address past that.

    Some come from a step that is as long as the field can hold. Others stay legal, as their pattern
    is not in use.
    """
    maker = ExtremeMaker(config, rng)
    maker.set_buffers()  # This gives the constants their size.

    def ending_in(tasks: Sequence[Instruction]) -> Job:
        lead = [task for task in errand(config).instructions[:1] for _ in range(rng.integers(3))]
        core = int(rng.integers(config.cores))
        own = [replace(task, core=core) for task in (*lead, *tasks)]
        return place(Stream(config, own, maker.regions(), {}, core + 1), rng)

    for _ in range(count):
        task = maker.task()
        for name in patterns_of(task):
            for variant in _past_the_edges(maker, task, name):
                with suppress(GemmateError):  # The field cannot say it.
                    yield ending_in([*[task] * rng.integers(3), variant, task])


def _past_the_edges(maker: ExtremeMaker, task: Task, name: str) -> Iterator[Task]:
    def moved(task: Task, distance: int) -> Task:
        pattern = getattr(task, name)
        return replace(task, **{name: Pattern(pattern.base + distance, pattern.strides)})

    highest, lowest = maker.highest(task, name), -getattr(task, name).bounds(task.counts)[0]
    yield from (highest, moved(highest, 1), moved(task, lowest - 1))
    wide = maker.widest(task, name, maker.rng.integers(len(getattr(task, name).strides)), 1)
    limits = encoding_of(maker.config).formats[type(task)][f"{name}_jumps"].limits
    stride = limits[maker.rng.integers(2)]
    strides = tuple(
        stride * (count > 1) for count in wide.counts[: len(getattr(task, name).strides)]
    )
    yield replace(wide, **{name: Pattern(1, strides)})
