"""A bound on a job's cycles, whatever the host and the cores that it leaves free do to the DRAM.

A prediction beside a flat-out host is not one: turns can fall worse in another phase, and a job can
lose by being early. So fetch, the queues and compute keep their exact timing, in which an earlier
event never makes another later, and each transfer takes the longest that any turns could give it.
"""

from __future__ import annotations

import math
from collections.abc import Container

from gemmate.program.program import Image, Program, image_of
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.isa import Wait
from gemmate_hw.spec.memory import resolve_memory

from ..bursts import Cutter
from ..events import Events
from ..stream import Streams
from .cores import Core, Work
from .crowd import strangers

_RESTLESS: tuple[Container[Stage], ...] = (tuple(Stage), (Stage.LOAD, Stage.WEIGHTS), ())
"""A core can take a stage of the job's other cores never to rest, which costs nothing while it
computes. Or it can pay once for all that the stage moves. Each choice gives a bound."""


def worst_case_cycles(program: Program, config: Config | None = None) -> int:
    """On a device of ``config`` and its memory, if all its ports have the same AxQOS."""
    job = _Job(image_of(program), config or program.config)
    return min(map(job.cycles, _RESTLESS if len(job.works) > 1 else _RESTLESS[:1]))


class _Job:
    def __init__(self, image: Image, config: Config) -> None:
        self._image, self._config, self._geometry = image, config, Geometry(config)
        cutter = Cutter(self._geometry, image.addresses().regions)
        self.works = [Work(image, self._geometry, cutter, core) for core in range(image.cores)]
        reads = {x for w in self.works for s in (Stage.LOAD, Stage.WEIGHTS) for x in w.kinds[s]}
        self._strangers = strangers(self._geometry, range(image.cores, config.cores), reads)
        self._together = any(isinstance(x, Wait) and x.peer for x in image.instructions)

    def cycles(self, restless: Container[Stage]) -> int:
        users = dict(self._strangers)
        for work in self.works:
            users |= {(work.core, s): x for s, x in work.kinds.items() if x and s in restless}
        events, memory = Events(), resolve_memory(self._config.memory)
        streams = Streams(events, self._image, self._config)
        cores = [Core(events, streams, work, memory, users) for work in self.works]
        streams.start([core.fetch for core in cores], [core.units for core in cores])
        events.run_processes()

        # What is charged can delay the job only once. With tokens, it can do so through any core.
        own = [core.own_charge_cycles() for core in cores]
        dealt = [core.others_charge_cycles(restless) for core in cores if len(cores) > 1] or [0]
        if self._together:
            return max(streams.end_cycles) + math.ceil(sum(own) + sum(dealt))
        charges = (mine + sum(dealt[:at] + dealt[at + 1 :]) for at, mine in enumerate(own))
        return max(end + math.ceil(x) for end, x in zip(streams.end_cycles, charges, strict=True))
