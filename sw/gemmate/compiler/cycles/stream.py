"""A job's instructions, on their way from each core's fetch through its queues to its stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gemmate.program.program import Image
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage
from gemmate_hw.spec.timing import FINISH_CYCLES, FOLLOWER_CYCLES

from .events import Events
from .fetch import Fetch
from .queues import InstructionQueue, Unit


class Streams:
    """A job, at the addresses that a runtime gives it. Each list has an item for each core."""

    def __init__(self, events: Events, image: Image, config: Config) -> None:
        self._events, self._geometry = events, Geometry(config)
        formats = encoding_of(config).formats
        self.addresses = image.addresses()
        self.queues = [{x: InstructionQueue(events) for x in QUEUES} for _ in image.streams]
        self._orders: list[list[tuple[Stage, int]]] = [[] for _ in image.streams]
        for instruction in image.instructions:
            words = formats[type(instruction)].words
            self.queues[instruction.core][instruction.queue].add(instruction, words)
            self._orders[instruction.core].append((instruction.queue, words))

    def start(self, fetches: Sequence[Fetch], units: Sequence[Mapping[Stage, Unit]]) -> None:
        self._fetches, self._units = fetches, units
        present, descriptor = dict(enumerate(units)), self.addresses.descriptor
        for core, (fetch, queues) in enumerate(zip(fetches, self.queues, strict=True)):
            named = (self._geometry.peer_core(core, n) for n in range(self._geometry.config.cores))
            peers = [present.get(other, {}) for other in named]
            for queue in queues.values():
                queue.peers = peers
            code, leader = self.addresses.streams[core], fetches[0] if core else None
            self._events.awake += [
                *(queue.run(units[core][stage]) for stage, queue in queues.items()),
                fetch.run(descriptor, code, self._orders[core], queues, leader),
            ]

    @property
    def end_cycles(self) -> list[int]:
        """Once no event is left: the job's cycles, if each core were the last to end."""
        ends = []
        for core, (fetch, units) in enumerate(zip(self._fetches, self._units, strict=True)):
            retired = (cycle for unit in units.values() for cycle in unit.retired.cycles[-1:])
            ends.append(max([fetch.done_from, *retired]) + FOLLOWER_CYCLES * bool(core))
        return [end + FINISH_CYCLES for end in ends]
