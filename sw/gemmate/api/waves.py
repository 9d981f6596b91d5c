"""A run that also records the RTL's signals."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Protocol

from gemmate.devices.backend import Fault, Hang, Mismatch, Progress
from gemmate.devices.layout import Layout
from gemmate.devices.verilator.backend import VerilatorBackend
from gemmate.devices.verilator.build import harness_library
from gemmate.devices.verilator.replay import Replay
from gemmate.graph.ports import inputs_to_device
from gemmate.program.program import Image, Program, image_of
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import LIST_BREAK, GemmateError
from gemmate_hw.spec.geometry import Stage

from . import recorder
from .result import Result, result_of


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
        layer, tasks = self._image.layers[self._layer], self._image.tasks
        stores = [
            sum(t.queue is Stage.STORE for t in tasks[:at]) for at in (layer.start, layer.stop)
        ]
        return range(*replay.times([(Stage.STORE, count) for count in stores], limit))


def run_with_waves(
    program: Program,
    inputs: Mapping[str, Any],
    config: Config,
    path: Path,
    window: Window,
    check: bool,
    bars: Bars,
) -> tuple[Result, range]:
    """Run a job on the fast simulator, and then up to the window's end on one that traces.

    A job that goes wrong is recorded too, but in ``NAME.failed.fst``, which leaves ``path`` alone.
    """
    arrays = inputs_to_device(program.inputs, inputs)
    dram = Layout(program).dram(arrays)

    def record(target: Path, cycles: range) -> None:
        with bars("Recording", before="Starting the simulator that records waves") as bar:
            recorder.record(config, harness_library(config, trace=True), dram, target, cycles, bar)

    try:
        with bars("Running", before="Starting the simulator") as bar:
            library = harness_library(config)
            with closing(VerilatorBackend(config, library)) as backend:
                execute = backend.check if check else backend.execute
                result = result_of(program, execute(program, arrays, bar))
    except (Fault, Hang, Mismatch) as error:
        cycles = window.of_failure(Replay(config, library, dram), backend.elapsed_cycles)
        if not cycles:
            raise
        target = path.with_suffix(f".failed{path.suffix}")
        record(target, cycles)
        note = f"the waves of cycles {cycles.start} to {cycles.stop} are in {target}"
        raise GemmateError(f"{error}{LIST_BREAK}{note}") from None
    cycles = window.of_result(result)
    record(path, cycles)
    return result, cycles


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
