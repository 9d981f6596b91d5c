"""``gemmate bench compile``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import compiling

from ..reports import describe
from .cells import Report, count, table
from .charts import Chart, Panel
from .request import Request


def measure(request: Request, progress: Progress) -> Report:
    return compiling.measure(request.config, progress)


def show(report: Report) -> None:
    rows = [
        (
            run["name"],
            *(count(run[key]) for key in ("layers", "macs", "instructions")),
            *(f"{run[key]:.1f}" for key in ("seconds", "cpu_seconds")),
            count(run["peak_bytes"] >> 20),
        )
        for run in report["networks"]
    ]
    figures = ["Layers", "MACs", "Instructions", "Seconds", "CPU seconds", "Peak MiB"]
    table(["Network"], figures, rows)
    click.echo(
        f"Compiled for {describe(report['config'])}.\n"
        "Each is a new process that plans, emits, predicts and saves. It reads no ONNX file."
    )


def chart(report: Report) -> Chart:
    runs = report["networks"]
    return Chart(
        f"Compiling for {describe(report['config'])}",
        [f"{run['name']}, {run['layers']} layers" for run in runs],
        [
            Panel("Seconds", {"": [run["seconds"] for run in runs]}, "{:.1f}"),
            Panel("Peak memory, MiB", {"": [run["peak_bytes"] >> 20 for run in runs]}, "{:,.0f}"),
        ],
    )
