"""Running part of a stream on both the hardware and the golden device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from gemmate.devices.golden import GoldenCore
from gemmate.devices.layout import Layout
from gemmate.program.elements import Elements, elements_of, pitch_bytes
from gemmate.program.hazards import Dram, Space, Task
from gemmate.program.program import SCRATCH_REGION, Image
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Buffer, Geometry, Stage
from gemmate_hw.spec.isa import Compute, Instruction, Opcode, Wait

from .readout import READ_ORDER, Readout
from .rig import Rig


class Place(NamedTuple):
    """A buffer of one core."""

    core: int
    buffer: Buffer


def place_of(task: Task, space: Space) -> Place | None:
    """Where a task finds a space. ``None`` is the DRAM."""
    return Place(task.core, space) if isinstance(space, Buffer) else None


def written(elements: Elements, task: Task) -> tuple[Space, Array]:
    """The address of every byte that a task writes."""
    space: Space
    if isinstance(task, Compute):
        space, dtype = elements.targets[task.target]
        unit, length = elements.unit_bytes(space, dtype), task.lanes * pitch_bytes(space, dtype)
        pattern = task.dest
    elif task.queue is Stage.STORE:
        space = Buffer.INPUT if task.opcode is Opcode.COPY else Dram(task.region)
        pattern, unit, length = task.remote, 1, task.length
    else:
        space, pattern, unit, length = task.buffer, task.local, 1, task.length
    addresses = pattern.base * unit + np.arange(length)
    for count, stride in zip(task.counts, pattern.strides, strict=False):
        if stride:
            addresses = np.add.outer(np.arange(count) * stride * unit, addresses).ravel()
    return space, addresses


@dataclass(frozen=True, eq=False)
class Part:
    """Tasks ``start`` up to ``stop``, which need nothing on chip from those before."""

    image: Image
    start: int
    stop: int
    data: Array
    """The DRAM before it, from the scratch region on."""

    @cached_property
    def first_writers(self) -> dict[Place, Array]:
        """For each byte on chip, the first task that writes it; ``stop`` if none does."""
        elements = elements_of(self.image.config)
        sizes = elements.geometry.size_bytes
        writers = {
            Place(core, buffer): np.full(sizes[buffer], self.stop, np.int32)
            for core, buffer in product(range(self.image.cores), sizes)
        }
        for index in reversed(range(self.start, self.stop)):
            space, addresses = written(elements, task := self.image.tasks[index])
            if place := place_of(task, space):
                writers[place][addresses] = index
        return writers


@dataclass(eq=False)
class Probe:
    """The two devices after some tasks. The place ``None`` is the DRAM."""

    expected: dict[Place | None, Array]
    found: dict[Place | None, Array] = field(default_factory=dict)
    """The places that were read. Bytes that the tasks did not write are taken as expected."""
    failure: str | None = None
    """Why the hardware did not finish."""

    @property
    def wrong(self) -> list[Place | None]:
        return [
            at for at, data in self.found.items() if not np.array_equal(data, self.expected[at])
        ]

    @property
    def differs(self) -> bool:
        return self.failure is not None or bool(self.wrong)


class Prober:
    """Runs parts of one job, at its own addresses and with its own tokens."""

    def __init__(self, rig: Rig, config: Config, image: Image, layout: Layout, dram: Array) -> None:
        self._rig, self._config, self._dram = rig, config, dram
        self.image, self.layout = image, layout
        self._readouts = [Readout(rig, config, core) for core in range(image.cores)]
        self._data = slice(layout.region_addresses[SCRATCH_REGION] - layout.base, None)
        self.positions = [at for at, i in enumerate(image.instructions) if not isinstance(i, Wait)]
        """Where each task is in the stream."""
        self.cycles = 0
        """How many the parts have taken so far."""

    def part(self, start: int, stop: int, dram: Array | None = None) -> Part:
        """Some tasks, which start on ``dram`` or else on the job's own."""
        return Part(
            self.image, start, stop, (self._dram if dram is None else dram)[self._data].copy()
        )

    def dram(self, part: Part, stop: int) -> Array:
        """A DRAM with the job that runs a part's tasks before ``stop``."""
        dram = self._dram.copy()
        dram[self._data] = part.data
        encode, kept = encoding_of(self.image.config).encode, self._instructions(part.start, stop)
        streams = (encode([i for i in kept if i.core == core]) for core in range(self.image.cores))
        self.layout.write_code(dram, *streams)
        return dram

    def is_proven(self, place: Place) -> bool:
        """Whether known contents read back right from there."""
        return self._readouts[place.core].is_proven(place.buffer)

    def probe(self, part: Part, stop: int, places: Collection[Place] = ()) -> Probe:
        """Run a part's tasks before ``stop``, and read the DRAM and some buffers."""
        for place in places:
            self.is_proven(place)  # Before there is anything to spoil.
        base, dram, golden = self.layout.base, self.dram(part, stop), GoldenCore(self._config)
        probe = Probe({None: dram.copy()})
        for core, buffer in product(range(self.image.cores), Buffer):
            probe.expected[Place(core, buffer)] = golden.member(core).buffers[buffer]
        golden.run(probe.expected[None], base, base)
        self._rig.reset()
        try:
            self.cycles += self._rig.run(dram, base)
        except GemmateError as error:
            probe.failure = str(error)
            return probe
        probe.found[None] = dram
        for place in sorted(places, key=lambda at: (at.core, READ_ORDER.index(at.buffer))):
            expected = probe.expected[place]
            try:
                found = self._readouts[place.core].read(place.buffer, expected)
            except GemmateError:
                break  # Hardware that cannot finish a reading shows no more.
            probe.found[place] = np.where(part.first_writers[place] < stop, found, expected)
        return probe

    def _instructions(self, start: int, stop: int) -> list[Instruction]:
        """Tasks ``start`` up to ``stop``, with their tokens counted from ``start``."""
        before = Counter((task.core, task.queue) for task in self.image.tasks[:start])
        peer_core = Geometry(self._config).peer_core

        def recounted(token: Wait) -> Wait:
            done = before[peer_core(token.core, token.peer), token.other]
            return replace(token, count=max(token.count - done, 0))

        first, last = (self.positions[at - 1] + 1 if at else 0 for at in (start, stop))
        kept = self.image.instructions[first:last]
        return [recounted(i) if isinstance(i, Wait) else i for i in kept]
