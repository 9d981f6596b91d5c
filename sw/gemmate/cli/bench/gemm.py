"""``gemmate bench gemm``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import gemm

from ..reports import describe
from .cells import RUN_COLUMNS, Report, dram_bytes, run_cells, table
from .charts import Chart, Panel
from .request import Request


def measure(request: Request, progress: Progress) -> Report:
    return gemm.measure(request.config, progress)


def show(report: Report) -> None:
    rows = [(run["name"], *run_cells(run), f"{_rate(run):.1f}") for run in report["products"]]
    table(["MxKxN"], [*RUN_COLUMNS, "Bytes a cycle"], rows)
    click.echo(
        f"Simulated on {describe(report['config'])}, and equal to numpy's.\n"
        "The weights are K by N. Bytes are those read and written, with the sums at full width."
    )


def chart(report: Report) -> Chart:
    runs = report["products"]
    return Chart(
        f"Matrix products, MxKxN, simulated on {describe(report['config'])}",
        [run["name"] for run in runs],
        [
            Panel("Utilization, %", {"": [100 * run["utilization"] for run in runs]}, "{:.1f}"),
            Panel("DRAM bytes a cycle", {"": list(map(_rate, runs))}, "{:.1f}"),
        ],
    )


def _rate(run: Report) -> float:
    return dram_bytes(run) / run["cycles"]
