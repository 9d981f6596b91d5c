"""What every device offers to the layer above."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Stage
from gemmate_hw.spec.registers import CAUSES, Cause

Progress: TypeAlias = Callable[[int, int], None]
"""Called now and then with the instructions retired and their total, tokens left out."""


@dataclass(frozen=True)
class Execution:
    """The result of one job. A device that keeps no time has no cycles, counters or marks."""

    outputs: dict[str, Array]
    """In the device's shape and type."""
    cycles: int | None = None
    counters: dict[str, int] = field(default_factory=dict)
    mark_cycles: tuple[int, ...] = ()


class Fault(GemmateError):
    """A job stopped. ``index`` counts instructions in that stage's queue (fetch: the stream)."""

    def __init__(self, cause: Cause, stage: Stage, index: int) -> None:
        super().__init__(cause, stage, index)
        self.cause, self.stage, self.index = cause, stage, index

    def __str__(self) -> str:
        place = f"{self.stage.name.lower()} instruction {self.index}"
        return f"the job stopped at {place}: {CAUSES[self.cause]}"


class Timeout(Fault):
    """A job stopped because ``ports``, by name, do not answer."""

    def __init__(self, stage: Stage, index: int, ports: Sequence[str]) -> None:
        super().__init__(Cause.TIMEOUT, stage, index)
        self.ports = tuple(ports)

    def __str__(self) -> str:
        return f"{super().__str__()} ({' and '.join(self.ports)})"


class Hang(GemmateError):
    """A job neither ended nor moved."""


class Mismatch(GemmateError):
    """The hardware and the golden device differ. The message says where."""


class Backend(Protocol):
    def execute(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        """Run one job on inputs that have the device's shape and type."""

    def check(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        """Like ``execute``, but raise :class:`Mismatch` unless DRAM ends as the golden device's."""

    def close(self) -> None:
        """Release whatever the device holds."""
