"""The store stage, and the write half of its port."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from gemmate_hw.spec import timing
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.memory import PORT_BURSTS, Memory

from .bursts import Cutter, Line
from .events import NEVER, Events, delay_all
from .mover import Mover
from .rivals import Rival

Whole: TypeAlias = tuple[int, Sequence[Line], bool, bool]
"""When it entered its queue, its lines, and whether it retires and is marked."""


class Store(Mover):
    """Gathers each burst whole, writes it, and retires in order on the responses."""

    def __init__(
        self, events: Events, geometry: Geometry, cutter: Cutter, memory: Memory, copies: Rival
    ) -> None:
        super().__init__(events, cutter, timing.writer_beats(geometry) + 1)  # One is on the pins.
        self.waiting_from = NEVER
        self.offered_from = NEVER
        """Only on a shared port does an address have to wait."""
        self.mark_cycles: list[int] = []
        self._copies = copies
        self._latency_cycles = memory.write_latency_cycles
        self._gathered = self._started = self._moved = self._answered = 0
        # A burst is whole before it starts, and open until its response. Each state has a queue.
        self._whole: deque[Whole] = deque()
        self._open: deque[Whole] = deque()
        self._free_places, self._free_slots = deque([0] * PORT_BURSTS), deque([0] * PORT_BURSTS)
        self._line = 0

    def move_line(self, cycle: int) -> None:
        lines = self._open[0][1]
        beats = lines[self._line][0]
        self._line += 1
        self._moved = cycle + beats - 1
        self._left.append((self._moved, beats))
        self.waiting_from = cycle + beats
        if self._line == len(lines):
            self._line = 0
            self._answer(self._moved + self._latency_cycles)
            self._turn_to_next()
            self._resume()

    def delay(self, cycles: int) -> None:
        super().delay(cycles)
        if self.waiting_from < NEVER:
            self.waiting_from += cycles
        if self.offered_from < NEVER:
            self.offered_from += cycles
        self._gathered += cycles
        self._started += cycles
        self._moved += cycles
        self._answered += cycles
        for times in (self._whole, self._free_places, self._open, self._free_slots):
            delay_all(times, cycles)

    def _resume(self) -> None:
        """Gather and start every burst for which the cycle of its room is known."""
        while True:
            if self._whole and self._free_slots and self.offered_from == NEVER:
                gathered, lines, retires, marked = self._whole.popleft()
                self._started = max(gathered + 1, self._started + 1, self._free_slots.popleft())
                self._free_places.append(self._started)
                self._start((self._started, lines, retires, marked))
            elif not (self._free_places and self._gather()):
                return

    def _start(self, burst: Whole) -> None:
        self._open.append(burst)
        if len(self._open) == 1:
            self._turn_to_next()

    def _gather(self) -> bool:
        if self.position == len(self.bursts) and not self._next_part():
            return False
        beats, pieces, lines = self.bursts[self.position]
        # A copy's beats take no room, but do not pass a full queue.
        if (fits := self._reserve(beats if lines else 1)) is None:
            return False
        if not lines:
            self._room += 1
            fits += beats - 1
        hindered = max(max(self._gathered, self._free_places.popleft()) + beats, fits)
        unhindered = self._cut + pieces + timing.STORE_CYCLES + 1
        self._gathered = max(hindered, unhindered)
        backlog = timing.STORE_CYCLES * pieces // beats
        self._cut += pieces + max(hindered - unhindered - backlog, 0)
        if not lines:
            written = self._cut + timing.STORE_CYCLES - timing.LOAD_WRITE_CYCLES
            self._copies.add(written - pieces, written, beats)
        self._whole.append((self._gathered, lines, self._advance(), self._task.mark))
        return True

    def _turn_to_next(self) -> None:
        while self._open:
            start, lines, _, _ = self._open[0]
            if lines:
                self.waiting_from = max(start + 2, self._moved + 1)  # Its address goes first.
                return
            self._answer(start + 1)
        self.waiting_from = NEVER

    def _answer(self, cycle: int) -> None:
        _, _, retires, marked = self._open.popleft()
        self._answered = cycle = max(cycle, self._answered + 1)
        self._free_slots.append(cycle + 1)
        if retires:
            self.retired.add(cycle + 2)
            if marked:
                self.mark_cycles.append(cycle)
