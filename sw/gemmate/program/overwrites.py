"""Where one core stores over what another stored, byte for byte.

Cores that share out an image's channels store between each other's runs. By their bounding
intervals, they would have to take turns.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gemmate_hw.spec.geometry import MAX_CORES
from gemmate_hw.spec.isa import REGIONS, Instruction, Opcode, Transfer

from .latest import Latest
from .program import MAX_REGION_BYTES

MAX_MAP_UNITS = 1 << 26
"""Of one region. A unit is the most bytes that divide all its stores' addresses and lengths."""
MAX_MAPPED_UNITS = 1 << 30
"""Of all stores together. Past either limit, a region's stores go by their bounding intervals."""


def overwrites(
    instructions: Sequence[Instruction], region_bytes: Sequence[int] = (MAX_REGION_BYTES,) * REGIONS
) -> dict[int, list[int]]:
    """For the position of a store, that of the latest of each other core's that it must follow.

    A store that leaves its region is left to the checker to refuse, and takes no memory here.
    """
    sizes = dict(enumerate(region_bytes))
    regions: dict[int, dict[int, Transfer]] = defaultdict(dict)
    for position, task in enumerate(instructions):
        if isinstance(task, Transfer) and task.opcode is Opcode.STORE:
            span = _span(task)
            if span.start >= 0 and span.stop <= sizes.get(task.region, 0):
                regions[task.region][position] = task
    found: dict[int, list[int]] = defaultdict(list)
    units_left = MAX_MAPPED_UNITS
    for stores in regions.values():
        cores = {task.core for task in stores.values()}
        if len(cores) == 1:
            continue
        unit = math.gcd(
            *(n for x in stores.values() for n in (x.length, x.remote.base, *x.remote.strides))
        )
        size = max(_span(task).stop for task in stores.values()) // unit
        units = sum(min(_size_bytes(task), len(_span(task))) for task in stores.values()) // unit
        if size <= MAX_MAP_UNITS and units <= units_left:
            units_left -= units
            pairs = _by_units(stores, cores, unit, size)
        else:
            pairs = _by_spans(stores, cores)
        for position, earlier in pairs:
            found[position].append(earlier)
    return dict(found)


def _span(task: Transfer) -> range:
    low, high = task.remote.bounds(task.counts)
    return range(low, high + task.length)


def _size_bytes(task: Transfer) -> int:
    return math.prod(task.counts) * task.length


def _by_units(
    stores: dict[int, Transfer], cores: set[int], unit: int, size: int
) -> Iterator[tuple[int, int]]:
    latest = np.zeros(size, np.int32)  # For each unit: 0, or its latest store and that one's core.
    for position, task in stores.items():
        if _size_bytes(task) >= len(span := _span(task)):
            written = latest[span.start // unit : span.stop // unit]
        else:
            strides = [n // unit * latest.itemsize for n in (*task.remote.strides, unit)]
            shape = *task.counts, task.length // unit
            written = as_strided(latest[task.remote.base // unit :], shape, strides)
        owners = written % MAX_CORES
        for core in cores - {task.core}:
            if mark := int(written.max(initial=0, where=owners == core)):
                yield position, mark // MAX_CORES - 1
        written[...] = (position + 1) * MAX_CORES + task.core


def _by_spans(stores: dict[int, Transfer], cores: set[int]) -> Iterator[tuple[int, int]]:
    unseen: dict[tuple[int, int], Latest] = defaultdict(Latest)
    for position, task in stores.items():
        span = _span(task)
        for core in cores - {task.core}:
            if (earlier := unseen[core, task.core].take(span.start, span.stop)) is not None:
                yield position, earlier
            unseen[task.core, core].put(span.start, span.stop, position)
