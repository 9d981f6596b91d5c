"""Predicts a program's cycles and traffic without the RTL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmate.program.marks import joint_marks, marking_cores
from gemmate.program.program import Image, Program, image_of
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import PORT_STAGES, Buffer, Geometry, Stage, port_of
from gemmate_hw.spec.memory import resolve_memory
from gemmate_hw.spec.traffic import Traffic

from .bursts import Cutter
from .compute import Sequencer
from .cruise import Cruise
from .dram import serve
from .events import Events
from .fetch import Fetch
from .host import Host, origin_cycle
from .layers import layer_cycles
from .load import Load
from .mover import Mover
from .ports import Port
from .queues import Unit
from .rivals import Rival
from .stream import Streams


@dataclass(frozen=True, kw_only=True)
class LayerPrediction:
    name: str
    cycles: int
    """From the end of the layer before to this layer's last store."""
    read_bytes: int
    """What its own instructions move on the bus, whenever they run. Fetch is left out."""
    write_bytes: int


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the hardware's counters would read. Bytes are whole beats, and include fetch."""

    cycles: int
    read_bytes: int
    write_bytes: int
    layers: tuple[LayerPrediction, ...]


def predict(
    program: Program, config: Config | None = None, beside: Traffic | None = None, qos: int = 0
) -> Prediction:
    """One job on a device of ``config`` and its memory: by default, the program's.

    ``beside`` is what the host writes meanwhile, and ``qos`` is every port's.
    """
    image = image_of(program)
    accelerator = _Accelerator(image, config or program.config)
    cycles, cores = accelerator.run(beside, qos), accelerator.cores

    moved = [{stage: iter(x.bus_bytes) for stage, x in core.movers.items()} for core in cores]
    traffic = [
        None if x.queue is Stage.COMPUTE else (x.queue, next(moved[x.core][x.queue]))
        for x in image.tasks
    ]
    marks = joint_marks(marking_cores(image), [core.store.mark_cycles for core in cores])
    layers = []
    for layer, spent in zip(image.layers, layer_cycles(image.layers, marks), strict=True):
        read, written = _totals(traffic[layer.start : layer.stop])
        layers.append(
            LayerPrediction(name=layer.name, cycles=spent, read_bytes=read, write_bytes=written)
        )
    read, written = _totals(traffic)
    read += sum(core.fetch.read_bytes for core in cores)
    return Prediction(cycles=cycles, read_bytes=read, write_bytes=written, layers=tuple(layers))


def _totals(traffic: Iterable[tuple[Stage, int] | None]) -> tuple[int, int]:
    """Bytes read and bytes written."""
    totals = [0, 0]
    for stage, size_bytes in filter(None, traffic):
        totals[stage is Stage.STORE] += size_bytes
    return totals[0], totals[1]


class _Accelerator:
    """The cores and their ports, wired as in the hardware, with one job to run."""

    def __init__(self, image: Image, config: Config) -> None:
        geometry, memory, events = Geometry(config), resolve_memory(config.memory), Events()
        self._events, self._memory, self._streams = events, memory, Streams(events, image, config)
        self._origin = origin_cycle(geometry)
        cutter = Cutter(geometry, self._streams.addresses.regions)
        ports = [Port(events, memory, shared=len(users) > 1) for users in geometry.port_cores]
        self.cores = [
            _Core(events, geometry, cutter, [ports[at] for at in own])
            for own in geometry.core_ports[: image.cores]
        ]
        self._directions = [direction for port in ports for direction in port.directions]
        self._cruise = Cruise(
            events,
            [mover for core in self.cores for mover in core.movers.values()],
            [reader for port in ports for reader in port.readers],
            [arbiter for port in ports for arbiter in port.arbiters],
        )
        self._streams.start([x.fetch for x in self.cores], [x.units for x in self.cores])

    def run(self, traffic: Traffic | None, qos: int) -> int:
        """The job's cycles."""
        host = Host(traffic, self._memory, self._origin, yields=qos > 0) if traffic else None
        serve(self._events, self._memory, self._directions, self._cruise, host)
        return max(self._streams.end_cycles)


class _Core:
    """The stages, as clients of the core's ports."""

    def __init__(
        self,
        events: Events,
        geometry: Geometry,
        cutter: Cutter,
        ports: Sequence[Port],
    ) -> None:
        rivals = {Buffer.INPUT: Rival(), Buffer.ACC: Rival()}
        self.store = ports[port_of(Stage.STORE, len(ports))].store(
            geometry, cutter, rivals[Buffer.INPUT]
        )
        self.movers: dict[Stage, Mover] = {Stage.STORE: self.store}
        for stages, port in zip(PORT_STAGES[len(ports)], ports, strict=True):
            if stages == (Stage.STORE,):
                continue
            reader = port.reader()
            for stage in stages:
                if stage is Stage.FETCH:
                    self.fetch = Fetch(events, geometry, reader)
                    reader.clients.append(self.fetch)
                elif stage is not Stage.STORE:
                    self.movers[stage] = load = Load(events, geometry, cutter, reader, rivals)
                    reader.clients.append(load)
        self.units: dict[Stage, Unit] = {**self.movers}
        self.units[Stage.COMPUTE] = Sequencer(events, geometry, rivals[Buffer.ACC])
