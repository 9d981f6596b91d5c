"""The top of the design."""

from __future__ import annotations

from typing import Any

from amaranth import Cat, Module, ResetInserter
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from .axi.arbiter import Arbiter
from .axi.signatures import AXI_LITE, axi
from .axi.slave import LiteSlave
from .control import Control
from .core.core import Core
from .spec.config import Config
from .spec.geometry import CONTROL_PORT, INTERRUPT_PIN, Geometry, instance_name, memory_port_name
from .team import add_team


class Accelerator(wiring.Component):
    """The accelerator that ``config`` describes, in the ``sync`` domain.

    Its members are the AXI4-Lite slave ``s_axi_control``, the AXI4 masters ``m_axi_0`` and up, and
    the level-high ``interrupt``. No path from an input to an output is combinational.
    """

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be a Config, such as Config.load(...), not {config!r}")
        self._geometry = Geometry(config)
        self._ports = [memory_port_name(index) for index in range(config.memory_ports)]
        masters = dict.fromkeys(self._ports, Out(axi(self._geometry)))
        super().__init__({CONTROL_PORT: In(AXI_LITE), **masters, INTERRUPT_PIN: Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        geometry, count = self._geometry, self._geometry.config.cores
        m.submodules.slave = slave = LiteSlave(banks=count)
        wiring.connect(m, wiring.flipped(getattr(self, CONTROL_PORT)), slave.bus)
        controls = [Control(geometry=geometry) for _ in range(count)]
        cores = [Core(geometry=geometry, index=index) for index in range(count)]
        for index, (control, core) in enumerate(zip(controls, cores, strict=True)):
            m.submodules[instance_name("control", index)] = control
            m.submodules[instance_name("core", index)] = ResetInserter(control.core_reset)(core)
            wiring.connect(m, slave.banks[index], control.bank)
        add_team(m, geometry, controls, cores)
        m.d.comb += self.interrupt.eq(Cat(control.interrupt for control in controls).any())

        for index, users in enumerate(geometry.port_cores):
            buses = [wiring.flipped(getattr(self, self._ports[index]))]
            if len(users) > 1:
                arbiter = Arbiter(geometry=geometry, masters=len(users))
                # Its turns start afresh, so that a job's cycles do not depend on the job before.
                idle = Cat(controls[user].core_reset for user in users).all()
                m.submodules[f"arbiter{index}"] = ResetInserter(idle)(arbiter)
                wiring.connect(m, arbiter.bus, *buses)
                m.d.comb += [cores[user].heard.eq(arbiter.heard) for user in users]
                buses = arbiter.masters
            for user, bus in zip(users, buses, strict=True):
                control = controls[user]
                port = cores[user].ports[geometry.core_ports[user].index(index)]
                wiring.connect(m, port, bus)
                m.d.comb += [
                    bus.arqos.eq(control.qos[index]),
                    bus.awqos.eq(control.qos[index]),
                    control.read_beats[index].eq(port.rvalid & port.rready),
                    control.write_beats[index].eq(port.wvalid & port.wready),
                ]
        return m
