"""A bound on a job's cycles, whatever the host and the cores that it leaves free do to the DRAM.

A prediction beside a flat-out host is not one: turns can fall worse in another phase, and a job can
lose by being early. So fetch, the queues and compute keep their exact timing, in which an earlier
event never makes another later, and each transfer takes the longest that any turns could give it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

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

_RESTLESS: tuple[Container[Stage], ...] = (tuple(Stage), (Stage.FETCH, Stage.WEIGHTS), ())
"""A core can take a stage of the job's other cores never to rest, which costs nothing while it
computes. Or it can pay once for all that the stage moves. Each choice gives a bound."""


def worst_case_cycles(program: Program, config: Config | None = None) -> int:
    """On a device of ``config`` and its memory, if all its ports have the same AxQOS."""
    image, geometry = image_of(program), Geometry(config or program.config)
    job = _Job(image, geometry)
    if image.cores > 1:
        return min(job.cycles(range(image.cores), restless) for restless in _RESTLESS)
    # It can be queued at any core, and their ports can differ.
    unlike = {
        (len(ports), len(geometry.port_cores[ports[0]])): core
        for core, ports in enumerate(geometry.core_ports)
    }
    return max(job.cycles([core], ()) for core in unlike.values())


class _Job:
    def __init__(self, image: Image, geometry: Geometry) -> None:
        self._image, self._geometry = image, geometry
        cutter = Cutter(geometry, image.addresses().regions)
        self._works = [Work(image, geometry, cutter, stream) for stream in range(image.cores)]
        self._together = any(isinstance(x, Wait) and x.peer for x in image.instructions)

    def cycles(self, taken: Sequence[int], restless: Container[Stage]) -> int:
        """``taken`` has the core of each stream."""
        config, works = self._geometry.config, dict(zip(taken, self._works, strict=True))
        loads = (work.kinds[x] for work in self._works for x in (Stage.LOAD, Stage.WEIGHTS))
        free = (core for core in range(config.cores) if core not in works)
        users = strangers(self._geometry, free, loads)
        for core, work in works.items():
            users |= {(core, at): x for at, x in work.kinds.items() if x and at in restless}
        events, memory = Events(), resolve_memory(config.memory)
        streams = Streams(events, self._image, config)
        cores = [
            Core(events, queues, core, work, memory, users)
            for (core, work), queues in zip(works.items(), streams.queues, strict=True)
        ]
        streams.start([core.fetch for core in cores], [core.units for core in cores])
        events.run_processes()

        # What is charged can delay the job only once. With tokens, it can do so through any core.
        own = [core.own_charge_cycles() for core in cores]
        dealt = [core.others_charge_cycles(restless) for core in cores if len(cores) > 1] or [0]
        if self._together:
            return max(streams.end_cycles) + math.ceil(sum(own) + sum(dealt))
        charges = (mine + sum(dealt[:at] + dealt[at + 1 :]) for at, mine in enumerate(own))
        return max(end + math.ceil(x) for end, x in zip(streams.end_cycles, charges, strict=True))
