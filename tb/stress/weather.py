"""How each bus behaves in one run: its stalls, its latencies and the liberties that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

CHANNELS = ("ar", "r", "aw", "w", "b")
LONGEST_LATENCY_CYCLES = 200

_FREE = (0, 1)
_BRIEF = (_FREE, (30, 8), (100, 3), (70, 48), (100, 48))
_LONG = ((90, 400), (100, 1500))
"""The percentage of stalls in every other phase, and the longest phase in cycles."""


@dataclass(frozen=True)
class Weather:
    """Every tenth seed from 0 is calm: no stall and no latency. Others differ from port to port."""

    seed: int = 0

    def habits(self, memory_ports: int) -> list[int]:
        """The members of a ``Habits`` for each memory port, and then for the control port."""
        random, numbers = Random(self.seed), []
        for bus in range(memory_ports + 1):
            calm = not self.seed % 10 or random.random() < 0.15
            latency = 0 if calm else random.choice([0, 3, 3, 30, 30, LONGEST_LATENCY_CYCLES])
            depth = 16 if calm else random.choice([1, 2, 8, 16, 16])
            numbers += [latency, depth, random.getrandbits(1), random.getrandbits(1)]
            for _ in CHANNELS:
                stalls = random.choice(2 * _BRIEF + _LONG * (bus < memory_ports))
                numbers += [*_FREE, 0] if calm else [*stalls, random.random() < 0.3]
        return numbers


CALM = Weather()
