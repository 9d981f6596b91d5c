"""Skips the middle of huge transfers, at the pace that they have settled into."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from .arbiter import Arbiter
from .bursts import Burst
from .events import NEVER, Events
from .mover import Mover
from .reads import ReadPort
from .store import Store

_MEASURED_BURSTS = 1024
"""A pace is known to within about a burst in this many."""
_LIKENESS = 0.005
"""How far the skipped bursts' mean size may lie from that of the measured ones."""


class Cruise:
    """Watches for a long time in which the same transfers run, and nothing else happens."""

    def __init__(
        self,
        events: Events,
        movers: Sequence[Mover],
        ports: Sequence[ReadPort],
        arbiters: Sequence[Arbiter],
    ) -> None:
        self._events, self._movers, self._ports, self._arbiters = events, movers, ports, arbiters
        self._positions = self._first_positions = dict.fromkeys(movers, 0)
        self._scene: tuple[int, list[Mover]] | None = None
        self._first_cycle = 0

    def __call__(self) -> int:
        """Call it now and then. Gives the cycles that it has skipped."""
        before, self._positions = self._positions, {mover: mover.position for mover in self._movers}
        running = [mover for mover in self._movers if mover.position != before[mover]]
        if self._scene != (scene := (self._events.logged, running)):
            self._scene, self._first_cycle = scene, self._events.now
            self._first_positions = self._positions
            return 0
        measured = {mover: mover.position - self._first_positions[mover] for mover in running}
        if min(measured.values(), default=0) < _MEASURED_BURSTS:
            return 0
        self._scene = None
        return self._skip(measured, self._events.now - self._first_cycle)

    def _skip(self, measured: dict[Mover, int], elapsed: int) -> int:
        ports = [port for port in self._ports if not measured.keys().isdisjoint(port.clients)]
        masters = {*measured, *ports}
        arbiters = [x for x in self._arbiters if not masters.isdisjoint(x.masters)]
        busy: list[ReadPort | Arbiter] = [*ports, *arbiters]
        cycles = min(
            self._next_change(measured, busy) - self._events.now,
            *(mover.plain_bursts() * elapsed // count for mover, count in measured.items()),
        )
        skipped = {mover: round(count * cycles / elapsed) for mover, count in measured.items()}
        if min(skipped.values()) < _MEASURED_BURSTS:
            return 0
        for mover, count in skipped.items():
            at = mover.position
            if not _alike(mover.bursts[at - measured[mover] : at], mover.bursts[at : at + count]):
                return 0
        self._events.now += cycles
        for mover, count in skipped.items():
            mover.position += count
            mover.delay(cycles)
        for part in busy:
            part.delay(cycles)
        for part in busy:
            part.arbitrate()
        return cycles

    def _next_change(self, running: dict[Mover, int], busy: list[ReadPort | Arbiter]) -> int:
        """The first cycle at which something that now rests is due to start."""
        own = [part.arbitrate for part in busy]
        stores = [x for x in self._movers if isinstance(x, Store) and x not in running]
        return min(
            NEVER,
            *(min(store.waiting_from, store.offered_from) for store in stores),
            *(cycle for cycle, _, action in self._events.alarms if action not in own),
            *(port.next_read(besides=running) for port in self._ports),
        )


def _alike(first: Sequence[Burst], second: Sequence[Burst]) -> bool:
    def means(bursts: Sequence[Burst]) -> tuple[float, float]:
        pieces, lines = map(itemgetter(1), bursts), map(len, map(itemgetter(2), bursts))
        return sum(pieces) / len(bursts), sum(lines) / len(bursts)

    return all(
        abs(a - b) <= _LIKENESS * a for a, b in zip(means(first), means(second), strict=True)
    )
