"""Load, weights and store, at their worst."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import Transfer
from gemmate_hw.spec.memory import PORT_BURSTS
from gemmate_hw.spec.timing import queue_cycles

from ..events import Events, Log, Process
from ..queues import InstructionQueue, Unit
from .burden import Burdens, totals
from .crowd import Tally
from .overlaps import Overlaps

_Others: TypeAlias = Mapping["Mover", tuple[int, int]]
"""How many of each one's transfers are earlier in the stream, and how many need not wait."""


class Mover:
    """Takes its transfers one at a time. Two arguments bound each one's end; the lower holds."""

    def __init__(
        self,
        events: Events,
        stage: Stage,
        queue: InstructionQueue,
        burdens: Burdens,
        overlaps: Overlaps,
        tallies: Sequence[Tally],
        units: Mapping[Stage, Unit],
    ) -> None:
        self.retired = self.freed = Log(events)
        self.direction = burdens.direction
        self.burdens = own = [
            burdens.of(kinds, overlaps.leaving_cycles(stage, index))
            for index, kinds in enumerate(tallies)
        ]
        self.longest_burst_cycles = max((x.longest_burst_cycles for x in own), default=0)
        self.lines = totals(x.lines for x in own)
        self.fills = totals(0 if x.lines else min(x.body_cycles, burdens.pieces_ahead) for x in own)
        """A burst that comes back before the fill ahead of it has ended holds the port."""
        self.held = totals(x.body_cycles if x.lines else 0 for x in own)
        self._work = [0 if stage is Stage.STORE and not x.lines else x.cycles for x in own]
        """A copy is in nobody's way. It only puts off the stores behind it."""
        self._total_work = totals(self._work)
        self._ready: list[int] = []
        """The cycle from which each transfer waits for nothing but those before it."""
        self._backlog_end = 0.0
        self._in_backlog: Counter[Mover] = Counter()
        self._events, self._stage, self._queue = events, stage, queue
        self._burdens, self._overlaps, self._units = burdens, overlaps, units

    def issue(self, task: Transfer, cycle: int) -> None:
        index = len(self._ready)
        entered = self._queue.entered.cycles[len(self._queue.left.cycles) - 1]
        waits = [entered + queue_cycles(QUEUE_WORDS), *self._ready[-1:]]
        for stage, unit in self._units.items():
            if awaited := self._overlaps.beside(self._stage, index, stage).start:
                waits.append(unit.retired.cycles[awaited - 1])
        for token in self._overlaps.peer_tokens[self._stage].get(index, ()):
            if token.count:
                retired = self._queue.peers[token.peer][token.other].retired
                waits.append(retired.cycles[token.count - 1])
        if index and not self._work[index - 1]:
            waits.append(self.retired.cycles[-1])
        self._ready.append(max(waits))
        self._events.awake.append(self._run(index, cycle))

    def _run(self, index: int, start: int) -> Process:
        others = {}
        for stage, other in self._units.items():
            if isinstance(other, Mover) and other is not self:
                earlier = self._overlaps.earlier(self._stage, index, stage)
                if len(other.retired.cycles) < earlier:
                    yield other.retired, earlier
                others[other] = earlier, self._overlaps.beside(self._stage, index, stage).stop
        end = self._end_by_turns(index, start, others)
        if self._work[index]:
            end = min(end, self._end_by_backlog(index, others))
        self.retired.add(max([math.ceil(end), *self.retired.cycles[-1:]]))

    def _end_by_turns(self, index: int, start: int, others: _Others) -> float:
        """Each of its bursts and lines waits for the others' to have their turns."""
        own = self.burdens[index]
        cycles, lines = own.cycles, Counter({self.direction: own.lines})
        for other, (earlier, stop) in others.items() if own.lines else ():
            # What ends by `start` at the latest cannot delay this one past then.
            first = bisect_right(other.retired.cycles, start, hi=earlier)
            stop = max(stop, first)
            others_lines = other.lines[stop] - other.lines[first]
            if other.direction == self.direction:  # Its bursts stand in line with these.
                bursts = own.bursts * (PORT_BURSTS + 1)
                others_lines = min(others_lines, bursts * self._burdens.burst_lines)
                held = other.held[stop] - other.held[first]
                cycles += min(held, bursts * other.longest_burst_cycles)
                fills = other.fills[stop] - other.fills[first]
                cycles += min(fills, bursts * self._burdens.pieces_ahead)
            lines[other.direction] += others_lines
        turns = lines.pop(self.direction)
        counted = self._burdens.crowd.directions
        lost_turns = sum(min(count, turns) for at, count in lines.items() if at not in counted)
        return start + cycles + self._burdens.turn_cycles * lost_turns

    def _end_by_backlog(self, index: int, others: _Others) -> float:
        """Transfers that run together take no longer than in a row, and this one may be last.

        One that is not known to be ready by now may be all the same, so it counts in full.
        """
        ready = self._ready[index]
        arrivals, pending = [(ready, self._work[index])], 0.0
        for other, (earlier, stop) in others.items():
            first = self._in_backlog[other]
            known = self._in_backlog[other] = bisect_right(other._ready, ready, first, earlier)
            arrivals += [(other._ready[at], other._work[at]) for at in range(first, known)]
            pending += other._total_work[max(stop, known)] - other._total_work[known]
        for arrival, cycles in sorted(arrivals):
            self._backlog_end = max(self._backlog_end, arrival) + cycles
        return self._backlog_end + pending
