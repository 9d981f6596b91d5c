"""The store stage, and the write half of its port."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from gemmate_hw.spec import timing
from gemmate_hw.spec.geometry import Geometry
from gemmate_hw.spec.memory import PORT_BURSTS, Memory

from .bursts import Cutter, Line
from .events import NEVER, Events
from .mover import Mover
from .rivals import Rival


class Store(Mover):
    """Gathers each burst whole, writes it, and retires in order on the responses."""

    def __init__(
        self, events: Events, geometry: Geometry, cutter: Cutter, memory: Memory, copies: Rival
    ) -> None:
        super().__init__(events, cutter, timing.writer_beats(geometry) + 1)  # One is on the pins.
        self.waiting_from = NEVER
        self.mark_cycles: list[int] = []
        self._copies = copies
        self._latency_cycles = memory.write_latency_cycles
        self._gathered = self._moved = self._answered = 0
        self._starts = deque([0] * PORT_BURSTS, PORT_BURSTS)
        self._free_slots = deque([0] * PORT_BURSTS)
        self._open: deque[tuple[int, Sequence[Line], bool, bool]] = deque()
        """Each burst's start and lines, and whether it retires and is marked."""
        self._line = 0

    def move_line(self, cycle: int) -> None:
        lines = self._open[0][1]
        beats = lines[self._line][0]
        self._line += 1
        self._moved = cycle + beats - 1
        self._left.append((beats, self._moved))
        self.waiting_from = cycle + beats
        if self._line == len(lines):
            self._line = 0
            self._answer(self._moved + self._latency_cycles)
            self._turn_to_next()
            self._resume()

    def _resume(self) -> None:
        """Start every burst for which the cycle of its slot and its room is known."""
        while self._free_slots and (self.position < len(self.bursts) or self._next_part()):
            beats, pieces, lines = self.bursts[self.position]
            gathered = max(self._gathered, self._starts[0]) + beats
            if lines:
                if (fits := self._reserve(beats)) is None:
                    return
                gathered = max(gathered, fits)
            unhindered = self._cut + pieces + timing.STORE_CYCLES + 1
            self._gathered = max(gathered, unhindered)
            backlog = timing.STORE_CYCLES * pieces // beats
            self._cut += pieces + max(gathered - unhindered - backlog, 0)
            if not lines:
                written = self._cut + timing.STORE_CYCLES - timing.LOAD_WRITE_CYCLES
                self._copies.add(written - pieces, written, beats)
            start = max(self._gathered + 1, self._starts[-1] + 1, self._free_slots.popleft())
            self._starts.append(start)
            retires = self._advance()
            self._open.append((start, lines, retires, self._task.mark))
            if len(self._open) == 1:
                self._turn_to_next()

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
