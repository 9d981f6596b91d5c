"""A program's one sequence of instructions, and the stream that each core fetches of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, TypeAlias

from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.isa import Instruction

Turns: TypeAlias = tuple[tuple[int, int], ...]
"""The core and the bytes of each part of some code, in order. With none, all is for core 0."""


def encode_turns(config: Config, instructions: Iterable[Instruction]) -> dict[str, Any]:
    """The ``code`` and the ``turns`` of an ``Image``."""
    encode = encoding_of(config).encode
    parts = [(core, encode(run)) for core, run in groupby(instructions, lambda x: x.core)]
    turns = tuple((core, len(code)) for core, code in parts)
    shared = any(core for core, _ in turns)
    return {"code": b"".join(code for _, code in parts), "turns": turns if shared else ()}


def split_turns(code: bytes, turns: Turns) -> Iterator[tuple[int, bytes]]:
    start = 0
    for core, size_bytes in turns or [(0, len(code))]:
        yield core, code[start : start + size_bytes]
        start += size_bytes


def streams_of(code: bytes, turns: Turns) -> list[bytes]:
    """Each core's code, up to the last core that has any."""
    parts: list[list[bytes]] = [[] for _ in range(max(turns, default=(0, 0))[0] + 1)]
    for core, part in split_turns(code, turns):
        parts[core].append(part)
    return [b"".join(own) for own in parts]
