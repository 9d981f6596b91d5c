"""The few signals of the RTL that tell what each stage and port does in each cycle."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gemmate.devices.activity import Activity, CoreActivity, QueueActivity, Steps
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import QUEUES, Geometry, Stage, instance_name

from .simulator import Simulator

_RUNNING = "control.cycles_event"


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
        self._simulator, self._config = simulator, config
        self._probes = {p: simulator.watch(f"{config.module_prefix}.{p}") for p in _paths(config)}

    def activity(self, cores: int) -> Activity:
        """Of the latest job, which took so many cores from the first on, and must have ended."""
        start, stop = self._simulator.changes(self._probes[_RUNNING])[-2:, 0].tolist()

        def steps(path: str) -> Steps:
            cycles, values = self._simulator.changes(self._probes[path]).T
            job = slice(np.searchsorted(cycles, start, "right") - 1, np.searchsorted(cycles, stop))
            return Steps(np.maximum(cycles[job] - start, 0), values[job])

        def steps_of(paths: dict[str, str]) -> dict[str, Steps]:
            return {name: steps(path) for name, path in paths.items()}

        def queue_of(core: int, queue: Stage) -> QueueActivity:
            signals = steps_of(_queue(self._config, core, queue))
            return QueueActivity(**{"peer": Steps.constant(0)} | signals)

        def core_of(core: int) -> CoreActivity:
            queues = {queue: queue_of(core, queue) for queue in QUEUES}
            return CoreActivity(queues=queues, **steps_of(_fetch(core) | _sequencer(core)))

        def beats(direction: str) -> list[Steps]:
            ports = (
                [steps(_beats(core, port, direction)) for core in users]
                for port, users in enumerate(Geometry(self._config).port_cores)
            )
            return [Steps.of(lambda *each: np.sum(each, axis=0), *users) for users in ports]

        return Activity(
            cycles=stop - start,
            cores=[core_of(core) for core in range(cores)],
            read_beats=beats("read"),
            write_beats=beats("write"),
        )


def _paths(config: Config) -> Iterator[str]:
    """Each is a register, or follows from registers alone."""
    yield _RUNNING
    for core, ports in enumerate(Geometry(config).core_ports):
        yield from _fetch(core).values()
        yield from (_beats(core, port, way) for port in ports for way in ("read", "write"))
        yield from (path for queue in QUEUES for path in _queue(config, core, queue).values())
        yield from _sequencer(core).values()


def _fetch(core: int) -> dict[str, str]:
    control = instance_name("control", core)
    return {
        "fetch_busy": f"{control}.fetch_busy_cycles_event",
        "fetch_stalled": f"{control}.fetch_stall_cycles_event",
    }


def _sequencer(core: int) -> dict[str, str]:
    nest = f"{instance_name('core', core)}.compute.sequencer.nest"
    return {"has_step": f"{nest}.o_valid", "may_step": f"{nest}.o_ready"}


def _beats(core: int, port: int, direction: str) -> str:
    return f"{instance_name('control', core)}.port{port}_{direction}_beats_event"


def _queue(config: Config, core: int, queue: Stage) -> dict[str, str]:
    scope = f"{instance_name('core', core)}.{queue.name.lower()}_queue"
    paths = {name: f"{scope}.{name}" for name in ("issued", "retired", "waiting")}
    return paths | ({"peer": f"{scope}.peer_queue"} if config.cores > 1 else {})
