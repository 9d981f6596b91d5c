"""A bound on a job's cycles, whatever the host does to the DRAM.

A prediction beside a flat-out host is not one: turns can fall worse in another phase, and a job can
lose by being early. So fetch, the queues and compute keep their exact timing, in which an earlier
event never makes another later, and each transfer takes the longest that any turns could give it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from gemmate.program.program import Program, image_of
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES, Buffer, Geometry, Stage
from gemmate_hw.spec.isa import OUTPUT_LOOPS, Compute, Target, Transfer
from gemmate_hw.spec.memory import resolve_memory

from ..bursts import Cutter
from ..compute import Sequencer
from ..events import Events
from ..queues import Unit
from ..rivals import Rival
from ..stream import Streams
from .burden import Burden, Burdens, totals
from .fetching import FetchPort
from .movers import Mover
from .overlaps import Overlaps


def worst_case_cycles(program: Program, config: Config | None = None) -> int:
    """On a device of ``config`` and its memory, if all its ports have the same AxQOS."""
    image, config = image_of(program), config or program.config
    geometry, events = Geometry(config), Events()
    stream, overlaps = Streams(events, image, config), Overlaps(image.instructions, config)
    cutter = Cutter(geometry, stream.addresses.regions)
    burdens = Burdens(geometry, resolve_memory(config.memory), cutter)

    units: dict[Stage, Unit] = {Stage.COMPUTE: Sequencer(events, geometry, Rival())}
    movers = {
        stage: Mover(events, stage, stream.queues[0][stage], burdens, overlaps, units)
        for stage in QUEUES
        if stage not in units
    }
    units |= movers
    port = FetchPort(events, burdens, list(movers.values()))
    stream.start([port.fetch], [units])
    events.run_processes()
    rival_writes = _rival_writes(geometry, overlaps, movers[Stage.STORE].burdens)
    return stream.cycles + math.ceil(port.charge_cycles + rival_writes)


def _rival_writes(geometry: Geometry, overlaps: Overlaps, stores: Sequence[Burden]) -> float:
    """The writes of copies and of sums that can hold up a load at their buffer's write port.

    Each can delay the job only once.
    """
    loads = [task for task in overlaps.tasks[Stage.LOAD] if isinstance(task, Transfer)]
    into = {x: totals(task.buffer is x for task in loads) for x in (Buffer.INPUT, Buffer.ACC)}

    def meets_load(queue: Stage, index: int, buffer: Buffer) -> bool:
        beside = overlaps.beside(queue, index, Stage.LOAD)
        return into[buffer][beside.stop] > into[buffer][beside.start]

    writes = 0.0
    for index, burden in enumerate(stores):
        if not burden.lines and meets_load(Stage.STORE, index, Buffer.INPUT):
            writes += burden.body_cycles
    for index, task in enumerate(overlaps.tasks[Stage.COMPUTE]):
        if not isinstance(task, Compute) or task.target is not Target.ACC:
            continue
        if meets_load(Stage.COMPUTE, index, Buffer.ACC):
            writes += math.prod(task.counts[:OUTPUT_LOOPS]) * -(-task.lanes // geometry.slice_lanes)
    return writes
