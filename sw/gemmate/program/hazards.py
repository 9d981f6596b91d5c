"""What each instruction reads and writes, as bounding intervals of bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gemmate_hw.spec.geometry import QUEUES, SCALE_RECORD, Buffer, Stage
from gemmate_hw.spec.isa import Compute, Opcode, Pattern, Source, Target, Transfer

from .elements import Elements, pitch_bytes

Task: TypeAlias = Transfer | Compute
"""Any instruction but a token."""


class Dram(NamedTuple):
    region: int


Space: TypeAlias = Buffer | Dram


class Access(NamedTuple):
    """Bytes ``start`` up to ``stop``. In the weight buffer they are offsets into every lane."""

    space: Space
    writes: bool
    start: int
    stop: int


def accesses(elements: Elements, task: Task) -> list[Access]:
    return ACCESSES[task.opcode](elements, task)


def space_name(space: Space) -> str:
    if isinstance(space, Dram):
        return f"region {space.region}"
    return f"the {space.name.lower()} buffer"


def queue_number(core: int, stage: Stage) -> int:
    """Among the queues of all cores. ``divmod`` by ``len(QUEUES)`` is the inverse."""
    return core * len(QUEUES) + stage


User: TypeAlias = tuple[Space, int, bool]
"""A numbered queue that writes, or else reads, a space."""


def rivals(uses: Iterable[tuple[int, list[Access]]]) -> dict[User, list[User]]:
    """For each user in a stream, those in other queues whose accesses can race with its own.

    The stores of two cores are left to ``overwrites``.
    """
    users: dict[Space, set[User]] = defaultdict(set)
    for queue, touched in uses:
        for access in touched:
            users[access.space].add((access.space, queue, access.writes))
    return {
        user: [other for other in sorted(group) if _can_race(user, other)]
        for group in users.values()
        for user in group
    }


def _can_race(user: User, other: User) -> bool:
    (space, queue, writes), (_, other_queue, other_writes) = user, other
    if queue // len(QUEUES) != other_queue // len(QUEUES):  # Each core has its own buffers.
        return isinstance(space, Dram) and writes != other_writes
    return queue != other_queue and (writes or other_writes)


def _runs(space: Space, writes: bool, pattern: Pattern, task: Transfer) -> Access:
    low, high = pattern.bounds(task.counts)
    return Access(space, writes, low, high + task.length)


def _filled(elements: Elements, task: Transfer) -> Access:
    if task.buffer is not Buffer.WEIGHT:
        return _runs(task.buffer, True, task.local, task)
    lane = elements.geometry.weight_lane_bytes
    steps = tuple(s % lane if s > 0 else -(-s % lane) for s in task.local.strides)
    access = _runs(task.buffer, True, Pattern(task.local.base % lane, steps), task)
    crosses_lanes = access.start < 0 or access.stop > lane
    return Access(task.buffer, True, 0, lane) if crosses_lanes else access


def _drained(task: Transfer, space: Space) -> list[Access]:
    return [_runs(task.buffer, False, task.local, task), _runs(space, True, task.remote, task)]


def _items(
    elements: Elements,
    task: Compute,
    pattern: Pattern,
    place: tuple[Buffer, np.dtype[Any]],
    count: int,
    writes: bool = False,
) -> Access:
    """``count`` items from each address of ``pattern``."""
    low, high = pattern.bounds(task.counts)
    unit = elements.unit_bytes(*place)
    return Access(place[0], writes, low * unit, high * unit + count * pitch_bytes(*place))


def _input(elements: Elements, task: Compute, count: int) -> Access:
    return _items(elements, task, task.input, (Buffer.INPUT, elements.activation), count)


def _gemm_input(elements: Elements, task: Compute) -> Access:
    """The innermost loop's last trip reads ``valid`` elements, and every other a whole vector."""
    access = _input(elements, task, task.valid)
    if task.counts[-1] == 1:
        return access
    *outer, trips = task.counts
    whole = task.input.bounds((*outer, trips - 1))[1] + elements.config.block_in
    last = task.input.bounds((*outer, 1))[1] + (trips - 1) * task.input.strides[-1] + task.valid
    return access._replace(stop=max(whole, last) * elements.activation.itemsize)


def _weights(elements: Elements, task: Compute) -> Access:
    row = elements.geometry.tile_row_bytes // elements.weight.itemsize
    return _items(elements, task, task.weight, (Buffer.WEIGHT, elements.weight), row)


def _lanes(elements: Elements, task: Compute) -> Iterator[Access]:
    """What the ALU and the epilogue touch."""
    yield _items(elements, task, task.dest, elements.targets[task.target], task.lanes, True)
    finished = task.target is Target.EPILOGUE
    if task.source is Source.ACC:
        yield _items(elements, task, task.acc, (Buffer.ACC, elements.sum), task.lanes)
    if task.source is Source.RESIDUAL or (finished and task.add):
        place = Buffer.RESIDUAL, elements.activation
        yield _items(elements, task, task.residual, place, task.lanes)
    if finished and task.scaled:
        yield _items(elements, task, task.scale, (Buffer.SCALE, SCALE_RECORD), task.lanes)
    if finished and task.lookup:
        size = elements.geometry.table_bytes
        yield Access(Buffer.TABLE, False, task.table * size, (task.table + 1) * size)


def _depthwise(elements: Elements, task: Compute) -> list[Access]:
    count = (task.valid - 1) * elements.geometry.lanewise_lanes + task.lanes
    return [_input(elements, task, count), _weights(elements, task), *_lanes(elements, task)]


def _alu(elements: Elements, task: Compute) -> list[Access]:
    read = [_input(elements, task, task.lanes)] if task.valid else []
    return [*read, *_lanes(elements, task)]


ACCESSES: dict[Opcode, Callable[[Elements, Any], list[Access]]] = {
    Opcode.LOAD: lambda e, t: [_runs(Dram(t.region), False, t.remote, t), _filled(e, t)],
    Opcode.FILL: lambda e, t: [_filled(e, t)],
    Opcode.STORE: lambda _, t: _drained(t, Dram(t.region)),
    Opcode.COPY: lambda _, t: _drained(t, Buffer.INPUT),
    Opcode.GEMM: lambda e, t: [_gemm_input(e, t), _weights(e, t), *_lanes(e, t)],
    Opcode.DEPTHWISE: _depthwise,
    Opcode.ALU: _alu,
}
