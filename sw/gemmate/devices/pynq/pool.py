"""The board's contiguous memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmate.devices.engine import NoRoom
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES

from .library import blaming_pynq


class Exhausted(Exception):
    """The pool has no room, as far as PYNQ's error tells."""


class Pool:
    """Gives PYNQ's buffers, which the processor caches and the accelerator does not snoop.

    Each has a ``device_address``. PYNQ 3.1 flushes and invalidates a whole buffer, even for a slice
    of it, so what is synchronised apart must be allocated apart.
    """

    def __init__(self, pynq: Any, address_bits: int) -> None:
        self._pynq, self._address_bits = pynq, address_bits

    def allocate(self, sizes_bytes: Sequence[int]) -> list[Any]:
        """A buffer of each size in whole pages, or none. They hold anything."""
        buffers: list[Any] = []
        try:
            for size_bytes in sizes_bytes:
                buffers.append(self._allocate(size_bytes))
                self._check_reach(buffers[-1])
        except BaseException:
            free(buffers)
            raise
        return buffers

    def refusal(self, sizes_bytes: Sequence[int], cause: Exhausted) -> NoRoom:
        """Why buffers of these sizes cannot be had."""
        needed = allocated_bytes(sizes_bytes)
        found = self.largest_bytes(needed)
        return NoRoom(
            f"the program needs {needed:,} bytes of contiguous memory, and "
            f"{found:,} are free; enlarge the pool with the kernel's `cma=` option"
            + ("" if found else f". Or the pool is not the cause: PYNQ says {cause}")
        )

    def largest_bytes(self, limit_bytes: int) -> int:
        """The largest free block, up to a limit.

        It is found by trying, since the kernel's `CmaFree` counts scattered pages, and leaves out
        those that it has lent.
        """
        sizes = range(1, limit_bytes // AXI_PAGE_BYTES + 1)
        return AXI_PAGE_BYTES * bisect_left(sizes, True, key=lambda pages: not self._fits(pages))

    def _fits(self, pages: int) -> bool:
        try:
            free([self._allocate(pages * AXI_PAGE_BYTES)])
        except Exhausted:
            return False
        return True

    def _allocate(self, size_bytes: int) -> Any:
        shape = (_pages(size_bytes) * AXI_PAGE_BYTES,)
        try:
            return self._pynq.allocate(shape, np.uint8, cacheable=True)
        except (RuntimeError, MemoryError) as error:
            raise Exhausted(repr(str(error))) from error

    def _check_reach(self, buffer: Any) -> None:
        last = int(buffer.device_address) + buffer.nbytes - 1
        if last >> self._address_bits:
            raise GemmateError(
                f"the board's contiguous memory reaches {last:#x}, past address_bits = "
                f"{self._address_bits}; export with at least {last.bit_length()}"
            )


def allocated_bytes(sizes_bytes: Sequence[int]) -> int:
    return AXI_PAGE_BYTES * sum(map(_pages, sizes_bytes))


def flush(buffer: Any) -> None:
    with blaming_pynq("flush the cache"):
        buffer.flush()


def invalidate(buffer: Any) -> None:
    with blaming_pynq("invalidate the cache"):
        buffer.invalidate()


def free(buffers: Sequence[Any]) -> None:
    """No view of one may be used afterwards."""
    for buffer in buffers:
        buffer.freebuffer()


def _pages(size_bytes: int) -> int:
    return max(-(-size_bytes // AXI_PAGE_BYTES), 1)
