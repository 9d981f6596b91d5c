"""An instruction queue and its tokens."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol

from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import Instruction, Wait
from gemmate_hw.spec.timing import PEER_CYCLES, queue_cycles

from .events import Events, Log, Process


class Unit(Protocol):
    """The stage behind a queue."""

    retired: Log
    """The cycle from which each instruction counts as retired."""
    freed: Log
    """The cycle from which, after each instruction, it can take the next."""

    def issue(self, task: Any, cycle: int) -> None: ...


class InstructionQueue:
    """Logs the cycles in which the last word of each instruction, or token, enters and leaves."""

    def __init__(self, events: Events) -> None:
        self.entered, self.left = Log(events), Log(events)
        self.word_counts: list[int] = []
        """The words up to the end of each instruction."""
        self.peers: Sequence[Mapping[Stage, Unit]] = ()
        """The stages of each core that a token can name."""
        self._instructions: list[Instruction] = []

    def add(self, instruction: Instruction, words: int) -> None:
        self._instructions.append(instruction)
        self.word_counts.append(words + (self.word_counts[-1] if self.word_counts else 0))

    def run(self, unit: Unit) -> Process:
        entered: Sequence[int] = self.entered.cycles
        latency_cycles = queue_cycles(QUEUE_WORDS)
        tokens: dict[Stage | None, tuple[Unit, Wait, int]] = {}
        """For each of its core's queues, and for any other's: what awaits it, and since when."""
        cycle = words = issued = 0
        for index, instruction in enumerate(self._instructions):
            if len(entered) <= index:
                yield self.entered, index + 1
            cycle += self.word_counts[index] - words
            cycle, words = max(cycle, entered[index] + latency_cycles), self.word_counts[index]
            if isinstance(instruction, Wait):
                slot = None if instruction.peer else instruction.other
                if slot in tokens:
                    cycle = max(cycle, (yield from _met(*tokens[slot])))
                tokens[slot] = self.peers[instruction.peer][instruction.other], instruction, cycle
                self.left.add(cycle)
                continue
            self.left.add(cycle)
            if len(unit.freed.cycles) < issued:
                yield unit.freed, issued
            cycle = max(cycle + 1, unit.freed.cycles[-1] if issued else 0)
            while tokens:
                cycle = max(cycle, (yield from _met(*tokens.popitem()[1])))
            unit.issue(instruction, cycle)
            issued += 1


def _met(other: Unit, token: Wait, taken: int) -> Generator[tuple[Log, int], None, int]:
    """The first cycle in which a token no longer holds its queue."""
    if not (count := token.count):
        return taken + 2
    if len(other.retired.cycles) < count:
        yield other.retired, count
    if token.peer:
        return max(taken + 2, other.retired.cycles[count - 1] + PEER_CYCLES) + 1
    return max(taken + 1, other.retired.cycles[count - 1]) + 1
