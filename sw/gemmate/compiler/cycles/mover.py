"""What load, weights and store share: an instruction's way through the cutter."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from gemmate_hw.spec.isa import Transfer
from gemmate_hw.spec.timing import CUTTER_CYCLES, CUTTER_RUNS

from .bursts import Burst, Cutter
from .events import Events, Log, Process

_HELD_INSTRUCTIONS = 4


class Mover:
    """Feeds each transfer's bursts to a subclass, which cuts them as it has room."""

    def __init__(self, events: Events, cutter: Cutter) -> None:
        self.retired = Log(events)
        self.free_from = 0
        self.bus_bytes: list[int] = []
        """Of each instruction."""
        self._cutter = cutter
        self._parts_cut = Log(events)
        self._part_runs: list[int] = []
        self._parts: deque[tuple[int, Transfer, Sequence[Burst], bool]] = deque()
        self._task: Transfer
        self._bursts: Sequence[Burst] = ()
        self._next = 0
        self._retires = False
        self._cut = 0
        """The cycle in which the latest burst's last piece left the cutter."""

    def run(self, task: Transfer, issued: int) -> Process:
        bus_bytes = runs = 0
        log = self._parts_cut
        for part in self._cutter.parts(task):
            if runs and len(log.cycles) < len(self._part_runs) - 1:
                yield log, len(self._part_runs) - 1
            bus_bytes += part.bus_bytes
            runs += part.runs
            self._parts.append((issued + CUTTER_CYCLES - 1, task, part.bursts, part.last))
            self._part_runs.append(part.runs)
            self._resume()
        self.bus_bytes.append(bus_bytes)

        # The next instruction enters once the runs that are left fit the cutter's registers.
        gone, held = len(self._part_runs), 0
        for part_runs in reversed(self._part_runs[-_HELD_INSTRUCTIONS + 1 :]):
            if held >= CUTTER_RUNS:
                break
            gone, held = gone - 1, held + part_runs
        if len(log.cycles) < gone:
            yield log, gone
        self.free_from = max(issued + runs, log.cycles[gone - 1] - CUTTER_CYCLES if gone else 0)

    def _resume(self) -> None:
        raise NotImplementedError

    def _next_part(self) -> bool:
        """Go on to a part that has bursts, if there is one."""
        if self._bursts:
            self._parts_cut.add(self._cut)
        self._bursts, self._next = (), 0
        while self._parts:
            after, self._task, self._bursts, self._retires = self._parts.popleft()
            self._cut = max(self._cut, after)
            if self._bursts:
                return True
            self._parts_cut.add(self._cut)
        return False
