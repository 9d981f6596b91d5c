"""What a job queue asks of a device: to start jobs, and to wait for none in particular."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.errors import GemmateError

if TYPE_CHECKING:
    from .backend import Execution, Progress


class NoRoom(GemmateError):
    """A job cannot start now. It may once others have ended, or have given up their outputs."""


class Link(NamedTuple):
    """An output that the device holds, by its job's number."""

    job: int
    output: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    """A job whose inputs are all there: each is in ``arrays`` or in ``links``."""

    number: int
    program: Program
    arrays: Mapping[str, Array]
    links: Mapping[str, Link]
    keep: bool
    """If it ends well, the device should hold its outputs until they are dropped."""
    progress: Progress
    """If it raises, the job is stopped and ends with that error."""


Ended: TypeAlias = "list[tuple[int, Execution | BaseException]]"
"""The number and the outcome of some jobs."""


class Engine(ABC):
    """One thread calls it. Its backend runs nothing else while one of these jobs is under way."""

    places = 1
    """Its cores, or as many jobs as it likes to have in hand."""
    rings = False
    """Its jobs go on unpolled, and it calls ``ring`` as each ends."""
    ring: Callable[[], None]

    def width(self, program: Program) -> int:
        """How many places a job takes. Several are always the first."""
        return 1

    @abstractmethod
    def start(self, order: Order, place: int) -> None: ...

    @abstractmethod
    def poll(self) -> Ended:
        """Let the jobs go on for a short while."""

    @abstractmethod
    def holds(self, job: int) -> bool:
        """Whether a link can name its outputs."""

    @abstractmethod
    def drop(self, job: int) -> None:
        """Free its outputs, if they are held. No job that is under way reads them."""

    @abstractmethod
    def close(self) -> None:
        """Stop every job, and free all."""
