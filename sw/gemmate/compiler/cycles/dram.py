"""The reference memory's credit and turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from heapq import heappop
from typing import Protocol

from gemmate_hw.spec.memory import LINE_BYTES, Memory

from .events import NEVER, Events

_STEPS_BETWEEN_SKIPS = 1024


class Direction(Protocol):
    """The reads or the writes of one port."""

    waiting_from: int
    """The first cycle in which only a grant holds back its next line."""

    def move_line(self, cycle: int) -> None: ...


def serve(
    events: Events, memory: Memory, directions: Sequence[Direction], skip: Callable[[], int]
) -> None:
    """Grant lines and ring alarms in the order of their cycles, until nothing is left.

    Now and then, ``skip`` may put everything off, and gives by how many cycles.
    """
    rate, unit = Fraction(memory.bytes_per_cycle).limit_denominator().as_integer_ratio()
    price, limit = LINE_BYTES * unit, memory.credit_bytes * unit
    credit, granted, affordable = limit, 0, 0
    # For each direction: those that follow it, ending with itself.
    rotations = {d: [*directions[at:], *directions[:at]] for at, d in enumerate(directions, 1)}
    turns, alarms, awake = directions, events.alarms, events.awake
    while True:
        for _ in range(_STEPS_BETWEEN_SKIPS):
            if awake:
                events.run_processes()
            cycle = NEVER
            for direction in turns:
                if direction.waiting_from <= affordable:
                    cycle, chosen = affordable, direction
                    break
                if direction.waiting_from < cycle:
                    cycle, chosen = direction.waiting_from, direction
            if alarms and alarms[0][0] <= cycle:
                due, _, action = heappop(alarms)
                events.now = max(events.now, due)
                action()
                continue
            if cycle == NEVER:
                return
            credit += (cycle - granted) * rate
            credit = (credit if credit < limit else limit) - price
            events.now = granted = cycle
            affordable = cycle + 1 if credit >= price else cycle - (credit - price) // rate
            turns = rotations[chosen]
            chosen.move_line(cycle)
        skipped = skip()
        granted, affordable = granted + skipped, affordable + skipped
