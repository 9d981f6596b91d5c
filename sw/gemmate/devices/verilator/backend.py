"""Runs programs in the Verilated RTL."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from gemmate.devices.backend import Backend, Contended, Execution, Fault, Hang, Mismatch, Progress
from gemmate.devices.bank_engine import BankEngine
from gemmate.devices.banks import Banks
from gemmate.devices.check.report import explain
from gemmate.devices.engine import Engine
from gemmate.devices.golden import GoldenCore
from gemmate.devices.job import Job, execution_of
from gemmate.devices.layout import Layout
from gemmate.devices.memory.ledger import Ledger
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.traffic import Traffic

from .dram import Dram
from .probes import Probes
from .replay import Replay, SimulatorRig
from .simulator import Simulator


class VerilatorBackend(Backend):
    """The accelerator that ``library`` holds, on the memory that its ``config`` names."""

    kind = "verilator"

    def __init__(self, config: Config, library: Path) -> None:
        self.identity = library.parent.name  # A hash of the Verilog and the harness.
        self.config, self._library = config, library
        self._simulator = Simulator(config, library)
        self._banks = Banks(self._simulator, config)
        self._qos: Sequence[int] = ()
        self.elapsed_cycles = 0
        """How long the latest job ran, well or not."""

    def execute(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        return self._run(program, Layout(program).dram(inputs), progress).execution

    def check(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        layout = Layout(program)
        expected, found = layout.dram(inputs), layout.dram(inputs)
        GoldenCore(self.config).run(expected, layout.descriptor_address)
        try:
            execution = self._run(program, found, progress).execution
            if np.array_equal(found, expected):
                return execution
            limit = execution.cycles or 0
        except (Fault, Hang):
            limit = self.elapsed_cycles
        dram = layout.dram(inputs)

        def cycles_of(position: int) -> range:
            replay = Replay(self.config, self._library, dram)
            return replay.cycles_of(image_of(program), position, limit)

        with closing(SimulatorRig(self.config, self._library)) as rig:
            raise Mismatch(explain(rig, self.config, program, layout, dram, cycles_of=cycles_of))

    def engine(self) -> Engine:
        dram = Dram(self.config.address_bits)
        memory = Ledger(dram, timed=False)

        def settle() -> Banks:
            self._banks.settle()
            memory.release()
            self._simulator.attach(dram.bytes)
            return self._banks

        return BankEngine(self.config.cores, memory, settle, lambda: self._simulator.now)

    def contend(
        self, program: Program, inputs: Mapping[str, Array], traffic: Traffic, qos: int = 0
    ) -> Contended:
        self._banks.set_qos([qos] * self.config.memory_ports)
        try:
            return self._run(program, Layout(program).dram(inputs), None, traffic)
        finally:
            self._banks.set_qos(self._qos)

    def set_qos(self, levels: Sequence[int]) -> None:
        self._qos = levels
        self._banks.set_qos(levels)

    def watch(self) -> Probes:
        """Log what the stages and ports do in the jobs to come."""
        return Probes(self._simulator, self.config)

    def close(self) -> None:
        self._simulator.close()

    def _run(
        self,
        program: Program,
        dram: Array,
        progress: Progress | None,
        traffic: Traffic | None = None,
    ) -> Contended:
        layout = Layout(program)
        self._banks.settle()
        start = self._simulator.now
        try:
            with self._simulator.attached(dram):
                if traffic:
                    self._simulator.contend(traffic)
                report = Job.of(program).run(
                    self._banks.drivers[0], layout.descriptor_address, progress
                )
                blocks = self._simulator.finish_blocks(report.cycles) if traffic else ()
        finally:
            self.elapsed_cycles = self._simulator.now - start
        return Contended(execution_of(report, layout.read_outputs(dram)), blocks)
