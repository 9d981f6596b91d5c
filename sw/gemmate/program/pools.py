"""Allocators for scratch DRAM and for the on-chip buffers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from gemmate_hw.spec.errors import GemmateError


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


class Pool:
    """First fit. Every block starts and ends on a multiple of ``align_bytes``."""

    def __init__(self, label: str, size_bytes: int, align_bytes: int) -> None:
        self._label = label
        self._size_bytes = size_bytes
        self._align_bytes = align_bytes
        self._gaps = [(0, size_bytes)]
        self.peak_bytes = 0
        """The end of the highest block so far."""

    def take(self, size_bytes: int) -> tuple[int, int]:
        """The start and the end of a new block."""
        size_bytes = round_up(size_bytes, self._align_bytes)
        for index, start in self._candidates(size_bytes):
            low, high = self._gaps[index]
            if (stop := start + size_bytes) <= high:
                left = [(low, start), (stop, high)]
                self._gaps[index : index + 1] = [gap for gap in left if gap[0] < gap[1]]
                self.peak_bytes = max(self.peak_bytes, stop)
                return start, stop
        gaps = [high - low for low, high in self._gaps]
        broken = f" (at most {max(gaps)} in one piece)" if len(gaps) > 1 else ""
        raise GemmateError(
            f"{self._label} is full: {size_bytes} bytes needed, "
            f"{sum(gaps)} of {self._size_bytes} free{broken}"
        )

    def release(self, start: int, stop: int) -> None:
        gaps = self._gaps
        first = last = bisect_left(gaps, (start, stop))
        if last < len(gaps) and gaps[last][0] == stop:
            stop = gaps[last][1]
            last += 1
        if first and gaps[first - 1][1] == start:
            first -= 1
            start = gaps[first][0]
        gaps[first:last] = [(start, stop)]

    def _candidates(self, size_bytes: int) -> Iterator[tuple[int, int]]:
        """Places to try, as (gap, start)."""
        return ((index, low) for index, (low, _) in enumerate(self._gaps))


class Ring(Pool):
    """Next fit, so that a new tile avoids the tiles that the hardware may still be using."""

    _cursor = 0

    def take(self, size_bytes: int) -> tuple[int, int]:
        start, self._cursor = super().take(size_bytes)
        return start, self._cursor

    def _candidates(self, size_bytes: int) -> Iterator[tuple[int, int]]:
        cursor, half = self._cursor, self._size_bytes // 2
        # A lone tile across the middle could leave its successor no room on either side.
        if self._gaps == [(0, self._size_bytes)] and size_bytes <= half < cursor + size_bytes:
            cursor = max(cursor, half)
        first = max(bisect_left(self._gaps, (cursor, 0)) - 1, 0)
        for index in range(first, len(self._gaps)):
            yield index, max(self._gaps[index][0], cursor)
        yield from super()._candidates(size_bytes)
