"""What load, weights and store share: an instruction's way through the cutter."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from gemmate_hw.spec.isa import Transfer
from gemmate_hw.spec.timing import CUTTER_CYCLES, CUTTER_RUNS

from .bursts import Burst, Cutter, Part
from .events import Events, Log, Process, delay_all


class Mover:
    """Feeds each transfer's bursts to a subclass, which cuts them as it has room."""

    def __init__(self, events: Events, cutter: Cutter, room: int) -> None:
        self.retired, self.freed = Log(events), Log(events)
        self.bus_bytes: list[int] = []
        """Of each instruction."""
        self.bursts: Sequence[Burst] = ()
        """Those of the part that is being cut."""
        self.position = 0
        self._events, self._cutter = events, cutter
        self._parts: deque[tuple[int, Transfer, Part]] = deque()
        self._task: Transfer
        self._last_part = False
        self._cut = 0
        """The cycle in which the latest burst's last piece left the cutter."""
        self._runs_cut = Log(events)
        self._runs_fed = 0
        self._run_ends: deque[tuple[int, int]] = deque()
        self._room, self._room_from = room, 0
        """Free places in the queue behind the cutter, and the cycle in which the last was freed."""
        self._left: deque[tuple[int, int]] = deque()
        """When further places were freed, and how many."""

    def issue(self, task: Transfer, cycle: int) -> None:
        self._events.awake.append(self._feed(task, cycle))

    def plain_bursts(self) -> int:
        """The bursts from ``position`` on that nothing waits for, and nothing but the bus slows."""
        return self._run_ends[0][0] - self.position - 1

    def delay(self, cycles: int) -> None:
        """Put off all that is under way."""
        self._cut += cycles
        self._room_from += cycles
        delay_all(self._left, cycles)

    def _feed(self, task: Transfer, issued: int) -> Process:
        bus_bytes = 0
        for part in self._cutter.parts(task):
            bus_bytes += part.bus_bytes
            self._parts.append((issued + CUTTER_CYCLES - 1, task, part))
            self._runs_fed += len(part.run_ends)
            self._resume()
            # The next instruction enters once the runs that are left fit the cutter.
            gone = self._runs_fed - CUTTER_RUNS
            if len(self._runs_cut.cycles) < gone:
                yield self._runs_cut, gone
        self.bus_bytes.append(bus_bytes)
        fitted = self._runs_cut.cycles[gone - 1] if gone > 0 else 0
        self.freed.add(max(issued + math.prod(task.counts), fitted))

    def _resume(self) -> None:
        raise NotImplementedError

    def _next_part(self) -> bool:
        if not self._parts:
            return False
        after, self._task, part = self._parts.popleft()
        self.bursts, self.position, self._last_part = part.bursts, 0, part.last
        self._run_ends.extend(part.run_ends)
        self._cut = max(self._cut, after)
        return True

    def _reserve(self, items: int) -> int | None:
        """The first cycle in which the last of some items fits the queue, if that is known yet."""
        while self._room < items:
            if not self._left:
                return None
            self._room_from, freed = self._left.popleft()
            self._room += freed
        self._room -= items
        return self._room_from - self._room + 1

    def _advance(self) -> bool:
        """Go past the burst that has just been cut, and say whether its instruction ends."""
        self.position += 1
        while self._run_ends[0][0] == self.position:
            self._runs_cut.add(self._cut - self._run_ends.popleft()[1])
            if not self._run_ends:
                return self._last_part
        return False
