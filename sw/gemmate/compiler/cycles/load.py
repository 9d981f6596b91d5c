"""The load and weights stages."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

from gemmate_hw.spec import timing
from gemmate_hw.spec.geometry import Buffer, Geometry

from .bursts import Cutter
from .events import Events, delay_all
from .mover import Mover
from .reads import ReadPort, Requests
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
        depth = timing.pieces_ahead(geometry)
        super().__init__(events, cutter, timing.queue_items(depth))
        self.requests: Requests = deque()
        self._port, self._rivals = port, rivals
        self._queue_cycles = timing.queue_cycles(depth)
        self._skid_free = deque([0] * timing.SKID_ITEMS)
        """The cycle after which each known place for a request is free."""
        self._queued: deque[tuple[Rival | None, bool, int, int]] = deque()
        """Each burst's rival and whether it retires; for a fill, its pieces and their arrival."""
        self._written = 0

    def accepted(self, cycle: int) -> None:
        self._skid_free.append(cycle)
        self._ask()

    def take(self, cycle: int, pieces: int, last: bool) -> int:
        while self._queued[0][2]:
            self._fill()
        return self._write(cycle, pieces, last)

    @property
    def rival(self) -> Rival | None:
        """Of the burst that it takes next."""
        return next(rival for rival, _, fills, _ in self._queued if not fills)

    def plain_bursts(self) -> int:
        rival = self._rivals.get(self._task.buffer)
        return 0 if rival and rival.spans else super().plain_bursts()

    def delay(self, cycles: int) -> None:
        super().delay(cycles)
        self._written += cycles
        delay_all(self.requests, cycles)
        delay_all(self._skid_free, cycles)

    def _write(self, cycle: int, pieces: int, last: bool) -> int:
        rival, retires, _, _ = self._queued[0]
        if cycle < self._written:
            cycle = self._written
        cycle = rival.finish(cycle, pieces) if rival else cycle + pieces
        self._written = cycle
        self._left.append((cycle, pieces))
        if last:
            self._queued.popleft()
            if retires:
                self.retired.add(cycle + timing.LOAD_WRITE_CYCLES + 1)
            if self._queued and self._queued[0][2]:
                self._await_fill()
        if self._skid_free:
            self._ask()
        return cycle

    def _resume(self) -> None:
        self._ask()
        self._port.arbitrate()

    def _ask(self) -> None:
        """Cut every burst for which the cycle of its room is known."""
        while self._skid_free and (self.position < len(self.bursts) or self._next_part()):
            _, pieces, lines = self.bursts[self.position]
            start, rival = max(self._cut, self._skid_free[0]), self._rivals.get(self._task.buffer)
            if lines:
                if (fits := self._reserve(pieces)) is None:
                    return
                self._skid_free.popleft()
                self._cut = max(start + pieces, fits)
                self.requests.append((self._cut + 1, lines))
                self._queued.append((rival, self._advance(), 0, 0))
            else:
                self._room -= pieces  # It may overflow the queue, which holds up the next burst.
                self._cut = start + pieces
                self._queued.append((rival, self._advance(), pieces, start + self._queue_cycles))
                if len(self._queued) == 1:
                    self._await_fill()

    def _await_fill(self) -> None:
        """A fill is timed only as it starts, when the most is known of its rival."""
        head = self._queued[0]

        def start() -> None:
            if self._queued and self._queued[0] is head:
                self._fill()
                self._port.arbitrate()

        self._events.at(max(head[3], self._written), start)

    def _fill(self) -> None:
        _, _, pieces, after = self._queued[0]
        self._write(after, pieces, last=True)
