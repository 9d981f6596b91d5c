"""The fetch stage: the descriptor, then the instructions, dealt to their queues."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Protocol

from gemmate_hw.spec import timing
from gemmate_hw.spec.bitfields import WORD_BYTES
from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.job import DESCRIPTOR_BYTES
from gemmate_hw.spec.memory import LINE_BYTES

from .events import Events, Log, Process
from .queues import InstructionQueue
from .reads import Requests


class Port(Protocol):
    def arbitrate(self) -> None:
        """Fetch has made a request."""


class Fetch:
    """Reads a few bursts ahead, and deals one word a cycle while its queue has room."""

    def __init__(self, events: Events, geometry: Geometry, port: Port) -> None:
        self.requests: Requests = deque()
        self.read_bytes = 0
        self.done_from = 0
        self.loaded = Log(events)
        """The cycle in which it can ask for the code."""
        self._port = port
        self._bus_bytes, self._burst_bytes = geometry.bus_bytes, geometry.burst_bytes
        self._slots = timing.fetch_bursts(geometry)
        self._queue_cycles = timing.queue_cycles(self._slots * geometry.burst_beats)
        self._arrived = Log(events)
        """The cycle from which each line's first word can leave the queue of beats."""
        self._lines_read = self._cycle = 0

    def accepted(self, cycle: int) -> None:
        """Fetch asks again only as it uses a burst up."""

    def take(self, cycle: int, pieces: int, last: bool) -> int:
        self._arrived.add(cycle + 1 + self._queue_cycles)
        return cycle + pieces

    def run(
        self,
        descriptor_address: int,
        code_address: int,
        stream: Sequence[tuple[Stage, int]],
        queues: Mapping[Stage, InstructionQueue],
        leader: Fetch | None = None,
    ) -> Process:
        """``stream`` has the queue and the words of each instruction."""
        self._cycle = timing.START_CYCLES
        if leader:
            if not leader.loaded.cycles:
                yield leader.loaded, 1
            self._cycle += leader.loaded.cycles[0] + timing.JOIN_CYCLES
        for words, line in self._lines(descriptor_address, DESCRIPTOR_BYTES):
            yield from self._await(line)
            self._cycle += words
        self._cycle += timing.DESCRIPTOR_CYCLES
        self.loaded.add(self._cycle)
        if not stream:
            self.done_from = self._cycle
            return

        capacity = timing.queue_items(QUEUE_WORDS)
        dealt = dict.fromkeys(queues, 0)
        instructions, left = iter(stream), 0
        for words, line in self._lines(code_address, WORD_BYTES * sum(n for _, n in stream)):
            yield from self._await(line)
            while words:
                if not left:
                    stage, left = next(instructions)
                    queue = queues[stage]
                step = min(words, left)
                words, left = words - step, left - step
                self._cycle += step
                dealt[stage] += step
                if (gone := dealt[stage] - capacity) > 0:  # So many words must have left.
                    index = bisect_left(queue.word_counts, gone)
                    if len(queue.left.cycles) <= index:
                        yield queue.left, index + 1
                    freed = queue.left.cycles[index] - (queue.word_counts[index] - gone)
                    self._cycle = max(self._cycle, freed + 1 - timing.DISPATCH_CYCLES)
                if not left:
                    queue.entered.add(self._cycle + timing.DISPATCH_CYCLES)
        self.done_from = self._cycle + timing.DISPATCH_CYCLES + 2

    def _await(self, line: int) -> Process:
        if len(self._arrived.cycles) < line:
            yield self._arrived, line
        self._cycle = max(self._cycle, self._arrived.cycles[line - 1] - 1)

    def _lines(self, address: int, size_bytes: int) -> Iterator[tuple[int, int]]:
        """A span's words, a few at a time, each with the lines that must have arrived.

        It asks for a burst as soon as the last words of another fit the dispatcher.
        """
        bursts = _cut(address, address + size_bytes, self._burst_bytes)
        asked = deque(self._ask(self._cycle, burst) for burst in islice(bursts, self._slots))
        while asked:
            *lines, last = asked.popleft()
            held = min(last, timing.DISPATCH_WORDS)
            for words in (*lines, last - held):
                self._lines_read += 1
                yield words, self._lines_read
            asked += [self._ask(self._cycle + held + 1, burst) for burst in islice(bursts, 1)]
            yield held, self._lines_read

    def _ask(self, cycle: int, burst: tuple[int, int]) -> list[int]:
        """Gives the words of each of the burst's lines."""
        line_bytes = [stop - start for start, stop in _cut(*burst, LINE_BYTES)]
        beats = [-(-size // self._bus_bytes) for size in line_bytes]
        self.read_bytes += sum(beats) * self._bus_bytes
        self.requests.append((cycle, [(n, n, min(n, 2), 1) for n in beats]))
        self._port.arbitrate()
        return [size // WORD_BYTES for size in line_bytes]


def _cut(start: int, stop: int, unit: int) -> Iterator[tuple[int, int]]:
    """A span, cut at each multiple of ``unit``."""
    for at in range(start - start % unit, stop, unit):
        yield max(at, start), min(at + unit, stop)
