"""What every device offers to the layer above."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError, brief
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.registers import CAUSES, MAX_QOS, Cause
from gemmate_hw.spec.traffic import Traffic

from .engine import Engine
from .power import Power

Progress: TypeAlias = Callable[[int, int], None]
"""Called now and then with the instructions retired and their total, tokens left out."""
Qos: TypeAlias = int | Sequence[int]
NO_QOS = "only `verilator` and `pynq` take a qos; give an agent its own --qos"


@dataclass(frozen=True)
class Execution:
    """The result of one job. A device that keeps no time has no cycles, counters or marks."""

    outputs: dict[str, Array]
    """In the device's shape and type."""
    cycles: int | None = None
    counters: dict[str, int] = field(default_factory=dict)
    mark_cycles: tuple[int, ...] = ()
    core: int = 0
    """The first that it took."""
    start_cycle: int | None = None
    """Of a queued job in a simulation: when it was started, on the simulator's clock."""


@dataclass(frozen=True)
class Contended:
    """A job that ran while the host wrote to the DRAM."""

    execution: Execution
    block_cycles: tuple[int, ...]
    """How long the host took over each block that was under way during the job."""


class Fault(GemmateError):
    """A job stopped. ``index`` counts instructions in that stage's queue (fetch: the stream).

    ``ports`` names the memory ports that have timed out, be that the cause or not. ``core`` counts
    from the job's first.
    """

    def __init__(
        self, cause: Cause, stage: Stage, index: int, ports: Sequence[str] = (), core: int = 0
    ) -> None:
        super().__init__(cause, stage, index)
        self.cause, self.stage, self.index, self.ports = cause, stage, index, tuple(ports)
        self.core = core

    def __str__(self) -> str:
        place = f" at {self.stage.name.lower()} instruction {self.index}"
        place += f" of core {self.core}" * bool(self.core)
        text = f"the job stopped{place * (self.cause is not Cause.DEADLOCK)}: {CAUSES[self.cause]}"
        if self.ports and self.cause is not Cause.TIMEOUT:
            text += f"; then {CAUSES[Cause.TIMEOUT]}"
        return f"{text} ({' and '.join(self.ports)})" if self.ports else text


class Hang(GemmateError):
    """A job neither ended nor moved."""


class Lost(GemmateError):
    """A device is out of reach or stuck, or no longer holds what was loaded."""


class Mismatch(GemmateError):
    """The hardware and the golden device differ. The message says where."""


def qos_levels(qos: object, ports: int | None) -> tuple[int, ...]:
    """Each port's AxQOS, from one level for all or a list. ``ports`` may not be known yet."""
    levels: Any = tuple(qos) if isinstance(qos, (list, tuple)) else (qos,) * (ports or 1)
    if not all(type(level) is int and 0 <= level <= MAX_QOS for level in levels):
        raise GemmateError(
            f"qos = {brief(qos)}: must be an integer from 0 to {MAX_QOS}, or one for each port"
        )
    if ports is not None and len(levels) != ports:
        raise GemmateError(f"qos = {brief(qos)}: the device has memory_ports = {ports}")
    return tuple(levels)


class Backend(ABC):
    kind: str
    """What runs the jobs: ``golden``, ``verilator`` or ``pynq``, be it behind an agent."""
    config: Config
    identity: str
    """With its config, this tells the device from any other whose cycles may differ."""
    board: str | None = None
    """The board's name, if its bitstream gives one."""
    power_rails: tuple[str, ...] = ()

    @abstractmethod
    def execute(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        """Run one job on inputs that have the device's shape and type."""

    @abstractmethod
    def check(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        """Like ``execute``, but raise :class:`Mismatch` unless DRAM ends as the golden device's."""

    @abstractmethod
    def engine(self) -> Engine:
        """What a job queue runs its jobs on. Close it before the backend."""

    def measure_power(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Power:
        """Repeat a job while the ``power_rails`` are sampled."""
        raise GemmateError(f"the {self.kind} device has no power rails")

    def contend(
        self, program: Program, inputs: Mapping[str, Array], traffic: Traffic, qos: int = 0
    ) -> Contended:
        """Run one job beside the host's writes, with this AxQOS on every port."""
        raise GemmateError(f"the {self.kind} device keeps no time")

    def set_qos(self, levels: Sequence[int]) -> None:
        """Give each memory port its AxQOS, for the jobs to come."""
        raise GemmateError(NO_QOS)

    def capacity_bytes(self, limit_bytes: int) -> int:
        """How much is sensible to :meth:`load`, up to a limit."""
        return limit_bytes

    def load(self, program: Program) -> None:  # noqa: B027
        """Keep a program in the device's memory until it is evicted.

        One other thread may load and evict while a job runs. A simulation has nothing to do:
        copying a program takes none of its cycles.
        """

    def evict(self, program: Program) -> None:  # noqa: B027
        """Give back the memory of a program, if it was loaded."""

    def settle(self) -> None:  # noqa: B027
        """Leave the hardware idle, or say why it cannot be."""

    @abstractmethod
    def close(self) -> None:
        """Release whatever the device holds."""
