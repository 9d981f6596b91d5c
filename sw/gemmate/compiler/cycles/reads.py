"""The read half of a memory port."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Sequence
from typing import Protocol, TypeAlias

from gemmate_hw.spec.memory import PORT_BURSTS, Memory
from gemmate_hw.spec.timing import CUTTER_CYCLES

from .bursts import Line
from .events import NEVER, Events, delay_all

Requests: TypeAlias = deque[tuple[int, Sequence[Line]]]


class Client(Protocol):
    """A stage that reads."""

    requests: Requests
    """Its bursts, each with the cycle from which it is on offer."""

    def accepted(self, cycle: int) -> None:
        """The port has taken the first of them."""

    def take(self, cycle: int, pieces: int, last: bool) -> int:
        """A line is on offer after ``cycle``. Gives the cycle in which its last beat is taken."""


class ReadPort:
    """Takes its clients' bursts in turn, and hands over their beats in order, through a skid."""

    def __init__(self, events: Events, memory: Memory) -> None:
        self.clients: list[Client] = []
        self.waiting_from = NEVER
        self.offered_from = NEVER
        """Only on a shared port does an address have to wait."""
        self._events = events
        self._latency_cycles = 1 + memory.read_latency_cycles
        self._open: deque[tuple[int, Client, Sequence[Line]]] = deque()
        self._line = 0
        self._free_slots = deque([0] * PORT_BURSTS)
        self._accepted = self._moved = self._taken = self._taken_before = 0
        self._alarm = NEVER

    def arbitrate(self) -> None:
        """Take every burst that no later request can overtake."""
        slots, clients = self._free_slots, self.clients
        while slots and self.offered_from == NEVER:
            free = slots[0] if slots[0] > self._accepted else self._accepted + 1
            cycle = NEVER
            for client in clients:
                if client.requests and (asked := client.requests[0][0]) < cycle:
                    cycle, chosen = asked, client
                    if asked <= free:
                        cycle = free
                        break
            if cycle == NEVER:
                return
            if len(clients) > 1:
                if cycle > self._events.now + CUTTER_CYCLES:
                    if cycle != self._alarm:
                        self._alarm = cycle
                        self._events.at(cycle - CUTTER_CYCLES, self.arbitrate)
                    return
                while clients[-1] is not chosen:
                    clients.append(clients.pop(0))
            slots.popleft()
            self._accepted = cycle
            self._send(cycle, chosen, chosen.requests.popleft()[1])
            chosen.accepted(cycle)

    def _send(self, cycle: int, client: Client, lines: Sequence[Line]) -> None:
        due = cycle + self._latency_cycles
        if not self._open:
            self.waiting_from = max(due, self._moved + 1)
        self._open.append((due, client, lines))

    def move_line(self, cycle: int) -> None:
        _, client, lines = self._open[0]
        beats, pieces, last_two, last_one = lines[self._line]
        self._line += 1
        last = self._line == len(lines)
        offered = cycle if cycle > self._taken else self._taken
        taken = client.take(offered, pieces, last)
        # The skid holds two beats, so a beat leaves the bus once the last but one is taken.
        if beats > 1:
            moved = taken - last_two + 1 if beats > 2 else offered + 1
            self._taken_before = taken - last_one
        else:
            moved = cycle if cycle > self._taken_before else self._taken_before + 1
            self._taken_before = self._taken
        self._taken = taken
        self.waiting_from = moved + 1
        if last:
            self._line, self._moved = 0, moved
            self._open.popleft()
            self._free_slots.append(moved + 1)
            if not self._open:
                self.waiting_from = NEVER
            elif self._open[0][0] > moved:
                self.waiting_from = self._open[0][0]
        if self._free_slots:
            self.arbitrate()

    def next_read(self, *, besides: Container[object]) -> int:
        """The cycle of the first unfinished request of any other client."""
        asked = (c.requests[0][0] for c in self.clients if c.requests and c not in besides)
        taken = (due - self._latency_cycles for due, c, _ in self._open if c not in besides)
        return min([NEVER, *asked, *taken])

    def delay(self, cycles: int) -> None:
        """Put off all that is under way."""
        if self._open:
            self.waiting_from += cycles
        if self.offered_from < NEVER:
            self.offered_from += cycles
        self._accepted += cycles
        self._moved += cycles
        self._taken += cycles
        self._taken_before += cycles
        delay_all(self._open, cycles)
        delay_all(self._free_slots, cycles)
