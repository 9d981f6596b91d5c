"""Fetch's port, at its worst."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmate_hw.spec.memory import PORT_BURSTS

from ..events import Events
from ..fetch import Fetch
from .burden import Burdens
from .movers import Mover


class FetchPort:
    """Serves each of fetch's bursts as if every other stage were busy."""

    def __init__(self, events: Events, burdens: Burdens, movers: Sequence[Mover]) -> None:
        self.fetch = Fetch(events, burdens.geometry, self)
        self._burdens, self._free = burdens, 0.0
        own, busy = burdens.direction, [x for x in movers if x.lines[-1]]
        sharers = [mover for mover in busy if mover.direction == own]
        self._sharers = len(sharers)
        others = {x.direction for x in busy} - {own} - burdens.crowd.directions
        self._turns_cycles = burdens.turn_cycles * len(others)
        self._other_cycles = max((x.longest_burst_cycles for x in sharers), default=0)
        self._other_cycles += self._turns_cycles * burdens.burst_lines
        self.charge_cycles: float = sum(mover.fills[-1] for mover in sharers)
        """What fills cost its bursts, and its bursts the transfers. Each can count only once."""
        self.lines, self.held_cycles = 0, 0.0

    def arbitrate(self) -> None:
        asked, lines = self.fetch.requests.popleft()
        burdens, trip = self._burdens, self._burdens.trip_cycles(0)
        steps = [burdens.line_cycles(beats) + self._turns_cycles for beats, *_ in lines]
        held = max(sum(steps), trip / (PORT_BURSTS - 1))
        held += burdens.crowd.sharers * burdens.shared_burst_cycles
        self.lines += len(lines)
        self.held_cycles += held
        self.charge_cycles += held if self._sharers else burdens.turn_cycles * len(lines)
        other = self._other_cycles
        ahead = PORT_BURSTS * max(other, held) if self._sharers else 0
        ahead += burdens.ahead_cycles
        cycle = max(asked + trip + ahead, self._free) + self._sharers * other + held - sum(steps)
        for step, (beats, *_) in zip(steps, lines, strict=True):
            cycle += step
            self.fetch.take(math.ceil(cycle), beats, False)
        self._free = cycle
