"""The few signals of the RTL that tell what each stage and port does in each cycle."""

from __future__ import annotations

from dataclasses import fields

import numpy as np

from gemmate.devices.activity import Activity, QueueActivity, Steps
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES, Stage

from .simulator import Simulator

_RUNNING = "control.cycles_event"
_FETCH = {
    "fetch_busy": "control.fetch_busy_cycles_event",
    "fetch_stalled": "control.fetch_stall_cycles_event",
}
_SEQUENCER = {
    "has_step": "core.compute.sequencer.nest.o_valid",
    "may_step": "core.compute.sequencer.nest.o_ready",
}


def public_signals(config: Config) -> str:
    """The Verilator control file that lets the harness read them."""
    lines = ["`verilator_config"]
    for path in _paths(config):
        *scopes, name = path.split(".")
        module = "_".join([config.module_prefix, *scopes])
        lines.append(f'public_flat_rd -module "{module}" -var "{name}"')
    return "".join(f"{line}\n" for line in lines)


class Probes:
    """Logs those signals from now on. The simulated hardware cannot tell."""

    def __init__(self, simulator: Simulator, config: Config) -> None:
        self._simulator, self._ports = simulator, range(config.memory_ports)
        self._probes = {p: simulator.watch(f"{config.module_prefix}.{p}") for p in _paths(config)}

    def activity(self) -> Activity:
        """Of the latest job, which must have ended."""
        start, stop = self._simulator.changes(self._probes[_RUNNING])[-2:, 0].tolist()

        def steps(path: str) -> Steps:
            cycles, values = self._simulator.changes(self._probes[path]).T
            job = slice(np.searchsorted(cycles, start, "right") - 1, np.searchsorted(cycles, stop))
            return Steps(np.maximum(cycles[job] - start, 0), values[job])

        def steps_of(paths: dict[str, str]) -> dict[str, Steps]:
            return {name: steps(path) for name, path in paths.items()}

        return Activity(
            cycles=stop - start,
            queues={queue: QueueActivity(**steps_of(_queue(queue))) for queue in QUEUES},
            read_beats=[steps(_beats(port, "read")) for port in self._ports],
            write_beats=[steps(_beats(port, "write")) for port in self._ports],
            **steps_of(_FETCH | _SEQUENCER),
        )


def _paths(config: Config) -> list[str]:
    """Each is a register, or follows from registers alone."""
    return [
        _RUNNING,
        *_FETCH.values(),
        *(_beats(port, way) for port in range(config.memory_ports) for way in ("read", "write")),
        *(path for queue in QUEUES for path in _queue(queue).values()),
        *_SEQUENCER.values(),
    ]


def _beats(port: int, direction: str) -> str:
    return f"control.port{port}_{direction}_beats_event"


def _queue(queue: Stage) -> dict[str, str]:
    return {f.name: f"core.{queue.name.lower()}_queue.{f.name}" for f in fields(QueueActivity)}
