"""Contiguous memory, in buffers of whole pages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from gemmate.devices.engine import NoRoom
from gemmate_hw.spec.geometry import AXI_PAGE_BYTES


class Exhausted(Exception):
    """The pool has no room."""


class Pool(ABC):
    """A buffer is a uint8 array with a ``device_address`` and a ``freebuffer()``, as PYNQ's is."""

    def allocate(self, sizes_bytes: Sequence[int]) -> list[Any]:
        """A buffer of each size in whole pages, or none. They hold anything."""
        buffers: list[Any] = []
        try:
            for size_bytes in sizes_bytes:
                buffers.append(self._allocate(allocated_bytes([size_bytes])))
                self._check_reach(buffers[-1])
        except BaseException:
            free(buffers)
            raise
        return buffers

    @abstractmethod
    def refusal(self, sizes_bytes: Sequence[int], cause: Exhausted) -> NoRoom:
        """Why buffers of these sizes cannot be had."""

    def flush(self, buffer: Any) -> None:  # noqa: B027
        """Let the accelerator see what the host has written."""

    def invalidate(self, buffer: Any) -> None:  # noqa: B027
        """Let the host see what the accelerator has written."""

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

    @abstractmethod
    def _allocate(self, size_bytes: int) -> Any:
        """So many whole pages, or :class:`Exhausted`."""

    def _check_reach(self, buffer: Any) -> None:  # noqa: B027
        """Refuse one that the accelerator cannot address."""


def allocated_bytes(sizes_bytes: Sequence[int]) -> int:
    return AXI_PAGE_BYTES * sum(max(-(-size // AXI_PAGE_BYTES), 1) for size in sizes_bytes)


def free(buffers: Sequence[Any]) -> None:
    """No view of one may be used afterwards."""
    for buffer in buffers:
        buffer.freebuffer()
