"""Which tasks of a stream can be under way together, whatever their timing."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from gemmate.program.hazards import Task
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import QUEUE_WORDS, encoding_of
from gemmate_hw.spec.geometry import QUEUES, Stage
from gemmate_hw.spec.isa import Instruction, Wait
from gemmate_hw.spec.timing import PEER_CYCLES, queue_items


class Overlaps:
    """Follows the tokens, and how far ahead the queues let fetch be.

    It is for one core, whose tasks are numbered within their queues."""

    def __init__(self, instructions: Iterable[Instruction], config: Config) -> None:
        self.tasks: dict[Stage, list[Task]] = {queue: [] for queue in QUEUES}
        self._places: dict[Stage, list[int]] = {queue: [] for queue in QUEUES}
        self._awaited: dict[Stage, dict[Stage, list[int]]] = {
            queue: {other: [] for other in QUEUES} for queue in QUEUES
        }
        """For each task: how many of another queue's have surely retired when it starts."""
        formats, capacity = encoding_of(config).formats, queue_items(QUEUE_WORDS)
        self._words: dict[Stage, list[int]] = {queue: [] for queue in QUEUES}
        """Of a queue, up to the end of each task."""
        self.peer_tokens: dict[Stage, dict[int, list[Wait]]] = {queue: {} for queue in QUEUES}
        """Of each task that awaits another core. They tell nothing of this one."""
        dealt = dict.fromkeys(QUEUES, 0)
        known = {stage: dict.fromkeys(QUEUES, 0) for stage in Stage}
        for place, instruction in enumerate(instructions):
            queue, counts = instruction.queue, known[instruction.queue]
            dealt[queue] += formats[type(instruction)].words
            # To make room, a task must have left the queue, and so the one before it has started.
            if (left := bisect_right(self._words[queue], dealt[queue] - capacity)) > 1:
                self._learn(known[Stage.FETCH], queue, left - 2)
            if not isinstance(instruction, Wait):
                self.tasks[queue].append(instruction)
                self._places[queue].append(place)
                self._words[queue].append(dealt[queue])
                for other, count in counts.items():
                    self._awaited[queue][other].append(max(count, known[Stage.FETCH][other]))
            elif instruction.peer:
                self.peer_tokens[queue].setdefault(len(self.tasks[queue]), []).append(instruction)
            elif count := instruction.count:
                self._learn(counts, instruction.other, count - 1)
                counts[instruction.other] = max(counts[instruction.other], count)

    def beside(self, queue: Stage, index: int, other: Stage) -> range:
        """The other queue's tasks that neither wait for this one, nor are awaited by it."""
        stop = bisect_right(self._awaited[other][queue], index)
        return range(self._awaited[queue][other][index], stop)

    def earlier(self, queue: Stage, index: int, other: Stage) -> int:
        """How many of the other queue's tasks come before this one in the stream."""
        return bisect_left(self._places[other], self._places[queue][index])

    def leaving_cycles(self, queue: Stage, index: int) -> int:
        """For a task and the tokens before it to leave their queue, if all are met."""
        words = self._words[queue][index] - (self._words[queue][index - 1] if index else 0)
        return words + (PEER_CYCLES + 2) * len(self.peer_tokens[queue].get(index, ()))

    def _learn(self, counts: dict[Stage, int], queue: Stage, started: int) -> None:
        for other, awaited in self._awaited[queue].items():
            counts[other] = max(counts[other], awaited[started])
