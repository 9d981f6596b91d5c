"""What a core can meet at the DRAM and on its ports, besides the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.isa import Transfer
from gemmate_hw.spec.memory import LINE_BYTES

from ..bursts import Burst, Cutter

Direction: TypeAlias = tuple[int, bool]
"""A port, and whether it writes. Stages with the same one share its turns at the DRAM."""
Tally: TypeAlias = tuple[tuple[Burst, int], ...]
"""How many bursts of each kind a transfer has."""
Users: TypeAlias = dict[tuple[int, Stage], set[Burst]]
"""The kinds of burst of each core's stages, for those that are taken never to rest."""


def direction(geometry: Geometry, core: int, stage: Stage) -> Direction:
    return geometry.port_of(stage, core), stage is Stage.STORE


def tally(cutter: Cutter, task: Transfer) -> Tally:
    kinds: Counter[Burst] = Counter()
    for part in cutter.parts(task):
        kinds.update(part.bursts)
    return tuple(kinds.items())


def full_burst(geometry: Geometry, each: int = 1) -> Burst:
    """One with ``each`` pieces in a beat."""
    line_bytes = min(LINE_BYTES, geometry.burst_bytes)
    beats, lines = line_bytes // geometry.bus_bytes, geometry.burst_bytes // line_bytes
    line = beats, beats * each, min(beats, 2) * each, each
    return beats * lines, beats * each * lines, (line,) * lines


def strangers(geometry: Geometry, cores: Iterable[int], loads: Iterable[set[Burst]]) -> Users:
    """The stages of cores that run other jobs.

    Their loads could hold a port for any time. They are taken to need two cycles a beat, as a
    misaligned one does, or to be like these ``loads``.
    """
    full = {full_burst(geometry, 2)}
    kinds = dict.fromkeys((Stage.FETCH, Stage.WEIGHTS, Stage.STORE), full)
    kinds[Stage.LOAD] = full.union(*loads)
    return {(core, stage): own for core in cores for stage, own in kinds.items()}


class Crowd:
    """The other cores among some ``users``, as one core's stage finds them."""

    def __init__(self, geometry: Geometry, users: Users, core: int, stage: Stage) -> None:
        own = direction(geometry, core, stage)
        others = {user: direction(geometry, *user) for user in users if user[0] != core}
        self.directions = set(others.values()) - {own}
        sharing = [user for user, used in others.items() if used == own]
        self.sharers = len({core for core, _ in sharing})
        """The cores whose bursts stand in line with the stage's."""
        self.bursts = set[Burst]().union(*(users[user] for user in sharing))
        """Their kinds."""
        if sharing:  # They lose turns to this core's own stages too.
            self.directions.add((own[0], not own[1]))
