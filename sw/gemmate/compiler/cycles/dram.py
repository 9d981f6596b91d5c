"""The reference memory's credit and turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from heapq import heappop
from typing import Protocol

from gemmate_hw.spec.memory import LINE_BYTES, Memory

from .events import NEVER, Events
from .host import Host

_STEPS_BETWEEN_SKIPS = 1024


class Direction(Protocol):
    """The reads or the writes of one port."""

    waiting_from: int
    """The first cycle in which only a grant holds back its next line."""

    def move_line(self, cycle: int) -> None: ...


def serve(
    events: Events,
    memory: Memory,
    directions: Sequence[Direction],
    skip: Callable[[], int],
    host: Host | None = None,
) -> None:
    """Grant lines and ring alarms in the order of their cycles, until only the host is left.

    Now and then, ``skip`` may put everything off, and gives by how many cycles.
    """
    rate, unit = Fraction(memory.bytes_per_cycle).limit_denominator().as_integer_ratio()
    price, limit = LINE_BYTES * unit, memory.credit_bytes * unit
    credit, granted, affordable = limit, 0, 0
    if host:
        credit, granted = host.credit_bytes * unit, host.origin - 1
        affordable = granted + max(-((credit - price) // rate), 1)
    is_steady = rate <= price <= limit - rate
    """Whoever takes every line that it can afford loses no credit."""
    rotations = _rotations(directions, host)
    turns, alarms, awake = [*rotations.values()][-1], events.alarms, events.awake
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
            if host and chosen is host:
                alone_until = alarms[0][0] if alarms else NEVER
                for direction in directions:
                    if direction.waiting_from < alone_until:
                        alone_until = direction.waiting_from
                if alone_until == NEVER:
                    return
                if is_steady and credit < price:  # Take at once all the lines that come before.
                    lines = (credit + (alone_until - 1 - cycle) * rate) // price
                    if (lines := min(lines, host.lines_left - 1)) > 0:
                        cycles = -((credit - lines * price) // rate)
                        cycle, credit = cycle + cycles, credit + cycles * rate - lines * price
                        host.lines_left -= lines
            events.now = granted = cycle
            affordable = cycle + 1 if credit >= price else cycle - (credit - price) // rate
            turns = rotations.get(chosen, turns)
            chosen.move_line(cycle)
        skipped = 0 if host else skip()
        granted, affordable = granted + skipped, affordable + skipped


def _rotations(
    directions: Sequence[Direction], host: Host | None
) -> dict[Direction, list[Direction]]:
    """For each direction: the order of their claims once it has had a line.

    A host that yields has a round of its own.
    """
    ring: list[Direction] = [*directions]
    last: list[Direction] = []
    if host:
        (last if host.yields else ring).append(host)
    return {d: ring[at:] + ring[:at] + last for at, d in enumerate(ring, 1)}
