"""``gemmate bench export``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import export

from .cells import Report, table
from .request import Request


def measure(request: Request, progress: Progress) -> Report:
    return export.measure(request.config, progress)


def show(report: Report) -> None:
    rows = [
        (
            run["array"],
            str(report["config"]["cores"]),
            str(run["runs"]),
            *(f"{run[key]:.1f}" for key in ("seconds", "cpu_seconds")),
            f"{run['verilog_bytes'] / 1024:,.0f}",
        )
        for run in report["exports"]
    ]
    table(["Array"], ["Cores", "Runs", "Seconds", "CPU seconds", "Verilog, KiB"], rows)
    click.echo("Times are medians of the whole `gemmate export` command, from an empty cache.")
