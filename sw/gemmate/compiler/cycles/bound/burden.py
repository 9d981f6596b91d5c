"""The longest that a transfer can take with its core to itself, and what it can cost the others."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from gemmate_hw.spec import timing
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.memory import LINE_BYTES, PORT_BURSTS, Memory

from ..bursts import Burst
from .crowd import Crowd, Tally, Users, direction

_HANDOVER_CYCLES = 8
"""Covers the registers between any two parts of a stage, or between a stage and its port."""


class Burden(NamedTuple):
    lead_cycles: float
    """The way out of its queue, to the memory and back."""
    body_cycles: float
    """For which it can hold its port."""
    longest_burst_cycles: float
    bursts: int
    lines: int

    @property
    def cycles(self) -> float:
        return self.lead_cycles + self.body_cycles


class Burdens:
    """Of one stage of a core. The host and the other ``users`` want all that they can get."""

    def __init__(
        self, geometry: Geometry, memory: Memory, users: Users, core: int, stage: Stage
    ) -> None:
        self.geometry, self.direction = geometry, direction(geometry, core, stage)
        self.pieces_ahead = timing.pieces_ahead(geometry)
        self.burst_lines = -(-geometry.burst_bytes // LINE_BYTES)
        loses_credit = memory.credit_bytes < LINE_BYTES + memory.bytes_per_cycle
        self.turn_cycles = math.ceil(memory.line_cycles) if loses_credit else memory.line_cycles
        """What one line of another's delays a line that waits."""
        self.crowd = crowd = Crowd(geometry, users, core, stage)
        self._writes = writes = stage is Stage.STORE
        self._round_cycles = self.turn_cycles * (1 + len(crowd.directions))
        self._latency = memory.write_latency_cycles if writes else memory.read_latency_cycles
        self._known: dict[Tally, Burden] = {}

        self.shared_burst_cycles = self.ahead_cycles = 0.0
        """For which a burst of another core can hold the port, and all that can be ahead of one."""
        if crowd.sharers:
            least = self.trip_cycles(0) / (PORT_BURSTS - 1)
            self.shared_burst_cycles = max(least, *map(self._moving_cycles, crowd.bursts))
            self.ahead_cycles = (PORT_BURSTS + crowd.sharers) * self.shared_burst_cycles

    def line_cycles(self, moving_cycles: int) -> float:
        """The others have a round between any two lines, or spend the credit as this one moves."""
        others = self._round_cycles
        return max(self.turn_cycles + others, moving_cycles + math.ceil(others) + 1)

    def trip_cycles(self, pieces: int) -> float:
        """All of a burst's time but its lines': it is cut, and sits out the latency."""
        return pieces + self._latency + self._round_cycles + _HANDOVER_CYCLES

    def of(self, kinds: Tally, queue_cycles: int) -> Burden:
        """A transfer that takes so long to leave its queue."""
        if (known := self._known.get(kinds)) is None:
            known = self._known[kinds] = self._of(kinds)
        lead = queue_cycles + timing.CUTTER_CYCLES + 2 * _HANDOVER_CYCLES
        return Burden(lead + known.lead_cycles, *known[1:])

    def _moving_cycles(self, burst: Burst) -> float:
        return sum(self.line_cycles(line[0] if self._writes else line[1]) for line in burst[2])

    def _of(self, kinds: Tally) -> Burden:
        if not any(lines for (_, _, lines), _ in kinds):
            return Burden(0, sum((pieces + 1) * count for (_, pieces, _), count in kinds), 0, 0, 0)

        writes, most_pieces = self._writes, max(pieces for (_, pieces, _), _ in kinds)
        trip = self.trip_cycles(most_pieces)
        # A burst's trip hides behind the others that can be open with it.
        window = min(PORT_BURSTS, PORT_BURSTS if writes else self.pieces_ahead // most_pieces)
        least = trip / max(window - 1, 1)
        if writes:  # One is gathered while one other moves.
            least = max(least, most_pieces + _HANDOVER_CYCLES)
        shared = self._shared_cycles(kinds, window, most_pieces)
        costs = {}
        for kind, _ in kinds:
            cycles = self._moving_cycles(kind)
            costs[kind] = (max(cycles, least) if window > 1 else cycles + trip) + shared
        return Burden(
            lead_cycles=trip + self.ahead_cycles,
            body_cycles=sum(costs[kind] * count for kind, count in kinds),
            longest_burst_cycles=max(costs.values()),
            bursts=sum(count for _, count in kinds),
            lines=sum(len(lines) * count for (_, _, lines), count in kinds),
        )

    def _shared_cycles(self, kinds: Tally, window: int, most_pieces: int) -> float:
        """Other cores have a burst for each of these, or fill the port while too few are open."""
        if not self.crowd.sharers:
            return 0
        if self._writes:
            most_beats = max(beats for (beats, _, _), _ in kinds)
            window = min(window, timing.writer_beats(self.geometry) // most_beats)
        refill = self.ahead_cycles + most_pieces + _HANDOVER_CYCLES
        return max(self.crowd.sharers * self.shared_burst_cycles, refill / window)


def totals(values: Iterable[Any]) -> list[Any]:
    """Of the first 0, 1, 2 and so on."""
    return list(accumulate(values, initial=0))
