"""Programs whose results are known, and runs that count only if they give them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmate.api.device import Device, open_device, run_together
from gemmate.api.result import Result
from gemmate.compiler.cycles.model import predict
from gemmate.compiler.matmul import compile_matmul
from gemmate.compiler.network import compile_graph
from gemmate.flows.measures import traffic_bytes, utilization
from gemmate.graph import reference
from gemmate.graph.model import Graph
from gemmate.program.program import Program
from gemmate_hw.spec.arithmetic import Array, signed_range
from gemmate_hw.spec.config import Config
from gemmate_hw.spec.errors import LIST_BREAK, GemmateError

from .random_layers import random_inputs


@dataclass(frozen=True, eq=False)
class Job:
    """``answer`` takes a run's outputs to what must equal ``expected``."""

    name: str
    program: Program
    inputs: Mapping[str, Array]
    expected: Array
    answer: Callable[[Mapping[str, Array]], Array]

    def __post_init__(self) -> None:
        counts = np.sort(np.unique(self.expected, return_counts=True)[1])
        if 2 * counts[-2:].sum() > self.expected.size:
            raise GemmateError(
                f"{self.name}: most outputs are constant or saturated, so a wrong run could pass"
            )


def network_job(name: str, graph: Graph, config: Config) -> Job:
    return compiled_job(name, graph, compile_graph(graph, config))


def compiled_job(
    name: str, graph: Graph, program: Program, inputs: Mapping[str, Array] | None = None
) -> Job:
    """By default, on random int8 inputs. Every output counts."""
    inputs = inputs or random_inputs(graph)
    return Job(name, program, inputs, _joined(reference.run(graph, inputs)), _joined)


def matmul_job(rows: int, depth: int, columns: int, config: Config) -> Job:
    """Both operands span their whole range."""
    rng = np.random.default_rng(0)
    a = rng.integers(*signed_range(config.input_bits), (rows, depth), np.int16, endpoint=True)
    b = rng.integers(*signed_range(config.weight_bits), (depth, columns), np.int16, endpoint=True)
    matmul = compile_matmul(a, b, config)
    expected = a.astype(np.float64) @ b.astype(np.float64)  # Exact beyond the widest sum.
    name = f"{rows}x{depth}x{columns}"
    return Job(name, matmul.program, matmul.inputs, expected, matmul.product)


def simulate(job: Job) -> dict[str, Any]:
    """The figures of an exact run in the RTL of the job's config, beside the cycle model's."""
    config, prediction = job.program.config, predict(job.program)
    with open_device("verilator", config) as device:
        result = device.run(job.program, job.inputs)
        check_exact(job, result, device)

    def figures(macs: int, cycles: int | None, predicted_cycles: int) -> dict[str, Any]:
        return {
            "macs": macs,
            "cycles": cycles,
            "predicted_cycles": predicted_cycles,
            "utilization": utilization(macs, cycles, config),
        }

    return {
        "name": job.name,
        **figures(sum(layer.macs for layer in result.layers), result.cycles, prediction.cycles),
        "read_bytes": traffic_bytes(result.counters, "read"),
        "write_bytes": traffic_bytes(result.counters, "write"),
        "layers": [
            {"name": ran.name, "kind": ran.kind, **figures(ran.macs, ran.cycles, predicted.cycles)}
            for ran, predicted in zip(result.layers, prediction.layers, strict=True)
        ],
    }


def simulate_at_once(job: Job, copies: int) -> dict[str, Any]:
    """Several exact runs, started together. A layer ends when it has in them all."""
    with open_device("verilator", job.program.config) as device:
        results, cycles = run_together(device, [(job.program, job.inputs)] * copies)
        for result in results:
            check_exact(job, result, device)
    own = [[layer.cycles or 0 for layer in result.layers] for result in results]
    # Each is taken to end with the last, so a job that started late lengthens the first layer.
    ends = np.max([cycles - sum(spent) + np.cumsum(spent) for spent in own], 0)
    layers = [
        {"name": layer.name, "macs": copies * layer.macs, "cycles": int(spent)}
        for layer, spent in zip(results[0].layers, np.diff(ends, prepend=0), strict=True)
    ]
    macs = copies * sum(layer.macs for layer in results[0].layers)
    share = utilization(macs, cycles, job.program.config)
    return {
        "name": job.name,
        "macs": macs,
        "cycles": cycles,
        "utilization": share,
        "layers": layers,
    }


def simulate_whole(job: Job) -> dict[str, Any]:
    """Without the layers."""
    return {key: value for key, value in simulate(job).items() if key != "layers"}


def with_error(figures: Mapping[str, Any]) -> dict[str, Any]:
    """``error`` is the prediction's excess, as a fraction of the RTL's cycles."""
    return {**figures, "error": figures["predicted_cycles"] / figures["cycles"] - 1}


def check_exact(job: Job, result: Result, device: Device) -> None:
    """Refuse a wrong result, and say whether the RTL or the program is at fault."""
    if wrong := np.count_nonzero(job.answer(result.outputs) != job.expected):
        problem = f"{job.name}: {wrong:,} outputs differ from the reference"
        try:
            device.run(job.program, job.inputs, check=True)
        except GemmateError as error:
            raise GemmateError(f"{problem}{LIST_BREAK}{error}") from None
        raise GemmateError(f"{problem}, as the golden device's do")


def _joined(outputs: Mapping[str, Array]) -> Array:
    return np.concatenate([outputs[name].ravel() for name in sorted(outputs)])
