"""The benchmarks: convolutions with seeded random weights, each checked bit for bit."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmate.api.device import Device
from gemmate.compiler.network import compile_graph
from gemmate.frontends.arithmetic import Grid, requantize
from gemmate.graph import reference
from gemmate.graph.model import Conv, Graph, conv_macs, window_positions
from gemmate.graph.ports import INT8_MAX, INT8_MIN, Port
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import LIST_BREAK, GemmateError

from ..measures import utilization

_SPEED_RUNS = 5
_INPUT_ZERO_POINT = -14
_SUM_SPREAD_PER_TAP = 140
"""Dividing a sum of n random products by this and by the root of n fills int8, and seldom clips."""


@dataclass(frozen=True)
class Case:
    """A square convolution, padded by half its kernel, that a network holds ``times`` times."""

    name: str
    side: int
    channels_in: int
    channels_out: int
    kernel: int
    stride: int
    times: int = 1
    vta_board_cycles: int | None = None
    vta_rtl_cycles: int | None = None


# VTA has a 16x16 array. Its board figures are derived from table 4.4 of F. Caspe, "Efficient DNN
# Serving" (2021), for an Ultra96. Its RTL figures are apache/tvm-vta 36a9157 in Verilator, on the
# `ultra96` memory.
RESNET18 = (
    Case("CNV1", 224, 3, 64, 7, 2, 1, 4_373_806),
    Case("CNV2", 56, 64, 64, 3, 1, 4, 612_516, 541_311),
    Case("CNV3", 56, 64, 128, 3, 2, 1, 319_607, 276_388),
    Case("CNV4", 56, 64, 128, 1, 2, 1, 174_659, 90_741),
    Case("CNV5", 28, 128, 128, 3, 1, 3, 547_527, 498_370),
    Case("CNV6", 28, 128, 256, 3, 2, 1, 282_482, 252_266),
    Case("CNV7", 28, 128, 256, 1, 2, 1, 144_312, 54_915),
    Case("CNV8", 14, 256, 256, 3, 1, 3, 512_059, 476_603),
    Case("CNV9", 14, 256, 512, 3, 2, 1, 316_324, 243_177),
    Case("CNV10", 14, 256, 512, 1, 2, 1, 161_351, 42_666),
    Case("CNV11", 7, 512, 512, 3, 1, 3, 534_156, 469_097),
    Case("FC1", 1, 512, 1000, 1, 1, 1, 1_099_974),
)


@dataclass(frozen=True)
class _Run:
    macs: int
    cycles: int
    seconds: float
    cpu_seconds: float


def layer_cycles(
    device: Device, cases: Sequence[Case], progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Each case as a job of its own, and their total with each counted ``times`` times."""
    layers: list[dict[str, Any]] = []
    for case in cases:
        progress(len(layers), len(cases))
        run = _prepare(device, case)()
        layers.append(
            {
                "name": case.name,
                "times": case.times,
                "macs": run.macs,
                "cycles": run.cycles,
                "utilization": utilization(run.macs, run.cycles, device.config),
                "vta_board_cycles": case.vta_board_cycles,
                "vta_rtl_cycles": case.vta_rtl_cycles,
            }
        )
    macs, cycles = (sum(row[key] * row["times"] for row in layers) for key in ("macs", "cycles"))
    share = utilization(macs, cycles, device.config)
    return {"macs": macs, "cycles": cycles, "utilization": share, "layers": layers}


def speed_case(config: Config) -> Case:
    """A layer that keeps any array busy about as long. On 16x16, it is ResNet-18's CNV2."""
    return Case("speed", 56, 4 * config.block_in, 4 * config.block_out, 3, 1)


def simulation_speed(device: Device, progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Cycles over the time that the whole of ``device.run`` takes."""
    run = _prepare(device, speed_case(device.config))
    runs = []
    for done in range(_SPEED_RUNS):
        progress(done, _SPEED_RUNS)
        runs.append(run())
    return {
        "runs": len(runs),
        "cycles": runs[0].cycles,
        "cycles_per_second": round(statistics.median(r.cycles / r.seconds for r in runs)),
        "cycles_per_cpu_second": round(statistics.median(r.cycles / r.cpu_seconds for r in runs)),
    }


def _prepare(device: Device, case: Case) -> Callable[[], _Run]:
    """Compile a case. Each call of the result runs it, and refuses a wrong output."""
    graph, rng = graph_of(case), np.random.default_rng(1)
    inputs = {"x": rng.integers(INT8_MIN, INT8_MAX + 1, graph.inputs["x"].shape, np.int8)}
    program, expected = compile_graph(graph, device.config), reference.run(graph, inputs)["y"]

    def run() -> _Run:
        start, cpu_start = time.perf_counter(), time.thread_time()
        result = device.run(program, inputs)
        seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
        if wrong := np.count_nonzero(result.outputs["y"] != expected):
            problem = f"{case.name}: {wrong:,} outputs differ from the reference"
            try:
                if result.cycles is not None:
                    device.run(program, inputs, check=True)
            except GemmateError as error:
                raise GemmateError(f"{problem}{LIST_BREAK}{error}") from None
            raise GemmateError(f"{problem}, as the golden device's do")
        if result.cycles is None:
            raise GemmateError("a benchmark needs a device that counts cycles")
        return _Run(graph.macs, result.cycles, seconds, cpu_seconds)

    return run


def graph_of(case: Case) -> Graph:
    """From the int8 input ``x`` to the int8 output ``y``."""
    rng = np.random.default_rng(0)
    kernel, strides, pad = (case.kernel,) * 2, (case.stride, case.stride), case.kernel // 2
    pads, channels = (pad, pad, pad, pad), case.channels_out
    height, width = window_positions((case.side, case.side), kernel, strides, (1, 1), pads)
    shapes = {"x": (1, case.side, case.side, case.channels_in), "y": (1, height, width, channels)}
    weights = rng.integers(-INT8_MAX, INT8_MAX + 1, (channels, *kernel, case.channels_in), np.int8)
    spread = round(_SUM_SPREAD_PER_TAP * math.sqrt(weights[0].size))
    scales, bias = rng.uniform(0.5, 1.5, channels), rng.integers(-spread, spread, channels)
    node = Conv(
        name=case.name,
        input="x",
        output="y",
        macs=conv_macs(shapes["y"], weights),
        zero_point=_INPUT_ZERO_POINT,
        strides=strides,
        pads=pads,
        weights=weights,
        weight_zero_points=np.zeros(channels, np.int8),
        requantize=requantize(scales, Grid(spread, 0), INT8_MIN, bias),
    )
    x, y = (
        Port(name, (n, c, h, w), np.dtype(np.int8), (n, h, w, c), converted=True)
        for name, (n, h, w, c) in shapes.items()
    )
    return Graph({"x": x}, {"y": y}, shapes, (node,))
