"""The search for the first wrong instruction.

It runs the layers one by one until DRAM differs, and bisects that layer for the instruction after
which it does. If that instruction's operands are already wrong, their buffers join what is watched,
and it bisects again. So it ends at one that makes a wrong result from right operands. Last, it
looks for earlier ones like it, whose wrong results were clamped or overwritten on the way.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from gemmate.devices.golden import GoldenCore
from gemmate.program.elements import elements_of
from gemmate.program.hazards import Space, Task, accesses
from gemmate_hw.spec.geometry import Buffer
from gemmate_hw.spec.isa import Compute

from .probes import Part, Place, Probe, Prober, place_of, written


@dataclass(frozen=True)
class Finding:
    """The devices agree before ``task``, and ``probe`` shows them after it."""

    task: int
    probe: Probe
    watched: frozenset[Place]
    doubted: frozenset[Place]
    """Buffers that the verdict rests on, but that fail a test with known contents."""
    surely_first: bool = True
    """False if the search gave up on earlier results that never reached DRAM."""


def find(prober: Prober, spare_cycles: int) -> Finding | None:
    """``None`` if no part of the job differs when run from reset.

    The last step may take ``spare_cycles``, or else as many as the first.
    """
    parts = _parts_up_to_a_difference(prober)
    if not parts:
        return None
    spare_cycles = max(spare_cycles, prober.cycles)
    finding = _blame(prober, parts[-1], parts[-1].stop, frozenset())
    limit, kind = prober.cycles + spare_cycles, _kind(prober.image.tasks[finding.task])
    for part in parts:
        for stop, place in _last_chances(part, min(part.stop, finding.task), kind):
            buffers = frozenset([place] if place else [])
            if not all(b in finding.watched or prober.is_proven(b) for b in buffers):
                continue
            if prober.cycles > limit:
                return replace(finding, surely_first=False)
            if prober.probe(part, stop, buffers).differs:
                return _blame(prober, part, stop, buffers)
    return finding


def _parts_up_to_a_difference(prober: Prober) -> list[Part]:
    """The layers, if each can run alone and one then differs; or else the whole job."""
    image, base = prober.image, prober.layout.base
    whole = prober.part(0, len(image.tasks))
    bounds = sorted({0, *(layer.start for layer in image.layers), whole.stop})
    golden, dram = GoldenCore(image.config), None
    parts: list[Part] = []
    for start, stop in pairwise(bounds):
        parts.append(prober.part(start, stop, dram))
        dram = prober.dram(parts[-1], stop)
        golden.run(dram, base, base)
        probe = prober.probe(parts[-1], stop)
        if not np.array_equal(probe.expected[None], dram):
            break
        if probe.differs:
            return parts
    return [whole] if whole.stop and prober.probe(whole, whole.stop).differs else []


def _blame(prober: Prober, part: Part, stop: int, watched: frozenset[Place]) -> Finding:
    """Follow back a difference that shows, in DRAM or ``watched``, before task ``stop``."""
    elements = elements_of(prober.image.config)
    while True:
        task = _bisect(prober, part, stop, watched)
        after = prober.probe(part, task + 1, watched)
        suspect = prober.image.tasks[task]
        read = (place_of(suspect, a.space) for a in accesses(elements, suspect) if not a.writes)
        operands = set(filter(None, read))
        before = prober.probe(part, task, operands - watched)
        wrong = {buffer for buffer in before.wrong if buffer is not None}
        believed = set(filter(prober.is_proven, wrong))
        if believed != wrong and _explains(prober, task, before, after):
            believed = {place for place in wrong if place.buffer is not Buffer.SCALE}
        if not believed:
            seen = wrong | {buffer for buffer in after.wrong if buffer is not None}
            doubted = frozenset(buffer for buffer in seen if not prober.is_proven(buffer))
            return Finding(task, after, watched, doubted)
        stop, watched = task, watched | believed


def _bisect(prober: Prober, part: Part, stop: int, watched: frozenset[Place]) -> int:
    """A task before which the devices agree, and after which they differ."""
    return part.start + bisect_left(
        range(part.start, stop - 1), True, key=lambda t: prober.probe(part, t + 1, watched).differs
    )


def _explains(prober: Prober, index: int, before: Probe, after: Probe) -> bool:
    """Whether the golden device, given the operands as they were read, errs as the hardware did."""
    task = prober.image.tasks[index]
    if not isinstance(task, Compute):
        return False  # A store would only repeat how the output buffer was read.
    golden = GoldenCore(prober.image.config)
    for buffer, contents in golden.buffers.items():
        place = Place(task.core, buffer)
        unread = buffer is Buffer.SCALE or place not in before.found
        contents[:] = (before.expected if unread else before.found)[place]
    golden.compute(task)
    space, addresses = written(elements_of(prober.image.config), task)
    dest = place_of(task, space)
    return (
        dest is not None
        and dest in after.found
        and np.array_equal(golden.buffers[dest.buffer][addresses], after.found[dest][addresses])
    )


def _kind(task: Task) -> object:
    return task.opcode, task.op if isinstance(task, Compute) else None


def _last_chances(part: Part, stop: int, kind: object) -> Iterator[tuple[int, Place | None]]:
    """When and where to look, in order to see every byte that tasks of one kind write."""
    elements = elements_of(part.image.config)
    unseen: dict[tuple[Space, Place | None], set[int]] = defaultdict(set)
    for index in range(part.start, stop):
        task = part.image.tasks[index]
        space, addresses = written(elements, task)
        left = unseen[space, place := place_of(task, space)]
        if left and not left.isdisjoint(addresses.tolist()):
            yield index, place
            left.clear()
        if _kind(task) == kind:
            left.update(addresses.tolist())
    yield from ((stop, place) for (_, place), left in unseen.items() if left)
