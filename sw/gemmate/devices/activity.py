"""What each stage and port did in each cycle of a job."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.geometry import Stage


@dataclass(frozen=True, eq=False)
class Steps:
    """A signal that has ``values[i]`` from cycle ``starts[i]`` on. The first start is 0."""

    starts: Array
    values: Array

    @staticmethod
    def of(function: Callable[..., Array], *signals: Steps) -> Steps:
        """An elementwise function of other signals."""
        starts = np.unique(np.concatenate([signal.starts for signal in signals]))
        values = function(*(signal.at(starts) for signal in signals))
        changed = np.append(True, values[1:] != values[:-1])
        return Steps(starts[changed], values[changed])

    @staticmethod
    def constant(value: int) -> Steps:
        return Steps(np.zeros(1, np.int64), np.array([value]))

    def delayed(self, cycles: int) -> Steps:
        return Steps(np.append(0, self.starts[1:] + cycles), self.values)

    def at(self, cycles: Array | int) -> Array:
        return self.values[self._index(cycles)]

    def sums(self, edges: Sequence[int]) -> list[int]:
        """Its sum over the cycles from each edge up to the next."""
        totals = np.append(0, np.cumsum(np.diff(self.starts) * self.values[:-1]))
        cycles = np.array(edges, np.int64)
        index = self._index(cycles)
        return np.diff(totals[index] + (cycles - self.starts[index]) * self.values[index]).tolist()

    def spans(self, end: int) -> Iterator[tuple[int, int, int]]:
        """The start, stop and value of each step that is not zero. None goes past ``end``."""
        stops = np.append(self.starts[1:], end).clip(max=end)
        kept = (self.values != 0) & (self.starts < end)
        columns = (column[kept].tolist() for column in (self.starts, stops, self.values))
        return zip(*columns, strict=True)

    def _index(self, cycles: Array | int) -> Array:
        return np.searchsorted(self.starts, cycles, "right") - 1


@dataclass(frozen=True, kw_only=True)
class QueueActivity:
    """``issued`` and ``retired`` count its instructions, so each steps up by one."""

    issued: Steps
    retired: Steps
    waiting: Steps
    """A bit for each queue that the next instruction's tokens still wait for, and then one for
    a queue of another core."""
    peer: Steps
    """The latest token for another core, as ``peer * len(QUEUES) + other``."""

    @property
    def busy(self) -> Steps:
        return Steps.of(np.not_equal, self.issued, self.retired)


@dataclass(frozen=True, kw_only=True)
class CoreActivity:
    queues: Mapping[Stage, QueueActivity]
    fetch_busy: Steps
    fetch_stalled: Steps
    has_step: Steps
    """The sequencer has a step for the array, which takes it if ``may_step``."""
    may_step: Steps


@dataclass(frozen=True, kw_only=True)
class Activity:
    """Time is the job's ``cycles`` counter, as in its waves."""

    cycles: int
    cores: Sequence[CoreActivity]
    """Those that the job takes."""
    read_beats: Sequence[Steps]
    """For each port, 1 as a beat moves."""
    write_beats: Sequence[Steps]
