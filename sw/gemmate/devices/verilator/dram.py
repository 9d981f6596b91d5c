"""One DRAM for all of a simulation's queued jobs, handed out as a board's is."""

from __future__ import annotations

import mmap
import os
from bisect import insort
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmate.devices.engine import NoRoom
from gemmate.devices.memory.pool import Exhausted, Pool, allocated_bytes
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES

_GRAIN_BYTES = max(AXI_PAGE_BYTES, mmap.PAGESIZE)


class _Buffer(np.ndarray):
    device_address: int
    freebuffer: Callable[[], None]


class Dram(Pool):
    """As large as the addresses and this computer allow. Only what is allocated takes memory."""

    def __init__(self, address_bits: int) -> None:
        size_bytes = min(1 << address_bits, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
        self._map = _reserve(size_bytes)
        self.bytes = np.frombuffer(self._map, np.uint8)
        self.spans: list[tuple[int, int]] = []
        """The start and the end of each allocation, in order."""

    def refusal(self, sizes_bytes: Sequence[int], cause: Exhausted) -> NoRoom:
        used_bytes = sum(end - start for start, end in self.spans)
        return NoRoom(
            f"the job needs {allocated_bytes(sizes_bytes):,} more bytes of DRAM; "
            f"the simulation has {len(self.bytes):,}, of which {used_bytes:,} are in use"
        )

    def _allocate(self, size_bytes: int) -> Any:
        size_bytes, start = size_bytes + -size_bytes % _GRAIN_BYTES, 0
        for taken, end in list(self.spans):
            if start + size_bytes <= taken:
                break
            start = end
        if start + size_bytes > len(self.bytes):
            raise Exhausted
        insort(self.spans, span := (start, start + size_bytes))

        def free() -> None:
            self._map.madvise(mmap.MADV_DONTNEED, start, size_bytes)
            self.spans.remove(span)

        buffer = self.bytes[slice(*span)].view(_Buffer)
        buffer.device_address, buffer.freebuffer = start, free
        return buffer


def _reserve(size_bytes: int) -> mmap.mmap:
    """Less will do, under a limit on the address space."""
    try:
        return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    except OSError:
        if size_bytes <= _GRAIN_BYTES:
            raise
        return _reserve(size_bytes // 4)
