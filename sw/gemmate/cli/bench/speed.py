"""``gemmate bench speed``."""

from __future__ import annotations

import click

from gemmate.devices.backend import Progress
from gemmate.flows.bench import speed

from ..reports import describe
from .cells import Report
from .request import Request


def measure(request: Request, progress: Progress) -> Report:
    return speed.measure(request.config, progress)


def show(report: Report) -> None:
    click.echo(
        f"{report['cycles_per_second']:,} cycles a second "
        f"({report['cycles_per_cpu_second']:,} a second of CPU time)\n"
        f"The median of {report['runs']} bit-exact runs of {report['cycles']:,} cycles, "
        f"on {describe(report['config'])}."
    )
