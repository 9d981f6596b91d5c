"""A run on the RTL that also records what goes on inside it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from gemmate.devices.activity import Activity
from gemmate.devices.backend import Fault, Hang, Mismatch
from gemmate.devices.verilator.backend import VerilatorBackend
from gemmate.devices.verilator.build import harness_library
from gemmate.program.program import Program, image_of
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import LIST_BREAK, GemmateError

from .result import Result, result_of
from .waves import Bars, Waves


class Observed(NamedTuple):
    """Each record is ``None`` unless it was asked for."""

    result: Result
    activity: Activity | None
    wave_cycles: range | None


def run_observed(
    program: Program,
    inputs: Mapping[str, Any],
    config: Config,
    bars: Bars,
    *,
    check: bool,
    watch: bool,
    waves: Waves | None,
) -> Observed:
    """Run a job on the usual simulator, which can ``watch`` its stages, and then record waves."""
    started = image_of(program).interface.start(inputs)
    arrays = started.arrays
    try:
        with (
            bars("Running", before="Starting the simulator") as bar,
            closing(VerilatorBackend(config, harness_library(config))) as backend,
        ):
            probes = backend.watch() if watch else None
            execute = backend.check if check else backend.execute
            result = result_of(program, started, execute(program, arrays, bar))
            activity = probes.activity(program.cores) if probes else None
    except (Fault, Hang, Mismatch) as error:
        if waves and (note := waves.record_failure(arrays, backend.elapsed_cycles, bars)):
            raise GemmateError(f"{error}{LIST_BREAK}{note}") from None
        raise
    return Observed(result, activity, waves.record(arrays, result, bars) if waves else None)
