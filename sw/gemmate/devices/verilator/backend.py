"""Runs programs in the Verilated RTL."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from gemmate.devices.backend import Execution, Progress
from gemmate.devices.driver import Driver
from gemmate.devices.layout import Layout
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.arithmetic import Array
from gemmate_hw.spec.config import Config

from .simulator import Simulator


class VerilatorBackend:
    """The accelerator that ``library`` holds, on the memory that its ``config`` names."""

    def __init__(self, config: Config, library: Path) -> None:
        self._simulator = Simulator(config, library)
        self._driver = Driver(self._simulator, config)

    def execute(
        self, program: Program, inputs: Mapping[str, Array], progress: Progress | None = None
    ) -> Execution:
        image, layout = image_of(program), Layout(program)
        dram = layout.dram(inputs)
        tasks = len(image.notes)

        def on_poll(retired: int) -> None:
            if progress:
                progress(retired, tasks)

        self._driver.settle()
        with self._simulator.attached(dram):
            marks = sum(layer.marks for layer in image.layers)
            report = self._driver.run(layout.descriptor_address, marks=marks, on_poll=on_poll)
        on_poll(tasks)
        outputs = layout.read_outputs(dram)
        return Execution(outputs, report.cycles, report.counters, report.mark_cycles)

    def close(self) -> None:
        self._simulator.close()
