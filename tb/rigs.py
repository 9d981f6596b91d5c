"""Every block side by side in one module, so that one build serves all their benches."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from amaranth import Module
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from gemmate_hw.axi.arbiter import HEARD, Arbiter
from gemmate_hw.axi.reader import Reader
from gemmate_hw.axi.signatures import AXI_LITE, axi, read_client
from gemmate_hw.axi.slave import LiteSlave
from gemmate_hw.axi.watchdog import Watchdog
from gemmate_hw.axi.writer import Writer, write_beat
from gemmate_hw.control import Control
from gemmate_hw.core.alu import Alu
from gemmate_hw.core.array import MacArray
from gemmate_hw.core.compute import Compute
from gemmate_hw.core.datapath import add_buffers
from gemmate_hw.core.epilogue import Epilogue
from gemmate_hw.core.fetch import Fetch
from gemmate_hw.core.load import Load
from gemmate_hw.core.queues import InstructionQueue
from gemmate_hw.core.store import Store
from gemmate_hw.spec.encoding import encoding_of
from gemmate_hw.spec.geometry import Buffer, Geometry, Stage

from .axi_rules import AxiRules
from .watched import add_rules, buses_of, with_verdicts


class OnBus(wiring.Component):
    """A stage on its own half of a memory port. It has the members that the two do not share."""

    def __init__(self, stage: Any, geometry: Geometry) -> None:
        if isinstance(stage, Store):
            half: Any = Writer(geometry=geometry)
            self._link, shared = (stage.o, half.i), ("o", "i")
        else:
            half = Reader(geometry=geometry, clients=1)
            self._link, shared = (stage.memory, half.clients[0]), ("memory", "clients")
        self._parts = stage, half
        parts = zip(self._parts, shared, strict=True)
        self._owners = {
            k: part for part, name in parts for k in part.signature.members if k != name
        }
        super().__init__({k: part.signature.members[k] for k, part in self._owners.items()})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.stage, m.submodules.port = self._parts
        wiring.connect(m, *self._link)
        for name, part in self._owners.items():
            _expose(m, self.signature.members[name], getattr(part, name), getattr(self, name))
        return m


class ControlOnBus(wiring.Component):
    """A core's control block, behind the control port."""

    def __init__(self, geometry: Geometry) -> None:
        self._control = Control(geometry=geometry)
        members = self._control.signature.members
        self._kept = [name for name in members if name != "bank"]
        super().__init__({"bus": In(AXI_LITE)} | {name: members[name] for name in self._kept})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.slave = slave = LiteSlave()
        m.submodules.block = control = self._control
        wiring.connect(m, wiring.flipped(self.bus), slave.bus)
        wiring.connect(m, *slave.banks, control.bank)
        for name in self._kept:
            _expose(m, self.signature.members[name], getattr(control, name), getattr(self, name))
        return m


class SharedPort(wiring.Component):
    """An arbiter whose masters are each a reader and a writer. A master's QoS is its number."""

    def __init__(self, geometry: Geometry, masters: int) -> None:
        self._geometry = geometry
        super().__init__(
            {
                "reads": In(read_client(geometry)).array(masters),
                "writes": In(stream.Signature(write_beat(geometry))).array(masters),
                "retire": Out(masters),
                "failed": Out(masters),
                "bus": Out(axi(geometry)),
                "heard": Out(HEARD),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.block = arbiter = Arbiter(geometry=self._geometry, masters=len(self.reads))
        wiring.connect(m, arbiter.bus, wiring.flipped(self.bus))
        m.d.comb += self.heard.eq(arbiter.heard)
        for at, master in enumerate(arbiter.masters):
            m.submodules[f"reader{at}"] = reader = Reader(geometry=self._geometry, clients=1)
            m.submodules[f"writer{at}"] = writer = Writer(geometry=self._geometry)
            wiring.connect(m, wiring.flipped(self.reads[at]), *reader.clients)
            wiring.connect(m, wiring.flipped(self.writes[at]), writer.i)
            for half in (reader.bus, writer.bus):
                for name, pin in half.signature.members.items():
                    _expose(m, pin, getattr(half, name), getattr(master, name))
            m.d.comb += [
                master.arqos.eq(at),
                master.awqos.eq(at),
                self.retire[at].eq(writer.retire),
                self.failed[at].eq(writer.fault.any()),
            ]
        return m


class Buffers(wiring.Component):
    """All the buffers as the core lays them out, with pins in place of the stages."""

    def __init__(self, geometry: Geometry, stages: dict[str, Any]) -> None:
        self._geometry = geometry
        prefixes = (*(buffer.name.lower() for buffer in Buffer), "raw")

        def buffer_ports(stage: Any) -> wiring.Signature:
            members = stage.signature.members.flip()
            return wiring.Signature({k: members[k] for k in members if k.startswith(prefixes)})

        super().__init__({name: Out(buffer_ports(stage)) for name, stage in stages.items()})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        stages: dict[str, Any] = {}
        for name, member in self.signature.members.items():
            ports = {k: _flipped(getattr(getattr(self, name), k)) for k in member.signature.members}
            stages[name] = SimpleNamespace(**ports)
        add_buffers(m, self._geometry, **stages)
        return m


class Blocks(wiring.Component):
    """The pins of each block start with its name. The blocks share only clock and reset.

    Each AXI bus has the rules beside it, and their verdicts among its pins.
    """

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        stages = {
            "load": Load(geometry=geometry, queue=Stage.LOAD),
            "weights": Load(geometry=geometry, queue=Stage.WEIGHTS),
            "store": Store(geometry=geometry),
            "compute": Compute(geometry=geometry),
        }
        self._blocks = {
            "fetch": OnBus(Fetch(geometry=geometry, lookups=2), geometry),
            "queue": InstructionQueue(bits=encoding_of(geometry.config).transfer),
            **{name: OnBus(stages[name], geometry) for name in ("load", "weights", "store")},
            "reader": Reader(geometry=geometry, clients=3),
            "arbiter": SharedPort(geometry, masters=3),
            "watchdog": Watchdog(bits=3),
            "buffers": Buffers(geometry, stages),
            "array": MacArray(geometry=geometry),
            "alu": Alu(bits=geometry.sum_bits),
            "epilogue": Epilogue(geometry=geometry),
            "compute": stages["compute"],
            "control": ControlOnBus(geometry),
        }
        super().__init__(
            {name: Out(with_verdicts(block.signature)) for name, block in self._blocks.items()}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        for name, block in self._blocks.items():
            m.submodules[name] = block
            pins = getattr(self, name)
            _expose(m, Out(block.signature), block, pins)
            for key, bus in buses_of(block.signature).items():
                add_rules(m, f"{name}_{key}", AxiRules(bus, self._geometry), getattr(pins, key))
        return m


def _flipped(port: Any) -> Any:
    return [*map(wiring.flipped, port)] if isinstance(port, list) else wiring.flipped(port)


def _expose(m: Module, member: wiring.Member, inner: Any, outer: Any) -> None:
    """Join a member of a submodule, be it a port, an interface or a list, to its parent's."""
    signature = wiring.Signature({"it": member})
    ends = (signature.flatten(SimpleNamespace(it=end)) for end in (inner, outer))
    for (_, pin, inside), (_, _, outside) in zip(*ends, strict=True):
        m.d.comb += inside.eq(outside) if pin.flow is In else outside.eq(inside)
