"""What the RTL did in each layer's cycles, and in the whole job's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gemmate.devices.activity import Steps
from gemmate.flows.measures import utilization
from gemmate_hw.spec.geometry import Geometry, memory_port_name

from .run import Run
from .waits import State, states_of


@dataclass(frozen=True, kw_only=True)
class Figures:
    macs: int
    cycles: int
    predicted_cycles: int
    utilization: float | None
    read_bytes: int
    write_bytes: int
    core_cycles: list[dict[State, int]]
    """Those that each core's array spends in each state."""

    @cached_property
    def state_cycles(self) -> dict[State, int]:
        """Of all the arrays."""
        return {state: sum(own[state] for own in self.core_cycles) for state in self.core_cycles[0]}

    def share(self, state: State) -> float:
        return self.state_cycles[state] / (self.cycles * len(self.core_cycles))

    @property
    def moved_bytes(self) -> int:
        return self.read_bytes + self.write_bytes

    @property
    def longest_state(self) -> State:
        """Of the cores that the job takes; likewise the longest wait."""
        states = [state for state in self.state_cycles if state is not State.UNUSED]
        return max(states, key=lambda state: self.state_cycles[state])

    @property
    def longest_wait(self) -> State | None:
        others = (State.BUSY, State.UNUSED)
        waits = [s for s, cycles in self.state_cycles.items() if cycles and s not in others]
        return max(waits, key=lambda state: self.state_cycles[state], default=None)


class PortFigures(NamedTuple):
    name: str
    cores: Sequence[int]
    stages: Sequence[str]
    read_bytes: int
    write_bytes: int


def layer_figures(run: Run) -> list[Figures]:
    macs = [layer.macs for layer in run.result.layers]
    predicted = [layer.cycles for layer in run.prediction.layers]
    return list(_figures(run, run.layer_edges, macs, predicted))


def job_figures(run: Run) -> Figures:
    macs = sum(layer.macs for layer in run.result.layers)
    return next(_figures(run, [0, run.activity.cycles], [macs], [run.prediction.cycles]))


def port_figures(run: Run) -> list[PortFigures]:
    activity, geometry = run.activity, Geometry(run.config)

    def moved_bytes(beats: Steps) -> int:
        return beats.sums([0, activity.cycles])[0] * geometry.bus_bytes

    return [
        PortFigures(
            memory_port_name(port),
            cores,
            [stage.name.lower() for stage in geometry.port_stages[port]],
            moved_bytes(activity.read_beats[port]),
            moved_bytes(activity.write_beats[port]),
        )
        for port, cores in enumerate(geometry.port_cores)
    ]


def _figures(
    run: Run, edges: Sequence[int], macs: Sequence[int], predicted: Sequence[int]
) -> Iterator[Figures]:
    def traffic(ports: Sequence[Steps]) -> list[int]:
        beats = zip(*(port.sums(edges) for port in ports), strict=True)
        return [sum(each) * Geometry(run.config).bus_bytes for each in beats]

    read, written = traffic(run.activity.read_beats), traffic(run.activity.write_beats)
    states = states_of(run.config.cores)
    cores = [
        {state: Steps.of(partial(np.equal, state), own).sums(edges) for state in states}
        for own in run.states
    ]
    for at, cycles in enumerate(np.diff(edges).tolist()):
        yield Figures(
            macs=macs[at],
            cycles=cycles,
            predicted_cycles=predicted[at],
            utilization=utilization(macs[at], cycles, run.config),
            read_bytes=read[at],
            write_bytes=written[at],
            core_cycles=[{state: sums[at] for state, sums in own.items()} for own in cores],
        )
