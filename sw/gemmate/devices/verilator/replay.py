"""Running a job again from reset: to record its waves, to time an instruction, or in parts.

A job takes the same cycles every time, so a first run can say where a second should look.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gemmate.devices.backend import Progress
from gemmate.devices.driver import Driver
from gemmate.program.program import Image
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.geometry import Geometry, Stage
from gemmate_hw.spec.isa import Wait
from gemmate_hw.spec.registers import BANK_BYTES, REGISTERS

from .simulator import Simulator

_STEP_CYCLES = 2048
_POLL_CYCLES = 16
_CALIBRATION_CYCLES = 32  # Less than it takes to fetch a descriptor.
_READ_AGE_CYCLES = 2  # A read ends this long after the cycle whose value it gives.
_LEAD_CYCLES = 128  # An instruction starts while the one before is still in the pipeline.


class SimulatorRig:
    """The ``Rig`` of a search. A new simulator has nothing but zeros in its buffers."""

    def __init__(self, config: Config, library: Path) -> None:
        self._config, self._library = config, library
        self._open()

    def reset(self) -> None:
        self.close()
        self._open()

    def run(self, dram: Array, base: int) -> int:
        self._driver.settle()
        followers = [0] * (self._config.cores - 1)  # Any that the job takes shows that it moves.
        with self._simulator.attached(dram, base):
            return self._driver.run(
                base, marks=0, follower_marks=followers, on_poll=lambda _: None
            ).cycles

    def close(self) -> None:
        self._simulator.close()

    def _open(self) -> None:
        self._simulator = Simulator(self._config, self._library)
        self._driver = Driver(self._simulator, self._config)


class Replay:
    """The job at the start of ``dram``. Cycles are as the job's own counter gives them."""

    def __init__(self, config: Config, library: Path, dram: Array) -> None:
        self._config, self._library, self._dram = config, library, dram
        self._origin = 0
        with self._started() as simulator:
            simulator.pause(_CALIBRATION_CYCLES)
            counted = simulator.read(REGISTERS["cycles_low"].offset)
            self._origin = simulator.now - _READ_AGE_CYCLES - counted

    def record(self, path: Path, cycles: range, progress: Progress | None = None) -> None:
        """Write an FST from ``cycles.start`` to ``cycles.stop``. The library must trace."""
        shown = range(cycles.start, cycles.stop + 1)
        with self._started(waves=(path, shown)) as simulator:
            while (now := simulator.now - self._origin) < shown.stop:
                if progress:
                    progress(max(now, 0), shown.stop)
                simulator.pause(min(_STEP_CYCLES, shown.stop - now))
                simulator.read(REGISTERS["magic"].offset)  # A pause stands still after the job.

    def cycles_of(self, image: Image, position: int, limit: int) -> range:
        """Cycles that hold an instruction's work. They end by ``limit``, even if it never does."""
        task, peer_core = image.instructions[position], Geometry(self._config).peer_core
        own = task.core, task.queue
        earlier = [i for i in image.instructions[:position] if (i.core, i.queue) == own]
        tokens = {
            (peer_core(i.core, i.peer), i.other): i.count for i in earlier if isinstance(i, Wait)
        }
        slot = sum(not isinstance(i, Wait) for i in earlier)
        *_, ready, retired = self.times([*tokens.items(), (own, slot), (own, slot + 1)], limit)
        return range(max(ready - _LEAD_CYCLES, 0), retired)

    def times(self, counts: list[tuple[tuple[int, Stage], int]], limit: int) -> list[int]:
        """Wait for each core's queue in turn to have retired so many; give the cycle after each."""
        times = []
        with self._started() as simulator:
            for (core, queue), count in counts:
                offset = core * BANK_BYTES + REGISTERS[f"{queue.name.lower()}_retired"].offset
                while simulator.read(offset) < count and simulator.now - self._origin < limit:
                    simulator.pause(_POLL_CYCLES)
                times.append(min(simulator.now - self._origin, limit))
        return times

    @contextmanager
    def _started(self, waves: tuple[Path, range] | None = None) -> Iterator[Simulator]:
        with closing(Simulator(self._config, self._library)) as simulator:
            driver = Driver(simulator, self._config)
            if waves:
                simulator.record(waves[0], self._origin, waves[1])
            with simulator.attached(self._dram.copy()):
                driver.start(0)
                yield simulator
