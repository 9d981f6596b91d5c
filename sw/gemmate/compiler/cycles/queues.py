"""An instruction queue and its tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from gemmate_hw.spec.encoding import QUEUE_WORDS
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.isa import Instruction, Wait
from gemmate_hw.spec.timing import queue_cycles

from .events import Events, Log, Process


class Unit(Protocol):
    """The stage behind a queue."""

    retired: Log
    """The cycle from which each instruction counts as retired."""
    free_from: int

    def run(self, task: Any, issued: int) -> Process:
        """Take an instruction, and end once ``free_from`` is known for the next."""


class InstructionQueue:
    """Logs the cycles in which the last word of each instruction, or token, enters and leaves."""

    def __init__(self, events: Events) -> None:
        self.entered, self.left = Log(events), Log(events)
        self.word_counts: list[int] = []
        """The words up to the end of each instruction."""
        self._instructions: list[Instruction] = []

    def add(self, instruction: Instruction, words: int) -> None:
        self._instructions.append(instruction)
        self.word_counts.append(words + (self.word_counts[-1] if self.word_counts else 0))

    def run(self, unit: Unit, units: Mapping[Stage, Unit]) -> Process:
        entered: Sequence[int] = self.entered.cycles
        latency_cycles = queue_cycles(QUEUE_WORDS)
        tokens: dict[Stage, tuple[int, int]] = {}
        """The count and the cycle of the open token for each queue."""
        cycle = words = 0
        for index, instruction in enumerate(self._instructions):
            if len(entered) <= index:
                yield self.entered, index + 1
            cycle += self.word_counts[index] - words
            cycle, words = max(cycle, entered[index] + latency_cycles), self.word_counts[index]
            if isinstance(instruction, Wait):
                awaited = [instruction.other] if instruction.other in tokens else []
            else:
                self.left.add(cycle)
                cycle, awaited = max(cycle + 1, unit.free_from), list(tokens)
            for other in awaited:
                (count, taken), retired = tokens.pop(other), units[other].retired
                if len(retired.cycles) < count:
                    yield retired, count
                cycle = max(cycle, taken + 2, retired.cycles[count - 1] + 1 if count else 0)
            if isinstance(instruction, Wait):
                self.left.add(cycle)
                tokens[instruction.other] = instruction.count, cycle
            else:
                yield from unit.run(instruction, cycle)
