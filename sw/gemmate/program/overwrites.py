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

from .program import MAX_REGION_BYTES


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
            low, high = task.remote.bounds(task.counts)
            if low >= 0 and high + task.length <= sizes.get(task.region, 0):
                regions[task.region][position] = task
    found: dict[int, list[int]] = defaultdict(list)
    for stores in regions.values():
        for position, earlier in _in_region(stores):
            found[position].append(earlier)
    return dict(found)


def _in_region(stores: dict[int, Transfer]) -> Iterator[tuple[int, int]]:
    cores = {task.core for task in stores.values()}
    if len(cores) == 1:
        return
    unit = math.gcd(
        *(n for x in stores.values() for n in (x.length, x.remote.base, *x.remote.strides))
    )
    size = max(x.remote.bounds(x.counts)[1] + x.length for x in stores.values()) // unit
    latest = np.zeros(size, np.int32)  # For each unit: 0, or its latest store and that one's core.
    for position, task in stores.items():
        low, high = task.remote.bounds(task.counts)
        if math.prod(task.counts) * task.length >= high + task.length - low:
            written = latest[low // unit : (high + task.length) // unit]
        else:
            strides = [n // unit * latest.itemsize for n in (*task.remote.strides, unit)]
            shape = *task.counts, task.length // unit
            written = as_strided(latest[task.remote.base // unit :], shape, strides)
        for core in cores - {task.core}:
            if mark := int(written[written % MAX_CORES == core].max(initial=0)):
                yield position, mark // MAX_CORES - 1
        written[...] = (position + 1) * MAX_CORES + task.core
