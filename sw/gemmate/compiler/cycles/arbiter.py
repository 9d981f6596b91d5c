"""A port that several cores share."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from gemmate_hw.spec.memory import PORT_BURSTS, Memory
from gemmate_hw.spec.timing import ARBITER_CYCLES, CUTTER_CYCLES, STORE_CYCLES

from .bursts import Line
from .events import NEVER, Events, delay_all
from .load import Load
from .reads import Client, ReadPort
from .store import Store, Whole


class Master(Protocol):
    """A core's reads or its writes. Behind an arbiter, they are no direction of their own."""

    waiting_from: int
    offered_from: int
    """The cycle from which its next burst's address is on offer, if that is known yet."""

    def granted(self, cycle: int) -> None:
        """The arbiter has taken that address."""

    def move_line(self, cycle: int) -> None: ...


class Arbiter:
    """One direction of the port. It takes its masters' bursts in turn, and moves them in order."""

    def __init__(self, events: Events) -> None:
        self.masters: list[Master] = []
        self.waiting_from = NEVER
        self.freed = 0
        """The cycle from which the latest burst's slot is free."""
        self._events = events
        self._open: deque[Master] = deque()
        self._free_slots = deque([0] * PORT_BURSTS)
        self._granted = self._moved = 0
        self._alarm = NEVER

    def add(self, master: Master) -> None:
        """The first one has the last turn."""
        self.masters.insert(len(self.masters) - 1, master)

    def arbitrate(self) -> None:
        """Take every burst that no later one can overtake."""
        slots, masters = self._free_slots, self.masters
        while slots:
            free, cycle = max(slots[0], self._granted + 1), NEVER
            for master in masters:
                if (offered := max(master.offered_from, free)) < cycle:
                    cycle, chosen = offered, master
            if cycle > self._events.now + CUTTER_CYCLES:
                if cycle not in (self._alarm, NEVER):
                    self._alarm = cycle
                    self._events.at(cycle - CUTTER_CYCLES, self.arbitrate)
                break
            while masters[-1] is not chosen:
                masters.append(masters.pop(0))
            slots.popleft()
            self._granted = cycle
            self._open.append(chosen)
            chosen.granted(cycle)
        if self._open:
            self.waiting_from = max(self._open[0].waiting_from, self._moved + 1)

    def move_line(self, cycle: int) -> None:
        self._open[0].move_line(cycle)
        self.arbitrate()

    def finish(self, moved: int, freed: int) -> None:
        """The oldest burst's last beat has moved, and its slot is free from ``freed``."""
        self._open.popleft()
        self._free_slots.append(freed)
        self._moved, self.freed, self.waiting_from = moved, freed, NEVER

    def delay(self, cycles: int) -> None:
        """Put off all that is under way."""
        self._granted += cycles
        self._moved += cycles
        self.freed += cycles
        delay_all(self._free_slots, cycles)


class SharedReads(ReadPort):
    """One core's reads. It takes a client's burst only as the arbiter takes the one before."""

    def __init__(self, events: Events, memory: Memory, arbiter: Arbiter) -> None:
        super().__init__(events, memory)
        self._arbiter = arbiter
        self._offer: tuple[Client, Sequence[Line]]
        arbiter.add(self)

    def arbitrate(self) -> None:
        super().arbitrate()
        self._arbiter.arbitrate()

    def granted(self, cycle: int) -> None:
        self.offered_from, self._accepted = NEVER, cycle - 1
        super()._send(self._accepted + ARBITER_CYCLES, *self._offer)
        super().arbitrate()

    def move_line(self, cycle: int) -> None:
        _, client, lines = self._open[0]
        beats, _, last_two, _ = lines[self._line]
        rival = client.rival if isinstance(client, Load) else None
        super().move_line(cycle)
        moved = self.waiting_from - 1 if self._line else self._moved
        if rival and beats > 2:  # While it holds up the beats in the skid, the port goes on.
            moved = max(moved - rival.writes_before(self._taken, last_two), cycle + beats - 1)
        if self._line:
            self.waiting_from = moved + 1
        else:
            self._arbiter.finish(moved, moved + 1)

    def next_read(self, *, besides: Any) -> int:
        waits = self.offered_from < NEVER and self._offer[0] not in besides
        return min(self.offered_from if waits else NEVER, super().next_read(besides=besides))

    def _send(self, cycle: int, client: Client, lines: Sequence[Line]) -> None:
        self.offered_from, self._offer = cycle + 1, (client, lines)


class SharedStore(Store):
    """One core's writes. It starts a burst only as the arbiter takes the one before."""

    def __init__(self, *parts: Any, arbiter: Arbiter) -> None:
        super().__init__(*parts)
        self._arbiter = arbiter
        self._offer: Whole
        arbiter.add(self)

    def granted(self, cycle: int) -> None:
        self.offered_from, self._started = NEVER, cycle - 1
        super()._start((self._started, *self._offer[1:]))
        super()._resume()

    def _resume(self) -> None:
        super()._resume()
        self._arbiter.arbitrate()

    def _reserve(self, items: int) -> int | None:
        """A stage that has stood still runs dry as it restarts, which can cost it a turn."""
        if self._room + sum(freed for _, freed in self._left) < items:
            return None
        beats, pieces, _ = self.bursts[self.position]
        queued, refilled = STORE_CYCLES + STORE_CYCLES * beats // pieces, 0
        if (unmade := items - self._room - queued) > 0:
            moved, freed = self._left[0]
            resumed = moved - freed + 2
            if resumed >= self._gathered + (self._room + queued) * pieces // beats:
                refilled = resumed + queued + 1 + unmade * pieces // beats
        return max(super()._reserve(items) or 0, refilled)

    def _start(self, burst: Whole) -> None:
        if burst[1]:
            self.offered_from, self._offer = burst[0] + 1, burst
        else:
            super()._start(burst)

    def _answer(self, cycle: int) -> None:
        if not self._open[0][1]:
            return super()._answer(cycle)
        super()._answer(max(cycle, self._arbiter.freed))  # The port's responses are in order.
        return self._arbiter.finish(self._moved, self._answered + 1)
