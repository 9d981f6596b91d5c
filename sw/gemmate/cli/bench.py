"""``gemmate bench``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from gemmate_hw.spec.config import Config, config_to_dict

from .options import config_option, json_option, memory_option
from .text import print_json

_VTA_COLUMNS = {"VTA, board": "vta_board_cycles", "VTA, RTL": "vta_rtl_cycles"}


@click.command("bench")
@click.argument("suite", type=click.Choice(["resnet18", "speed"]), metavar="SUITE")
@config_option
@memory_option
@json_option
def command(suite: str, config: Config, memory: str | None, as_json: bool) -> None:
    """Run a benchmark in the RTL.

    SUITE is `resnet18`, for the cycles of that network's layers, or `speed`, for the cycles
    simulated a second.
    """
    from gemmate.api.device import open_device
    from gemmate.compiler.network import check_widths
    from gemmate.flows import bench

    from .display import BUILDING, progress_bar, spinner

    check_widths(config)
    with spinner(BUILDING):
        device = open_device("verilator", config, memory=memory)
    with device, progress_bar("Running") as progress:
        if suite == "speed":
            figures, show = bench.simulation_speed(device, progress), _print_speed
        else:
            figures, show = bench.layer_cycles(device, bench.RESNET18, progress), _print_layers
    report = {"suite": suite, "config": config_to_dict(device.config), **figures}
    (print_json if as_json else show)(report)


def _print_speed(report: Mapping[str, Any]) -> None:
    from .reports import describe

    click.echo(
        f"{report['cycles_per_second']:,} cycles a second "
        f"({report['cycles_per_cpu_second']:,} a second of CPU time)\n"
        f"The median of {report['runs']} bit-exact runs of {report['cycles']:,} cycles, "
        f"on {describe(report['config'])}."
    )


def _print_layers(report: Mapping[str, Any]) -> None:
    from .display import print_table
    from .reports import CYCLE_COLUMNS, cycle_cells, describe

    rows = [
        (
            layer["name"],
            str(layer["times"]),
            *cycle_cells(layer),
            *(f"{layer[key]:,}" if layer[key] else "" for key in _VTA_COLUMNS.values()),
        )
        for layer in report["layers"]
    ]
    rows.append(("All", "", *cycle_cells(report)))
    numeric = ("Times", *CYCLE_COLUMNS, *_VTA_COLUMNS)
    print_table(("Layer", *numeric), rows, numeric=numeric)
    click.echo(
        f"\nSimulated on {describe(report['config'])}.\n"
        "Each layer is one bit-exact job with random weights, without pooling or residual adds.\n"
        "VTA's cycles are for 16x16: measured on an Ultra96, and simulated on the ultra96 memory.\n"
        "Simulated cycles are not board measurements."
    )
