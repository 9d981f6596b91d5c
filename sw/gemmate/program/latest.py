"""Which task last touched each part of a space."""

from __future__ import annotations

from bisect import bisect_left, bisect_right


class Latest:
    """Disjoint intervals, each with the position of the latest task that touched it."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._positions: list[int] = []

    def put(self, start: int, stop: int, position: int) -> None:
        first, last = self._overlapping(start, stop)
        pieces = [(start, stop, position)]
        if first < last and self._starts[first] < start:
            pieces.insert(0, (self._starts[first], start, self._positions[first]))
        if first < last and self._stops[last - 1] > stop:
            pieces.append((stop, self._stops[last - 1], self._positions[last - 1]))
        span = slice(first, last)
        self._starts[span], self._stops[span], self._positions[span] = zip(*pieces, strict=True)

    def take(self, start: int, stop: int) -> int | None:
        """The latest position in a range. The asker will wait for it, so the range is forgotten."""
        span = slice(*self._overlapping(start, stop))
        latest = max(self._positions[span], default=None)
        del self._starts[span], self._stops[span], self._positions[span]
        return latest

    def _overlapping(self, start: int, stop: int) -> tuple[int, int]:
        return bisect_right(self._stops, start), bisect_left(self._starts, stop)
