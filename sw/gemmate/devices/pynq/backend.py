"""Runs programs on the board that this process runs on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gemmate.devices import power
from gemmate.devices.backend import (
    Backend,
    Contended,
    Execution,
    Fault,
    Hang,
    Lost,
    Mismatch,
    Progress,
    Qos,
    qos_levels,
)
from gemmate.devices.bank_engine import BankEngine
from gemmate.devices.banks import Banks
from gemmate.devices.bitstream import Bitstream
from gemmate.devices.check.report import explain
from gemmate.devices.driver import JobReport, Stuck
from gemmate.devices.engine import Engine
from gemmate.devices.golden import GoldenCore
from gemmate.devices.job import Job, execution_of
from gemmate.devices.layout import Layout
from gemmate.devices.memory.ledger import Ledger
from gemmate.devices.memory.pool import free
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.job import DESCRIPTOR_BYTES, relocate_descriptor
from gemmate_hw.spec.traffic import Traffic

from .fabric import Fabric
from .library import import_pynq
from .pool import PynqPool
from .traffic import HostWriter

_ABANDONED: list[Any] = []
"""Buffers that a job which cannot stop may still write. They are kept until the process ends."""
_LOADED_SHARE = 0.75
"""Of the free pool. The rest is for the holes that evictions leave, and for other clients."""


class PynqBackend(Backend):
    kind = "pynq"

    def __init__(self, bitstream: Bitstream, qos: Qos | None = None) -> None:
        pynq, described = import_pynq(), bitstream.description
        self.bitstream = bitstream
        self.config, self.identity = described.config, bitstream.digest
        self.board, self.power_rails = described.board, described.power_rails
        self._qos = qos_levels(0 if qos is None else qos, self.config.memory_ports)
        self._pool = PynqPool(pynq, self.config.address_bits)
        self._memory = Ledger(self._pool)
        self._fabric = Fabric(pynq, bitstream)
        try:
            self._banks = Banks(self._fabric, self.config)
            self.set_qos(self._qos)
        except BaseException:
            self._fabric.close()
            raise

    def execute(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        self.settle()
        return self._run(program, inputs, progress)

    def engine(self) -> Engine:
        def settle() -> Banks:
            self.settle()
            return self._banks

        return BankEngine(self.config.cores, self._memory, settle)

    def contend(
        self, program: Program, inputs: Mapping[str, Array], traffic: Traffic, qos: int = 0
    ) -> Contended:
        levels, usual = qos_levels(qos, self.config.memory_ports), self._qos
        self.settle()
        with HostWriter(traffic, self.config.clock_mhz) as host:
            try:
                self.set_qos(levels)
                execution = self._run(program, inputs, None, host.begin)
            finally:
                self.set_qos(usual)
            return Contended(execution, host.finish(execution.cycles or 0))

    def set_qos(self, levels: Sequence[int]) -> None:
        self._qos = tuple(levels)
        self._fabric.pass_qos(any(levels))
        self._banks.set_qos(levels)

    def capacity_bytes(self, limit_bytes: int) -> int:
        return min(int(self._memory.free_bytes(2 * limit_bytes) * _LOADED_SHARE), limit_bytes)

    def load(self, program: Program) -> None:
        self._memory.load(program)

    def evict(self, program: Program) -> None:
        self._memory.evict(program)

    def check(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        layout, job = Layout(program), Job.of(program, timed=True)
        expected, found = layout.dram(inputs), layout.dram(inputs)
        GoldenCore(self.config).run(expected, layout.descriptor_address)
        with suppress(Fault, Hang):
            report = self.run_whole(job, found, layout.base, progress)
            if np.array_equal(found, expected):
                return execution_of(report, layout.read_outputs(found))
        rig = _Rig(self, job, progress)
        raise Mismatch(explain(rig, self.config, program, layout, layout.dram(inputs)))

    def measure_power(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> power.Power:
        def run() -> float:
            cycles = self.execute(program, inputs, progress).cycles or 0
            return cycles / self.config.clock_mhz / 1e6

        macs = sum(layer.macs for layer in image_of(program).layers)
        return power.measure(self._fabric.power_meter(), run, macs)

    def close(self) -> None:
        buffers = self._memory.surrender()
        try:
            self.settle()
            free(buffers)
        except GemmateError:
            _ABANDONED.extend(buffers)
        finally:
            self._fabric.close()

    def reset(self) -> None:
        """Clear the accelerator's buffers."""
        self.settle()
        self._reprogram()

    def run_whole(self, job: Job, dram: Array, base: int, progress: Progress | None) -> JobReport:
        """Run in place the job at the start of ``dram``, which was laid out for ``base``."""
        self.settle()
        buffer = self._memory.lend(len(dram))
        address, head = int(buffer.device_address), dram[:DESCRIPTOR_BYTES].tobytes()
        buffer[: len(dram)] = dram
        moved = relocate_descriptor(head, address - base)
        buffer[:DESCRIPTOR_BYTES] = np.frombuffer(moved, np.uint8)
        self._pool.flush(buffer)
        report = job.run(self._banks.drivers[0], address, progress)
        self._pool.invalidate(buffer)
        dram[:] = buffer[: len(dram)]
        if dram[:DESCRIPTOR_BYTES].tobytes() == moved:  # Else a stray write must show.
            dram[:DESCRIPTOR_BYTES] = np.frombuffer(head, np.uint8)
        return report

    def settle(self) -> None:
        """Leave the hardware idle. Only then can memory be given back."""
        try:
            self._banks.settle()
        except Stuck as stuck:
            if stuck.ports:  # A reset in mid-burst can wedge the processor's port for good.
                raise Lost(
                    f"{stuck}. If that lasts, switch the board off and on, and load no bitstream "
                    "before then"
                ) from None
            self._reprogram()
        self._memory.release()

    def _run(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        progress: Progress | None,
        cue: Callable[[], None] | None = None,
    ) -> Execution:
        try:
            execution = self._memory.take(program).run(
                self._banks.drivers[0], inputs, progress, cue
            )
        except BaseException:
            if self._is_idle():  # Else its memory stays taken until the hardware settles.
                self._memory.release()
            raise
        self._memory.release()
        return execution

    def _is_idle(self) -> bool:
        with suppress(Stuck):
            self._banks.settle()
            return True
        return False

    def _reprogram(self) -> None:
        """DRAM, and so each resident program, is left as it is."""
        self._fabric.program()
        self._banks = Banks(self._fabric, self.config)
        self.set_qos(self._qos)


class _Rig:
    """The board, for the search of a wrong instruction."""

    def __init__(self, backend: PynqBackend, whole: Job, progress: Progress | None) -> None:
        self._backend, self._job, self._progress = backend, whole, progress

    def reset(self) -> None:
        self._backend.reset()

    def run(self, dram: Array, base: int) -> int:
        return self._backend.run_whole(self._job, dram, base, self._progress).cycles
