"""Processes that wait for each other's times, and alarms.

A process does not follow a clock. It computes its own times from those that others have logged,
as far ahead as they are known. Only what competes for a port or the DRAM needs an alarm.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from heapq import heappush
from itertools import count
from typing import Any, TypeAlias

NEVER = 1 << 200

Process: TypeAlias = Iterator[tuple["Log", int]]
"""It yields a log and a length, to sleep until the log is that long."""


class Events:
    """The processes that can run, and a heap of alarms."""

    def __init__(self) -> None:
        self.now = 0
        self.logged = 0
        """The entries of all logs."""
        self.awake: list[Process] = []
        self.alarms: list[tuple[int, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, cycle: int, action: Callable[[], None]) -> None:
        heappush(self.alarms, (cycle, next(self._order), action))

    def run_processes(self) -> None:
        """Until each sleeps or ends."""
        while self.awake:
            process = self.awake.pop()
            for log, length in process:
                log.sleepers.append((length, process))
                break


class Log:
    """The cycles at which one kind of thing happens, in order."""

    def __init__(self, events: Events) -> None:
        self.cycles: list[int] = []
        self.sleepers: list[tuple[int, Process]] = []
        self._events = events

    def add(self, cycle: int) -> None:
        self.cycles.append(cycle)
        self._events.logged += 1
        for sleeper in self.sleepers[:]:
            if sleeper[0] <= len(self.cycles):
                self.sleepers.remove(sleeper)
                self._events.awake.append(sleeper[1])


def delay_all(items: deque[Any], cycles: int) -> None:
    """Put off each of some cycles, or of tuples that begin with one."""
    for _ in range(len(items)):
        item = items.popleft()
        items.append((item[0] + cycles, *item[1:]) if isinstance(item, tuple) else item + cycles)
