"""What the RTL did in each layer's cycles, and in the whole job's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gemmate.devices.activity import Steps
from gemmate.flows.measures import utilization
from gemmate_hw.spec.geometry import Geometry

from .run import Run
from .waits import State


@dataclass(frozen=True, kw_only=True)
class Figures:
    macs: int
    cycles: int
    predicted_cycles: int
    utilization: float | None
    read_bytes: int
    write_bytes: int
    state_cycles: dict[State, int]

    @property
    def moved_bytes(self) -> int:
        return self.read_bytes + self.write_bytes

    @property
    def longest_state(self) -> State:
        return max(State, key=lambda state: self.state_cycles[state])

    @property
    def longest_wait(self) -> State | None:
        waits = [s for s, cycles in self.state_cycles.items() if cycles and s is not State.BUSY]
        return max(waits, key=lambda state: self.state_cycles[state], default=None)


def layer_figures(run: Run) -> list[Figures]:
    macs = [layer.macs for layer in run.result.layers]
    predicted = [layer.cycles for layer in run.prediction.layers]
    return list(_figures(run, run.layer_edges, macs, predicted))


def job_figures(run: Run) -> Figures:
    macs = sum(layer.macs for layer in run.result.layers)
    return next(_figures(run, [0, run.activity.cycles], [macs], [run.prediction.cycles]))


def _figures(
    run: Run, edges: Sequence[int], macs: Sequence[int], predicted: Sequence[int]
) -> Iterator[Figures]:
    def traffic(ports: Sequence[Steps]) -> list[int]:
        beats = zip(*(port.sums(edges) for port in ports), strict=True)
        return [sum(each) * Geometry(run.config).bus_bytes for each in beats]

    read, written = traffic(run.activity.read_beats), traffic(run.activity.write_beats)
    states = {state: Steps.of(partial(np.equal, state), run.states).sums(edges) for state in State}
    for at, cycles in enumerate(np.diff(edges).tolist()):
        yield Figures(
            macs=macs[at],
            cycles=cycles,
            predicted_cycles=predicted[at],
            utilization=utilization(macs[at], cycles, run.config),
            read_bytes=read[at],
            write_bytes=written[at],
            state_cycles={state: sums[at] for state, sums in states.items()},
        )
