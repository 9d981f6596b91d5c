"""``gemmate bench residual``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import residual

from ..reports import describe
from .cells import RUN_COLUMNS, Report, run_cells, table
from .charts import Chart, Panel
from .request import Request, chosen


def measure(request: Request, progress: Progress) -> Report:
    names = chosen("network", request.network, residual.NETWORKS)
    return residual.measure(request.config, names, progress)


def show(report: Report) -> None:
    runs = report["networks"]
    rows = [
        (run["name"], _stages(run), str(run["side"]), *run_cells(run), f"{run['error']:+.3%}")
        for run in runs
    ]
    table(["Network", "Blocks x channels"], ["Pixels", *RUN_COLUMNS, "Error"], rows)
    rows = [(run["name"], *_layer_cells(run["worst_layer"])) for run in runs]
    table(["Network", "Worst predicted layer"], ["Cycles", "Predicted", "Error"], rows)
    click.echo(
        f"Simulated on {describe(report['config'])}, bit-exact, with random weights.\n"
        "Errors are the cycle model's, against the RTL."
    )


def chart(report: Report) -> Chart:
    runs = report["networks"]
    errors = {
        "Prediction error, cycles": runs,
        "The same in its worst layer": [run["worst_layer"] for run in runs],
    }
    return Chart(
        f"Residual networks, simulated on {describe(report['config'])}",
        [f"{run['name']}, {run['side']} px" for run in runs],
        [
            Panel("Utilization, %", {"": [100 * run["utilization"] for run in runs]}, "{:.1f}"),
            *(
                Panel(
                    axis, {"": [abs(x["predicted_cycles"] - x["cycles"]) for x in parts]}, "{:,.0f}"
                )
                for axis, parts in errors.items()
            ),
        ],
    )


def _stages(run: Report) -> str:
    return " ".join(f"{stage['blocks']}x{stage['channels']}" for stage in run["stages"])


def _layer_cells(layer: Report) -> tuple[str, ...]:
    cycles = (f"{layer[key]:,}" for key in ("cycles", "predicted_cycles"))
    return layer["name"], *cycles, f"{layer['error']:+.2%}"
