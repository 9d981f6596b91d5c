"""The job descriptor, and the fingerprint that ties a job to its hardware."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from .bitfields import WORD_BYTES, Field, Format
from .config import Config, program_keys
from .encoding import encoding_of
from .geometry import MAX_CORES
from .isa import REGIONS
from .registers import REGISTERS

DESCRIPTOR_VERSION = 1
JOB_ALIGN_BYTES = 64
"""A descriptor and an instruction stream start at a multiple of this.

Fetch reads whole beats, so it may read on to the next multiple past the end of either.
"""

DESCRIPTOR = Format(
    (
        Field("version", 32, f"{DESCRIPTOR_VERSION}"),
        Field("fingerprint", 32, "Must equal the `fingerprint` register"),
        Field("code_address", 64, f"The instructions; a multiple of {JOB_ALIGN_BYTES}"),
        Field("code_words", 32, "Their length in 32-bit words"),
        Field("notify", 32, "1 to write `notify_value` when the job has ended well, else 0"),
        Field("notify_address", 64, "Where to write it; a multiple of 4"),
        Field("notify_value", 32, "What to write"),
        Field("followers", 32, "Further cores that the job takes, from core 1 up"),
        Field(
            "follower_offsets",
            32,
            f"Bytes from `code_address` to each one's code; a multiple of {JOB_ALIGN_BYTES}",
            repeat=MAX_CORES - 1,
        ),
        Field("follower_words", 32, "Its length in 32-bit words", repeat=MAX_CORES - 1),
    )
)
"""The head of a descriptor. One :data:`REGION` for each region follows it."""

REGION = Format(
    (
        Field("base", 64, "Address of the region's first byte"),
        Field("size_bytes", 32, "Its size; 0 if the job does not use it"),
        Field("reserved", 32, "0"),
    )
)

DESCRIPTOR_WORDS = DESCRIPTOR.words + REGIONS * REGION.words
DESCRIPTOR_BYTES = DESCRIPTOR_WORDS * WORD_BYTES


@lru_cache(maxsize=64)
def fingerprint(config: Config) -> int:
    """32 bits that change with the circuit's parameters, the encoding and the register map."""
    formats = [*encoding_of(config).formats.values(), DESCRIPTOR, REGION]
    formats += [register.format for register in REGISTERS.values() if register.format]
    facts = (
        program_keys(config),
        [[_describe(field) for field in layout.fields] for layout in formats],
        list(REGISTERS),
    )
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:WORD_BYTES], "little")


def _describe(field: Field) -> object:
    codes = [(c.name, c.value) for c in field.kind] if issubclass(field.kind, Enum) else None
    return field.name, field.bits, field.signed, field.bias, field.repeat, codes


class JobAddresses(NamedTuple):
    descriptor: int
    streams: list[int]
    regions: list[int]
    end: int


def job_addresses(
    base: int, stream_bytes: Sequence[int], region_bytes: Iterable[int]
) -> JobAddresses:
    """Where a runtime puts a job's descriptor, each core's code and each region."""
    sizes = (DESCRIPTOR_BYTES, *stream_bytes, *region_bytes)
    _, *starts, end = accumulate((size + -size % JOB_ALIGN_BYTES for size in sizes), initial=base)
    return JobAddresses(base, starts[: len(stream_bytes)], starts[len(stream_bytes) :], end)


def pack_descriptor(
    *,
    fingerprint: int,
    code_address: int,
    code_bytes: int,
    regions: Sequence[tuple[int, int]],
    notify: tuple[int, int] | None = None,
    followers: Sequence[tuple[int, int]] = (),
) -> bytes:
    """Regions and the followers' code are (base, size), and a closing write (address, value)."""
    notify_address, notify_value = notify or (0, 0)
    spans = [*followers, *[(code_address, 0)] * (MAX_CORES - 1 - len(followers))]
    head = {
        "version": DESCRIPTOR_VERSION,
        "fingerprint": fingerprint,
        "code_address": code_address,
        "code_words": code_bytes // WORD_BYTES,
        "notify": notify is not None,
        "notify_address": notify_address,
        "notify_value": notify_value,
        "followers": len(followers),
        "follower_offsets": tuple(base - code_address for base, _ in spans),
        "follower_words": tuple(size_bytes // WORD_BYTES for _, size_bytes in spans),
    }
    packed = DESCRIPTOR.pack(head).to_bytes(DESCRIPTOR.words * WORD_BYTES, "little")
    for base, size_bytes in regions:
        region = REGION.pack({"base": base, "size_bytes": size_bytes, "reserved": 0})
        packed += region.to_bytes(REGION.words * WORD_BYTES, "little")
    return packed.ljust(DESCRIPTOR_BYTES, b"\0")


def relocate_descriptor(descriptor: bytes, distance: int) -> bytes:
    """The descriptor of a job whose code and regions have all moved up by ``distance`` bytes."""
    moved = b""
    for layout, address in [(DESCRIPTOR, "code_address"), *[(REGION, "base")] * REGIONS]:
        size = layout.words * WORD_BYTES
        values = layout.unpack(int.from_bytes(descriptor[len(moved) :][:size], "little"))
        values[address] += distance
        moved += layout.pack(values).to_bytes(size, "little")
    return moved
