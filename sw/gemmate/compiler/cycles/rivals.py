"""Writers that go ahead of a load at a buffer's one write port."""

from __future__ import annotations

from collections import deque


class Rival:
    """Spans of cycles, over each of which some writes are evenly spread."""

    def __init__(self) -> None:
        self.spans: deque[tuple[int, int, int]] = deque()
        self._timed = 0
        """The last cycle that a load has been given."""

    def add(self, after: int, until: int, writes: int) -> None:
        """Writes in cycles that a load already has are put off, so that they still cost it."""
        start = max(after, self._timed, self.spans[-1][1] if self.spans else 0)
        self.spans.append((start, start + until - after, writes))

    def finish(self, after: int, pieces: int) -> int:
        """The cycle of the last of some pieces that take every free cycle past ``after``."""
        self._timed = self._share(after, pieces) if self.spans else after + pieces
        return self._timed

    def writes_before(self, cycle: int, pieces: int) -> int:
        """Those between the last of a load's pieces, in ``cycle``, and one so many earlier."""
        for start, stop, writes in self.spans:
            if start < cycle <= stop:
                return round(pieces * writes / max(stop - start - writes, 1))
        return 0

    def _share(self, after: int, pieces: int) -> int:
        while self.spans and self.spans[0][1] <= after:
            self.spans.popleft()
        cycle = after
        for start, stop, writes in self.spans:
            if cycle + pieces <= start:
                break
            pieces -= max(start - cycle, 0)
            cycle = max(start, cycle)
            length, free = stop - start, stop - start - writes
            # Count in free cycles since the span's start, so that no rounding builds up.
            wanted = (cycle - start) * free // length + pieces
            if wanted <= free:
                return start - -wanted * length // free
            cycle, pieces = stop, wanted - free
        return cycle + pieces
