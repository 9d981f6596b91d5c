"""``gemmate bench planners``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import itemgetter

import click

from gemmate.api.arguments import with_memory
from gemmate.compiler.planners import BASELINES, DEFAULT_PLANNER
from gemmate.devices.backend import Progress
from gemmate.flows.bench import planners

from ..reports import describe
from .cells import Report, count, dram_bytes, table
from .charts import Chart, Panel
from .request import Request, chosen

_BUFFERS = ("input", "weight", "acc", "output", "residual")


def measure(request: Request, progress: Progress) -> Report:
    if request.config_given and request.design is not None:
        raise click.UsageError("--config takes the place of the designs, so it takes no --design")
    config = request.config
    known = (
        {f"{config.block_in}x{config.block_out}": config}
        if request.config_given
        else planners.designs()
    )
    names = chosen("design", request.design, known)
    configs = {name: with_memory(known[name], request.memory) for name in names}
    networks = chosen("network", request.network, planners.NETWORKS)
    return planners.measure(configs, networks, progress, rtl=request.rtl)


def show(report: Report) -> None:
    comparisons, cycles = report["comparisons"], f"{_source(report).capitalize()} cycles"
    rows = [
        (
            comparison["network"],
            comparison["design"],
            planner,
            count(run["cycles"]),
            f"{run['speedup']:.3f}",
            count(dram_bytes(run)),
            count(run["tilings"]),
            f"{run['pruned_share']:.2%}",
        )
        for comparison in comparisons
        for planner, run in comparison["planners"].items()
    ]
    figures = [cycles, "Speed-up", "DRAM bytes", "Tilings", "Pruned"]
    table(["Network", "Design", "Planner"], figures, rows)
    if len({comparison["network"] for comparison in comparisons}) == 1:
        for comparison in comparisons:
            _show_layers(comparison, cycles)
    layers = [row for comparison in comparisons for row in _largest_speedups(comparison)]
    figures = [cycles, "Ours", "Speed-up", "DRAM bytes", "Ours"]
    table(["Network", "Design", "Baseline", "Layer of the largest speed-up"], figures, layers)
    for name, config in report["designs"].items():
        kib = {buffer: config[f"{buffer}_kib"] for buffer in _BUFFERS}
        click.echo(
            f"{name}: {describe(config)}, {config['memory_ports']} ports of "
            f"{config['bus_bits']} bits and {sum(kib.values())} KiB"
            + " a core" * (config["cores"] > 1)
            + " ("
            + ", ".join(f"{buffer} {size}" for buffer, size in kib.items())
            + ")"
        )
    click.echo(
        "Figures are predicted by the cycle model; --rtl simulates them."
        if report["predicted"]
        else "Simulated, bit-exact, with random weights. A layer's bytes are predicted."
    )
    click.echo("A speed-up is their cycles over ours. A fused pooling counts with its convolution.")


def chart(report: Report) -> Chart:
    comparisons = [comparison["planners"] for comparison in report["comparisons"]]

    def panel(axis: str, figure: Callable[[Report], float]) -> Panel:
        series = {
            planner: [figure(runs[planner]) / figure(runs[DEFAULT_PLANNER]) for runs in comparisons]
            for planner in comparisons[0]
        }
        return Panel(axis, series, "{:.2f}")

    return Chart(
        f"Planners, in {_source(report)} figures",
        [f"{each['network']}, {each['design']}" for each in report["comparisons"]],
        [
            panel("Cycles, over ours", itemgetter("cycles")),
            panel("DRAM bytes, over ours", dram_bytes),
        ],
    )


def _source(report: Report) -> str:
    return "predicted" if report["predicted"] else "simulated"


def _show_layers(comparison: Report, cycles: str) -> None:
    rows = [
        (
            layer["name"],
            count(layer["planners"][DEFAULT_PLANNER]["cycles"]),
            *(f"{layer['planners'][name]['speedup']:.2f}" for name in BASELINES),
        )
        for layer in comparison["layers"]
    ]
    table([f"Layer, on {comparison['design']}"], [cycles, *(f"Over {x}" for x in BASELINES)], rows)


def _largest_speedups(comparison: Report) -> Iterator[tuple[str, ...]]:
    for planner in BASELINES:
        layer = max(comparison["layers"], key=lambda x: x["planners"][planner]["speedup"] or 0)
        theirs, ours = layer["planners"][planner], layer["planners"][DEFAULT_PLANNER]
        yield (
            *(comparison["network"], comparison["design"], planner, layer["name"]),
            *(count(theirs["cycles"]), count(ours["cycles"]), f"{theirs['speedup']:.2f}"),
            *(count(dram_bytes(theirs)), count(dram_bytes(ours))),
        )
