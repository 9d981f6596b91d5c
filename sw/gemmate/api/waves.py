"""Recording the RTL's signals in a part of a job."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Protocol

from gemmate.devices.backend import Progress
from gemmate.devices.layout import Layout
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.replay import Replay
from gemmate.program.program import Image, Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import GemmateError
from gemmate_hw.spec.geometry import Stage

from . import recorder
from .result import Result


class Bars(Protocol):
    """Shows the progress of a step. ``before`` describes the wait for its start."""

    def __call__(self, description: str, *, before: str) -> AbstractContextManager[Progress]: ...


class Window:
    """The part of a job to record: a layer, by name or number; some cycles; or else all of it."""

    def __init__(
        self, program: Program, layer: str | None, cycles: tuple[int, int | None] | None
    ) -> None:
        self._image = image_of(program)
        self._layer = None if layer is None else _layer_number(self._image, layer)
        self._start, self._stop = cycles or (0, None)

    def of_result(self, result: Result) -> range:
        """In a job that ended well."""
        total = result.cycles or 0
        if self._layer is not None:
            *before, own = (layer.cycles or 0 for layer in result.layers[: self._layer + 1])
            return range(sum(before), sum(before) + own)
        if self._start >= total or (self._stop or 0) > total:
            asked = f"{self._start}:{self._stop or ''}"
            raise GemmateError(f"cycles {asked} go past the job's end, which is at cycle {total}")
        return range(self._start, self._stop or total)

    def of_failure(self, replay: Replay, limit: int) -> range:
        """In a job that went wrong, and ran for ``limit`` cycles. It may be empty."""
        if self._layer is None:
            return range(self._start, min(self._stop or limit, limit))
        layer, tasks, cores = self._image.layers[self._layer], self._image.tasks, self._image.cores
        stores = [
            (queue, sum((t.core, t.queue) == queue for t in tasks[:at]))
            for at in (layer.start, layer.stop)
            for queue in product(range(cores), [Stage.STORE])
        ]
        times = replay.times(stores, limit)
        return range(times[cores - 1], times[-1])


class Waves:
    """Runs a job again, up to the window's end, on a simulator that traces."""

    def __init__(self, program: Program, config: Config, path: Path, window: Window) -> None:
        self._layout, self._config, self._path, self._window = Layout(program), config, path, window

    def record(self, inputs: Mapping[str, Array], result: Result, bars: Bars) -> range:
        """Of a job that ended well. Gives the cycles recorded."""
        cycles = self._window.of_result(result)
        self._write(self._layout.dram(inputs), self._path, cycles, bars)
        return cycles

    def record_failure(self, inputs: Mapping[str, Array], limit: int, bars: Bars) -> str | None:
        """Of a job that went wrong, in ``NAME.failed.fst``. Says where they are, if any."""
        dram = self._layout.dram(inputs)
        replay = Replay(self._config, harness_library(self._config), dram)
        if not (cycles := self._window.of_failure(replay, limit)):
            return None
        path = self._path.with_suffix(f".failed{self._path.suffix}")
        self._write(dram, path, cycles, bars)
        return f"the waves of cycles {cycles.start} to {cycles.stop} are in {path}"

    def _write(self, dram: Array, path: Path, cycles: range, bars: Bars) -> None:
        with bars("Recording", before="Starting the simulator that records waves") as bar:
            library = harness_library(self._config, trace=True)
            recorder.record(self._config, library, dram, path, cycles, bar)


def _layer_number(image: Image, wanted: str) -> int:
    """A name comes before a number."""
    names = [layer.name for layer in image.layers]
    numbers = [number for number, name in enumerate(names) if name == wanted]
    numbers = numbers or [number for number in range(len(names)) if str(number) == wanted]
    if not names:
        raise GemmateError("the program has no layers; give a range of cycles")
    if not numbers:
        close = get_close_matches(wanted, names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the first is {names[0]!r}."
        raise GemmateError(
            f"there is no layer {wanted!r:.80}; {hint} Their numbers are 0 to {len(names) - 1}"
        )
    if len(numbers) > 1:
        choices = ", ".join(map(str, numbers))
        raise GemmateError(f"several layers are called {wanted!r}; give a number: {choices}")
    if not image.layers[numbers[0]].marks:
        raise GemmateError(f"layer {names[numbers[0]]!r} stores nothing, so it has no cycles")
    return numbers[0]
