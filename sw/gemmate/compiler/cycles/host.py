"""The host, as one more direction at the DRAM."""

from __future__ import annotations

from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.memory import Memory
from gemmate_hw.spec.timing import ARBITER_CYCLES, START_CYCLES
from gemmate_hw.spec.traffic import Traffic


def origin_cycle(geometry: Geometry) -> int:
    """The job's first request is on the pins. The host's cycles count from it."""
    shared = len(geometry.port_cores[geometry.port_of(Stage.FETCH)]) > 1
    return START_CYCLES + 1 + ARBITER_CYCLES * shared


class Host:
    """Waits for each line of a block, and then for the next block's time.

    One that ``yields`` has a lower AxQOS than every port.
    """

    def __init__(self, traffic: Traffic, memory: Memory, origin: int, *, yields: bool) -> None:
        _, self.lines_left, due, self.credit_bytes = traffic.state(memory)
        self.yields, self.origin, self.waiting_from = yields, origin, origin
        self._traffic, self._due = traffic, origin + due
        if not self.lines_left:
            self._await_block()

    def move_line(self, cycle: int) -> None:
        self.lines_left -= 1
        if not self.lines_left:
            self._await_block()

    def _await_block(self) -> None:
        self.waiting_from, self.lines_left = self._due, self._traffic.block_lines
        self._due += self._traffic.period_cycles
