"""The load and weights stages."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence

from gemmate_hw.spec import timing
from gemmate_hw.spec.geometry import Buffer, Geometry

from .bursts import Cutter, Line
from .events import NEVER, Events
from .mover import Mover
from .reads import ReadPort
from .rivals import Rival


class Load(Mover):
    """Asks for bursts while its queue of pieces has room, and writes one piece a cycle."""

    def __init__(
        self,
        events: Events,
        geometry: Geometry,
        cutter: Cutter,
        port: ReadPort,
        rivals: Mapping[Buffer, Rival],
    ) -> None:
        super().__init__(events, cutter)
        self.asking_from = NEVER
        self._port, self._rivals = port, rivals
        depth = timing.pieces_ahead(geometry)
        self._queue_cycles = timing.queue_cycles(depth)
        self._lines: Sequence[Line] = ()
        self._accepted = self._accepted_before = self._written = 0
        self._queued: deque[tuple[int, Rival | None, bool, int | None]] = deque()
        """Each burst's pieces, its rival and whether it retires; for a fill, when it can start."""
        self._room = timing.queue_items(depth)
        self._left: deque[tuple[int, int]] = deque()
        """The pieces and the last cycle of written lines, which ``_room`` does not count yet."""
        self._freed = 0

    def accept(self, cycle: int) -> Sequence[Line]:
        lines = self._lines
        self._accepted_before, self._accepted = self._accepted, cycle
        self.asking_from = NEVER
        self._ask()
        return lines

    def take(self, cycle: int, pieces: int, last: bool) -> int:
        _, rival, retires, fill = self._queued[0]
        if fill is not None:
            self._fill()
            return self.take(cycle, pieces, last)
        if cycle < self._written:
            cycle = self._written
        cycle = rival.finish(cycle, pieces) if rival and rival.spans else cycle + pieces
        self._written = cycle
        self._left.append((pieces, cycle))
        if last:
            self._close(retires)
        if self.asking_from == NEVER:
            self._ask()
        return cycle

    def _resume(self) -> None:
        if self.asking_from == NEVER:
            self._ask()
            self._port.arbitrate()

    def _ask(self) -> None:
        """Cut the next burst, if the cycle at which there is room for it is known."""
        while self.position < len(self.bursts) or self._next_part():
            _, pieces, lines = self.bursts[self.position]
            # The cutter stops while two bursts wait for the port.
            start = self._cut if self._cut > self._accepted_before else self._accepted_before
            self._cut = start + pieces
            if lines:
                while self._room < pieces:
                    if not self._left:
                        self._cut = start
                        return
                    freed_pieces, self._freed = self._left.popleft()
                    self._room += freed_pieces
                self._cut = max(self._cut, self._freed - (self._room - pieces) + 1)
            self._room -= pieces
            retires = self._advance()
            rival = self._rivals.get(self._task.buffer)
            if lines:
                self._queued.append((pieces, rival, retires, None))
                self._lines, self.asking_from = lines, self._cut + 1
                return
            self._queued.append((pieces, rival, retires, start + self._queue_cycles))
            if len(self._queued) == 1:
                self._await_fill()

    def _close(self, retires: bool) -> None:
        self._queued.popleft()
        if retires:
            self.retired.add(self._written + timing.LOAD_WRITE_CYCLES + 1)
        if self._queued:
            self._await_fill()

    def _await_fill(self) -> None:
        """A fill is timed only as it starts, when the most is known of its rival."""
        head = self._queued[0]
        if head[-1] is not None:

            def start() -> None:
                if self._queued and self._queued[0] is head:
                    self._fill()
                    self._resume()

            self._events.at(max(head[-1], self._written), start)

    def _fill(self) -> None:
        pieces, rival, retires, after = self._queued[0]
        after = max(after or 0, self._written)
        self._written = rival.finish(after, pieces) if rival else after + pieces
        self._left.append((pieces, self._written))
        self._close(retires)
